"""`compare`: choose each method's setting without the test data, then run the chosen ones with it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedpoint.comparison import grids
from fedpoint.comparison.outcome import Comparison, higher_is_better
from fedpoint.conditions.participation import Buffered
from fedpoint.engines.simulator.evaluation import TrainingLoss
from fedpoint.engines.simulator.optimum import sharing_optima
from fedpoint.engines.simulator.replay import Recording, Replayable
from fedpoint.engines.simulator.trial_models import ModelSource
from fedpoint.errors import InputError, check_choice, check_count
from fedpoint.methods.protocol import Method
from fedpoint.results.result import Result

_ONLY_AT_THE_ENDS = 2**40
_MOST_STACKED_VALUES = 2**27
"""Of one kind of state in a run. A larger grid is cut into several runs."""
_MOST_RECORDED_BYTES = 2**28


@sharing_optima()
def compare(
    model: ModelSource,
    clients: Any,
    methods: Mapping[str, Method] | Sequence[Method],
    *,
    rounds: int,
    trials: int = 1,
    grid: Mapping[str, Any] | None = None,
    validation: Any = None,
    test: Any = None,
    select: str = "loss",
    maximize: bool | None = None,
    **options: Any,
) -> Comparison:
    """Tune each method over `grid` and run its best setting, all on the same starts, cohorts and batches.

    The best setting has the fewest diverged trials, and then the best mean of `select` ("loss", "accuracy"
    or one of `metrics`, for which `maximize` gives the direction) on `validation` after the last round.
    Without `validation` it has the lowest loss on the training data. `test` never takes part in the choice.
    Other options are those of `simulate`.

    >>> methods = {"FedAvg": FedAvg(), "SAVIC": SAVIC()}
    >>> grid = {"FedAvg": {"lr": [0.03, 0.1, 0.3]}, "SAVIC": {"lr": [1e-3, 3e-3, 1e-2]}}
    >>> compare(model, clients, methods, rounds=50, trials=5, grid=grid, validation=held, test=test).table()
    """
    check_count("rounds", rounds)
    if "sweep" in options:
        raise InputError("compare makes its own sweeps. Pass the values as grid=.")
    if validation is not None and validation is test:
        raise InputError("validation and test are the same data, which would flatter the result. Split it.")
    named = grids.named_methods(methods)
    grid_of = grids.grids_by_method(named, grid)
    settings = {name: grids.settings_of(grid_of[name]) for name in named}
    criterion = _Criterion.of(select, maximize, validation, options.get("metrics") or {})
    reported = validation if test is None else test
    runner = _Runner(model, clients, options | {"rounds": rounds, "trials": trials, "test": reported})
    plans = {name: runner.plan(method, settings[name]) for name, method in named.items()}

    chosen, results, scores, edges = {}, {}, [], {}
    for number, (name, method) in enumerate(named.items()):
        best, recording = 0, None
        if len(settings[name]) > 1:
            tried, recording = runner.tune(plans[name], criterion, number)
            best = criterion.best(tried)
            labels = pd.DataFrame([{"method": name} | setting for setting in settings[name]])
            scores.append(labels.join(tried).assign(chosen=tried.index == best))
        chosen[name] = settings[name][best]
        edges[name] = grids.edges(grid_of[name], chosen[name])
        final = runner.simulation(grids.with_setting(method, chosen[name]), f"{number}-final-{best}")
        results[name] = final.run() if recording is None else final.replay(recording)
        del final, recording  # The next method needs their memory.

    tuning = pd.concat(scores, ignore_index=True) if scores else pd.DataFrame()
    tuning = tuning[sorted(tuning, key=[criterion.name, "diverged", "chosen"].count)]
    directions = {} if select in ("loss", "accuracy") else {select: criterion.maximize}
    comparison = Comparison(results, chosen, edges, tuning, criterion.name, test is not None, directions)
    for remark in comparison.warnings:
        warnings.warn(remark, stacklevel=3)
    return comparison


@dataclass(frozen=True)
class _Criterion:
    name: str
    column: str
    maximize: bool
    options: dict[str, Any]
    """What makes a run measure it, in place of the test data and the user's metrics."""

    @classmethod
    def of(
        cls, select: str, maximize: bool | None, validation: Any, metrics: Mapping[str, Any]
    ) -> _Criterion:
        check_choice("select", select, ("loss", "accuracy", *metrics))
        own = select not in ("loss", "accuracy")
        if own and maximize is None:
            raise InputError(f"Say whether more {select} is better: maximize=True or maximize=False.")
        higher = higher_is_better(select) if maximize is None else maximize
        if validation is not None:
            options = {"test": validation, "metrics": {select: metrics[select]} if own else None}
            return cls(f"validation_{select}", select if own else f"test_{select}", higher, options)
        if select != "loss":
            raise InputError(f"select={select!r} is measured on held-out data. Pass validation= as well.")
        return cls("training_loss", "full", higher, {"test": None, "metrics": {"full": TrainingLoss()}})

    def scores(self, result: Result, places: NDArray[np.int64]) -> pd.DataFrame:
        """Each setting's mean after the last round, and its diverged trials. `places` is by trial."""
        history = result.history
        if self.column not in history or history[self.column].isna().all():
            raise InputError(f"This model and loss give no {self.name}. Use select='loss'.")
        last = history.drop_duplicates("trial", keep="last")[self.column].to_numpy()
        failed = np.equal(result.stops, "diverged") | ~np.isfinite(last)
        trials = pd.DataFrame({self.name: np.where(failed, np.nan, last), "diverged": failed}, index=places)
        return trials.groupby(level=0).agg({self.name: "mean", "diverged": "sum"})

    def best(self, tried: pd.DataFrame) -> int:
        return int(tried.sort_values(["diverged", self.name], ascending=[True, not self.maximize]).index[0])


