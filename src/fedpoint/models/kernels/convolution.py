"""A convolution per lane and its gradients, as implicit matrix products."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fedpoint.models.kernels import OPTIONS

_PROGRAMS_THAT_FILL_A_GPU = 1024


class _Shape(NamedTuple):
    """Fixed when a kernel is compiled, so that its index arithmetic is cheap."""

    channels: int
    height: int
    width: int
    out_h: int
    out_w: int
    taps_h: int
    taps_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int


@triton.jit
def _patches(
    images: tl.tensor,
    pixel: tl.tensor,
    entry: tl.tensor,
    pixels: tl.tensor,
    SHAPE: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> tl.tensor:
    """A tile of the matrix with a row for each output pixel and a column for each (tap, input channel)."""
    tap, channel = entry // SHAPE.channels, entry % SHAPE.channels
    tap_h, tap_w = tap // SHAPE.taps_w * SHAPE.dilation_h, tap % SHAPE.taps_w * SHAPE.dilation_w
    row, h, w = pixel // (SHAPE.out_h * SHAPE.out_w), pixel // SHAPE.out_w % SHAPE.out_h, pixel % SHAPE.out_w
    inside = (pixel < pixels) & (tap < SHAPE.taps_h * SHAPE.taps_w)
    if ADJOINT:
        h, w = h + SHAPE.padding_h - tap_h, w + SHAPE.padding_w - tap_w
        if SHAPE.stride_h * SHAPE.stride_w > 1:
            inside &= (h % SHAPE.stride_h == 0) & (w % SHAPE.stride_w == 0)
            h, w = h // SHAPE.stride_h, w // SHAPE.stride_w
    else:
        h, w = h * SHAPE.stride_h - SHAPE.padding_h + tap_h, w * SHAPE.stride_w - SHAPE.padding_w + tap_w
    if ADJOINT or SHAPE.padding_h + SHAPE.padding_w > 0:
        inside &= (h >= 0) & (h < SHAPE.height) & (w >= 0) & (w < SHAPE.width)
    return tl.load(
        images + ((row * SHAPE.height + h) * SHAPE.width + w) * SHAPE.channels + channel, inside, 0.0
    )


@triton.jit
def _convolve(
    images: tl.tensor, filters: tl.tensor, bias: tl.tensor, gate: tl.tensor, out: tl.tensor, rows: tl.tensor,
    SHAPE: tl.constexpr, OUT: tl.constexpr, ADJOINT: tl.constexpr, RELU: tl.constexpr,
    PRECISION: tl.constexpr, PIXELS: tl.constexpr, OUTS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    DEPTH: tl.constexpr = SHAPE.channels * SHAPE.taps_h * SHAPE.taps_w
    lane, pixels = tl.program_id(2).to(tl.int64), rows * SHAPE.out_h * SHAPE.out_w
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(1) * OUTS + tl.arange(0, OUTS)[None, :]
    images += lane * rows * (SHAPE.channels * SHAPE.height * SHAPE.width)
    filters += lane * (OUT * DEPTH) + channel * DEPTH
    total = tl.zeros((PIXELS, OUTS), tl.float32)
    for first in range(0, DEPTH, ENTRIES):
        entry = first + tl.arange(0, ENTRIES)
        patches = _patches(images, pixel, entry[None, :], pixels, SHAPE, ADJOINT)
        weights = tl.load(filters + entry[:, None], (entry[:, None] < DEPTH) & (channel < OUT), 0.0)
        total = tl.dot(patches, weights, total, input_precision=PRECISION)
    place, inside = lane * pixels * OUT + pixel * OUT + channel, (pixel < pixels) & (channel < OUT)
    if bias is not None:
        total += tl.load(bias + lane * OUT + channel, channel < OUT)
    if RELU:
        total = tl.where(total < 0, 0.0, total)
    if gate is not None:
        total = tl.where(tl.load(gate + place, inside) <= 0, 0.0, total)
    tl.store(out + place, total, inside)


@triton.jit
def _correlate(
    images: tl.tensor, slopes: tl.tensor, out: tl.tensor, rows: tl.tensor, share: tl.tensor,
    SHAPE: tl.constexpr, OUT: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, OUTS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """The filters' gradient from `share` tiles of pixels, so that a long sum is spread over many programs."""
    DEPTH: tl.constexpr = SHAPE.channels * SHAPE.taps_h * SHAPE.taps_w
    ACROSS: tl.constexpr = (DEPTH + ENTRIES - 1) // ENTRIES
    lane, part, pixels = tl.program_id(2).to(tl.int64), tl.program_id(1), rows * SHAPE.out_h * SHAPE.out_w
    entry = tl.program_id(0) % ACROSS * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    channel = tl.program_id(0) // ACROSS * OUTS + tl.arange(0, OUTS)[:, None]
    images += lane * rows * (SHAPE.channels * SHAPE.height * SHAPE.width)
    slopes += lane * pixels * OUT + channel
    total = tl.zeros((OUTS, ENTRIES), tl.float32)
    for tile in range(part * share, part * share + share):
        pixel = tile * PIXELS + tl.arange(0, PIXELS)
        slope = tl.load(slopes + pixel[None, :] * OUT, (pixel[None, :] < pixels) & (channel < OUT), 0.0)
        patches = _patches(images, pixel[:, None], entry, pixels, SHAPE, False)
        total = tl.dot(slope, patches, total, input_precision=PRECISION)
    out += (lane * tl.num_programs(1) + part) * (OUT * DEPTH)
    tl.store(out + channel * DEPTH + entry, total, (channel < OUT) & (entry < DEPTH))


