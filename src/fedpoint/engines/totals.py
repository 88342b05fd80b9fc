"""The server's running totals over the replies of one exchange. Every engine can use this."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.arrays import fresh, fresh_like, is_small, lowest, on_device, take_rows
from fedpoint.methods.aggregators import Aggregator
from fedpoint.methods.protocol import State
from fedpoint.models.footprint import Support
from fedpoint.streams import Indices

_SHORT_ROW = 16


def _binned(
    entry: NDArray[np.float64], trial: Indices, weights: NDArray[np.float64], trials: int
) -> NDArray[Any]:
    """Each trial's weighted sum of short rows, or of single values."""
    if entry.ndim == 1:
        return np.bincount(trial, entry * weights, trials)
    width = entry.shape[1]
    bins = np.arange(trials * width).reshape(trials, width).take(trial, 0)
    return np.bincount(bins.ravel(), (entry * weights[:, None]).ravel(), trials * width).reshape(
        trials, width
    )


def _along_rows(values: Tensor, entry: Tensor) -> Tensor:
    return values.unsqueeze(1) if entry.ndim == 2 and values.shape[0] > 1 else values


class _InEachType(dict[torch.dtype, Tensor]):
    """An array as a tensor of whichever type is asked for."""

    def __init__(self, values: NDArray[np.float64], device: torch.device) -> None:
        self[torch.float64] = on_device(values, device)

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        return self.setdefault(dtype, self[torch.float64].to(dtype))


class Totals:
    """Weighted sums for each trial, which leave out replies that are not finite."""

    def __init__(self, trials: int, aggregator: Aggregator, maxima: tuple[str, ...]) -> None:
        self.trials, self.aggregator, self.maxima = trials, aggregator, maxima
        self.weight = np.zeros(trials)
        self.sums: State = {}
        self._spare: State = {}  # Fresh memory for each chunk's sum would cost more than the sum.
        self.kept: list[tuple[Tensor, Indices, NDArray[np.float64]]] = []
        """Updates, their trials and their weights, for an aggregator that needs them all."""

    def add(
        self, reply: State, trial: Indices, weights: NDArray[np.float64], support: Support | None = None
    ) -> NDArray[np.bool_] | None:
        """Count N lanes' replies, whose "update" it may overwrite. Says which were good, unless all were.

        A single lane's update may be shortened to a `support`.
        """
        if "update" in reply:
            reply = reply | {"update": self.aggregator.prepare(reply["update"])}
        alone, good = len(trial) == 1, None
        # A lone reply is weighted as it is added, which spares a large model two passes over memory.
        sums = reply if alone else self._sum(reply, trial, weights)
        # A bad value shows in the sums, so that good rounds need no look at each lane.
        check = sum(total.sum().item() for name, total in sums.items() if name != "counters")
        if not math.isfinite(check):
            finite = torch.stack(
                [entry.isfinite().reshape(len(trial), -1).all(1) for entry in reply.values()]
            ).all(0)
            good = finite.cpu().numpy()
            if not good.any():
                return good
            reply, trial, weights = (
                {name: entry[finite] for name, entry in reply.items()},
                trial[good],
                weights[good],
            )
            sums = reply if alone else self._sum(reply, trial, weights)
        self.weight += np.bincount(trial, weights, self.trials)
        if alone:
            self._add_lane(reply, int(trial[0]), float(weights[0]), support)
        else:
            self._merge(sums)
        if "update" in reply and not self.aggregator.summable:
            self.kept.append((reply["update"].clone(), trial, weights))
        return good

    def _add_lane(self, reply: State, trial: int, weight: float, support: Support | None) -> None:
        for name, entry in reply.items():
            if support is not None and name == "update":
                support.add(self._row(name, entry, trial, support.size), entry, weight)
            elif name in self.maxima:
                self._row(name, entry, trial, *entry.shape[1:]).clamp_(min=entry)
            elif name in self.sums or self.trials > 1:
                self._row(name, entry, trial, *entry.shape[1:]).add_(entry, alpha=weight)
            else:
                self.sums[name] = torch.mul(entry, weight, out=fresh_like(entry))

    def _row(self, name: str, like: Tensor, trial: int, *shape: int) -> Tensor:
        if name not in self.sums:
            start = lowest(like.dtype) if name in self.maxima else 0
            self.sums[name] = fresh(like, self.trials, *shape).fill_(start)
        return self.sums[name] if self.trials == 1 else self.sums[name][trial : trial + 1]

    def _merge(self, sums: State) -> None:
        for name, total in sums.items():
            if name not in self.sums:
                self.sums[name] = total
            elif name in self.maxima:
                self.sums[name] = torch.maximum(self.sums[name], total)
            else:
                self.sums[name] += total
                self._spare[name] = total

    def _sum(self, reply: State, trial: Indices, weights: NDArray[np.float64]) -> State:
        device = next(iter(reply.values())).device
        index, sums = on_device(trial, device), {}
        columns = _InEachType(weights[None] if self.trials == 1 else weights, device)
        for name, entry in reply.items():
            if name in self.maxima:
                targets = (index[:, None] if entry.ndim == 2 else index).expand_as(entry)
                peak = entry.new_full((self.trials, *entry.shape[1:]), lowest(entry.dtype))
                peak.scatter_reduce_(0, targets, entry, "amax")
                sums[name] = peak if name == "counters" else peak.where(entry.isfinite().all(), torch.nan)
            elif self.trials == 1:
                sums[name] = torch.matmul(columns[entry.dtype], entry, out=self._spare.pop(name, None))
            elif (
                entry.dtype == torch.float64 and is_small(entry) and entry.numel() <= _SHORT_ROW * len(trial)
            ):
                sums[name] = torch.from_numpy(_binned(entry.numpy(), trial, weights, self.trials))
            else:
                weighted = entry * _along_rows(columns[entry.dtype], entry)
                sums[name] = entry.new_zeros(self.trials, *entry.shape[1:]).index_add_(0, index, weighted)
        return sums

    def means(self) -> State:
        """Each entry's weighted mean, or its maximum. They mean nothing for a trial of no weight."""
        if not self.sums:
            return {}
        device = next(iter(self.sums.values())).device
        divisors = _InEachType(self.weight + (self.weight == 0), device)
        means = {
            name: total if name in self.maxima else total.div_(_along_rows(divisors[total.dtype], total))
            for name, total in self.sums.items()
        }
        if self.kept:
            updates, trials, weights = zip(*self.kept, strict=True)
            update, trial, lane_weights = torch.cat(updates), np.concatenate(trials), np.concatenate(weights)
            for one in np.unique(trial):
                lanes = np.flatnonzero(trial == one)
                own = update if len(lanes) == len(update) else take_rows(update, lanes)
                means["update"][one] = self.aggregator.combine(
                    own, torch.from_numpy(lane_weights[lanes]).to(own)
                )
        return means
