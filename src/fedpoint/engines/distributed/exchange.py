"""One exchange between ranks that are each a client: every rank's reply in, the same means out on all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.arrays import fresh_copy
from fedpoint.conditions.packing import pack_floats, unpack_floats
from fedpoint.engines.distributed.pooling import Report, gather_reports, pool
from fedpoint.engines.distributed.team import Team
from fedpoint.engines.links import Links, payload_bytes
from fedpoint.engines.totals import Totals
from fedpoint.methods.aggregators import Aggregator, Mean
from fedpoint.methods.protocol import State
from fedpoint.streams import Indices, Keys

_TRIAL = np.zeros(1, np.int64)


class Reply(NamedTuple):
    """A rank's reply as it reaches the others."""

    entries: State | None
    """None if it has nothing to say."""
    maxima: tuple[str, ...]
    size: int = 0
    payload: Tensor | None = None
    """The bytes that stand for the update, if it travels apart."""


class Note(NamedTuple):
    heading: Any
    verdict: bool | None
    """Whether the rank's reply is finite, if it has one."""
    packed: bool


class Roll(NamedTuple):
    """What one collective tells of the ranks and their replies."""

    reply: Reply
    totals: Totals
    reports: list[Report]

    @property
    def notes(self) -> list[Note]:
        return [Note(*report.note) for report in self.reports]


class Heard(NamedTuple):
    mean: State
    """Empty if no reply was used."""
    share: float
    used: list[int]
    dropped: list[int]


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


class _LoneTotals(Totals):
    """The only rank's reply is the mean, so its weight need not be multiplied in and divided out."""

    def add(
        self, reply: State, trial: Indices, weights: NDArray[np.float64], support: object = None
    ) -> NDArray[np.bool_] | None:
        if not all(map(is_finite, reply.values())):
            return np.zeros(1, bool)
        # Copies, since the server may keep or overwrite a mean.
        self.sums = {name: fresh_copy(one) for name, one in reply.items()}
        self.weight = weights
        return None

    def means(self) -> State:
        return dict(self.sums)


class Wire:
    """Replies are summed in flat collectives. Updates go to every rank if compressed or not summable."""

    def __init__(
        self, team: Team, weights: Sequence[float], links: Links, aggregator: Aggregator, like: Tensor
    ) -> None:
        self.team, self.links, self.aggregator, self._like = team, links, aggregator, like
        self.weights = np.array(weights, float)
        self._client = _TRIAL + team.rank
        self._total_weight = sum(weights)
        self._apart = links.uplink is not None or not aggregator.summable
        self.bytes_up = 0

    def send(self, entries: State | None, maxima: tuple[str, ...], state: State, round: int) -> Reply:
        """Sending an update advances `state`."""
        if entries is None or not self.weights[self.team.rank]:
            return Reply(None, maxima)
        size = payload_bytes({name: entry for name, entry in entries.items() if name != "update"})
        if "update" not in entries:
            return Reply(entries, maxima, size)
        update, sent, payload = self._upload(entries["update"], state, round)
        if not self._apart:
            update = self.aggregator.prepare(update)
        return Reply(entries | {"update": update}, maxima, size + sent, payload)

    def call_roll(self, heading: Any, reply: Reply, buffers: State) -> Roll:
        """Exchange each rank's JSON `heading`, and how its reply went. It may be called again."""
        rank, verdict = self.team.rank, None
        totals = (Totals if self.team.size > 1 else _LoneTotals)(1, Mean(), (*reply.maxima, "counters"))
        if reply.entries is not None:
            verdict = totals.add(reply.entries | buffers, _TRIAL, self.weights[rank : rank + 1]) is None
            reply = reply._replace(size=reply.size + payload_bytes(buffers))
        packed = self._apart and totals.sums.pop("update", None) is not None
        return Roll(reply, totals, gather_reports(self.team, totals, Note(heading, verdict, packed)))

    def hear(self, roll: Roll, round: int) -> Heard:
        reply, totals, reports = roll
        self.bytes_up += reply.size
        pool(self.team, totals, reports, self._like.device)
        _, verdicts, packed = zip(*roll.notes, strict=True)
        used, dropped = ([rank for rank, one in enumerate(verdicts) if one is kind] for kind in (True, False))
        mean = totals.means()
        if any(packed):
            payload = self._like.new_empty(0, dtype=torch.uint8) if reply.payload is None else reply.payload
            mean["update"] = self._combine(self.team.gather_bytes(payload), used, round)
        return Heard(mean, float(totals.weight[0]) / self._total_weight, used, dropped)

    def _upload(self, update: Tensor, state: State, round: int) -> tuple[Tensor, int, Tensor | None]:
        """What arrives of the update, its size, and the bytes that stand for it if it travels apart."""
        uplink, packed = self.links.uplink, []

        def transmit(vector: Tensor, keys: Keys, *, contractive: bool) -> tuple[Tensor, int]:
            assert uplink is not None
            packed.append(uplink.pack(vector[0], keys, contractive=contractive))
            return self._unpack(packed[0], self.team.rank, round), len(packed[0])

        update, size = self.links.upload(update, state, _TRIAL, round, self._client, transmit)
        return update, int(size), packed[0] if packed else pack_floats(update) if self._apart else None

    def _unpack(self, payload: Tensor, rank: int, round: int) -> Tensor:
        links, like = self.links, self._like
        if links.uplink is None:
            return unpack_floats(payload, like.dtype)[None]
        key, contractive = links.keys("uplink", 0, round, rank), links.carries_errors_over
        return links.uplink.unpack(payload, like.shape[1], key, contractive=contractive, like=like)[None]

    def _combine(self, payloads: Sequence[Tensor], used: Sequence[int], round: int) -> Tensor:
        totals = Totals(1, self.aggregator, ())
        # The simulator's order, on which a trimmed mean's ties depend.
        for rank in sorted(used, key=lambda rank: -self.weights[rank]):
            totals.add({"update": self._unpack(payloads[rank], rank, round)}, _TRIAL, self.weights[[rank]])
        return totals.means()["update"]
