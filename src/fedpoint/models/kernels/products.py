"""Products of a few float32 rows with a large weight per lane. Memory bounds them, and cuBLAS falls short."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fedpoint.models.fast_layers import THIN_ROWS
from fedpoint.models.kernels import OPTIONS

_DEPTH_PER_PROGRAM = 896


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _multiply(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    share: tl.tensor, left_strides: tl.tuple, right_strides: tl.tuple, out_strides: tl.tuple,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of `left @ right` over one part of the depth. `out` is `[lanes, parts, rows, columns]`."""
    lane, part, across = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left += lane * left_strides[0] + row * left_strides[1]
    right += lane * right_strides[0] + column * right_strides[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(part * share, part * share + share):
        inner = tile * DEPTH + tl.arange(0, DEPTH)
        inside = inner < depth
        lefts = tl.load(left + inner[None, :] * left_strides[2], (row < rows) & inside[None, :], 0.0)
        rights = tl.load(right + inner[:, None] * right_strides[1], inside[:, None] & (column < columns), 0.0)
        total = tl.dot(lefts, rights, total, input_precision="ieee")
    out += lane * out_strides[0] + part * out_strides[1] + row * out_strides[2] + column * out_strides[3]
    if ADD:
        total += tl.load(out, (row < rows) & (column < columns))
    tl.store(out, total, (row < rows) & (column < columns))


def _launch(left: Tensor, right: Tensor, out: Tensor, add: bool, tile: _Tile) -> None:
    (lanes, parts, rows, columns), depth, (*sides, warps, stages) = out.shape, left.shape[2], tile
    grid = triton.cdiv(rows, sides[0]) * triton.cdiv(columns, sides[1]), parts, lanes
    share = triton.cdiv(triton.cdiv(depth, sides[2]), parts)
    strides = left.stride(), right.stride(), out.stride()
    _multiply[grid](
        left,
        right,
        out,
        rows,
        columns,
        depth,
        share,
        *strides,
        add,
        *sides,
        num_warps=warps,
        num_stages=stages,
        **OPTIONS,
    )


@torch.library.custom_op("fedpoint::thin_product", mutates_args=())
def thin_product(rows: Tensor, weight: Tensor) -> Tensor:
    lanes, depth, columns = weight.shape
    parts = triton.cdiv(depth, _DEPTH_PER_PROGRAM)
    out = rows.new_empty(lanes, parts, rows.shape[1], columns)
    _launch(rows, weight, out, False, _Tile(THIN_ROWS, 128, 32, warps=1, stages=3))
    return out.sum(1) if parts > 1 else out[:, 0]


thin_product.register_fake(lambda rows, weight: rows.new_empty(*rows.shape[:2], weight.shape[2]))


@cache
def check_against_pytorch(device: torch.device) -> None:
    """Refuse a device on which the update in place differs from PyTorch's product."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 48, 272), (2, 10, 48), (2, 10, 272)
    start, slopes, rows = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes
    )
    for add in (True, False):
        target = start.to(device, copy=True)
        multiply_into(target, slopes.to(device).mT, rows.to(device), add)
        expected = start.double().baddbmm(slopes.double().mT, rows.double(), beta=add)
        if not torch.allclose(target.cpu().double(), expected, rtol=0, atol=1e-4):
            raise RuntimeError("a product differs from PyTorch's on this GPU")


def multiply_into(target: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    _launch(left, right, target[:, None], add, _Tile(16, 128, THIN_ROWS, warps=4, stages=1))