def packed(images: Tensor) -> Tensor:
    """`[lanes, rows, height, width, channels]`, contiguous. Filters pack the same way."""
    return images.movedim(2, 4).contiguous()


def new_images(
    like: Tensor, channels: int, height: int, width: int, dtype: torch.dtype | None = None
) -> Tensor:
    return like.new_empty(*like.shape[:2], height, width, channels, dtype=dtype).movedim(4, 2)


def _tile(size: int, most: int) -> int:
    return min(max(16, triton.next_power_of_2(size)), most)


def _precision() -> str:
    """What PyTorch's own convolutions would use."""
    return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "ieee"  # type: ignore[attr-defined]


def _launch(
    images: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
    window: list[int],
    adjoint: bool,
    relu: bool,
) -> Tensor:
    lanes, rows, channels, height, width = out.shape
    shape = _Shape._make([*images.shape[2:], height, width, *filters.shape[3:], *window])
    pixels, outs, entries = 64 if adjoint else 128, _tile(channels, 64), _tile(filters[0, 0].numel(), 32)
    grid = triton.cdiv(rows * height * width, pixels), triton.cdiv(channels, outs), lanes
    tensors = packed(images), packed(filters), None if bias is None else bias.contiguous(), gate, out
    _convolve[grid](
        *tensors, rows, shape, channels, adjoint, relu, _precision(), pixels, outs, entries, **OPTIONS
    )
    return out


def _output(images: Tensor, filters: Tensor, bias: Tensor | None, window: list[int], relu: bool) -> Tensor:
    sides = zip(images.shape[3:], filters.shape[3:], window[:2], window[2:4], window[4:], strict=True)
    height, width = (
        (side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, taps, stride, pad, gap in sides
    )
    return new_images(images, filters.shape[1], height, width)


@torch.library.custom_op("fedpoint::convolve", mutates_args=())
def convolve(images: Tensor, filters: Tensor, bias: Tensor | None, window: list[int], relu: bool) -> Tensor:
    """`window` holds the stride, padding and dilation, two numbers each. `relu` is for fused graphs only."""
    return _launch(
        images, filters, bias, None, _output(images, filters, bias, window, relu), window, False, relu
    )


def _like_images(slopes: Tensor, filters: Tensor, images: Tensor, window: list[int], gated: bool) -> Tensor:
    return new_images(slopes, *images.shape[2:])


@torch.library.custom_op("fedpoint::image_gradient", mutates_args=())
def image_gradient(slopes: Tensor, filters: Tensor, images: Tensor, window: list[int], gated: bool) -> Tensor:
    """If `gated`, the gradient goes on through the ReLU that made the images."""
    out = _like_images(slopes, filters, images, window, gated)
    return _launch(
        slopes, filters.transpose(1, 2), None, packed(images) if gated else None, out, window, True, False
    )


@torch.library.custom_op("fedpoint::filter_gradient", mutates_args=())
def filter_gradient(slopes: Tensor, images: Tensor, taps: list[int], window: list[int]) -> Tensor:
    lanes, rows, channels, height, width = slopes.shape
    depth = images.shape[2] * taps[0] * taps[1]
    pixels, outs, entries = 32, _tile(channels, 64), _tile(depth, 128)
    blocks, tiles = (
        triton.cdiv(depth, entries) * triton.cdiv(channels, outs),
        triton.cdiv(rows * height * width, pixels),
    )
    share = triton.cdiv(tiles, triton.cdiv(_PROGRAMS_THAT_FILL_A_GPU, blocks * lanes))
    parts = slopes.new_empty(
        lanes, triton.cdiv(tiles, share), channels, *taps, images.shape[2], dtype=torch.float32
    )
    shape = _Shape._make([*images.shape[2:], height, width, *taps, *window])
    arguments = packed(images), packed(slopes), parts, rows, share, shape, channels, _precision()
    # With more warps, Triton transposes both tiles for the larger tensor-core instruction, at 4x the time.
    _correlate[blocks, parts.shape[1], lanes](*arguments, pixels, outs, entries, num_warps=2, **OPTIONS)
    return parts.sum(1).to(slopes.dtype).movedim(4, 2)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, filters, bias, ctx.window, _ = inputs
    ctx.save_for_backward(images, filters)
    ctx.biased = bias is not None


def _backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
    images, filters = ctx.saved_tensors
    needed = ctx.needs_input_grad
    return (
        image_gradient(slopes, filters, images, ctx.window, False) if needed[0] else None,
        filter_gradient(slopes, images, list(filters.shape[3:]), ctx.window) if needed[1] else None,
        slopes.sum((1, 3, 4)) if ctx.biased and needed[2] else None,
        None,
        None,
    )


convolve.register_fake(_output)
convolve.register_autograd(_backward, setup_context=_remember)
image_gradient.register_fake(_like_images)
filter_gradient.register_fake(
    lambda slopes, images, taps, window: slopes.new_empty(
        len(slopes), slopes.shape[2], *taps, images.shape[2]
    ).movedim(4, 2)
)
