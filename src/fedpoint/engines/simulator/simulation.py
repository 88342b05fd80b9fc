"""`simulate` and `Simulation`: a federation's rounds from start to result."""

import atexit
import copy
import inspect
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedpoint import streams
from fedpoint.conditions.participation import Participation
from fedpoint.data.clients import NoRows, Pool
from fedpoint.engines.checkpoints import deferred_interrupt
from fedpoint.engines.links import Links
from fedpoint.engines.randomness import in_plain_modes, seeded
from fedpoint.engines.settings import describe
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.conclusion import conclude, proof
from fedpoint.engines.simulator.evaluation import Evaluator, Values
from fedpoint.engines.simulator.federation import Federation, Outcome
from fedpoint.engines.simulator.guesses import Guesses
from fedpoint.engines.simulator.history import COUNTS, ROUND_COLUMNS, History, Record
from fedpoint.engines.simulator.identity import Identity, Keeper
from fedpoint.engines.simulator.optimum import Reference
from fedpoint.engines.simulator.options import Options
from fedpoint.engines.simulator.progress import with_progress
from fedpoint.engines.simulator.sharding import ShardedFederation
from fedpoint.engines.simulator.spreading import spread
from fedpoint.engines.simulator.trial_models import ModelSource, starting_models
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Method, State
from fedpoint.results.result import Result
from fedpoint.theory.federated import Schedules

STOPS = ("rounds", "converged", "diverged")
_RUNNING, _CONVERGED, _DIVERGED = range(3)
_RESERVED = ("trial", "variant", "round", *ROUND_COLUMNS, "clock", "distance")


