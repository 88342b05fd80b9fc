"""A run that is measured on other data afterwards, without being trained again."""

from dataclasses import replace
from typing import NamedTuple

from fedpoint.engines.randomness import in_plain_modes
from fedpoint.engines.simulator.execution import NEVER
from fedpoint.engines.simulator.history import History
from fedpoint.engines.simulator.simulation import Simulation
from fedpoint.methods.protocol import State
from fedpoint.models.first_call import attributes
from fedpoint.results.result import Execution, Result
from fedpoint.theory.federated import Schedules


class Recording(NamedTuple):
    state: State
    history: History
    models: dict[int, State]
    """The server's after each round that is to be evaluated."""
    execution: Execution
    schedules: Schedules | None


class Replayable(Simulation):
    @property
    def gains_from_sweeps(self) -> bool:
        """Whether the variants of a sweep would share calls, a trace or a graph."""
        plan = self._federation.worker.plan
        return plan.stacked or plan.cuda_graphs or plan.trace_from != NEVER

    def can_record(self, rounds: int, most_bytes: int) -> bool:
        models = sum(self._federation.server[name].nbytes for name in self._assembly.layouts)
        size = rounds // self.eval_every * models + sum(entry.nbytes for entry in self.state_dict().values())
        return self._assembly.drift is None and not self._assembly.survey.python_state and size <= most_bytes

    def _models(self) -> State:
        return {name: self._federation.server[name].clone() for name in self._assembly.layouts}

    def record(self, every: int) -> tuple[Result, Recording | None]:
        """There is no recording if training changed Python attributes, which it would not hold, or if
        more buffers came to move."""
        objective = self._assembly.objective
        before = attributes(objective), objective.carried_names
        models = {record.round: self._models() for record in self if record.round % every == 0}
        result, schedules = self.result(), self._reference.schedules if self._reference else None
        if (attributes(objective), objective.carried_names) != before:
            return result, None
        return result, Recording(self.state_dict(), self._history, models, result.execution, schedules)

    @in_plain_modes
    def replay(self, recording: Recording) -> Result:
        """The result of a recorded run that differed from this new one only in what it evaluated."""
        trained = [name for name in self._history.columns if name not in self._evaluator.columns]
        for round in range(1, recording.history.rounds + 1):
            values = recording.history.values(round, trained)
            if round in recording.models:
                self._federation.server = self._federation.server | recording.models[round]
                values |= self._evaluate(round)
            self._history.append(values)
        if self._reference and recording.schedules:
            self._reference.schedules = recording.schedules
        self._history.drops = recording.history.drops
        self.load_state_dict(recording.state | self._history.state_dict())
        return replace(self.result(), execution=recording.execution)
