"""Faster forms of common layers, put in place while a model is traced."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Replacements = Mapping[Any, Callable[..., Tensor | None]]
"""Functions to use in place of PyTorch's. Each returns None for a case that it leaves alone."""


def _conv2d_channels_last(input: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
    if input.ndim != 4:
        return None
    # With one channel `contiguous` would change nothing, and the kernel would not see the wish.
    return torch.conv2d(input.to(memory_format=torch.channels_last), *arguments, **options)


CHANNELS_LAST: Replacements = {torch.conv2d: _conv2d_channels_last}
"""Both CPU and GPU kernels work on images with the channels last, and otherwise convert each time."""


def _version(tensor: Tensor) -> int:
    return torch.func.debug_unwrap(tensor)._version


class FastLayers(TorchFunctionMode):
    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self.replacements, self.rearranged = replacements, False
        self._copies: list[tuple[Tensor, int]] = []

    @property
    def lost_a_write(self) -> bool:
        """Whether a view that had to become a copy, or its source, was then changed in place."""
        return any(_version(tensor) != version for tensor, version in self._copies)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            function in self.replacements
            and (result := self.replacements[function](*args, **kwargs)) is not None
        ):
            self.rearranged = True
            return result
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            # The model's own views count on the layout that its tensors would have had.
            if function is Tensor.view and self.rearranged:
                copy = args[0].reshape(*args[1:], **kwargs)
                self._copies += [(tensor, _version(tensor)) for tensor in (args[0], copy)]
                return copy
            raise
