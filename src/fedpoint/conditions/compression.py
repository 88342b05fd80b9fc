"""Compressors: what arrives when a vector is sent in fewer bytes, and how many bytes that takes."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.conditions.moments import Floats, Moments
from fedpoint.conditions.packing import (
    check_payload,
    pack_floats,
    pack_integers,
    packed_bytes,
    split_payload,
    unpack_floats,
    unpack_integers,
)
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.streams import Keys

_ENTRIES_IN_CACHE = 2**17


@dataclass(frozen=True)
class Compressor(ABC):
    """A lossy link. Each row of a batch is compressed alone, with randomness from its own key.

    Callers that carry the error over to the next message ask for the `contractive` form, under which that
    error cannot grow without bound. It may be biased.
    """

    error_feedback: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.error_feedback, bool | None):
            raise InputError(f"error_feedback must be True, False or None, not {self.error_feedback!r}.")

    @property
    def biased(self) -> bool:
        return False

    @property
    def feeds_back(self) -> bool:
        """Whether a sender adds what one message lost to the next. By default, only if biased."""
        return self.biased if self.error_feedback is None else self.error_feedback

    def transmit(self, v: Tensor, keys: Keys, *, contractive: bool) -> tuple[Tensor, int | Tensor]:
        """What arrives of each row of `v[N, P]`, and the bytes per row: one number, or one for each row."""
        v = v.detach()
        rows = max(1, _ENTRIES_IN_CACHE // v.shape[1])
        if rows >= len(v) or not v.is_cpu:
            return self._transmit(v, keys, contractive)
        received, counts = v.new_empty(v.shape), []
        for first in range(0, len(v), rows):
            part = slice(first, first + rows)
            received[part], count = self._transmit(v[part], keys[part], contractive)
            if isinstance(count, Tensor):
                counts.append(count)
        return received, torch.cat(counts) if counts else count

    def pack(self, v: Tensor, key: int | Keys, *, contractive: bool) -> Tensor:
        """The vector `v[P]` as exactly the bytes that `transmit` counts."""
        return self._pack(v.detach()[None], np.array(key, np.int64).reshape(1), contractive)

    def unpack(
        self, payload: Tensor, size: int, key: int | Keys, *, contractive: bool, like: Tensor
    ) -> Tensor:
        """What `transmit` gives for the packed vector, whose dtype and device are those of `like`."""
        check_payload(payload.dtype == torch.uint8 and payload.ndim == 1, "it is not a row of bytes")
        keys = np.array(key, np.int64).reshape(1)
        return self._unpack(payload.to(like.device), size, keys, like.dtype).reshape(size)

    def moments(self, size: int, *, contractive: bool) -> Moments | None:
        """Bounds on one message's error, or None if the error grows with the vector."""
        return None

    @abstractmethod
    def _transmit(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, int | Tensor]: ...

    @abstractmethod
    def _pack(self, v: Tensor, keys: Keys, contractive: bool) -> Tensor: ...

    @abstractmethod
    def _unpack(self, payload: Tensor, size: int, keys: Keys, dtype: torch.dtype) -> Tensor: ...


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _largest(v: Tensor) -> Tensor:
    """Each row's largest magnitude, `[N, 1]`: NaN if any entry is not finite."""
    largest = torch.maximum(v.amax(1, keepdim=True), v.amin(1, keepdim=True).neg_()).abs_()
    return largest.nan_to_num_(math.nan, math.nan)


