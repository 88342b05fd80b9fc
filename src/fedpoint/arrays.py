"""Small conversions that a round makes dozens of times, so they skip PyTorch's dispatch where they can."""

from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Value = TypeVar("Value", bound=float | Tensor)

_CPU = torch.device("cpu")


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == _CPU else tensor.to(device, non_blocking=True)


def cast(value: Value, like: Tensor) -> Value:
    """A tensor in the dtype of `like`; a float as it is."""
    if isinstance(value, Tensor) and value.dtype != like.dtype:
        return value.to(like.dtype)  # type: ignore[return-value]
    return value


def lowest(dtype: torch.dtype) -> float:
    """Where a running maximum starts."""
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min
