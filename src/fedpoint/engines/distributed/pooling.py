"""From each rank's totals to the totals of all ranks."""

from typing import Any

import numpy as np
import torch

from fedpoint.arrays import lowest
from fedpoint.engines.distributed.team import Team
from fedpoint.engines.totals import Totals

_WORTH_A_COLLECTIVE = 2**18
"""Entries. Smaller sums are joined, at the cost of a copy."""


def pool(team: Team, totals: Totals, note: Any, device: torch.device) -> list[Any]:
    """Give every rank the sums and weights of all, and return each rank's JSON `note`.

    A rank that counted no reply need not know what a reply holds. Updates that an aggregator has `kept`
    stay where they are.
    """
    entries = {name: (str(total.dtype), total.shape) for name, total in totals.sums.items()}
    weights, described, notes = zip(*team.gather_json([totals.weight.tolist(), entries, note]), strict=True)
    totals.weight = np.sum(weights, 0)
    buckets: dict[tuple[str, bool], list[str]] = {}
    for name, (dtype, shape) in next(filter(None, described), {}).items():
        if name not in totals.sums:
            totals.sums[name] = _neutral(shape, _dtype(dtype), name in totals.maxima, device)
        if name == "update" and not totals.aggregator.summable:
            continue
        if totals.sums[name].numel() >= _WORTH_A_COLLECTIVE:
            totals.sums[name] = team.reduce(totals.sums[name], name in totals.maxima)
        else:
            buckets.setdefault((dtype, name in totals.maxima), []).append(name)
    for (_, maximum), names in buckets.items():
        own = [totals.sums[name] for name in names]
        flat = team.reduce(torch.cat([total.flatten() for total in own]), maximum)
        for name, total, piece in zip(names, own, flat.split([total.numel() for total in own]), strict=True):
            totals.sums[name] = piece.view(total.shape)
    return list(notes)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def _neutral(shape: list[int], dtype: torch.dtype, maximum: bool, device: torch.device) -> torch.Tensor:
    return torch.full(shape, lowest(dtype) if maximum else 0, dtype=dtype, device=device)
