"""From a plan of batches to each local step's rows in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedpoint.arrays import on_device, take_rows
from fedpoint.data.batches import BatchPlan, Sampling
from fedpoint.data.clients import ClientData, Pool
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.streams import Indices

_WIDEST_TABLE = 256
_BYTES_TAKEN_TOGETHER = 2**18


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


def feed(data: ClientData, plan: BatchPlan, free_padding: int, dtype: torch.dtype) -> Iterator[Rows]:
    """Up to `free_padding` rows of padding keep a step's batches at the full width."""
    rows, counts = plan
    active, widths, full = (counts > 0).sum(1), counts.max(1), rows.shape[1]
    widths[active * (full - widths) <= free_padding] = full
    padded, lanes = (counts.sum(1) < active * widths).tolist(), active.tolist()
    weights: Sequence[Tensor | None] = [None] * len(lanes)
    if free_padding and sum(padded) > 1 and widths.min() == full:
        weights = _weights_of(counts[counts > 0], full, dtype, data.target.device).split_with_sizes(lanes)
    for step, leaves in enumerate(_take(data, data.index(rows), lanes, widths.tolist())):
        yield Rows(leaves, counts[step, : lanes[step]], padded[step], weights[step])


class Queue:
    """Lanes that are served one at a time. Planning all their batches takes hardly longer than for one."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self._plans: dict[Sampling, tuple[list[Tensor], Indices]] = {}

    def feed(
        self, data: ClientData, place: int, sampling: Sampling, plan: Callable[[Lanes], BatchPlan]
    ) -> Iterator[Rows]:
        if sampling not in self._plans:
            rows, counts = plan(self.lanes)
            by_lane = rows[np.nonzero(counts)[1].argsort(kind="stable")]
            self._plans[sampling] = list(data.index(by_lane).split((counts > 0).sum(0).tolist())), counts.T
        indices, counts = self._plans[sampling]
        own = counts[place, : indices[place].shape[0], None]
        for leaves, count in zip(
            _take(data, indices[place], [1] * len(own), own[:, 0].tolist()), own, strict=True
        ):
            yield Rows(leaves, count, False)


def _take(data: ClientData, index: Tensor, active: list[int], widths: list[int]) -> Iterator[list[Tensor]]:
    """Each step's leaves. Small steps are taken from memory together, since the calls are all their cost."""
    most = 0
    if isinstance(data, Pool) and data.target.device.type == "cpu":
        row_bytes = sum(leaf.nbytes for leaf in data.leaves) // len(data.leaves[0])
        most = _BYTES_TAKEN_TOGETHER // max(1, row_bytes * index.shape[1])
    step = line = 0
    while step < len(active):
        end, lines = step + 1, active[step]
        while end < len(active) and widths[end] == widths[step] and lines + active[end] <= most:
            end, lines = end + 1, lines + active[end]
        own = index[line : line + lines]
        leaves = data.take(own if widths[step] == index.shape[1] else own[:, : widths[step]])
        if end == step + 1:
            yield leaves
        else:  # Ordinary views could not take a model's writes to its input.
            yield from map(
                list, zip(*(leaf.unsafe_split_with_sizes(active[step:end]) for leaf in leaves), strict=True)
            )
        step, line = end, line + lines
