"""What a few trial calls show about an objective, before any training."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from fedpoint.errors import InputError
from fedpoint.models import derivatives
from fedpoint.models.first_call import FirstCall, first_line, generator_state, trial_tensors
from fedpoint.models.lookups import ROWS_PER_LOOKUP
from fedpoint.models.objective import Objective, switched_off

# Beyond this a step is bound by arithmetic, and a trial with two lanes might not fit in memory.
_LARGEST_STACKABLE_BYTES = 2**31
_TRIAL_ROWS = 4
_SMALLEST_SPARSE_TABLE = 2**15
_DISAGREES = "stacking changes the model's loss or gradient"


@dataclass(frozen=True)
class Survey:
    row_bytes: int
    """The activations that a step holds at once, per row of a batch."""
    convolutions: bool = False
    moving: Sequence[str] = ()
    """The buffers and frozen parameters that training may change."""
    still: Sequence[str] = ()
    """Those of them that the trial calls left alone."""
    python_state: bool = False
    """Whether a call changes Python objects, which a replay of its tensor operations would miss."""
    obstacle: str | None = None
    """Why lanes cannot be stacked."""
    traceable: bool = True
    """Whether every call runs the same tensor operations, whatever the data."""
    paddable: bool = False
    """Whether rows of weight zero can fill up a batch without changing the result."""
    differentiates: bool = False
    """Whether the objective takes gradients itself, so that it needs autograd in evaluation too."""
    tables: Sequence[int] = ()
    """The numbers of the parameters of which a plain step touches only a few rows."""
    table_bytes: int = 0
    writes_tables: bool = False
    """Whether the model itself changes one of those."""
    operations: int = 0
    """The length of the backward pass, to which the time of tracing it is proportional."""


def survey(objective: Objective, batches: Iterator[list[Tensor]], needs_gradient: bool) -> Survey:
    """Try the objective on the first batch, or on the first that gives a gradient, and set it up to match.

    It draws from the global generators, so isolate them around this.
    """
    module = objective.module
    objective.carry(objective.buffer_names)
    for leaves in batches:
        call = FirstCall(objective, leaves)
        if call.learns or not needs_gradient:
            break
    else:
        raise InputError(
            "The loss has no gradient in any trainable parameter, so nothing would train. Compute it without "
            "detach, item, argmax, NumPy or no_grad, or give the method gradient=fp.ZerothOrder()."
        )
    objective.swaps_data, objective.reentrant = call.swaps_data, call.reentrant
    objective.spelled_out |= call.looks_up or call.sightings.saw(functional.kl_div)
    all_buffers = objective.carried_names
    # A module's buffers move together, even if this batch happened to leave one as it was.
    owners = {name.rpartition(".")[0] for name in call.changed_buffers}
    moving = [name for name in all_buffers if name.rpartition(".")[0] in owners] + call.moving_parameters
    objective.carry(moving)
    objective.large_tables = _large_tables(objective, call)
    tables = _sparsely_read(objective, call)

    obstacle, traceable = _evident_obstacle(objective, call), False
    if obstacle is None:
        few = [leaf[:_TRIAL_ROWS] for leaf in leaves]
        obstacle = _stacking_obstacle(objective, few, call.random)
        # vmap refuses whatever depends on the data, so it also vouches for a trace.
        traceable = obstacle is None or (objective.autocast and _stacks_without_autocast(objective, few))
    seen_moving = set(moving)
    if not traceable or objective.recurrent:
        # Such a model may branch, so one call does not show all that can move. A recurrent one is traceable
        # only on a CPU, and what a checkpoint carries must not depend on the device.
        suspects = (
            name for name in all_buffers if name in moving or not objective.tensors[name].is_complex()
        )
        moving = [*suspects, *call.moving_parameters]
        objective.carry(moving)
    objective.opaque = not traceable
    plain = obstacle is None and not moving and not call.counts_rows
    return Survey(
        row_bytes=call.row_bytes,
        convolutions=any(isinstance(part, _ConvNd) for part in module.modules()),
        moving=moving,
        still=[name for name in moving if name not in seen_moving],
        python_state=call.python_state,
        obstacle=obstacle,
        traceable=traceable,
        paddable=plain and objective.separable and _rows_are_independent(objective, leaves),
        differentiates=call.differentiates,
        tables=tables,
        table_bytes=sum(objective.layout.sizes[table] for table in tables) * objective.layout.dtype.itemsize,
        writes_tables=any(map(call.wrote_to, tables)),
        operations=call.operations,
    )


def _entries(table: Any) -> int:
    return table.num_embeddings * table.embedding_dim


def _large_tables(objective: Objective, call: FirstCall) -> list[nn.Module]:
    """None where a sparse gradient would reach the user's code, or operations that may refuse it."""
    if objective.gradient_hooks or call.differentiates or call.reentrant or not call.direct_lookups:
        return []
    return [
        part
        for part in objective.module.modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag)
        and any(parameter.requires_grad for parameter in part.parameters())
        and _entries(part) >= _SMALLEST_SPARSE_TABLE
        and not part.scale_grad_by_freq
        and getattr(part, "mode", "") != "max"
    ]


