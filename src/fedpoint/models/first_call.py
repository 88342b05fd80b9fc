"""What one plain call of an objective shows, and the refusal of what no execution mode could train."""

import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fedpoint.errors import InputError
from fedpoint.models.objective import Objective
from fedpoint.models.sightings import Sightings

_SAMPLED_ENTRIES = 1024
_SHRINKING = 0.99
_LIVE_OUTPUTS = 3
"""A layer's input and output, and one more for a shortcut around it."""
_LOOKUPS = ("EmbeddingBackward0", "EmbeddingBagBackward0")
_BROADCAST = "Using a target size"


class FirstCall:
    def __init__(self, objective: Objective, leaves: list[Tensor]) -> None:
        self.objective, self.differentiates = objective, False
        # A teacher that starts equal to the model moves only once the model has.
        parameters, buffers = trial_tensors(objective, _SHRINKING)
        frozen = {name: p for name, p in objective.tensors.items() if isinstance(p, nn.Parameter)}
        frozen = {name: p for name, p in frozen.items() if not p.requires_grad}
        samples = [_sample(parameter) for parameter in frozen.values()]
        tensors = [*(parameter.requires_grad_() for parameter in parameters), *buffers, *frozen.values()]
        homes = [tensor.detach() for tensor in tensors]
        self.sightings = Sightings()
        python, draws = _python_state(objective), generator_state(objective.device)

        self._kept: dict[int, int] = {}
        self._largest_unkept = 0
        with refusing_misfits(leaves), torch.enable_grad(), self._measuring_outputs(), self.sightings:
            nodes = _nodes(self._measured(parameters, buffers, leaves))

        self.python_state = _python_state(objective) != python or self._fills_buffers(leaves)
        self.random = generator_state(objective.device) != draws
        self.swaps_data = any(a.data_ptr() != b.data_ptr() for a, b in zip(tensors, homes, strict=True))
        self.changed_buffers = [
            name
            for name, buffer in zip(objective.carried_names, buffers, strict=True)
            if buffer._version or not torch.equal(buffer, objective.tensors[name])
        ]
        self._parameters = parameters
        still = all(map(torch.equal, samples, map(_sample, frozen.values()), strict=True))
        self.moving_parameters = [] if still else list(frozen)
        for tensor in (*parameters, *objective.tensors.values()):
            self._kept.pop(tensor.untyped_storage().data_ptr() if _is_dense(tensor) else 0, None)
        held = (
            sum(self._kept.values()),
            _LIVE_OUTPUTS * self._largest_unkept,
            sum(one.nbytes for one in leaves),
        )
        self.row_bytes = max(held) // len(leaves[0])
        self.operations = len(nodes)
        self._read_graph(nodes, parameters)

    def wrote_to(self, number: int) -> bool:
        """Whether the call changed this trainable parameter, by whatever means."""
        given = self.objective.tensors[self.objective.layout.names[number]].detach()
        return not torch.equal(self._parameters[number], given.to(self.objective.layout.dtype) * _SHRINKING)

    def _measuring_outputs(self) -> ExitStack:
        """The backward pass keeps nothing of a frozen backbone, whose activations still need room."""

        def note(part: nn.Module, inputs: Any, output: Any) -> None:
            if type(output) is Tensor and _is_dense(output) and not output.requires_grad:
                self._largest_unkept = max(self._largest_unkept, output.nbytes)

        hooks = ExitStack()
        for part in self.objective.module.modules():
            if not part._modules:
                hooks.enter_context(part.register_forward_hook(note))
        return hooks

    def _measured(self, parameters: list[Tensor], buffers: list[Tensor], leaves: list[Tensor]) -> Tensor:
        def keep(tensor: Tensor) -> Tensor:
            if _is_dense(tensor):
                self._kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def use(tensor: Tensor) -> Tensor:
            self.differentiates = True
            return tensor

        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, use):
                return self.objective(parameters, buffers, [leaf.clone() for leaf in leaves])
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):  # The transforms of torch.func refuse them.
                raise
            return self.objective(parameters, buffers, [leaf.clone() for leaf in leaves])

    def _fills_buffers(self, leaves: list[Tensor]) -> bool:
        """Whether calls add buffers to the module. Clients may share a cache, but not a statistic."""
        objective = self.objective
        added = {n: b.clone() for n, b in objective.module.named_buffers() if n not in objective.tensors}
        if added:
            parameters, buffers = trial_tensors(objective)
            others = [leaf * 0.5 if leaf.is_floating_point() else leaf.clone() for leaf in leaves[:1]]
            with torch.enable_grad():
                objective([p.requires_grad_() for p in parameters], buffers, [*others, *leaves[1:]])
        for name, before in added.items():
            if not torch.equal(objective.module.get_buffer(name), before):
                raise InputError(
                    f"The model's buffer {name} starts as None and changes in training, so clients cannot "
                    "each have their own. Register it with its final shape, or call the model once first."
                )
        return bool(added)

    def _read_graph(self, nodes: set[Any], parameters: list[Tensor]) -> None:
        reached = {id(node.variable): node.variable for node in nodes if _kind(node) == "AccumulateGrad"}
        own = reached.keys() & map(id, parameters)
        self.reentrant = any(_kind(node) == "CheckpointFunctionBackward" for node in nodes)
        self.learns = bool(own) or self.reentrant
        self.own_backward = any(isinstance(node, BackwardCFunction) for node in nodes)
        lookups = [node for node in nodes if _kind(node) == "EmbeddingBackward0"]
        self.looks_up = bool(lookups)
        self.counts_rows = any(node._saved_scale_grad_by_freq for node in lookups)
        sources = (node.next_functions[0][0] for node in nodes if _kind(node) in _LOOKUPS)
        self.direct_lookups = all(_kind(source) == "AccumulateGrad" for source in sources)
        """Whether every table that is looked up is a parameter itself, and not computed from one."""
        # Reading what the nodes have saved looks like a backward pass.
        self.differentiates, self.lookups = self.differentiates, _lookups_alone(nodes, parameters)
        for key in reached.keys() - own:
            self._refuse_if_it_outlives_the_call(reached[key])

    def _refuse_if_it_outlives_the_call(self, leaf: Tensor) -> None:
        for name, tensor in self.objective.tensors.items():
            if tensor is leaf:
                raise InputError(
                    f"The model also reaches {name} by another way, such as a plain list, which would not "
                    "train. Read it from its module in forward, or keep it in an nn.ParameterList."
                )
        if isinstance(leaf, nn.Parameter) or any(one.value is leaf for one in self.objective.watch.found):
            raise InputError(
                f"The loss depends on a trainable tensor of shape {list(leaf.shape)} outside the copy of the "
                "model that is trained. To use the model's weights, pass objective=lambda model, batch: ... "
                "and read them from that argument (in a hook, from its module). Any other tensor must be "
                "a parameter of the model to train, or have requires_grad_(False) to stay fixed."
            )


