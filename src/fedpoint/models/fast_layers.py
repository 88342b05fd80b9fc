"""Faster forms of common layers, put in place while a model is traced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FastLayers(TorchFunctionMode):
    """Convolutions keep their channels last in memory, which is how both CPU and GPU kernels work."""

    def __init__(self, stacked: bool) -> None:
        super().__init__()
        self.stacked, self.rearranged = stacked, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.conv2d and args and args[0].ndim == 4 and not self.stacked:
            self.rearranged = True
            return function(_channels_last(args[0]), *args[1:], **kwargs)
        if function is Tensor.view and self.rearranged and args[1:] and not isinstance(args[1], torch.dtype):
            # The model's own views count on the layout that it would have had.
            return args[0].reshape(*args[1:], **kwargs)
        return function(*args, **kwargs)


def _channels_last(x: Tensor) -> Tensor:
    # With one channel `contiguous` would change nothing, and the kernel would not see the wish.
    return x.to(memory_format=torch.channels_last)
