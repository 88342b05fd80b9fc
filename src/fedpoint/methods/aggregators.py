"""How the server combines the clients' model updates."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import check_number
from fedpoint.methods.numbers import clip_rows


@dataclass(frozen=True)
class Aggregator:
    summable: ClassVar[bool] = True
    """Whether the result is the weighted mean of the prepared updates, so that sums are enough."""

    def prepare(self, updates: Tensor) -> Tensor:
        """What each of the `[N, P]` updates contributes. It may overwrite them."""
        return updates

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        """One trial's `[N, P]` prepared updates as a single `[P]` one."""
        return weights @ updates / weights.sum()


@dataclass(frozen=True)
class Mean(Aggregator):
    """The weighted mean."""


@dataclass(frozen=True)
class ClippedMean(Aggregator):
    """The weighted mean of the updates, each first shrunk to a norm of at most `radius`."""

    radius: float

    def __post_init__(self) -> None:
        check_number("ClippedMean's radius", self.radius, above=0)

    def prepare(self, updates: Tensor) -> Tensor:
        return clip_rows(updates, self.radius)


@dataclass(frozen=True)
class Median(Aggregator):
    """Each entry's weighted median; midway between two values where they split the weight evenly."""

    summable: ClassVar[bool] = False

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        values, weights = _sort_entries(updates, weights)
        twice_below, total = 2 * weights.cumsum(1), weights[:1].sum()
        ends = (twice_below < total).sum(1, keepdim=True), (twice_below <= total).sum(1, keepdim=True)
        return torch.take_along_dim(values, torch.cat(ends, 1), 1).mean(1)


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """Each entry's weighted mean without its `floor(fraction * N)` smallest and as many largest values."""

    fraction: float = 0.1
    summable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_number("TrimmedMean's fraction", self.fraction, least=0, below=0.5)

    def combine(self, updates: Tensor, weights: Tensor) -> Tensor:
        cut = min(int(self.fraction * len(updates) + 1e-9), (len(updates) - 1) // 2)
        values, weights = (part[:, cut : len(updates) - cut] for part in _sort_entries(updates, weights))
        return (values * weights).sum(1) / weights.sum(1)


def _sort_entries(updates: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`[P, N]` sorted values, and their weights: a single row if these are all equal."""
    entries = updates.T.contiguous()
    if bool((weights == weights[0]).all()):
        # NumPy's vectorized sort is about ten times faster than PyTorch's on a CPU.
        values = torch.from_numpy(np.sort(entries.numpy())) if entries.is_cpu else entries.sort().values
        return values, torch.ones_like(weights)[None]
    values, order = entries.sort(stable=True)
    return values, weights[order]
