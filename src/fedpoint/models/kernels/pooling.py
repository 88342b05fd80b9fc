"""Max pooling over windows that do not overlap. A winner takes one byte, where PyTorch needs eight."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fedpoint.models.kernels import OPTIONS
from fedpoint.models.kernels.convolution import new_images, packed

_BLOCK = 512


class _Shape(NamedTuple):
    channels: int
    height: int
    width: int
    taps_h: int
    taps_w: int


@triton.jit
def _corner(place: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Where the window of each pooled entry starts in the images."""
    OUT_H: tl.constexpr = SHAPE.height // SHAPE.taps_h
    OUT_W: tl.constexpr = SHAPE.width // SHAPE.taps_w
    pixel = place // SHAPE.channels
    row, h, w = pixel // (OUT_H * OUT_W), pixel // OUT_W % OUT_H * SHAPE.taps_h, pixel % OUT_W * SHAPE.taps_w
    return ((row * SHAPE.height + h) * SHAPE.width + w) * SHAPE.channels + place % SHAPE.channels


@triton.jit
def _pool(
    images: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    size: tl.tensor,
    lane_size: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.program_id(1).to(tl.int64)
    corner = images + lane * lane_size + _corner(place, SHAPE)
    out, winners = out + lane * size, winners + lane * size
    best, winner = tl.load(corner, place < size), tl.zeros((BLOCK,), tl.int32)
    for tap in tl.static_range(1, SHAPE.taps_h * SHAPE.taps_w):
        value = tl.load(
            corner + (tap // SHAPE.taps_w * SHAPE.width + tap % SHAPE.taps_w) * SHAPE.channels, place < size
        )
        wins = (value > best) | (value != value)
        best, winner = tl.where(wins, value, best), tl.where(wins, tap, winner)
    tl.store(out + place, best, place < size)
    tl.store(winners + place, winner.to(tl.uint8), place < size)


@triton.jit
def _unpool(
    slopes: tl.tensor,
    winners: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    lane_size: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.program_id(1).to(tl.int64)
    corner = out + lane * lane_size + _corner(place, SHAPE)
    slopes, winners = slopes + lane * size, winners + lane * size
    slope, winner = tl.load(slopes + place, place < size), tl.load(winners + place, place < size)
    for tap in tl.static_range(SHAPE.taps_h * SHAPE.taps_w):
        offset = (tap // SHAPE.taps_w * SHAPE.width + tap % SHAPE.taps_w) * SHAPE.channels
        tl.store(corner + offset, tl.where(winner == tap, slope, 0.0), place < size)


def _pooled(images: Tensor, taps: list[int]) -> tuple[Tensor, Tensor]:
    shape = images.shape[2], images.shape[3] // taps[0], images.shape[4] // taps[1]
    return new_images(images, *shape), new_images(images, *shape, torch.uint8)


@torch.library.custom_op("fedpoint::pool", mutates_args=())
def pool(images: Tensor, taps: list[int]) -> tuple[Tensor, Tensor]:
    out, winners = _pooled(images, taps)
    grid = triton.cdiv(out[0].numel(), _BLOCK), len(out)
    _pool[grid](
        packed(images),
        out,
        winners,
        out[0].numel(),
        images[0].numel(),
        _Shape(*images.shape[2:], *taps),
        _BLOCK,
        **OPTIONS,
    )
    return out, winners


def _unpooled(slopes: Tensor, winners: Tensor, sides: list[int], taps: list[int]) -> Tensor:
    return new_images(slopes, slopes.shape[2], sides[0], sides[1])


@torch.library.custom_op("fedpoint::unpool", mutates_args=())
def unpool(slopes: Tensor, winners: Tensor, sides: list[int], taps: list[int]) -> Tensor:
    out = _unpooled(slopes, winners, sides, taps)
    if sides[0] % taps[0] or sides[1] % taps[1]:
        out.zero_()
    grid = triton.cdiv(slopes[0].numel(), _BLOCK), len(out)
    _unpool[grid](
        packed(slopes),
        packed(winners),
        out,
        slopes[0].numel(),
        out[0].numel(),
        _Shape(*out.shape[2:], *taps),
        _BLOCK,
        **OPTIONS,
    )
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.sides, ctx.taps = list(inputs[0].shape[3:]), inputs[1]
    ctx.save_for_backward(output[1])


pool.register_fake(_pooled)
pool.register_autograd(
    lambda ctx, slopes, _: (unpool(slopes, *ctx.saved_tensors, ctx.sides, ctx.taps), None),
    setup_context=_remember,
)
unpool.register_fake(_unpooled)
