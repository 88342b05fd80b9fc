"""From each rank's totals to the totals of all ranks."""

import json
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from fedpoint.arrays import NUMPY_TYPES, lowest
from fedpoint.engines.distributed.team import Team
from fedpoint.engines.totals import Totals

_WORTH_A_COLLECTIVE = 2**18
"""Entries. Smaller sums are joined, at the cost of a copy."""
_MOST_ENCLOSED = 2**17
"""Bytes, of all ranks together."""


class Report(NamedTuple):
    """What a rank says of its totals."""

    note: Any
    weight: list[float]
    entries: dict[str, tuple[str, list[int]]]
    """The dtype and shape of each sum. A rank that counted no reply need not know what a reply holds."""
    enclosed: bytes
    """The sums themselves, if they are so small that waiting for the ranks again would cost more."""


def gather_reports(team: Team, totals: Totals, note: Any) -> list[Report]:
    """Every rank's report, with its JSON `note`."""
    if team.size == 1:
        return [Report(note, totals.weight.tolist(), {}, b"")]
    sums = totals.sums.values()
    entries = {name: (str(one.dtype).removeprefix("torch."), one.shape) for name, one in totals.sums.items()}
    message = [json.dumps([note, totals.weight.tolist(), entries]).encode(), b"\n"]
    plain = all(one.is_cpu and one.dtype in NUMPY_TYPES for one in sums)
    if plain and team.size * sum(one.nbytes for one in sums) <= _MOST_ENCLOSED:
        message += [one.numpy(force=True).tobytes() for one in sums]
    parts = (one.partition(b"\n") for one in team.gather(b"".join(message)))
    return [Report._make([*json.loads(text), enclosed]) for text, _, enclosed in parts]


def pool(team: Team, totals: Totals, reports: Sequence[Report], device: torch.device) -> None:
    """Give every rank the sums and weights of all. Updates that an aggregator has `kept` stay in place."""
    if team.size == 1:
        return
    totals.weight = reduce(np.add, [np.array(report.weight) for report in reports])
    if not (counted := [report for report in reports if report.entries]):
        return
    if all(report.enclosed for report in counted):
        _add_enclosed(totals, counted, device)
    else:
        _reduce(team, totals, counted[0], device)


def _add_enclosed(totals: Totals, reports: Sequence[Report], device: torch.device) -> None:
    own = []
    for report in reports:
        arrays, start = {}, 0
        for name, (dtype, shape) in report.entries.items():
            arrays[name] = np.frombuffer(report.enclosed, dtype, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
        own.append(arrays)
    with np.errstate(over="ignore", invalid="ignore"):
        for name, first in own[0].items():
            total, combine = first.copy(), np.maximum if name in totals.maxima else np.add
            for arrays in own[1:]:
                combine(total, arrays[name], out=total)
            totals.sums[name] = torch.from_numpy(total).to(device)


def _reduce(team: Team, totals: Totals, sample: Report, device: torch.device) -> None:
    buckets: dict[tuple[str, bool], list[str]] = {}
    for name, (dtype, shape) in sample.entries.items():
        if name not in totals.sums:
            totals.sums[name] = _neutral(shape, getattr(torch, dtype), name in totals.maxima, device)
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


def _neutral(shape: list[int], dtype: torch.dtype, maximum: bool, device: torch.device) -> torch.Tensor:
    return torch.full(shape, lowest(dtype) if maximum else 0, dtype=dtype, device=device)
