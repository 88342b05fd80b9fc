"""A simulated federation whose cohorts are spread over the ranks of a team."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpoint import streams
from fedpoint.engines.distributed.pooling import gather_reports, pool
from fedpoint.engines.distributed.team import LostRank, Team
from fedpoint.engines.randomness import seeded
from fedpoint.engines.simulator.federation import Federation, Outcome
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.engines.totals import Totals
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Exchange, State
from fedpoint.streams import Indices

_PLACED_ONE_BY_ONE = 256
_PROCEED, _STOP, _GATHER = range(3)


class FailedOnSomeRank(Exception):
    """Raised on all ranks together, so that they can go back to the start of the round."""


def balance(costs: NDArray[Any], ranks: int) -> Indices:
    """A rank for each cost. The largest go in turn to the least loaded rank, and the rest level the loads."""
    order, owners = np.argsort(-costs, kind="stable"), np.empty(len(costs), np.int64)
    large, rest = order[:_PLACED_ONE_BY_ONE], order[_PLACED_ONE_BY_ONE:]
    loads = [(0.0, rank) for rank in range(ranks)]
    for item, cost in zip(large.tolist(), costs[large].tolist(), strict=True):
        load, owners[item] = least = loads[0]
        heapq.heapreplace(loads, (load + cost, least[1]))
    if len(rest):
        taken = np.bincount(owners[large], costs[large], ranks)
        room = (costs.sum() / ranks - taken).clip(min=0).cumsum()
        ends = costs[rest].cumsum()
        owners[rest] = np.searchsorted(room[:-1] / room[-1], (ends - costs[rest] / 2) / ends[-1])
    return owners


class ShardedFederation(Federation):
    """Every rank runs the server, and trains its part of each cohort.

    A client that keeps state always trains on one rank, so that only sums cross. Its state is copied to
    the other ranks when someone asks for the `state_dict`, and when the team parts.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.team: Team | None = None
        self._first_sizes = self.sizes
        self._homes: Indices | None = None
        self._scattered = False

    @contextmanager
    def working_with(self, team: Team) -> Iterator[None]:
        """Share the rounds, calling `agree` before each. When one rank leaves the block, all are done."""
        self.team = team
        if self.client_state.tensors:
            self._homes = balance(self._costs(self._first_sizes), team.size)
        try:
            try:
                yield
            except GeneratorExit:  # The user's loop ended early, between two rounds.
                self._vote(_STOP)
                raise
            self._vote(_STOP)
        finally:
            self.team = None
            team.close()

    def agree(self, round: int = 0) -> int | None:
        """The round that rank 0 runs next, or None if some rank has stopped."""
        return self._vote(_PROCEED, round)

    def _vote(self, wish: int, round: int = 0) -> int | None:
        """Meet the other ranks between rounds. The strongest wish is served first."""
        while (team := self.team) is not None:
            plan = [round, *self.running] if team.rank == 0 else [0] * (1 + self.trials)
            decision, agreed, *running = team.reduce(torch.tensor([wish, *map(int, plan)]), True).tolist()
            if decision == _PROCEED:
                self.running = np.array(running, bool)
                return int(agreed)
            self._gather(team)
            if decision == _STOP:
                self.team = None
            elif wish == _GATHER:
                break
        return None

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        assert self.team is not None
        return self.team.reduce(torch.tensor(flags, dtype=torch.int64), True).bool().tolist()

    def blame(self, error: Exception) -> list[bool]:
        return self.on_any_rank(self._suspects()) if isinstance(error, FailedOnSomeRank) else []

    def _gather(self, team: Team) -> None:
        if self._scattered:
            for rank in range(team.size):
                clients = np.flatnonzero(self._homes == rank).tolist()
                for table in self.client_state.tensors.values():
                    table[:, clients] = team.broadcast(table[:, clients], rank)
            self._scattered = False

    def _all_client_state(self) -> State:
        if self._scattered:
            self._vote(_GATHER)
        return self.client_state.tensors

    def state_dict(self) -> State:
        self._all_client_state()
        if self._scattered:
            raise LostRank(
                "The clients' state was lost when the workers were interrupted. Start a new simulation; "
                "with checkpoint= it continues from the last saved round."
            )
        return super().state_dict()

    def load_state_dict(self, state: State) -> None:
        if self.team is not None:
            raise InputError("Leave the loop over a simulation with workers before loading a state into it.")
        super().load_state_dict(state)
        self._scattered = False

    def _costs(self, sizes: Indices) -> NDArray[np.float64]:
        """The rows that clients of these sizes work through in a round."""
        distinct, which = np.unique(sizes.clip(min=1), return_inverse=True)
        method = self.method
        rows = [method.largest_batch(size) * method.typical_steps(size) for size in distinct.tolist()]
        return np.array(rows, float)[which]

    def _owners(self, lanes: Lanes, ranks: int) -> Indices:
        if self._homes is not None:
            return self._homes[lanes.client]
        clients, which, trials = np.unique(lanes.client, return_inverse=True, return_counts=True)
        return balance(self._costs(self.sizes[clients]) * trials, ranks)[which]

    def _collect(
        self, exchange: Exchange, message: State, lanes: Lanes, round: int, outcome: Outcome
    ) -> Totals:
        team, device = self.team, self.server["x"].device
        assert team is not None
        owners, own = self._owners(lanes, team.size), replace(outcome, drops=set())
        own.bytes_up, self._scattered = np.zeros(self.trials), self._homes is not None
        # Ranks that shared a seed would give their clients the same dropout masks.
        key = streams.round_key(self.links.seed, f"rank {team.rank}/{exchange.name}", round)
        totals, note = Totals(self.trials, self.method.aggregator, ()), None
        try:
            with seeded(key, device):
                totals = super()._collect(exchange, message, lanes.select(owners == team.rank), round, own)
            note = own.bytes_up.tolist(), list(own.drops), [lanes.width, int(lanes.sizes.sum())]
        except Exception:
            if not any(self._suspects()):
                raise
        reports = gather_reports(team, totals, note)
        if any(report.note is None for report in reports):
            raise FailedOnSomeRank
        pool(team, totals, reports, device)
        sizes, drops, cohorts = zip(*(report.note for report in reports), strict=True)
        if any(cohort != cohorts[0] for cohort in cohorts):
            raise InputError(
                f"The ranks see different clients in round {round}. Each calls the functions for drifting "
                "data and delays itself, so seed them with the round."
            )
        dropped = {(trial, client) for some in drops for trial, client in some}
        outcome.bytes_up += np.sum(sizes, 0)
        outcome.drops |= dropped
        if "update" in totals.sums and not totals.aggregator.summable:
            pairs = zip(lanes.trial.tolist(), lanes.client.tolist(), strict=True)
            good = np.array([pair not in dropped for pair in pairs])
            self._share_updates(team, totals, lanes.select(good), owners[good])
        return totals

    def _share_updates(self, team: Team, totals: Totals, lanes: Lanes, owners: Indices) -> None:
        """In the order of one process, on which a trimmed mean's ties depend."""
        updates = totals.sums["update"].new_empty(lanes.width, totals.sums["update"].shape[1])
        if totals.kept:
            own = np.flatnonzero(owners == team.rank).tolist()
            updates[own] = torch.cat([kept[0] for kept in totals.kept])
        for rank in range(team.size):
            rows = np.flatnonzero(owners == rank).tolist()
            updates[rows] = team.broadcast(updates[rows], rank)
        totals.kept = [(updates, lanes.trial, lanes.weights)]
