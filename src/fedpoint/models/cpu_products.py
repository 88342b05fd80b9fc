"""Matrix products on AMD processors with AVX-512, whose width PyTorch's BLAS leaves half unused.

PyTorch also ships oneDNN, which uses all of it in float32, but takes 10 microseconds to start.
For stacks of matrices that are too small for that, NumPy's OpenBLAS has kernels of their own.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_info
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
lazy from scipy.linalg.blas import sgemm

from fedpoint.models.fast_layers import is_thin

_FEWEST_MULTIPLICATIONS = 2**22
_SHORTEST_SIDE = 8
_LARGEST_SMALL_PRODUCT = 10**6
"""Multiplications. This is OpenBLAS's own limit."""
_FEWEST_IN_A_CALL = 2**17

BLAS_IS_NARROW = (
    str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)


def is_large(rows: int, right: Tensor) -> bool:
    """Whether oneDNN is quicker at multiplying so many rows with this matrix."""
    depth, columns = right.shape
    return (
        rows * depth * columns >= _FEWEST_MULTIPLICATIONS
        and min(rows, depth, columns) >= _SHORTEST_SIDE
        and right.dtype == torch.float32
        and right.is_cpu
        and BLAS_IS_NARROW
        and bool(torch.backends.mkldnn.enabled)
    )


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.T
    if not (right.is_contiguous() or weight.is_contiguous()):  # Any other layout is 1,000 times slower.
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")


_left_to_onednn = torch.library.custom_op("fedpoint::dense_product", _by_onednn, mutates_args=())
"""The same as an operation that torch.compile does not look into, since it would copy the weight."""
_left_to_onednn.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for two matrices and a vector, outside autograd."""
    if is_large(left.shape[0], right):
        return (_left_to_onednn if torch.compiler.is_compiling() else _by_onednn)(left, right, bias)
    return left.mm(right) if bias is None else bias.addmm(left, right)


@cache
def has_small_kernels() -> bool:
    if not BLAS_IS_NARROW:
        return False
    kinds = {library.get("architecture") for library in threadpool_info() if "numpy" in library["filepath"]}
    return not kinds.isdisjoint({"SkylakeX", "Cooperlake", "SapphireRapids"})


def _suits_small_kernels(left: Tensor, right: Tensor, at_once: int) -> bool:
    """For two stacks of matrices, of which one call multiplies `at_once` pairs."""
    (_, rows, depth), columns = left.shape, right.shape[2]
    return (
        _FEWEST_IN_A_CALL <= at_once * rows * depth * columns <= at_once * _LARGEST_SMALL_PRODUCT
        and depth > 1
        and left.dtype == right.dtype in (torch.float32, torch.float64)
        and left.is_cpu
        and min(left.stride()[1:]) == min(right.stride()[1:]) == 1
        and not torch.compiler.is_compiling()
        and torch.get_num_threads() == 1  # These kernels use no more.
    )


def stacked_product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` outside autograd, for a NumPy that `has_small_kernels`."""
    if left.numel() * right.shape[2] < _FEWEST_IN_A_CALL or not _suits_small_kernels(left, right, len(left)):
        return left.bmm(right)
    with np.errstate(all="ignore"):
        return torch.from_numpy(left.numpy(force=True) @ right.numpy(force=True))


def multiply_into(target: Tensor, left: Tensor, right: Tensor, add: bool) -> bool:
    """Add `left @ right` to the target or overwrite it, if that is quicker here. Says whether it was."""
    if target.ndim == 2:
        if quicker := not is_thin(left.shape[1], target) and is_large(left.shape[0], right):
            (target.add_ if add else target.copy_)(product(left, right))
        return quicker
    by_rows = target.stride()[1:] == (target.shape[2], 1) and target.dtype == torch.float32
    if not (by_rows and has_small_kernels() and _suits_small_kernels(left, right, 1)):
        return False
    # BLAS sees a matrix by columns, so it gets the transposed product.
    for own, first, second in zip(
        *(one.numpy(force=True) for one in (target.mT, right.mT, left)), strict=True
    ):
        sgemm(1.0, first, second, float(add), own, trans_b=True, overwrite_c=True)
    return True


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        wants_left, wants_right, _ = context.needs_input_grad
        context.save_for_backward(left if wants_right else None, right if wants_left else None)
        return product(left, right, bias)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        left, right = context.saved_tensors
        multiply = product if _is_plain(slopes) and not torch.is_grad_enabled() else torch.mm
        return (
            None if right is None else multiply(slopes, right.T),
            None if left is None else multiply(slopes.T, left).T,
            slopes.sum(0) if context.needs_input_grad[2] else None,
        )


def _is_plain(tensor: Tensor) -> bool:
    """Whether operations on it run as they are: not compiled, stacked, traced or cast."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.is_nested
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )


def _dense_forward(self: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    if (
        input.numel() * self.out_features >= _FEWEST_MULTIPLICATIONS
        and _is_plain(input)
        and _is_plain(weight)
    ):
        fits = input.dtype == weight.dtype and input.shape[-1:] == weight.shape[1:]
        if fits and is_large(input.shape[:-1].numel(), weight.T):
            flat = _Product.apply(input.reshape(-1, input.shape[-1]), weight.T, bias)
            return flat.view(*input.shape[:-1], -1)
    return functional.linear(input, weight, bias)


def quicken_dense_layers(parts: Iterable[nn.Module]) -> None:
    """Send the large products of these modules, which must be private copies, to oneDNN."""
    for part in parts if BLAS_IS_NARROW else ():
        if (
            isinstance(part, nn.Linear)
            and type(part).forward is nn.Linear.forward
            and "forward" not in vars(part)
        ):
            vars(part)["forward"] = partial(_dense_forward, part)
