"""A new trace beside the eager step that it is to replace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fedpoint.models.first_call import generator_state
from fedpoint.models.survey import differs

Step = Callable[[], Sequence[Tensor]]
"""Gives the loss and then the gradients."""


class _WithoutMasks(TorchDispatchMode):
    """Dropout keeps everything, since its masks depend on a tensor's layout in memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._state = device, generator_state(device)
        self.random = False
        """Whether anything else was drawn."""

    def require_untouched_generators(self) -> None:
        if generator_state(self._device) != self._state:
            raise ValueError("the model or loss sets the state of PyTorch's generator")

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs or {})
        self.require_untouched_generators()
        result, before = operation(*args, **kwargs or {}), self._state
        self._state = generator_state(self._device)
        if operation.__name__.startswith("bernoulli"):
            return result.fill_(1)
        self.random |= self._state != before
        return result


def check_trace(eager: Step, traced: Step | None, device: torch.device, coarse: bool) -> None:
    """Raise if a trace cannot stand for the eager step. If `coarse`, rounding rules out a comparison."""
    with _WithoutMasks(device) as draws:
        wanted = eager()
        draws.require_untouched_generators()
        if traced is None:
            return
        found = traced()
    if coarse or draws.random:
        return
    if differs(found[:1], wanted[:1], 1e-3) or differs(found[1:], wanted[1:], 1e-3):
        raise ValueError("its loss or gradient is not that of the eager step")
