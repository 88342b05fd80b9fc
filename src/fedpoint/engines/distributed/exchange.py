"""One exchange between ranks that are each a client: every rank's reply in, the same means out on all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint.conditions.packing import pack_floats, unpack_floats
from fedpoint.engines.distributed.pooling import pool
from fedpoint.engines.distributed.team import Team
from fedpoint.engines.links import Links, payload_bytes
from fedpoint.engines.totals import Totals
from fedpoint.methods.aggregators import Aggregator, Mean
from fedpoint.methods.protocol import Exchange, State
from fedpoint.streams import Keys

_TRIAL = np.zeros(1, np.int64)


class Heard(NamedTuple):
    mean: State
    """Empty if no reply was used."""
    share: float
    used: list[int]
    dropped: list[int]


class Wire:
    """Replies are summed in flat collectives. Updates go to every rank if compressed or not summable."""

    def __init__(
        self, team: Team, weights: Sequence[float], links: Links, aggregator: Aggregator, like: Tensor
    ) -> None:
        self.team, self.links, self.aggregator, self._like = team, links, aggregator, like
        self.weights = np.array(weights, float)
        self.bytes_up = 0

    def exchange(self, exchange: Exchange, reply: State | None, state: State, round: int) -> Heard:
        """`reply` is None for a rank that has nothing to say. Sending an update advances `state`."""
        team, links, weights = self.team, self.links, self.weights
        apart = links.uplink is not None or not self.aggregator.summable
        totals = Totals(1, Mean() if apart else self.aggregator, (*exchange.maxima, "counters"))
        payload, verdict = self._like.new_empty(0, dtype=torch.uint8), None
        if reply is not None and weights[team.rank] > 0:
            update = reply.pop("update", None)
            self.bytes_up += payload_bytes(reply)
            if update is not None:
                reply["update"], payload = self._upload(update, state, round, apart)
            verdict = totals.add(reply, _TRIAL, weights[[team.rank]]) is None
        packed = apart and totals.sums.pop("update", None) is not None
        notes = pool(team, totals, [verdict, packed], self._like.device)
        used, dropped = (
            [rank for rank, note in enumerate(notes) if note[0] is kind] for kind in (True, False)
        )
        mean = totals.means()
        if any(note[1] for note in notes):
            mean["update"] = self._combine(team.gather_bytes(payload), used, round)
        return Heard(mean, float(weights[used].sum() / weights.sum()), used, dropped)

    def _upload(self, update: Tensor, state: State, round: int, apart: bool) -> tuple[Tensor, Tensor]:
        """What arrives of the update, and the bytes that stand for it if it travels apart."""
        uplink, packed = self.links.uplink, []

        def transmit(vector: Tensor, keys: Keys, *, contractive: bool) -> tuple[Tensor, int]:
            assert uplink is not None
            packed.append(uplink.pack(vector[0], keys, contractive=contractive))
            return self._unpack(packed[0], self.team.rank, round), len(packed[0])

        update, size = self.links.upload(update, state, _TRIAL, round, _TRIAL + self.team.rank, transmit)
        self.bytes_up += int(size)
        return update, packed[0] if packed else pack_floats(update if apart else update[:0])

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
