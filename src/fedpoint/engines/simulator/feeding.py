"""From a timetable of batches to each local step's rows in memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedpoint.arrays import on_device, take_rows
from fedpoint.data.batches import Sampling, Timetable
from fedpoint.data.clients import ClientData, Pool, Target
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.streams import Indices

_WIDEST_TABLE = 256
_BYTES_TAKEN_TOGETHER = 2**19
_MOST_KEPT_ROWS = 2**19
_ROWS_FOR_A_FEED = 2**9
"""What its Python objects count for."""


@dataclass(slots=True)
class Rows:
    """One local step's rows for the first `len(counts)` lanes of a chunk."""

    leaves: list[Tensor]
    counts: Indices
    """Each lane's real rows; the rest are padding."""
    padded: bool
    _weights: Tensor | None = None

    def weights(self, dtype: torch.dtype) -> Tensor:
        """Row weights that give each lane the mean over its real rows."""
        if self._weights is not None:
            return self._weights
        return _weights_of(self.counts, self.leaves[0].shape[1], dtype, self.leaves[0].device)


def _weights_of(counts: Indices, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if width > _WIDEST_TABLE:
        return _row_weights(counts, width, dtype, device)
    return take_rows(_row_weights_by_count(width, dtype, device), counts)


def _row_weights(counts: Indices, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return on_device((np.arange(width) < counts[:, None]) / counts[:, None].clip(min=1), device).to(dtype)


@lru_cache(maxsize=32)
def _row_weights_by_count(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _row_weights(np.arange(width + 1), width, dtype, device)


class Feed:
    """How the batches of a timetable come from memory. Lanes of the same sizes can use it again.

    Up to `free_padding` rows of padding keep a step's batches at the full width. Steps of up to `together`
    rows in all are taken at once, since the calls are all their cost.
    """

    def __init__(self, timetable: Timetable, free_padding: int, together: int, target: Target) -> None:
        self.timetable, counts, full = timetable, timetable.counts, timetable.width
        active, widths = (counts > 0).sum(1), counts.max(1)
        widths[active * (full - widths) <= free_padding] = full
        padded, lanes = (counts.sum(1) < active * widths).tolist(), active.tolist()
        weights: Sequence[Tensor | None] = [None] * len(lanes)
        if free_padding and sum(padded) > 1 and widths.min() == full:
            weights = _weights_of(counts[counts > 0], full, *target).split_with_sizes(lanes)
        own_counts = (row[:count] for row, count in zip(counts, lanes, strict=True))
        self._steps = list(zip(own_counts, padded, weights, strict=True))
        self._runs = list(_runs(lanes, widths.tolist(), together // full))

    def rows(self, data: ClientData, index: Tensor) -> Iterator[Rows]:
        """Each step's, for the `index` of rows that the timetable drew."""
        steps = iter(self._steps)
        for lines, width, lanes in self._runs:
            own = index if len(self._runs) == 1 else index[lines]
            leaves = data.take(own if width == index.shape[1] else own[:, :width])
            if len(lanes) == 1:
                yield Rows(leaves, *next(steps))
                continue
            # Ordinary views could not take a model's writes to its input.
            for part in zip(*(leaf.unsafe_split_with_sizes(lanes) for leaf in leaves), strict=True):
                yield Rows(list(part), *next(steps))


def _runs(lanes: list[int], widths: list[int], most: int) -> Iterator[tuple[slice, int, list[int]]]:
    """Runs of steps of one width and `most` batches in all: their lines, that width, and each one's lanes."""
    step = line = 0
    while step < len(lanes):
        end, lines = step + 1, lanes[step]
        while end < len(lanes) and widths[end] == widths[step] and lines + lanes[end] <= most:
            end, lines = end + 1, lines + lanes[end]
        yield slice(line, line + lines), widths[step], lanes[step:end]
        step, line = end, line + lines


class Feeds:
    """The feeds of the latest rounds, since the sizes of a chunk's clients tend to recur."""

    def __init__(self, target: Target) -> None:
        self._target, self._rows = target, 0
        self._kept: dict[Hashable, Feed] = {}

    def get(self, data: ClientData, sampling: Sampling, sizes: Indices, free_padding: int) -> Feed:
        together = 0
        if isinstance(data, Pool) and self._target.device.type == "cpu":
            together = _BYTES_TAKEN_TOGETHER // max(1, data.row_bytes)
        key = sampling, sizes.tobytes(), free_padding, together
        if (feed := self._kept.get(key)) is None:
            if self._rows > _MOST_KEPT_ROWS:
                self._kept, self._rows = {}, 0
            feed = self._kept[key] = Feed(Timetable(sampling, sizes), free_padding, together, self._target)
            self._rows += feed.timetable.counts.size * feed.timetable.width + _ROWS_FOR_A_FEED
        return feed


class Queue:
    """Lanes that are served one at a time. Drawing all their batches takes hardly longer than for one."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self._indices: dict[Sampling, Sequence[Tensor]] = {}

    def index(
        self, data: ClientData, place: int, sampling: Sampling, draw: Callable[[Timetable, Lanes], Indices]
    ) -> Tensor:
        if sampling not in self._indices:
            timetable = Timetable(sampling, self.lanes.sizes)
            by_lane = draw(timetable, self.lanes)[np.nonzero(timetable.counts)[1].argsort(kind="stable")]
            self._indices[sampling] = data.index(by_lane).split((timetable.counts > 0).sum(0).tolist())
        return self._indices[sampling][place]
