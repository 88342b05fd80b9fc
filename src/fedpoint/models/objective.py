"""A module and its loss as a function of explicit parameters, buffers and a batch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedpoint.data import trees
from fedpoint.errors import InputError
from fedpoint.models import losses
from fedpoint.models.convex import ConvexModel
from fedpoint.models.copying import copy_module
from fedpoint.models.layout import Layout, buffer_layouts, named_tensors, trainable_layout
from fedpoint.models.losses import Loss
from fedpoint.models.references import Watch, is_library
from fedpoint.models.stackable import needs_spelling_out

Slots = list[tuple[dict[str, Any], str]]
"""Every place where a module keeps one tensor."""


class Objective:
    """Works on a private copy of the module, into which each call puts its own tensors.

    Frozen parameters and constant buffers stay in that copy, shared by all clients.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        objective: Callable[[nn.Module, Any], Tensor] | None,
        structure: trees.Structure,
        device: torch.device,
        autocast: bool,
    ) -> None:
        if objective is None and not (isinstance(structure, tuple) and len(structure) == 2):
            raise InputError(
                f"A batch holds {', '.join(trees.leaf_names(structure))}, not a pair (x, y). Give each "
                "client such a pair, or pass objective=lambda model, batch: ... to say how it gives a loss."
            )
        self.module = copy_module(model).to(device)
        self.structure, self.device, self.autocast = structure, device, autocast
        self.custom, self._plain_pair = objective, structure == trees.PAIR
        self.convex = self.module if isinstance(self.module, ConvexModel) and objective is None else None
        # A user's own loss is not copied unless it must move, so that it can be retuned between rounds.
        if isinstance(loss, nn.Module) and (
            is_library(type(loss).__module__)
            or any(one.device != device for one in named_tensors(loss).values())
        ):
            loss = copy_module(loss).to(device)
        self.given_loss = self.convex.loss if self.convex and loss is None else loss
        self.entry_loss = losses.unreduced(self.given_loss)
        self.plain_labels = False
        """Whether the loss is the plain cross-entropy of one checked label per row."""
        self.eager = False
        """Whether the calls are neither stacked nor traced for now, so that a fused loss is fastest."""
        self._takes_labels = losses.is_cross_entropy(self.given_loss)
        # What the survey finds out.
        self.opaque = self.reentrant = self.swaps_data = False
        self.large_tables: Sequence[nn.Module] = ()
        """The embeddings whose gradients are best kept as the few rows that a batch looks up."""

        # A model in training mode keeps its parts' modes, so that a backbone can be held in eval mode.
        parts = list(self.module.modules())
        self._held = [part for part in parts if self.module.training and not part.training]
        self.own_modes = any(type(part).train is not nn.Module.train for part in parts)
        """Whether more than the `training` flags tells the modes apart."""
        if self.own_modes or not self.module.training:
            self._train()
        for part in parts:
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False
        self._training = [part for part in parts if part.training]
        self._batch_norms = [part for part in self._training if isinstance(part, _BatchNorm)]
        self.recurrent = any(isinstance(part, nn.RNNBase) for part in parts)

        self.spelled_out = any(map(needs_spelling_out, parts))

        self.layout = trainable_layout(self.module)
        self.tensors = named_tensors(self.module)
        self.buffer_names = [name for name, one in self.module.named_buffers() if one.layout == torch.strided]
        self._slots = _find_slots(parts, self.tensors)
        self._parameter_slots = [self._slots[name] for name in self.layout.names]
        hooks = (self.tensors[name]._backward_hooks or {} for name in self.layout.names)
        self.gradient_hooks = [(index, hook) for index, own in enumerate(hooks) for hook in own.values()]
        self.carried: dict[str, Layout] = {}
        self.carry([])
        self.watch = Watch([self.module, loss, objective], self.module)

    def surroundings(self) -> Hashable:
        """A value that changes with anything that the user's code refers to, such as a loss's weight."""
        return self.watch.changes()

    def _train(self) -> None:
        self.module.train()
        for part in self._held:
            part.training = False

    def carry(self, names: Sequence[str]) -> None:
        """Make these tensors, beside the trainable ones, arguments that each lane has its own copy of."""
        self._install([self._slots[name] for name in self.tensors], list(self.tensors.values()), None)
        self.carried = buffer_layouts({name: self.tensors[name] for name in names}, self.layout.dtype)
        self.carried_names = [name for layout in self.carried.values() for name in layout.names]
        self._buffer_slots = [self._slots[name] for name in self.carried_names]
        self._buffer_dtypes = [self.tensors[name].dtype for name in self.carried_names]

    def holds(self, name: str) -> bool:
        """Whether the module still has this tensor of its own, and has not put another in its place."""
        return all(owner[key] is self.tensors[name] for owner, key in self._slots[name])

    def bind(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._install(self._parameter_slots, parameters, self.layout.dtypes)
        if self._buffer_slots:
            self._install(self._buffer_slots, buffers, self._buffer_dtypes)

    @staticmethod
    def _install(
        slots: Sequence[Slots], tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype] | None
    ) -> None:
        for index, (places, tensor) in enumerate(zip(slots, tensors, strict=True)):
            if dtypes is not None and tensor.dtype != dtypes[index]:
                tensor = tensor.to(dtypes[index])
            for owner, key in places:
                owner[key] = tensor

    def precision(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
            if self.autocast
            else nullcontext()
        )

    @property
    def coarse(self) -> bool:
        """Whether it rounds so much that two ways of computing it cannot be compared."""
        return self.autocast or min(dtype.itemsize for dtype in self.layout.dtypes) < 4

    def table_numbers(self) -> list[int]:
        """The places of the large tables among the trainable parameters."""
        owners = {id(table._parameters) for table in self.large_tables}
        return [
            number
            for number, slots in enumerate(self._parameter_slots)
            if any(id(owner) in owners and key == "weight" for owner, key in slots)
        ]

    def batch(self, leaves: Sequence[Tensor]) -> Any:
        return trees.rebuild(self.structure, iter(leaves))

    def __call__(
        self,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        leaves: Sequence[Tensor],
        row_weights: Tensor | None = None,
    ) -> Tensor:
        """The training loss on one batch. The buffers are updated in place.

        `row_weights` replace the mean over rows, where the loss is `separable`.
        """
        self.bind(parameters, buffers)
        # `tensor.data = ...` would leave the caller's memory as it was.
        homes = [(one, one.data) for one in (*parameters, *buffers)] if self.swaps_data else ()
        # A single row has no statistics of its own, so BatchNorm falls back on its running ones.
        lone = self._batch_norms if self._batch_norms and len(leaves[0]) == 1 else ()
        if lone or self.autocast:
            with self.precision(), switched_off(lone):
                value = self.value(leaves, row_weights)
        else:
            value = self.value(leaves, row_weights)
        for tensor, home in homes:
            if tensor.data_ptr() != home.data_ptr():
                tensor.data = home.copy_(tensor.data)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(f"The loss must be a tensor with one number, the batch's mean, not {found}.")
        if self.convex is not None:
            value = value + self.convex.l2 / 2 * sum(p.square().sum() for p in parameters)
        for ((owner, key), *_), buffer in zip(self._buffer_slots, buffers, strict=True) if buffers else ():
            if owner[key] is not buffer:
                buffer.copy_(owner[key].detach())
        value = value.reshape(()) if value.ndim else value
        return value if value.dtype == self.layout.dtype else value.to(self.layout.dtype)

    def value(self, leaves: Sequence[Tensor], row_weights: Tensor | None = None) -> Tensor:
        """What the user's functions give for a batch, with the tensors that are bound."""
        try:
            if self.custom is not None:
                return self.custom(self.module, self.batch(leaves))
            x, target = leaves if self._plain_pair else self.batch(leaves)
            return self.loss(self.module(x), target, row_weights)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "A batch has a single row, and BatchNorm has no running statistics to fall back on. "
                "Use track_running_stats=True, or LayerNorm or GroupNorm."
            ) from error

    @property
    def separable(self) -> bool:
        """Whether the loss is known to be a mean over rows."""
        return self.plain_labels or self.entry_loss is not None

    def loss(self, output: Tensor, target: Tensor, row_weights: Tensor | None = None) -> Tensor:
        if self.plain_labels and (self.opaque or self.eager) and row_weights is None:
            return losses.cross_entropy(output, target)
        if self.plain_labels:
            likelihoods = losses.log_likelihoods(output, target)
            if row_weights is None:
                return -likelihoods.mean()
            return (likelihoods.flatten() * -row_weights).sum()  # Here the sign needs no backward step.
        if self._takes_labels and not target.is_floating_point():
            target = target.long()
        elif self.entry_loss is not None and not target.is_floating_point():
            target = target.to(self.layout.dtype)
        if row_weights is not None and self.entry_loss is not None:
            return (self.entry_loss(output, target).reshape(len(target), -1).mean(1) * row_weights).sum()
        return (self.given_loss or losses.cross_entropy)(output, target)

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode. A model's own `train` may work on its weights, so bind those first."""
        return self._evaluating_by_its_own_rule() if self.own_modes else switched_off(self._training)

    @contextmanager
    def _evaluating_by_its_own_rule(self) -> Iterator[None]:
        self.module.eval()
        try:
            yield
        finally:
            self._train()


@contextmanager
def switched_off(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Put parts that are in training mode into eval mode for a while."""
    for part in parts:
        vars(part)["training"] = False
    try:
        yield
    finally:
        for part in parts:
            vars(part)["training"] = True


def _find_slots(parts: Sequence[nn.Module], tensors: dict[str, Tensor]) -> dict[str, Slots]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    slots: dict[str, Slots] = {name: [] for name in tensors}
    for part in parts:
        for owner in (part._parameters, part._buffers):
            for key, tensor in owner.items():
                if tensor is not None:
                    slots[names[id(tensor)]].append((owner, key))
    return slots
