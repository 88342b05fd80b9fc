"""`compare`: choose each method's setting without the test data, then run the chosen ones with it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedpoint.comparison import grids
from fedpoint.comparison.outcome import Comparison, higher_is_better
from fedpoint.conditions.participation import Buffered
from fedpoint.engines.simulator.evaluation import TrainingLoss
from fedpoint.engines.simulator.optimum import sharing_optima
from fedpoint.engines.simulator.simulation import simulate
from fedpoint.engines.simulator.trial_models import ModelSource
from fedpoint.errors import InputError, check_choice, check_count
from fedpoint.methods.protocol import Method
from fedpoint.results.result import Result

_ONLY_AT_THE_ENDS = 2**40
_MOST_STACKED_VALUES = 2**27
"""Of one kind of state in a run. A larger grid is cut into several runs."""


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
    stacks = {name: runner.plan(method, settings[name]) for name, method in named.items()}

    chosen, results, scores, edges = {}, {}, [], {}
    for number, (name, method) in enumerate(named.items()):
        best = 0
        if len(settings[name]) > 1:
            tried = pd.concat(runner.score(stack, criterion, number) for stack in stacks[name]).sort_index()
            best = criterion.best(tried)
            labels = pd.DataFrame([{"method": name} | setting for setting in settings[name]])
            scores.append(labels.join(tried).assign(chosen=tried.index == best))
        chosen[name] = settings[name][best]
        edges[name] = grids.edges(grid_of[name], chosen[name])
        results[name] = runner.run(grids.with_setting(method, chosen[name]), f"{number}-final-{best}")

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
    ) -> "_Criterion":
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

    def best(self, tried: pd.DataFrame) -> int:
        return int(tried.sort_values(["diverged", self.name], ascending=[True, not self.maximize]).index[0])


@dataclass(frozen=True)
class _Runner:
    model: ModelSource
    clients: Any
    options: dict[str, Any]

    def run(self, method: Method, folder: str, **changes: Any) -> Result:
        parent = self.options.get("checkpoint")
        own: dict[str, Any] = {"checkpoint": parent and Path(parent, folder)}
        return simulate(self.model, self.clients, method, **self.options | own | changes)

    def plan(self, method: Method, settings: list[grids.Setting]) -> list[grids.Stack]:
        """The runs that try the settings. A run of no rounds refuses a mistake before any time is spent."""
        first = grids.with_setting(method, settings[0])
        about = self.run(first, "", rounds=0, checkpoint=None, workers=1, progress=False).settings
        uplink, downlink, participation = map(self.options.get, ("uplink", "downlink", "participation"))
        remembers = downlink or (uplink and uplink.feeds_back) or isinstance(participation, Buffered)
        if not first.aggregator.summable or self.options.get("checkpoint"):
            # The server holds a cohort's updates; and checkpoints are cut by this rule, so they resume by it.
            remembers = uplink or downlink or participation
        copies = about["clients"] if remembers or first.client_state(torch.zeros(1, 1)) else 1
        most = _MOST_STACKED_VALUES // (about["parameters"] * copies * self.options["trials"])
        return list(grids.stacks(method, settings, max(1, most)))

    def score(self, stack: grids.Stack, criterion: _Criterion, number: int) -> pd.DataFrame:
        """Each setting's mean criterion after the last round, and how many of its trials diverged."""
        result = self.run(
            stack.method,
            f"{number}-tuning-{stack.places[0]}",
            sweep=stack.sweep or None,
            eval_every=_ONLY_AT_THE_ENDS,
            **criterion.options,
        )
        history = result.history
        if criterion.column not in history or history[criterion.column].isna().all():
            raise InputError(f"This model and loss give no {criterion.name}. Use select='loss'.")
        last = history.drop_duplicates("trial", keep="last")[criterion.column].to_numpy()
        failed = np.equal(result.stops, "diverged") | ~np.isfinite(last)
        by_setting = pd.DataFrame(
            {criterion.name: np.where(failed, np.nan, last), "diverged": failed},
            index=np.repeat(stack.places, self.options["trials"]),
        ).groupby(level=0)
        return by_setting.agg({criterion.name: "mean", "diverged": "sum"})
