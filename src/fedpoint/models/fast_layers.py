"""Faster forms of common layers, put in place while a model is traced."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpoint.models import lookups

Replacements = Mapping[Any, Callable[..., Tensor | None]]
"""Functions to use in place of PyTorch's. Each returns None for a case that it leaves alone."""

THIN_ROWS = 16
_LARGE_WEIGHT = 2**17
_NARROW = 16
_VIEWS_OR_COPIES = {
    Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel,
    Tensor.contiguous, torch.reshape, torch.flatten, torch.ravel,
}  # fmt: skip
"""Whether these share their argument's memory depends on its layout."""
_READ_INTO_PYTHON = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
"""A trace would keep such values, and a write through `.data` could change them unnoticed."""
_BY_STRIDES = {Tensor.as_strided, Tensor.as_strided_, torch.as_strided}


def _conv2d_channels_last(input: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
    if input.ndim != 4:
        return None
    if input.is_cpu and 4 * input.numel() < weight.numel():  # Rearranging the weight would cost more.
        return torch.conv2d(input.contiguous(), weight, *arguments, **options)
    # With one channel `contiguous` would change nothing, and the kernel would not see the wish.
    return torch.conv2d(input.to(memory_format=torch.channels_last), weight, *arguments, **options)


def is_thin(rows: int, weight: Tensor) -> bool:
    """Whether a product of so few rows with this weight, or stack of them, is bound by reading the weight."""
    return rows <= THIN_ROWS and weight.dtype == torch.float32 and weight.shape[-2:].numel() >= _LARGE_WEIGHT


CHANNELS_LAST: Replacements = {torch.conv2d: _conv2d_channels_last}
"""Both CPU and GPU kernels work on images with the channels last, and otherwise convert each time."""


ONE_LANE: Replacements = {**CHANNELS_LAST, functional.embedding: lookups.embedding}


class _NarrowProduct(torch.autograd.Function):
    """`weight @ input.T`. Autograd would transpose the input's gradient too, which slows all that follows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, input: Tensor) -> Tensor:
        return weight.mm(input.T)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs)
        context.save_for_forward(*inputs)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, Tensor]:
        weight, input = context.saved_tensors
        return slopes.mm(input), slopes.T.mm(weight)

    @staticmethod
    def jvp(context: Any, weight_change: Tensor, input_change: Tensor) -> Tensor:
        weight, input = context.saved_tensors
        return weight_change.mm(input.T) + weight.mm(input_change.T)


def _is_tracked(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor).requires_grad


def _narrow_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if input.ndim != 2 or weight.ndim != 2 or not weight.shape[0] < min(_NARROW, input.shape[0]):
        return None
    if torch.is_autocast_enabled("cpu") or (bias is not None and bias.ndim != 1):
        return None
    own_backward = _is_tracked(input) and _is_tracked(weight) and not weight.is_complex()
    output = _NarrowProduct.apply(weight, input) if own_backward else weight.mm(input.T)
    return (output if bias is None else output + bias[:, None]).T


NARROW_OUTPUTS: Replacements = {functional.linear: _narrow_linear}
"""CPU kernels vectorize along the last axis. Where a few outputs would not fill it, the rows go there."""


def _version(tensor: Tensor) -> int:
    return torch.func.debug_unwrap(tensor)._version


class FastLayers(TorchFunctionMode):
    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self.replacements, self.rearranged = replacements, False
        self._watched: list[tuple[Tensor, int]] = []
        self._read_by_strides = False

    @property
    def layout_mattered(self) -> bool:
        """Whether the model read memory by its layout, or wrote to what may be a copy in place of a view."""
        return self._read_by_strides or any(_version(tensor) != version for tensor, version in self._watched)

    def _watch(self, *tensors: Tensor) -> None:
        self._watched += [(tensor, _version(tensor)) for tensor in tensors]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _READ_INTO_PYTHON:
            raise ValueError("the model or loss reads a tensor's values into Python")
        if (
            function in self.replacements
            and (result := self.replacements[function](*args, **kwargs)) is not None
        ):
            self.rearranged |= function is not functional.embedding
            return result
        if not self.rearranged:
            return function(*args, **kwargs)
        self._read_by_strides |= function in _BY_STRIDES
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            if not (args and isinstance(args[0], Tensor)):
                raise
            # A view counts on the layout that the tensor would have had, and so do normalizations under vmap.
            self._watch(copy := args[0].clone(memory_format=torch.contiguous_format))
            result = function(copy, *args[1:], **kwargs)
        if function in _VIEWS_OR_COPIES or (function is Tensor.to and "memory_format" in kwargs):
            self._watch(args[0] if args else kwargs["input"], result)
        return result