@dataclass(frozen=True)
class Quantize(Compressor):
    """Unbiased stochastic rounding to `2^bits - 1` even levels between `-max|v|` and `max|v|`.

    One bit has just those two ends. The contractive form rounds to the nearest level, and at one bit sends
    `sign(v) mean|v|`. Bytes: `ceil(P bits / 8)`, and one float for the scale.
    """

    bits: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("Quantize's bits", self.bits)
        check_number("Quantize's bits", self.bits, most=24)

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def _encode(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, Tensor]:
        v = v.to(_precise(v.dtype))
        scale = _largest(v) / max(self._top, 1)
        divisor = torch.where(scale > 0, scale, 1.0)
        dither = torch.full_like(v, 0.5) if contractive else streams.uniform(keys, v.shape[1], v)
        if self.bits > 1:
            return dither.addcdiv_(v, divisor).floor_().clamp_(-self._top, self._top), scale
        if contractive:
            # Unlike a plain sum, a running sum has one order however many rows there are.
            scale *= v.abs().div_(divisor).cumsum_(1)[:, -1:] / v.shape[1]
        return dither.add_(v / divisor, alpha=0.5).add_(0.5).floor_().clamp_(0, 1), scale

    def _decode(self, levels: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return (levels if self.bits > 1 else levels.mul_(2).sub_(1)).mul_(scale).to(dtype)

    def _transmit(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, int]:
        levels, scale = self._encode(v, keys, contractive)
        return self._decode(levels, scale, v.dtype), scale.element_size() + packed_bytes(
            v.shape[1], self.bits
        )

    def _pack(self, v: Tensor, keys: Keys, contractive: bool) -> Tensor:
        levels, scale = self._encode(v, keys, contractive)
        return torch.cat([pack_floats(scale), pack_integers(levels[0].nan_to_num_() + self._top, self.bits)])

    def _unpack(self, payload: Tensor, size: int, keys: Keys, dtype: torch.dtype) -> Tensor:
        head, body = split_payload(payload, _precise(dtype).itemsize, packed_bytes(size, self.bits))
        scale = unpack_floats(head, _precise(dtype))
        levels = unpack_integers(body, size, self.bits) - self._top
        check_payload(
            levels.max() <= max(self._top, 1) and not scale < 0, "a level or its scale is out of range"
        )
        return self._decode(levels.to(scale.dtype), scale, dtype)


@dataclass(frozen=True)
class Round(Compressor):
    """Round each entry to a multiple of `step`: the nearest, or with `stochastic=True` without bias.

    Bytes: `1 + ceil(P w / 8)`, where `w = ceil(log2(2 m + 1))` bits hold the largest multiple m. A vector
    that this would not shorten, or that is not finite, travels unrounded after the first byte.
    """

    step: float
    stochastic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("Round's step", self.step, above=0)

    @property
    def biased(self) -> bool:
        return not self.stochastic

    def moments(self, size: int, *, contractive: bool) -> Moments:
        cell = self.step * math.sqrt(size)
        return (
            Moments.bounded(cell, centred=True, rms=cell / 2)
            if self.stochastic
            else Moments.bounded(cell / 2)
        )

    def mean_bytes(self, size: int, length: Floats) -> Floats:
        """A bound on the mean bytes of float64 vectors of this mean length, as the logarithm is concave."""
        bits = np.log2(2 * length / self.step + 3) + 1
        return 1 + np.minimum((size * bits + 7) / 8, 8 * size)

    def _encode(self, v: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
        """The multiples of the step, and the bits per entry of each row."""
        multiples = v.to(_precise(v.dtype)) / self.step
        if self.stochastic:
            below = multiples.floor()
            multiples.sub_(below).add_(streams.uniform(keys, v.shape[1], below)).floor_().clamp_(max=1)
            multiples += below
        else:
            multiples.round_().add_(0.0)  # Adding zero turns -0 into the +0 that a receiver would get.
        largest, full = _largest(multiples)[:, 0], 8 * v.element_size()
        width = torch.frexp(largest).exponent.long() + (largest > 0)
        return multiples, torch.where(largest.isnan(), full, width.clamp_(max=full))

    def _transmit(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, Tensor]:
        multiples, width = self._encode(v, keys)
        received, unrounded = multiples.mul_(self.step).to(v.dtype), width == 8 * v.element_size()
        if not v.is_cpu or unrounded.any():
            received = torch.where(unrounded[:, None], v, received)
        return received, (width * v.shape[1] + 15) // 8

    def _pack(self, v: Tensor, keys: Keys, contractive: bool) -> Tensor:
        multiples, head = self._encode(v, keys)
        width = int(head)
        if width == 8 * v.element_size():
            return torch.cat([head.byte(), pack_floats(v)])
        return torch.cat([head.byte(), pack_integers(multiples[0].long() + 2**width // 2, width)])

    def _unpack(self, payload: Tensor, size: int, keys: Keys, dtype: torch.dtype) -> Tensor:
        check_payload(len(payload) and payload[0] <= 8 * dtype.itemsize, "it does not start with a width")
        width = int(payload[0])
        _, body = split_payload(payload, 1, packed_bytes(size, width))
        if width == 8 * dtype.itemsize:
            return unpack_floats(body, dtype)
        multiples = unpack_integers(body, size, width) - 2**width // 2
        return multiples.to(_precise(dtype)).mul_(self.step).to(dtype)


def _as_integers(v: Tensor) -> Tensor:
    """The same bits as integers. Magnitudes keep their order, with NaN above infinity."""
    return v.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[v.element_size()])


def _highest(scores: Tensor, count: int) -> Tensor:
    """-1 at each row's `count` highest scores, and 0 elsewhere. Ties go to the first. No score is below 0."""
    ranks, cut = _as_integers(scores), scores.shape[1] - count
    if ranks.is_cpu:
        least = torch.from_numpy(np.partition(ranks.numpy(), cut, axis=1)[:, cut, None])
        # A shifted sign bit makes a mask several times faster than a comparison does.
        mask = (least - 1 - ranks).bitwise_right_shift_(8 * ranks.element_size() - 1)
        if np.count_nonzero(mask.numpy()) == count * len(mask):
            return mask
    else:
        least = ranks.topk(count, sorted=False).values.amin(1, keepdim=True)
    above, tied = ranks > least, ranks == least
    return (above | tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True))).to(ranks.dtype).neg_()


@dataclass(frozen=True)
class _Sparse(Compressor):
    """Sends `k = ceil(fraction P)` of the P entries. The others arrive as zeros."""

    fraction: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(f"{type(self).__name__}'s fraction", self.fraction, above=0, most=1)

    def count(self, size: int) -> int:
        # The product 0.07 * 100 lands just above 7.
        return math.ceil(float(self.fraction) * size * (1 - 1e-14))

    def moments(self, size: int, *, contractive: bool) -> Moments | None:
        return Moments() if self.count(size) == size else None

    def _transmit(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, int]:
        values, mask = self._select(v, keys, contractive)
        bits = _as_integers(values)
        received = mask.to(bits.dtype).bitwise_and_(bits).view(v.dtype)
        return received, self.count(v.shape[1]) * v.element_size() + self._index_bytes(v.shape[1])

    def _pack(self, v: Tensor, keys: Keys, contractive: bool) -> Tensor:
        values, mask = self._select(v, keys, contractive)
        size, indices = v.shape[1], mask[0].nonzero()[:, 0]
        parts = [pack_floats(values[0, indices])]
        if self._index_bytes(size) == packed_bytes(size, 1):
            parts.append(pack_integers(-mask[0], 1))
        elif self._index_bytes(size):
            parts.append(pack_integers(indices, (size - 1).bit_length()))
        return torch.cat(parts)

    def _unpack(self, payload: Tensor, size: int, keys: Keys, dtype: torch.dtype) -> Tensor:
        head, body = split_payload(payload, self.count(size) * dtype.itemsize, self._index_bytes(size))
        values = unpack_floats(head, dtype)
        return values.new_zeros(size).index_copy_(0, self._indices(body, size, keys), values)

    def _index_bytes(self, size: int) -> int:
        return 0

    @abstractmethod
    def _select(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, Tensor]:
        """The value of each entry if it is sent, and the mask of those that are."""

    @abstractmethod
    def _indices(self, body: Tensor, size: int, keys: Keys) -> Tensor: ...


@dataclass(frozen=True)
class TopK(_Sparse):
    """Send the `k = ceil(fraction P)` entries of largest magnitude. It is biased.

    Bytes: k floats, and the shorter of k indices of `ceil(log2 P)` bits and a mask of P bits.
    """

    @property
    def biased(self) -> bool:
        return True

    def _select(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, Tensor]:
        return v, _highest(v.abs(), self.count(v.shape[1]))

    def _index_bytes(self, size: int) -> int:
        return min(packed_bytes(self.count(size), (size - 1).bit_length()), packed_bytes(size, 1))

    def _indices(self, body: Tensor, size: int, keys: Keys) -> Tensor:
        if len(body) == packed_bytes(size, 1):
            indices = unpack_integers(body, size, 1).nonzero()[:, 0]
        else:
            indices = unpack_integers(body, self.count(size), (size - 1).bit_length())
        sound = len(indices) == self.count(size) and indices[-1] < size and (indices.diff() > 0).all()
        check_payload(sound, f"it does not hold {self.count(size)} rising indices below {size}")
        return indices


@dataclass(frozen=True)
class RandK(_Sparse):
    """Send `k = ceil(fraction P)` random entries, times `P / k` so as to be unbiased.

    The contractive form does not rescale. Bytes: k floats, since both sides draw the indices from one key.
    """

    def _mask(self, keys: Keys, size: int, device: torch.device) -> Tensor:
        like = torch.empty(0, dtype=torch.float32, device=device)
        return _highest(streams.uniform(keys, size, like), self.count(size))

    def _select(self, v: Tensor, keys: Keys, contractive: bool) -> tuple[Tensor, Tensor]:
        size = v.shape[1]
        # The factor is NaN for a row that is not finite, whose bad entries might not be drawn.
        factor = _largest(v).to(_precise(v.dtype)) * 0 + (1 if contractive else size / self.count(size))
        return (v * factor).to(v.dtype), self._mask(keys, size, v.device)

    def _indices(self, body: Tensor, size: int, keys: Keys) -> Tensor:
        return self._mask(keys, size, body.device)[0].nonzero()[:, 0]
