"""A simulated federation: the state of its server and clients, and the course of one round."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.arrays import cast, on_device, on_host
from fedpoint.conditions.participation import Arrivals, Buffered, Participation
from fedpoint.data.clients import ClientData, client_weights
from fedpoint.engines.links import Bytes, Links, lag_of, payload_bytes, server_step
from fedpoint.engines.simulator.lanes import Lanes, LaneStore
from fedpoint.engines.simulator.worker import Worker
from fedpoint.engines.totals import Totals
from fedpoint.methods.aggregators import Mean
from fedpoint.methods.protocol import Exchange, Method, State, Summary, choose
from fedpoint.models.footprint import Support
from fedpoint.models.layout import BUFFER_KINDS, buffer_change
from fedpoint.streams import Indices


@dataclass
class Outcome:
    """What one round did, for each trial."""

    clients: NDArray[np.float64]
    train_loss: NDArray[np.float64] | float = math.nan
    bytes_up: NDArray[np.float64] | float = 0
    bytes_down: NDArray[np.float64] | float = 0
    diverged: NDArray[np.bool_] | None = None
    drops: set[tuple[int, int]] = field(default_factory=set)
    """The trial and client of each reply that was left out."""


class Federation:
    """`x` is the `[T, P]` start, `buffers` the flat buffers beside it, `numbers` a sweep's columns."""

    def __init__(
        self,
        method: Method,
        worker: Worker,
        participation: Participation,
        links: Links,
        weighting: str,
        streams: Indices,
        x: Tensor,
        buffers: State,
        numbers: State,
    ) -> None:
        self.method, self.worker, self.participation, self.links = method, worker, participation, links
        self.weighting, self.streams, self.numbers = weighting, streams, numbers
        self.trials, self.population = len(streams), len(worker.data.sizes)
        self.asynchronous = isinstance(participation, Buffered)
        self.server_method = method.with_numbers(numbers)
        self.server = self.server_method.server_state(x) | buffers
        self.buffer_names = tuple(buffers)
        self._suspects: Callable[[], list[bool]] = list
        self.running = np.ones(self.trials, bool)
        self.queue = participation.start(links.seed, streams, self.population)
        kept = self.server_method.client_state(x) | links.client_state(x)
        self.client_state = LaneStore(kept, self.population, " and ".join(kept))
        # What each client last received, where that is not simply what the server has now.
        held = {"x": x} if links.downlink else {}
        if self.asynchronous:
            held = self._message(self.server_method.exchanges(self.server, 0)[-1])
            held |= {"aimed_at": x} if links.downlink else {}
        self.inbox = LaneStore(held, self.population, "the last model received")
        self._counted: tuple[Lanes | None, NDArray[np.float64]] = None, np.zeros(0)
        self._weigh(worker.data.sizes)
        summed = links == Links(links.seed) and type(method.aggregator) is Mean
        self.footprint = worker.follow_tables() if summed and method.only_descends else None

    def _weigh(self, sizes: Indices) -> None:
        self.sizes, self.weights = sizes, client_weights(sizes, self.weighting)
        self.total_weight = self.weights.sum()
        self.equal_sizes = bool((sizes == sizes[0]).all())

    def use(self, data: ClientData) -> None:
        """Go on with other data. If the clients' weights move, so do the server's means over them."""
        self.worker.use(data)
        before = self.weights / self.total_weight
        self._weigh(data.sizes)
        shift, means = self.weights / self.total_weight - before, self.server_method.running_means
        if means and shift.any():
            tables, shares = self._all_client_state(), torch.from_numpy(shift).to(self.server["x"])
            moved = {mean: self.server[mean] + shares @ tables[own] for mean, own in means.items()}
            self.server = self.server | self._where(self.running, moved)

    def _all_client_state(self) -> State:
        return self.client_state.tensors

    @contextmanager
    def undoable(self, suspects: Callable[[], list[bool]]) -> Iterator[Callable[[], None]]:
        """Gives a function that puts all state back to what it was before the block.

        `suspects` says for each shared buffer whether writes to it may be behind an error in this process.
        """
        server, queue = self.server, {name: entry.copy() for name, entry in self.queue.items()}
        with self.client_state.undoable() as undo_clients, self.inbox.undoable() as undo_inbox:

            def undo() -> None:
                self.server, self.queue = server, queue
                undo_clients()
                undo_inbox()

            self._suspects = suspects
            try:
                yield undo
            finally:
                self._suspects = list

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return flags

    def blame(self, error: Exception) -> list[bool]:
        """Which shared buffers to give up before the round is run again. With none, the error stands."""
        return self._suspects()

    def run_round(self, round: int) -> Outcome:
        before = self.server
        # Asynchronous clients get the model when they start a job, not when they finish one.
        starting = self._lanes_where(self.queue["started"] == round) if self.asynchronous else None
        cohort = self._lanes(
            self.participation.draw(self.links.seed, self.streams, round, self.population, self.queue)
        )
        outcome, failed = Outcome(self._per_trial(cohort)), np.zeros(self.trials, bool)
        recipients, model_sent = cohort if starting is None else starting, False
        for exchange in self.server_method.exchanges(before, round):
            message, lanes = self._message(exchange), self._attendance(exchange, cohort)
            if "x" in message and not model_sent:
                self._send_model(message["x"], recipients, round, outcome)
                model_sent = True
            queued = self.asynchronous and not exchange.setup
            self._send_rest(message, recipients if queued else lanes, queued, outcome)
            totals = self._collect(exchange, message, lanes, round, outcome)
            self._update(exchange, totals, round, outcome)
            if outcome.drops:
                held = slice(None) if exchange.trials is None else on_host(exchange.trials)
                failed[held] = ((outcome.clients > 0) & (totals.weight == 0))[held]
        if not math.isfinite(self.server["x"].sum().item()):
            failed |= on_host(~self.server["x"].isfinite().all(1))
        if np.count_nonzero(failed):
            self.server, outcome.diverged = self._where(failed, before), failed
        return outcome

    def _where(self, trials: NDArray[np.bool_], entries: State) -> State:
        """The entries for these trials, and the server's own for the others."""
        return choose(on_device(trials, self.server["x"].device), entries, self.server)

    def _lanes(self, arrivals: Arrivals) -> Lanes:
        trial, client, staleness = arrivals
        lanes = Lanes(trial, self.streams[trial], client, self.sizes[client], self.weights[client], staleness)
        if self.equal_sizes and np.count_nonzero(self.running) == self.trials:
            return lanes
        usable = np.flatnonzero(self.running[trial] & (lanes.sizes > 0))
        return lanes.select(usable[np.argsort(-lanes.sizes[usable], kind="stable")])

    def _lanes_where(self, mask: NDArray[np.bool_]) -> Lanes:
        client, trial = np.nonzero(mask.T)
        return self._lanes(Arrivals(trial, client))

    def _attendance(self, exchange: Exchange, cohort: Lanes) -> Lanes:
        if self.asynchronous and exchange.setup:
            cohort = self._lanes_where(np.ones((self.trials, self.population), bool))
        return cohort if exchange.trials is None else cohort.select(on_host(exchange.trials)[cohort.trial])

    def _message(self, exchange: Exchange) -> State:
        return self.server_method.send(exchange.name, self.server) | {
            name: self.server[name] for name in self.buffer_names
        }

    def _per_trial(self, lanes: Lanes) -> NDArray[np.float64]:
        """How many of the lanes each trial has. A round asks several times, mostly about the same ones."""
        if self._counted[0] is not lanes:
            self._counted = lanes, np.bincount(lanes.trial, minlength=self.trials).astype(float)
        return self._counted[1]

    def _bytes(self, lanes: Lanes, size: Bytes) -> NDArray[np.float64]:
        if isinstance(size, Tensor):
            return np.bincount(lanes.trial, on_host(size), self.trials).astype(float)
        return size * self._per_trial(lanes)

    def _send_model(self, x: Tensor, lanes: Lanes, round: int, outcome: Outcome) -> None:
        if self.links.downlink is None:
            outcome.bytes_down += self._bytes(lanes, payload_bytes({"x": x}) + self.worker.buffer_bytes)
            if self.asynchronous:
                self._hold({"x": x}, lanes)
            return
        for chunk in self.worker.chunks(lanes):
            held, aim = self.inbox.read(chunk, "x")["x"], chunk.spread({"aimed_at": x})
            size = self.links.download(aim["aimed_at"], held, chunk.stream, round, chunk.client)
            self.inbox.write(chunk, {"x": held} | (aim if self.asynchronous else {}))
            outcome.bytes_down += self._bytes(chunk, size + self.worker.buffer_bytes)

    def _send_rest(self, message: State, lanes: Lanes, queued: bool, outcome: Outcome) -> None:
        rest = {name: entry for name, entry in message.items() if name != "x"}
        if rest:
            outcome.bytes_down += self._bytes(lanes, self._bytes_beside_buffers(rest))
        if rest and queued:
            self._hold(rest, lanes)

    def _bytes_beside_buffers(self, entries: State) -> int:
        return payload_bytes(
            {name: entry for name, entry in entries.items() if name not in self.buffer_names}
        )

    def _hold(self, message: State, lanes: Lanes) -> None:
        for chunk in self.worker.chunks(lanes):
            self.inbox.write(chunk, chunk.spread(message))

    def _collect(
        self, exchange: Exchange, message: State, lanes: Lanes, round: int, outcome: Outcome
    ) -> Totals:
        totals = Totals(self.trials, self.method.aggregator, (*exchange.maxima, "counters"))
        for chunk, reply, support, state in self._replies(exchange, message, lanes, round, outcome):
            good = totals.add(reply, chunk.trial, chunk.weights, support)
            self.client_state.write(chunk, state, good)
            if good is not None:
                outcome.drops.update(
                    zip(chunk.trial[~good].tolist(), chunk.client[~good].tolist(), strict=True)
                )
        return totals

    def _replies(
        self, exchange: Exchange, message: State, lanes: Lanes, round: int, outcome: Outcome
    ) -> Iterator[tuple[Lanes, State, Support | None, State]]:
        """Each chunk of lanes, its reply as the server gets it, the support of that, and its new state."""
        current = {name: entry for name, entry in message.items() if name not in self.inbox.tensors}
        for chunk in self.worker.chunks(lanes):
            received = chunk.spread(current) | self.inbox.read(chunk)
            state = self.client_state.read(chunk)
            clients = self.worker.clients(chunk, round, received)
            method = self.method.with_numbers(chunk.spread(self.numbers))
            if self.footprint is not None:
                y = method.take_local_steps(received, state, clients)["y"]
                update, support = self.footprint.change(y, received["x"])
                reply = {"update": update}
            else:
                reply, support = method.reply(exchange.name, received, state, clients), None
            size: Bytes = payload_bytes({name: entry for name, entry in reply.items() if name != "update"})
            if "update" in reply:
                reply["update"], sent = self.links.upload(
                    reply["update"], state, chunk.stream, round, chunk.client
                )
                if support is not None:  # A real client sends all of it.
                    sent = support.size * reply["update"].element_size()
                size = size + sent + self.worker.buffer_bytes
                reply |= clients.buffers()
                self._relate_to_server(reply, received, chunk)
            outcome.bytes_up += self._bytes(chunk, size)
            reply["loss"] = clients.mean_loss()
            yield chunk, reply, support, state

    def _relate_to_server(self, reply: State, received: State, lanes: Lanes) -> None:
        """Allow for a client having started from another model than the server has now."""

        def current(name: str) -> Tensor:
            return lanes.spread({name: self.server[name]})[name]

        if self.links.downlink is not None:
            aimed_at = received["aimed_at"] if self.asynchronous else current("x")
            reply |= lag_of(self.method, received["x"], aimed_at)
        if lanes.staleness is not None and self.links.mirror is None:
            discount = on_device((1.0 + lanes.staleness[:, None]) ** -0.5, reply["update"].device)
            for name in reply.keys() & {"update", "lag"}:
                reply[name] *= discount.to(reply[name].dtype)
        if self.asynchronous and "counters" in reply:  # A stale client must not turn them back.
            reply["counters"] = reply["counters"].maximum(current("counters"))
        if "buffers" in reply:
            reply["buffers"] = buffer_change(reply["buffers"], current("buffers"))

    def _update(self, exchange: Exchange, totals: Totals, round: int, outcome: Outcome) -> None:
        heard = totals.weight > 0
        if not totals.sums or not (count := np.count_nonzero(heard)):
            return
        mean, x = totals.means(), self.server["x"]
        share = cast(on_device(totals.weight[:, None] / self.total_weight, x.device), x)
        changed = server_step(self.server_method, exchange.name, self.server, Summary(mean, share, round))
        self.server = self.server | (changed if count == self.trials else self._where(heard, changed))
        loss = on_host(mean["loss"])
        outcome.train_loss = loss if count == self.trials else np.where(heard, loss, outcome.train_loss)

    def buffer_state(self) -> State:
        """The part of the state that holds models: the server's, and those that clients last received."""
        return _prefixed("server", self.server) | _prefixed("inbox", self.inbox.tensors)

    def state_dict(self) -> State:
        queue = {name: torch.from_numpy(entry) for name, entry in self.queue.items()}
        return (
            self.buffer_state() | _prefixed("clients", self.client_state.tensors) | _prefixed("queue", queue)
        )

    def load_buffers(self, state: State) -> None:
        """Take a state's buffers, which may be others than those held so far."""

        def replaced(group: str, entries: State) -> State:
            own = {name: entry for name, entry in entries.items() if name not in BUFFER_KINDS}
            given = (kind for kind in BUFFER_KINDS if f"{group}.{kind}" in state)
            return own | {
                kind: state[f"{group}.{kind}"].to(self.server["x"].device, copy=True) for kind in given
            }

        self.server = replaced("server", self.server)
        self.inbox.hold(replaced("inbox", self.inbox.tensors))
        self.buffer_names = tuple(kind for kind in BUFFER_KINDS if kind in self.server)

    def load_state_dict(self, state: State) -> None:
        self.load_buffers(state)
        self.server = {
            name: state[f"server.{name}"].to(entry.device, copy=True) for name, entry in self.server.items()
        }
        for group, store in (("clients", self.client_state), ("inbox", self.inbox)):
            for name, table in store.tensors.items():
                table.copy_(state[f"{group}.{name}"])
        self.queue = {name: state[f"queue.{name}"].numpy().copy() for name in self.queue}


def _prefixed(group: str, entries: State) -> State:
    return {f"{group}.{name}": entry for name, entry in entries.items()}
