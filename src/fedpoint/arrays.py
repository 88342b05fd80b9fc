"""Conversions and allocations that a round makes dozens of times, in NumPy where that is quicker."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CPU = torch.device("cpu")
_HOST_FLOATS = (torch.float64, torch.float32)
NUMPY_TYPES = (*_HOST_FLOATS, torch.int64)
_FEW_ENTRIES = 2**16
_FEW_TAKEN = 2**18
_WORTH_HUGE_PAGES = 2**22
"""Bytes. Smaller blocks mostly come from memory that the process has used before."""
_CACHE_LINE = 64


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == _CPU else tensor.to(device, non_blocking=True)


def is_small(tensor: Tensor) -> bool:
    """Whether NumPy can work on this tensor's memory, and is done before PyTorch would have started."""
    return (
        tensor.dtype in _HOST_FLOATS
        and tensor.is_cpu
        and tensor.numel() <= _FEW_ENTRIES
        and not tensor.requires_grad
    )


def take_rows(table: Tensor, rows: NDArray[np.int64] | Tensor) -> Tensor:
    """A copy of `table[rows]`. NumPy starts in half the time, but has only one thread."""
    readable = table.is_cpu and table.dtype in NUMPY_TYPES and not table.requires_grad
    if readable and table.is_contiguous() and math.prod(rows.shape) * table.stride(0) < _FEW_TAKEN:
        return torch.from_numpy(table.numpy().take(rows.numpy() if isinstance(rows, Tensor) else rows, 0))
    index = rows if isinstance(rows, Tensor) else on_device(rows, table.device)
    if index.ndim == 1:
        return table.index_select(0, index)
    return table.index_select(0, index.flatten()).view(index.shape + table.shape[1:])


def fresh(like: Tensor, *shape: int) -> Tensor:
    """Contiguous memory for a result. NumPy asks for huge pages, which are four times as quick to fill."""
    size = math.prod(shape) * like.element_size()
    if size < _WORTH_HUGE_PAGES or not like.is_cpu:
        return like.new_empty(shape)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _CACHE_LINE :][:size]).view(like.dtype).view(shape)


def fresh_like(tensor: Tensor) -> Tensor:
    return fresh(tensor, *tensor.shape)


def fresh_copy(tensor: Tensor) -> Tensor:
    if tensor.nbytes < _WORTH_HUGE_PAGES:
        return tensor.clone(memory_format=torch.contiguous_format)
    return fresh_like(tensor).copy_(tensor)


def addable(gradient: Tensor) -> Tensor:
    """Only whole rows stay sparse. For single entries, `add_` on a CPU counts a view's offset twice."""
    return gradient.to_dense() if gradient.is_sparse and not gradient.dense_dim() else gradient


def keep_freed_memory() -> None:
    """Without this, each step may give its memory back to the system, and fault it in again.

    glibc keeps up to twice the largest block of at most 32 MB that was ever freed, so free one, untouched.
    """
    np.empty(2**25 - 2**16, np.uint8)


def on_host(tensor: Tensor) -> NDArray[Any]:
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN for itself, and on a CPU it is as quick as memory."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    pair = [one.detach().contiguous().view(-1).view(torch.uint8) for one in (first, second)]
    if not first.is_cpu:
        return torch.equal(*pair)
    word = f"u{math.gcd(first.nbytes, 8)}"
    return np.array_equal(pair[0].numpy().view(word), pair[1].numpy().view(word))


def cast[Value: float | Tensor](value: Value, like: Tensor) -> Value:
    """A tensor in the dtype of `like`; a float as it is."""
    if isinstance(value, Tensor) and value.dtype != like.dtype:
        return value.to(like.dtype)  # type: ignore[return-value]
    return value


def lowest(dtype: torch.dtype) -> float:
    """Where a running maximum starts."""
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min
