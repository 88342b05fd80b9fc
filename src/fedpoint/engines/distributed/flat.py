"""A user's live module as the flat vectors that methods work on."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedpoint.arrays import addable
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.models.layout import (
    Layout,
    buffer_change,
    buffer_layouts,
    changed_buffers,
    require_real,
    trainable_layout,
)

_GPU_ALIGNMENT = 16


class FlatParameters:
    """The `[1, P]` vector `y` of the parameters that train, in float32 at least.

    Where it can, a parameter lives in `y`'s memory, so that a step copies no weights. The others are
    "loose": they are copied in by `read` and out by `write`.
    """

    def __init__(self, model: nn.Module, chosen: Collection[Tensor]) -> None:
        identities, dtype = set(map(id, chosen)), trainable_layout(model).dtype
        named = {n: p for n, p in model.named_parameters() if p.requires_grad and id(p) in identities}
        if len(devices := {str(parameter.device) for parameter in named.values()}) != 1:
            raise InputError(
                f"The parameters to train must be on one device, not on {sorted(devices)}."
                if named
                else "None of the given parameters trains. Set requires_grad on those that should."
            )
        self.layout, self.parameters = Layout(named, dtype), list(named.values())
        self.y = self.layout.flatten(self.parameters)[None]
        self._gradient = torch.empty_like(self.y)
        self._views, self._gradient_views = (self.layout.views(one[0]) for one in (self.y, self._gradient))
        # cuDNN wants a recurrent layer's weights in a block of its own.
        recurrent = [part for part in model.modules() if isinstance(part, nn.RNNBase) and self.y.is_cuda]
        bound = {id(parameter) for part in recurrent for parameter in part.parameters()}
        for parameter, view in zip(self.parameters, self._views, strict=True):
            aligned = view.is_cpu or view.data_ptr() % _GPU_ALIGNMENT == 0
            if (
                aligned
                and parameter.dtype == dtype
                and parameter.is_contiguous()
                and id(parameter) not in bound
            ):
                # A storage of its own over the same memory: savers then see no tied weights.
                parameter.data = torch.from_dlpack(view)
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._loose: list[Tensor] = []
        self._loose_views: list[Tensor] = []
        self._always_dense = True

    def read(self) -> None:
        """Take in whatever the user has done to the parameters."""
        addresses = list(map(Tensor.data_ptr, self.parameters))
        if addresses != self._addresses:
            pairs = zip(self.parameters, self._views, strict=True)
            loose = [(p, view) for p, view in pairs if p.data_ptr() != view.data_ptr()]
            self._loose, self._loose_views = [p for p, _ in loose], [view for _, view in loose]
            self._addresses, self._versions = addresses, [-1] * len(loose)
        if self._loose:
            self._read_loose()

    def _read_loose(self) -> None:
        exact, views = [], []
        for parameter, view, version in zip(self._loose, self._loose_views, self._versions, strict=True):
            if parameter.dtype == view.dtype:
                exact.append(parameter)
                views.append(view)
            elif parameter._version != version:  # Keep the master's extra digits wherever they still fit.
                rounded = parameter.to(view.device)
                view.copy_(view.where(view.to(rounded.dtype) == rounded, rounded))
        if exact:
            torch._foreach_copy_(views, exact)

    def write(self) -> None:
        torch.autograd.graph.increment_version(self.parameters)
        if self._loose:
            torch._foreach_copy_(self._loose, self._loose_views)
            self._versions = [parameter._version for parameter in self._loose]

    def move_to(self, point: Tensor) -> None:
        self.read()
        self.y.copy_(point)
        self.write()

    def spare_copy(self) -> Tensor:
        """A copy of `y` that lasts until the next gradient."""
        return self._gradient.copy_(self.y)

    def gradient(self, pieces: Sequence[Tensor | None]) -> Tensor:
        """The pieces as one vector that lasts until the next call. An unused parameter counts as zero."""
        if self._always_dense:
            try:  # A look at each piece takes half as long as a small model's copy.
                torch._foreach_copy_(self._gradient_views, pieces)  # type: ignore[arg-type]
                return self._gradient
            except TypeError, RuntimeError:  # A piece is missing or sparse. A real fault recurs below.
                self._always_dense = False
        views, dense = [], []
        for view, piece in zip(self._gradient_views, pieces, strict=True):
            if piece is None:
                view.zero_()
            elif piece.is_sparse:
                view.zero_().add_(addable(piece).to(view.dtype))
            else:
                views.append(view)
                dense.append(piece)
        if dense:
            torch._foreach_copy_(views, dense)
        return self._gradient


class Buffers:
    """A module's persistent buffers, and their values at the last synchronization. Only moved ones travel."""

    def __init__(self, model: nn.Module, y: Tensor) -> None:
        self._model, self._dtype, self._device = model, y.dtype, y.device
        self.names = list(persistent_buffers(model))
        self.agreed = self.copy()

    def _live(self) -> State:
        return {name: self._model.get_buffer(name) for name in self.names}

    def copy(self) -> State:
        return {name: buffer.detach().clone() for name, buffer in self._live().items()}

    def put(self, values: State) -> None:
        for name, value in values.items():
            self._model.get_buffer(name).copy_(value)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For extra passes through the model, which must not count in its running statistics."""
        before = self.copy()
        try:
            yield
        finally:
            self.put(before)

    def named(self, numbers: Sequence[int]) -> list[str]:
        return [self.names[number] for number in numbers]

    def moved(self) -> list[int]:
        """The numbers of those that differ from their agreed values."""
        live = self._live()
        for name, buffer in live.items():
            if buffer.shape != self.agreed[name].shape:
                raise InputError(
                    f"The buffer {name} changed its shape, so ranks cannot average it. Call the model once "
                    "before making the optimizer, or register a cache with persistent=False."
                )
        return [number for number, name in enumerate(live) if not _same(live[name], self.agreed[name])]

    def _flat(self, tensors: State, names: Sequence[str]) -> dict[str, tuple[Layout, Tensor]]:
        if not names:
            return {}
        require_real(moving := {name: self.agreed[name] for name in names})
        layouts = buffer_layouts(moving, self._dtype)
        return {
            kind: (layout, layout.flatten([tensors[name].to(self._device) for name in layout.names], 1))
            for kind, layout in layouts.items()
        }

    def reply(self, names: Sequence[str]) -> State:
        """The change of the floating-point "buffers", and the "counters"."""
        reply = {kind: flat for kind, (_, flat) in self._flat(self._live(), names).items()}
        if "buffers" in reply:
            reply["buffers"] = buffer_change(reply["buffers"], self._flat(self.agreed, names)["buffers"][1])
        return reply

    def settle(self, names: Sequence[str], mean: State) -> None:
        """Adopt the ranks' mean reply, or with an empty one go back to the last agreed values."""
        for kind, (layout, old) in self._flat(self.agreed, names).items():
            if kind in mean:
                new = changed_buffers(old, mean[kind]) if kind == "buffers" else mean[kind]
                for name, view in zip(layout.names, layout.views(new[0]), strict=True):
                    self.agreed[name] = view.to(self.agreed[name], copy=True)
        self.put({name: self.agreed[name] for name in names})


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | first.isnan() & second.isnan()).all())


def persistent_buffers(model: nn.Module) -> State:
    """The others are caches, which may well differ between ranks and change their shape."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}
