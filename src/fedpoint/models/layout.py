"""Where a module's tensors sit in flat vectors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fedpoint.errors import InputError

BUFFER_KINDS = ("buffers", "counters")


class Layout:
    """Named tensors laid end to end, in an order that is fixed at construction."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.names = list(tensors)
        self.shapes = [tensor.shape for tensor in tensors.values()]
        self.dtypes = [tensor.dtype for tensor in tensors.values()]
        self.sizes = [tensor.numel() for tensor in tensors.values()]
        self.size, self.dtype = sum(self.sizes), dtype

    def flatten(self, tensors: Sequence[Tensor], *leading: int) -> Tensor:
        """`[*leading, size]` from the tensors, which have those leading axes too."""
        pieces = zip(tensors, self.sizes, strict=True)
        return torch.cat(
            [tensor.detach().reshape(*leading, size).to(self.dtype) for tensor, size in pieces], -1
        )

    def new_rows(self, count: int, device: torch.device) -> Tensor:
        """Room for `[count, size]`. Long rows start on cache lines, which lets kernels load whole vectors."""
        stride = self.size if self.size < 4096 else -(-self.size // 32) * 32
        return torch.empty(count, stride, dtype=self.dtype, device=device)[:, : self.size]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each tensor as a view of `flat[..., size]`, with its leading axes."""
        leading = flat.shape[:-1]
        pieces = flat.split_with_sizes(self.sizes, -1)
        return [piece.view(leading + shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def read(self, module: nn.Module) -> Tensor:
        tensors = named_tensors(module)
        return self.flatten([tensors[name] for name in self.names])

    @torch.no_grad()
    def write(self, module: nn.Module, flat: Tensor) -> None:
        tensors = named_tensors(module)
        for name, view in zip(self.names, self.views(flat), strict=True):
            tensors[name].copy_(view)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, tied ones once."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def trainable_layout(module: nn.Module) -> Layout:
    """The parameters that train, in float32 at least, so that small steps and long sums are not lost."""
    trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if not trainable:
        raise InputError(
            "The model has no trainable parameters. Set requires_grad on those that should train."
        )
    if any(parameter.is_complex() for parameter in trainable.values()):
        raise InputError("Complex parameters are not supported. Store them with torch.view_as_real.")
    double = any(parameter.dtype == torch.float64 for parameter in trainable.values())
    return Layout(trainable, torch.float64 if double else torch.float32)


def buffer_layouts(buffers: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Layout]:
    """Floating-point "buffers", which are averaged, and other "counters", which take the maximum."""
    floats = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
    integers = {name: buffer for name, buffer in buffers.items() if name not in floats}
    layouts = {"buffers": Layout(floats, dtype), "counters": Layout(integers, torch.int64)}
    return {kind: layout for kind, layout in layouts.items() if layout.names}


def require_real(buffers: Mapping[str, Tensor]) -> None:
    """For buffers that have to travel."""
    for name, buffer in buffers.items():
        if buffer.is_complex():
            raise InputError(
                f"The model's {name} is complex, and differs between clients or trials. Store it with "
                "torch.view_as_real."
            )


def buffer_change(new: Tensor, old: Tensor) -> Tensor:
    """`new - old` in float64: exactly 0 where nothing changed, and from 0 where `old` is infinite."""
    return torch.where(new == old, 0, new.double() - _finite(old))


def changed_buffers(old: Tensor, change: Tensor) -> Tensor:
    return torch.where(change == 0, old, (_finite(old) + change).to(old.dtype))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