@dataclass(eq=False, repr=False)
class Simulation(Options):
    """A run that you step through. It takes the arguments of `simulate`, and checks them when it is built.

    >>> simulation = Simulation(model, clients, SAVIC(), rounds=100, test=test)
    >>> for record in simulation:
    ...     if record.metrics["test_accuracy"] > 0.9:
    ...         break
    >>> simulation.result()
    """

    model: ModelSource
    clients: Any
    method: Method

    @in_plain_modes
    def __post_init__(self) -> None:
        self.check()
        if not isinstance(self.method, Method):
            raise InputError(
                f"method must be a method object such as fp.SAVIC(lr=1e-3), not {self.method!r}."
            )
        models = starting_models(self.model, self.trials, self.seed, self.chosen_device())
        # No part refers back to the simulation: a cycle would keep its memory long after its last use.
        options = Options(**{field.name: getattr(self, field.name) for field in fields(Options)})
        self._assembly = assembly = Assembly(models, self.clients, self.method, options)
        assembly.share_still_buffers()
        self._data, population = assembly.data, len(assembly.data.sizes)
        participation = self.participation or Participation()
        participation.check(population)
        self.method.check(self.setting(assembly.closed_form, population))
        self._evaluator = Evaluator(assembly, _RESERVED)
        schedules = Schedules(self.method, self.noise)
        self._reference = Reference(assembly, schedules) if assembly.closed_form else None
        self._certifier = self._reference if self._reference and self._reference.strongly_convex else None
        if self.tolerance is not None and self._certifier is None:
            raise InputError(
                "tolerance needs a certificate, which only a strongly convex problem has. Use fp.Logistic, "
                "fp.Softmax or fp.Ridge with l2 above 0 and their own loss, or leave tolerance out."
            )
        if self.method.needs_constants and self._reference is not None:
            self.method = self.method.with_constants(self._reference.constants())
        self._federation = self._federate(participation)
        self._guesses = Guesses(assembly, self._federation)
        self._stops = np.full(self._federation.trials, _RUNNING)
        self._last_rounds = np.zeros(self._federation.trials, np.int64)
        extras = ["clock"] * self._federation.asynchronous + ["distance"] * (self._certifier is not None)
        self._history = History([*ROUND_COLUMNS, *self._evaluator.columns, *extras], self._federation.trials)
        self._history.append(dict.fromkeys([*COUNTS, "seconds"], 0) | self._observe(0))
        self._late: tuple[int, Values] | None = None
        self._keeper = Keeper(Identity(assembly, self.method, self._evaluator.test))
        self._keeper.open(self, self.load_state_dict)

    def _federate(self, participation: Participation) -> Federation:
        assembly, numbers = self._assembly, self.method.sweep_table(self.sweep or {})
        variants = max(map(len, numbers.values()), default=1)
        trials = np.tile(np.arange(self.trials), variants)
        start = assembly.start(trials)
        self._start = x = start.pop("x")
        columns = {
            name: x.new_tensor(values).repeat_interleave(self.trials)[:, None]
            for name, values in numbers.items()
        }
        ranks = self.launch.size if self.launch else self.workers
        lanes = max(1, round(len(trials) * participation.mean_size(len(assembly.data.sizes)) / ranks))
        links = Links(self.seed, self.uplink, self.downlink, self.noise, self.method.mirror)
        worker = assembly.worker(self.method, lanes)
        kind = Federation if ranks == 1 else ShardedFederation
        return kind(self.method, worker, participation, links, self.weights, trials, x, start, columns)

    def __iter__(self) -> Iterator[Record]:
        """The remaining rounds."""
        progress = self.progress if self.leads else False
        return with_progress(self._records(), self._history.rounds, self.rounds, progress)

    def run(self) -> Result:
        """Run the remaining rounds, and give the result."""
        for _ in self:
            pass
        return self.result()

    @property
    def _finished(self) -> bool:
        return self._history.rounds >= self.rounds or not np.count_nonzero(self._federation.running)

    def _records(self) -> Generator[Record]:
        self._keeper.open(self, self.load_state_dict)
        with ExitStack() as stack:
            stack.callback(self._keeper.close)
            yield from self._rounds(stack.enter_context(spread(self)) if self.workers > 1 else None)

    def _rounds(self, agree: Callable[[int], int | None] | None) -> Iterator[Record]:
        """`agree` meets the other ranks before each round, and gives None once one of them has stopped."""
        checkpoint, whole = self._keeper.checkpoint, True

        def save() -> None:
            if checkpoint and whole:  # After an error in mid-round, the last saved state is the good one.
                with deferred_interrupt():
                    self._keeper.save(self._history.rounds, self.state_dict)

        # An iterator that a script leaves unfinished is closed only after the folder's lock is gone.
        atexit.register(save)
        try:
            while not self._finished:
                with deferred_interrupt() if checkpoint else nullcontext():
                    whole, running = False, self._federation.running
                    if agree and agree(self._history.rounds) is None:
                        whole = True
                        break
                    self._advance()
                    if checkpoint and checkpoint.due():
                        self._keeper.save(self._history.rounds, self.state_dict)
                    whole = True
                yield self._history.record(running, self._late_values() if self._finished else {})
        finally:
            atexit.unregister(save)
            save()

    def _train(self, round: int) -> Outcome:
        if self._assembly.drift is not None and round > 0:
            try:
                self._use(round)
            except NoRows:
                if self._federation.asynchronous:
                    raise
                return Outcome(np.zeros(self._federation.trials))

        def play_round() -> Outcome:
            with self._own_randomness("training", round):
                return self._federation.run_round(round)

        return self._guesses.run(play_round)

    @in_plain_modes
    def _advance(self) -> None:
        began, federation, round = time.perf_counter(), self._federation, self._history.rounds
        outcome = self._train(round)
        if self._certifier is not None:
            self._certifier.schedules.note(round)
        self._last_rounds += federation.running
        if outcome.diverged is not None:
            self._stop(outcome.diverged, _DIVERGED)
        if self.tolerance is not None and self._certifier is not None:
            close = self._certifier.certified(federation.server["x"], self.tolerance)
            self._stop(close & federation.running, _CONVERGED)
        values: dict[str, Any] = self._observe(round + 1)
        values["dropped"] = self._history.note_drops(outcome.drops) if outcome.drops else 0
        values["train_loss"], values["clients"] = outcome.train_loss, outcome.clients
        values["bytes_up"], values["bytes_down"] = outcome.bytes_up, outcome.bytes_down
        values["seconds"] = time.perf_counter() - began
        self._history.append(values)

    def _stop(self, trials: NDArray[np.bool_], reason: int) -> None:
        self._stops[trials] = reason
        self._federation.running = self._stops == _RUNNING

    def _move_to(self, round: int) -> None:
        """Take up the drifting data as it was after this round."""
        for latest in range(round, -1, -1):
            with suppress(NoRows):
                return self._use(latest)

    def _use(self, round: int) -> None:
        data = self._assembly.read_round(round)
        if len(data.sizes) != self._federation.population or not data.uniform >= self._data.uniform:
            raise InputError(
                f"clients({round}) gives {len(data.sizes)} clients, or rows of several shapes, unlike "
                "clients(0). Keep the same clients in every round; an absent one may have no rows."
            )
        self._data = data
        self._federation.use(data)
        if self._reference is not None:
            self._reference.move_to(round, data)

    def _own_randomness(self, purpose: str, round: int) -> AbstractContextManager[Any]:
        """Dropout and users' transforms draw from the global generators, so each round seeds those."""
        assembly = self._assembly
        users_code = not assembly.closed_form or (purpose != "training" and self.metrics)
        if not users_code and assembly.device.type == "cpu":
            return nullcontext()
        python = (
            purpose != "training" or assembly.survey.obstacle is not None or not isinstance(self._data, Pool)
        )
        stack = ExitStack()
        stack.enter_context(seeded(streams.round_key(self.seed, purpose, round), assembly.device, python))
        if assembly.device.type == "cuda":
            stack.enter_context(torch.cuda.device(assembly.device))
        return stack

    def _observe(self, round: int) -> Values:
        values = self._evaluate(round) if round % self.eval_every == 0 else {}
        if self._certifier is not None:
            values["distance"] = self._certifier.distance(self._federation.server["x"])
        if self._federation.asynchronous:
            values["clock"] = self._federation.queue["clock"]
        return values

    def _evaluate(self, round: int) -> Values:
        if not self._evaluator.columns:
            return {}
        with self._own_randomness("evaluation", round):
            return self._evaluator.measure(self._federation.server, self._data)

    @in_plain_modes
    def _late_values(self) -> Values:
        """The last round's evaluation. It stays out of the stored history, which a longer run shares."""
        round = self._history.rounds
        if not (self._last_rounds % self.eval_every).any():
            return {}
        if self._late is None or self._late[0] != round:
            self._late = round, self._evaluate(round)
        return self._late[1]

    @in_plain_modes
    def result(self) -> Result:
        """The result of the rounds so far."""
        server, rounds = self._federation.server, self._history.rounds
        history = self._history.frame(self._last_rounds, self._late_values())
        if self.sweep:
            history.insert(1, "variant", history["trial"] // self.trials)
        with self._own_randomness("evaluation", rounds):
            tested = self._evaluator.per_client(server)
        result = conclude(
            self._assembly,
            self._federation,
            tested,
            history=history,
            stops=[STOPS[stop] for stop in self._stops],
            settings=copy.deepcopy(self._keeper.identity.settings) | {"rounds": describe(self.rounds)},
            drops=pd.DataFrame(self._history.drop_table(), columns=["trial", "round", "client"]),
            certificates=self._certifier.certificates(server["x"]).tolist() if self._certifier else None,
            prove=proof(
                self._assembly,
                self._reference,
                self.method,
                self._start,
                rounds if self._finished else self.rounds,
            ),
        )
        return result if self._keeper.run_id is None else replace(result, run_id=self._keeper.run_id)

    def _identity(self) -> dict[str, Any]:
        return self._keeper.identity.course

    def state_dict(self) -> State:
        """All that the next round depends on, as tensors that are valid until then."""
        own = {
            "start": self._start,
            "stops": torch.from_numpy(self._stops),
            "last_rounds": torch.from_numpy(self._last_rounds),
        }
        own |= self._reference.state_dict() if self._reference else {}
        return own | self._guesses.state_dict() | self._history.state_dict()

    @in_plain_modes
    def load_state_dict(self, state: State) -> None:
        self._history.load_state_dict(state)
        if self._assembly.drift is not None and self._history.rounds > 1:
            self._move_to(self._history.rounds - 1)
        self._guesses.load_state_dict(state)
        self._start = state["start"].to(self._start.device, copy=True)
        self._stops, self._last_rounds = (state[name].numpy().copy() for name in ("stops", "last_rounds"))
        self._federation.running, self._late = self._stops == _RUNNING, None
        if self._reference is not None:
            self._reference.load_state_dict(state)


def _to_the_end[**Arguments](build: Callable[Arguments, Simulation]) -> Callable[Arguments, Result]:
    def simulate(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        """Train `model` on the clients' data with `method` for some `rounds`, and give the result.

        `model` is any module, or a function that makes one. `clients` has an entry per client, `(x, y)`,
        a dict of tensors or a Dataset; or it is a function from the round to such a list. Neither is changed.

        >>> simulate(model, clients, SAVIC(lr=1e-3), rounds=50, test=(x_test, y_test)).history
        """
        return build(*arguments, **options).run()

    simulate.__qualname__ = "simulate"
    simulate.__signature__ = inspect.signature(build).replace(return_annotation=Result)  # type: ignore[attr-defined]
    return simulate


simulate = _to_the_end(Simulation)