class Lookups(NamedTuple):
    rows: int = 0
    sparse: bool = True
    """Whether they all ask for sparse gradients."""


def _lookups_alone(nodes: set[Any], parameters: list[Tensor]) -> dict[int, Lookups]:
    """By number, the parameters that are looked up and put to no other use."""
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    users: defaultdict[int, list[Any]] = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            if _kind(source) == "AccumulateGrad" and id(source.variable) in numbers:
                users[numbers[id(source.variable)]].append(node)
    return {
        number: Lookups(sum(one._saved_indices.numel() for one in own), all(one._saved_sparse for one in own))
        for number, own in sorted(users.items())
        if all(
            _kind(one) in _LOOKUPS and one.next_functions[0][0].variable is parameters[number] for one in own
        )
    }


def attributes(objective: Objective) -> Any:
    """A value that changes with the module's Python attributes, and with all else that its code refers to."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, list | dict | set):
            return len(value)
        return value if isinstance(value, int | float | str | None) else None

    own = [{key: summary(value) for key, value in vars(part).items()} for part in objective.module.modules()]
    return own, objective.surroundings()


def _python_state(objective: Objective) -> Any:
    _, words, position, *_ = np.random.get_state()
    return attributes(objective), random.getstate(), np.asarray(words).tobytes(), position


def trial_tensors(objective: Objective, scale: float = 1.0) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters and buffers that a trial call is free to change."""
    layout = objective.layout
    parameters = [objective.tensors[name].detach().to(layout.dtype) * scale for name in layout.names]
    return parameters, [objective.tensors[name].clone() for name in objective.carried_names]


def generator_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return b"".join(state.numpy().tobytes() for state in states)


def _is_dense(tensor: Tensor) -> bool:
    """Forward derivatives keep zeros that have no memory."""
    return tensor.layout == torch.strided and not tensor._is_zerotensor()


def _sample(tensor: Tensor) -> Tensor:
    """Some of the entries, since a write through `.data` leaves no other sign."""
    return tensor.flatten()[:: tensor.numel() // _SAMPLED_ENTRIES + 1].clone()


def _kind(node: Any) -> str:
    return type(node).__name__


def _nodes(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.view(()).grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return seen


@contextmanager
def refusing_misfits(leaves: Sequence[Tensor], label: str = "") -> Iterator[None]:
    """Turn the errors of a call on these leaves into a refusal, which starts with `label`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _BROADCAST)
            yield
    except InputError as error:
        raise InputError(f"{label}{error}") from error.__cause__
    except (RuntimeError, TypeError, ValueError, IndexError, UserWarning) as error:
        shapes = ", ".join(f"{leaf.dtype} {list(leaf.shape)}".removeprefix("torch.") for leaf in leaves)
        if str(error).startswith(_BROADCAST):
            remedy = "Reshape the targets like the outputs, or the loss compares every row with every other."
        elif "dtype" in str(error) and not leaves[0].is_floating_point():
            remedy = "Integer data is kept as it is, so convert measurements with .float()."
        else:
            remedy = "Check that they fit the data."
        raise InputError(
            f"{label}The model and loss fail on a batch of {shapes}: {first_line(error)}. {remedy}"
        ) from error


def first_line(error: object) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0].rstrip(".")[:200]
