"""What a model and its loss do in a call that neither their tensors nor the graph of the result show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_UNLIKELY_SEED = 0x5EED_F0E5_7A11


class Sightings(TorchFunctionMode):
    """It seeds PyTorch's generator, so as to notice code that does so again."""

    def __init__(self) -> None:
        super().__init__()
        torch.default_generator.manual_seed(_UNLIKELY_SEED)
        self._functions: set[Callable[..., Any]] = set()
        self.own_seeds = False
        """Whether something was drawn from a generator or a seed that the code chose."""

    def saw(self, function: Callable[..., Any]) -> bool:
        return function in self._functions

    @property
    def hooks(self) -> bool:
        return self.saw(Tensor.register_hook)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():  # It could not compile a look at the generator.
            self._functions.add(function)
            own_generator = kwargs.get("generator") not in (None, torch.default_generator)
            self.own_seeds |= own_generator or torch.default_generator.initial_seed() != _UNLIKELY_SEED
        return function(*args, **kwargs)