def _sparsely_read(objective: Objective, call: FirstCall) -> list[int]:
    switched, shapes = objective.table_numbers(), objective.layout.shapes
    return [
        number
        for number, (rows, sparse) in call.lookups.items()
        if (sparse or number in switched) and shapes[number][0] >= ROWS_PER_LOOKUP * rows
    ]


def _evident_obstacle(objective: Objective, call: FirstCall) -> str | None:
    hooked = any(part._backward_hooks or part._backward_pre_hooks for part in objective.module.modules())
    large = call.row_bytes * _TRIAL_ROWS + 8 * objective.layout.size > _LARGEST_STACKABLE_BYTES
    has_lstm = any(isinstance(part, nn.LSTM) for part in objective.module.modules())
    fused = has_lstm or (objective.recurrent and objective.device.type != "cpu")
    obstacles = {
        "the model or loss changes Python state or draws from Python's generators": call.python_state,
        "its recurrent layers have kernels of their own, which cannot be stacked": fused,
        "the model has hooks on its gradients": hooked or objective.gradient_hooks or call.sightings.hooks,
        "the model or loss seeds its own random draws": call.sightings.own_seeds,
        "the model or loss has a backward pass of its own": call.own_backward,
        "the model assigns to its tensors' .data": call.swaps_data,
        "one client's step needs over 2 GB": large,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _stacking_obstacle(objective: Objective, leaves: list[Tensor], random: bool) -> str | None:
    try:
        with warnings.catch_warnings():
            # Without a batching rule vmap loops over the lanes, which is no better than sequential mode.
            warnings.filterwarnings("error", message=".*batching rule")
            lane = _second_lane(objective, leaves)
        return None if _agrees_with_a_plain_call(objective, leaves, None if random else lane) else _DISAGREES
    except Exception as error:
        return f"vmap cannot stack the model ({first_line(error)})"


def _second_lane(objective: Objective, leaves: list[Tensor]) -> list[Tensor]:
    """The loss, gradients and buffers of the second of two lanes. Faults of vmap tend to spare the first."""
    parameters, buffers, leaves = (
        [torch.stack(pair) for pair in zip(first, second, strict=True)]
        for first, second in zip(
            (*trial_tensors(objective, 0.99), leaves), (*trial_tensors(objective), leaves), strict=True
        )
    )
    function, seed = derivatives.stacked(objective), parameters[0].new_ones(2)
    results = derivatives.loss_and_gradients(function, seed, parameters, buffers, leaves)
    return [tensor[1] for tensor in (*results, *buffers)]


def _agrees_with_a_plain_call(objective: Objective, leaves: list[Tensor], lane: list[Tensor] | None) -> bool:
    """False only for a difference that neither rounding nor random draws explain."""
    if objective.coarse:
        return True
    draws = generator_state(objective.device)
    with switched_off(_dropouts(objective) if lane is None else []):
        parameters, buffers = trial_tensors(objective)
        seed, batch = parameters[0].new_ones(()), [leaf.clone() for leaf in leaves]
        plain = [*derivatives.loss_and_gradients(objective, seed, parameters, buffers, batch), *buffers]
        if generator_state(objective.device) != draws:
            return True
        lane = lane or _second_lane(objective, leaves)
    found, wanted = ([one.to(seed) for one in each] for each in (lane, plain))
    groups = slice(1), slice(1, len(parameters) + 1), slice(len(parameters) + 1, None)
    return not any(differs(found[group], wanted[group]) for group in groups)


def differs(found: Sequence[Tensor], wanted: Sequence[Tensor], least: float = 0) -> bool:
    """Whether they are further apart than rounding explains. Lengths count as `least` at least."""
    if not wanted:
        return False
    # With TF32 on a GPU, rounding flips enough ReLUs to move a deep network's gradient by a tenth.
    tolerance = 1e-6 if wanted[0].dtype == torch.float64 else 0.02 if wanted[0].is_cpu else 0.5
    return _length(map(torch.sub, found, wanted, strict=True)) > tolerance * max(_length(wanted), least)


def _length(tensors: Iterable[Tensor]) -> float:
    return math.sqrt(sum(torch.linalg.vector_norm(tensor) ** 2 for tensor in tensors))


def _dropouts(objective: Objective) -> list[nn.Module]:
    return [part for part in objective.module.modules() if part.training and isinstance(part, _DropoutNd)]


def _stacks_without_autocast(objective: Objective, leaves: list[Tensor]) -> bool:
    exact = copy.copy(objective)
    exact.autocast = False
    try:
        _second_lane(exact, leaves)
    except Exception:
        return False
    return True


@torch.no_grad()
def _rows_are_independent(objective: Objective, leaves: list[Tensor]) -> bool:
    """Whether each row's output is the same alone, and beside rows of NaN, as in the whole batch."""
    if len(leaves[0]) < 2:
        return False
    parameters, _ = trial_tensors(objective)
    # Parameters that start at zero, as adapters do, could hide a path between rows.
    objective.bind([parameter.add_(torch.randn_like(parameter), alpha=0.01) for parameter in parameters], [])
    poisoned = [leaf[:_TRIAL_ROWS].clone() for leaf in leaves]
    for leaf in poisoned:
        if leaf.is_floating_point():
            leaf[1:] = torch.nan
    batches = [leaf.clone() for leaf in leaves], [leaf[:1].clone() for leaf in leaves], poisoned
    try:
        with switched_off(_dropouts(objective)):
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
