"""Which rows each client trains on at each local step."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fedpoint import streams
from fedpoint.streams import Indices, Keys

_ROWS_WORTH_A_CALL = 2**12


class Sampling(NamedTuple):
    """How a client draws a round's batches. A client no larger than `batch_size` always uses all its rows.

    `steps` cuts full batches from shuffled passes laid end to end. `epochs` goes through each pass on its
    own, so a pass may end with a smaller batch. `fresh` draws each batch on its own, without replacement.
    """

    batch_size: int | None
    steps: int | None = None
    epochs: int | None = None
    fresh: bool = False
    purpose: str = "batches"
    """Names the random stream. Methods that sample alike see the same batches."""

    def steps_for(self, sizes: Any) -> Any:
        """The number of batches for a client size, or an array of them."""
        if self.epochs is None:
            return sizes * 0 + self.steps
        return self.epochs * -(-sizes // (self.batch_size or sizes))

    def takes_all(self, size: int) -> bool:
        return self.batch_size is None or size <= self.batch_size


class Timetable:
    """The batches of N clients in order of falling size, none empty. Only `draw` is random."""

    def __init__(self, sampling: Sampling, sizes: Indices) -> None:
        self.sampling, self.width = sampling, min(int(sizes[0]), sampling.batch_size or int(sizes[0]))
        steps = sampling.steps_for(sizes)
        step = np.arange(steps[0])[:, None]
        counts = np.minimum(sizes, self.width) * (taken := step < steps)
        if sampling.epochs is not None and not sampling.fresh:
            counts = np.minimum(counts, sizes - step % (steps // sampling.epochs) * self.width)
        self.counts: Indices = counts
        """`[steps, N]` real batch sizes; 0 once a client is done."""
        self.batches = int(steps.sum())
        # The line of each step and client. Steps that a client does not take all go to a spare one.
        line = np.where(taken, taken.cumsum().reshape(counts.shape) - 1, self.batches)
        self._groups = [
            (slice(first, last), sizes[first:last], line[: steps[first], first:last].T)
            for first, last in pairwise(_like_sizes(sizes, self.width))
        ]

    def draw(self, keys: Keys, offsets: Indices) -> Indices:
        """`[batches, width]` row numbers, for clients whose rows start at `offsets`.

        The first step's batch of each client comes first, then the second's. Padding repeats a client's rows.
        """
        rows = np.empty((self.batches + 1, self.width), np.int64)
        for group, sizes, lines in self._groups:
            drawn = _draw(self.sampling, keys[group], sizes, lines.shape[1], self.width)
            rows[lines] = drawn + offsets[group, None, None]
        return rows[:-1]


def _like_sizes(sizes: Indices, width: int) -> list[int]:
    """The edges of runs of clients to plan together: by octave, or more where little padding comes of it."""
    octave = np.where(sizes > width, np.frexp(sizes)[1], 0)
    starts = (np.flatnonzero(octave[1:] != octave[:-1]) + 1).tolist()
    edges = [0]
    for start, end in pairwise([*starts, len(sizes)]):
        if not octave[start] or (end - start) * (sizes[edges[-1]] - sizes[start]) > _ROWS_WORTH_A_CALL:
            edges.append(start)
    return [*edges, len(sizes)]


def _draw(sampling: Sampling, keys: Keys, sizes: Indices, steps: int, width: int) -> Indices:
    """`[N, steps, width]` rows for clients that are all larger than the batch, or all not."""
    clients, largest, needed = len(sizes), int(sizes[0]), steps * width
    if largest <= width:
        return np.broadcast_to((np.arange(width) % sizes[:, None])[:, None], (clients, steps, width))
    if sampling.fresh:
        return _shuffles(keys, sizes, steps, width)
    if sampling.epochs == 1:
        return _shuffles(keys, sizes, 1, needed).reshape(clients, steps, width)
    length = min(largest, needed)
    # Each pass fills this many places: with epochs, a whole number of batches.
    span = sizes if sampling.epochs is None else -(-sizes // width) * width
    passes = sampling.epochs or -(-needed // int(sizes[-1]))
    shuffled = _shuffles(keys, sizes, passes, length)
    if sizes[-1] == largest and (span[0] == largest or needed <= largest):
        return shuffled.reshape(clients, -1)[:, :needed].reshape(clients, steps, width)
    which_pass, place = np.divmod(np.arange(needed), span[:, None])
    place = np.minimum(place, sizes[:, None] - 1)
    return shuffled[np.arange(clients)[:, None], which_pass % passes, place].reshape(clients, steps, width)


def _shuffles(keys: Keys, sizes: Indices, count: int, length: int) -> Indices:
    """The first `length` rows of each of `count` shuffles per client: `[N, count, length]`."""
    shuffled = streams.choose(streams.words(keys, count).ravel(), sizes.repeat(count), length)
    return shuffled.reshape(len(keys), count, length)
