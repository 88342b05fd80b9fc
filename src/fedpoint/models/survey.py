"""What a few trial calls show about an objective, before any training."""

import copy
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from fedpoint.errors import InputError
from fedpoint.models import derivatives
from fedpoint.models.objective import Objective, switched_off

# Beyond this a step is bound by arithmetic, and a trial with two lanes might not fit in memory.
_LARGEST_STACKABLE_BYTES = 2**31
_TRIAL_ROWS = 4


@dataclass(frozen=True)
class Survey:
    row_bytes: int
    """The activations that the backward pass keeps, per row of a batch."""
    convolutions: bool = False
    moving: Sequence[str] = ()
    """The buffers that training may change."""
    python_state: bool = False
    """Whether a call changes Python objects, which a replay of its tensor operations would miss."""
    obstacle: str | None = None
    """Why lanes cannot be stacked."""
    traceable: bool = True
    """Whether every call runs the same tensor operations, whatever the data."""
    paddable: bool = False
    """Whether rows of weight zero can fill up a batch without changing the result."""


def survey(objective: Objective, leaves: list[Tensor]) -> Survey:
    """Try the objective on a batch. It draws from the global generators, so isolate them around this."""
    module = objective.module
    objective.carry([name for name, _ in module.named_buffers()])
    before = _python_state(module)
    row_bytes, changed = _first_call(objective, leaves)
    python_state = _python_state(module) != before
    all_buffers = objective.carried_names
    # A module's buffers move together, even if this batch happened to leave one as it was.
    owners = {name.rpartition(".")[0] for name in changed}
    moving = [name for name in all_buffers if name.rpartition(".")[0] in owners]
    objective.carry(moving)

    traceable = False
    if python_state:
        obstacle: str | None = "the model changes Python state or draws from Python's generators as it runs"
    elif objective.recurrent:
        obstacle = "recurrent layers cannot be stacked"
    elif row_bytes * _TRIAL_ROWS + 8 * objective.layout.size > _LARGEST_STACKABLE_BYTES:
        obstacle = "one client's step needs over 2 GB"
    else:
        leaves = [leaf[:_TRIAL_ROWS] for leaf in leaves]
        obstacle = _stacking_obstacle(objective, leaves)
        # vmap refuses whatever depends on the data, so it also vouches for a trace.
        traceable = obstacle is None or (objective.autocast and _stacks_without_autocast(objective, leaves))
    if not traceable:
        # Such a model may branch, so one call does not show all that can move.
        moving = all_buffers
        objective.carry(moving)
    paddable = (
        obstacle is None and not moving and objective.separable and _rows_are_independent(objective, leaves)
    )
    convolutions = any(isinstance(part, _ConvNd) for part in module.modules())
    return Survey(row_bytes, convolutions, moving, python_state, obstacle, traceable, paddable)


def _copies(objective: Objective) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters and buffers that a trial call is free to change."""
    parameters = [
        objective.tensors[name].detach().to(objective.layout.dtype, copy=True)
        for name in objective.layout.names
    ]
    return parameters, [objective.tensors[name].clone() for name in objective.carried_names]


def _first_call(objective: Objective, leaves: list[Tensor]) -> tuple[int, list[str]]:
    parameters, buffers = _copies(objective)
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            objective(
                [parameter.requires_grad_() for parameter in parameters],
                buffers,
                [leaf.clone() for leaf in leaves],
            )
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise unfit_batch(leaves, error) from error
    for tensor in (*parameters, *objective.tensors.values()):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    changed = [
        name
        for name, buffer in zip(objective.carried_names, buffers, strict=True)
        if buffer._version or not torch.equal(buffer, objective.tensors[name])
    ]
    return max(sum(kept.values()), sum(leaf.nbytes for leaf in leaves)) // len(leaves[0]), changed


def unfit_batch(leaves: Sequence[Tensor], error: Exception) -> InputError:
    shapes = ", ".join(f"{leaf.dtype} {list(leaf.shape)}".removeprefix("torch.") for leaf in leaves)
    return InputError(
        f"The model and loss fail on a batch of {shapes}: {first_line(error)}. Check that they fit the data."
    )


def first_line(error: object) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0].rstrip(".")[:200]


def _python_state(module: nn.Module) -> Any:
    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, list | dict | set):
            return len(value)
        return value if isinstance(value, int | float | str | None) else None

    attributes = [{key: summary(value) for key, value in vars(part).items()} for part in module.modules()]
    _, words, position, *_ = np.random.get_state()
    return attributes, random.getstate(), np.asarray(words).tobytes(), position


def _stacking_obstacle(objective: Objective, leaves: list[Tensor]) -> str | None:
    twice = [[torch.stack([tensor, tensor]) for tensor in group] for group in (*_copies(objective), leaves)]
    seed = twice[0][0].new_ones(2)
    try:
        with warnings.catch_warnings():
            # Without a batching rule vmap loops over the lanes, which is no better than sequential mode.
            warnings.filterwarnings("error", message=".*batching rule")
            derivatives.loss_and_gradients(derivatives.stacked(objective), seed, *twice)
    except Exception as error:
        return f"vmap cannot stack the model ({first_line(error)})"
    return None


def _stacks_without_autocast(objective: Objective, leaves: list[Tensor]) -> bool:
    exact = copy.copy(objective)
    exact.autocast = False
    return _stacking_obstacle(exact, leaves) is None


@torch.no_grad()
def _rows_are_independent(objective: Objective, leaves: list[Tensor]) -> bool:
    """Whether each row's output is the same alone, and beside rows of NaN, as in the whole batch."""
    if len(leaves[0]) < 2:
        return False
    parameters, _ = _copies(objective)
    # Parameters that start at zero, as adapters do, could hide a path between rows.
    objective.bind([parameter.add_(torch.randn_like(parameter), alpha=0.01) for parameter in parameters], [])
    poisoned = [leaf.clone() for leaf in leaves]
    for leaf in poisoned:
        if leaf.is_floating_point():
            leaf[1:] = torch.nan
    batches = [leaf.clone() for leaf in leaves], [leaf[:1].clone() for leaf in leaves], poisoned
    dropouts = [part for part in objective.module.modules() if part.training and isinstance(part, _DropoutNd)]
    try:
        with switched_off(dropouts):
            whole, *others = (objective.module(objective.batch(batch)[0])[:1] for batch in batches)
        tolerance = (
            1e-10 if whole.dtype == torch.float64 else 1e-4 if whole.is_cpu else 2e-3
        ) * whole.abs().max()
        return all(
            other.shape == whole.shape and bool(((other - whole).abs() <= tolerance).all())
            for other in others
        )
    except Exception:
        return False
