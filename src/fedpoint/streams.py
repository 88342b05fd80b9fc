"""Counter-based random streams.

A stream is a 64-bit key made from the seed, a purpose, the trial, the round and the client. Its numbers are
SplitMix64's, so any of them can be computed directly: there is no state to save, and a draw does not depend
on which other clients or trials are computed beside it.
"""

import hashlib
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.arrays import on_device

type Indices = NDArray[np.int64]
type Keys = NDArray[np.int64]

# SplitMix64's constants as signed integers, since PyTorch has no arithmetic on unsigned ones.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_FACTOR = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_FACTOR = 0x94D049BB133111EB - 2**64
_WORDS_IN_CACHE = 2**15


def _scramble(words: Any) -> Any:
    """SplitMix64's output function, in place on an int64 array or tensor."""
    unsigned = words.view(np.uint64) if isinstance(words, np.ndarray) else None
    for shift, factor in ((30, _FIRST_FACTOR), (27, _SECOND_FACTOR), (31, None)):
        if unsigned is None:
            words ^= (words >> shift).bitwise_and_((1 << (64 - shift)) - 1)
        else:
            unsigned ^= unsigned >> shift
        if factor is not None:
            words *= factor
    return words


@lru_cache(maxsize=64)
def round_key(seed: int, purpose: str, round: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{purpose}/{round}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def keys(seed: int, purpose: str, trial: Indices | int, round: int | range, client: Indices | int) -> Keys:
    """One key for each pair of `trial` and `client`, which broadcast to at least one axis.

    A range of rounds adds a first axis.
    """
    pair = (np.array(trial, np.int64, ndmin=1) << 32) + client
    pair *= _INCREMENT
    if isinstance(round, range):
        return _scramble(np.add.outer([round_key(seed, purpose, one) for one in round], pair))
    return _scramble(pair + round_key(seed, purpose, round))


def words(keys: Keys, count: int) -> Keys:
    """The first `count` words of each stream, `[..., count]`. Each word can serve as a key in turn."""
    return _scramble(keys[..., None] + np.arange(1, count + 1) * _INCREMENT)


def fractions(words: Keys) -> NDArray[np.float64]:
    """Each word or key as a uniform number strictly between 0 and 1."""
    return (words >> 12) * 2.0**-52 + (0.5 + 2.0**-53)


def uniform(keys: Keys, count: int, like: Tensor) -> Tensor:
    """`[..., count]` uniform numbers strictly between 0 and 1, with the dtype and device of `like`."""
    double = like.dtype == torch.float64
    needed = count if double else (count + 1) // 2
    starts, offsets = _starts(keys, like.device), _offsets(needed, like.device)
    out = like.new_empty(len(starts), count, dtype=torch.float64 if double else torch.float32)
    rows = max(1, _WORDS_IN_CACHE // max(needed, 1) if like.is_cpu else len(starts))
    digits = 52 if double else 23
    for first in range(0, len(starts), rows):
        drawn = _scramble(starts[first : first + rows] + offsets)
        drawn = drawn >> 12 if double else drawn.view(torch.int32)[:, :count] >> 9
        out[first : first + rows].copy_(drawn).mul_(2.0**-digits).add_(0.5 + 2.0 ** -(digits + 1))
    return out.view(*keys.shape, count).to(like.dtype)


def normal(keys: Keys, count: int, like: Tensor) -> Tensor:
    return uniform(keys, count, like).mul_(2).sub_(1).erfinv_().mul_(2**0.5)


def signs(keys: Keys, count: int, like: Tensor) -> Tensor:
    """`[..., count]` values of -1 or 1, a bit each."""
    drawn = _scramble(_starts(keys, like.device) + _offsets(-(-count // 64), like.device))
    octets = _sign_table(like.dtype, like.device).index_select(0, drawn.view(torch.uint8).flatten().int())
    return octets.view(*keys.shape, -1)[..., :count]


@cache
def _sign_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The eight signs of each byte."""
    return ((torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2 - 1).to(device, dtype)


def _starts(keys: Keys, device: torch.device) -> Tensor:
    return on_device(keys.reshape(-1, 1), device)


def _offsets(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device) * _INCREMENT


def choose(keys: Keys, sizes: Indices, count: int) -> Indices:
    """For each of N keys, the first `count` entries of a uniform shuffle of `range(size)`: `[N, count]`.

    Entries past a row's size are 0. The cost follows `count`, however large the size.
    """
    sparse = sizes > 16 * count + 64
    if not sparse.any():
        return _shuffle(keys, sizes, count)
    chosen = np.empty((len(keys), count), np.int64)
    chosen[sparse] = _first_distinct(keys[sparse], sizes[sparse], count)
    if not sparse.all():
        chosen[~sparse] = _shuffle(keys[~sparse], sizes[~sparse], count)
    return chosen


def _shuffle(keys: Keys, sizes: Indices, count: int) -> Indices:
    width = max(int(sizes.max(initial=0)), count)
    position = np.arange(width)
    # Sorting words that carry their position in the low bits is several times faster than argsort.
    low_bits = (1 << max(24, width.bit_length())) - 1
    ranks = words(keys, width)
    ranks &= ~low_bits
    ranks |= position
    if sizes.min(initial=width) < width:
        np.putmask(ranks, position >= sizes[:, None], (2**63 - 1) & ~low_bits)
    ranks.sort(axis=1)
    return ranks[:, :count] & low_bits


def _first_distinct(keys: Keys, sizes: Indices, count: int, spare: int = 8) -> Indices:
    """Draw with replacement and skip repeats, which are rare when `count` is far below the size."""
    drawn = (fractions(words(keys, count + count // 8 + spare)) * sizes[:, None]).astype(np.int64)
    width = drawn.shape[1]
    ranked, place = np.divmod(np.sort(drawn * width + np.arange(width), axis=1), width)
    line, rank = (ranked[:, 1:] == ranked[:, :-1]).nonzero()
    new = np.ones(drawn.shape, bool)
    new[line, place[line, rank + 1]] = False
    distinct = new.cumsum(1)
    if distinct[:, -1].min() < count:
        return _first_distinct(keys, sizes, count, 4 * spare)
    return drawn[new & (distinct <= count)].reshape(-1, count)