class _Plan(NamedTuple):
    stacks: list[grids.Stack]
    records: bool
    """Whether the run of a single setting is recorded, so that it need not run again if it is chosen."""


@dataclass(frozen=True)
class _Runner:
    model: ModelSource
    clients: Any
    options: dict[str, Any]

    def simulation(self, method: Method, folder: str, **changes: Any) -> Replayable:
        parent = self.options.get("checkpoint")
        own: dict[str, Any] = {"checkpoint": parent and Path(parent, folder)}
        return Replayable(self.model, self.clients, method, **self.options | own | changes)

    def plan(self, method: Method, settings: list[grids.Setting]) -> _Plan:
        """The runs that try the settings. A run of no rounds refuses a mistake before any time is spent."""
        first, options = grids.with_setting(method, settings[0]), self.options
        unrun = self.simulation(first, "", rounds=0, checkpoint=None, workers=1, progress=False)
        about = unrun.result().settings
        uplink, downlink, participation = map(options.get, ("uplink", "downlink", "participation"))
        remembers = downlink or (uplink and uplink.feeds_back) or isinstance(participation, Buffered)
        if not first.aggregator.summable or options.get("checkpoint"):
            # The server holds a cohort's updates; and checkpoints are cut by this rule, so they resume by it.
            remembers = uplink or downlink or participation
        copies = about["clients"] if remembers or first.client_state(torch.zeros(1, 1)) else 1
        most = _MOST_STACKED_VALUES // (about["parameters"] * copies * options["trials"])
        in_memory = not options.get("checkpoint") and options.get("workers", 1) == 1
        records = in_memory and unrun.can_record(options["rounds"], _MOST_RECORDED_BYTES)
        if records and not unrun.gains_from_sweeps:
            most = 1
        return _Plan(list(grids.stacks(method, settings, max(1, most))), records)

    def tune(self, plan: _Plan, criterion: _Criterion, number: int) -> tuple[pd.DataFrame, Recording | None]:
        """The scores of all settings, and the best one's recording if it has one."""
        tried, best = pd.DataFrame(), None
        for stack in plan.stacks:
            scores, recording = self._try(stack, criterion, number, plan.records and not stack.sweep)
            tried = pd.concat([tried, scores]).sort_index()
            best = recording if criterion.best(tried) in stack.places else best
            del recording
        return tried, best

    def _try(
        self, stack: grids.Stack, criterion: _Criterion, number: int, record: bool
    ) -> tuple[pd.DataFrame, Recording | None]:
        simulation = self.simulation(
            stack.method,
            f"{number}-tuning-{stack.places[0]}",
            sweep=stack.sweep or None,
            eval_every=_ONLY_AT_THE_ENDS,
            **criterion.options,
        )
        every = self.options.get("eval_every", 1)
        result, recording = simulation.record(every) if record else (simulation.run(), None)
        return criterion.scores(result, np.repeat(stack.places, self.options["trials"])), recording
