"""Figure 1 of "Local Methods with Adaptivity via Scaling" (Chezhegov et al., arXiv:2406.00846)."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

import fedpoint as fp
from fedpoint.errors import InputError, check_choice, check_count, check_number
from fedpoint.experiments.savic_results import Run, Runs

CLIENTS, LOCAL_STEPS, HELD_OUT = 10, 18, 0.1
LEVELS = (30, 50, 70)
"""The percentage of each client's rows that are of its main class."""
RELATIVE_FLOOR = 0.01
"""The paper names no floor. Without a real one, a unit that is dead on one batch takes enormous steps."""
_MOST_STEP_SIZES = 8


class Variant(NamedTuple):
    scaling: str
    scope: str
    first_lr: float
    """Where the search for a step size starts."""
    first_quick_lr: float


VARIANTS = {
    "sgd": Variant("none", "global", 1e-2, 1e-1),
    "adam-global": Variant("adam", "global", 1e-4, 1e-3),
    "adam-local": Variant("adam", "local", 1e-4, 1e-3),
    "oasis-global": Variant("oasis", "global", 1e-3, 1e-3),
    "oasis-local": Variant("oasis", "local", 1e-3, 1e-3),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which part of the experiment to run. `quick` swaps ResNet-18 for a small dense network."""

    data: str
    quick: bool
    rounds: int
    trials: int
    batch_size: int
    levels: Sequence[int] = LEVELS
    variants: Sequence[str] = tuple(VARIANTS)
    grids: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The step sizes to try for a variant. Any other is searched for."""
    tune_level: int | None = None
    tune_rounds: int | None = None
    seed: int = 0
    device: str | None = None
    precision: str | None = None
    checkpoints: bool = True

    def __post_init__(self) -> None:
        for name in ("rounds", "trials", "batch_size", "tune_rounds"):
            if (count := getattr(self, name)) is not None:
                check_count("--" + name.replace("_", "-"), count)
        for name in (*self.variants, *self.grids):
            check_choice("A variant", name, VARIANTS)
        for level in (*self.levels, *[self.tune_level] * (self.tune_level is not None)):
            check_number("A level", level, least=10, most=100)
        for lr in (lr for grid in self.grids.values() for lr in grid):
            check_number("A step size", lr, above=0)
        if self.precision is not None:
            check_choice("--precision", self.precision, ("bf16",))


class Experiment:
    """Clients share 90% of the training rows. The rest choose step sizes; the test set is reported."""

    def __init__(self, plan: Plan, runs: Runs, tell: Callable[[str], None]) -> None:
        self.plan, self.runs, self.tell = plan, runs, tell
        (x, y), self.test, classes = fp.datasets.load(plan.data, plan.seed)
        if not plan.quick and x.ndim != 4:
            raise InputError(f"ResNet-18 needs images, and {plan.data} holds none. Add --quick.")
        self.model: Callable[[], nn.Module] = (
            partial(fp.MLP, x[0].numel(), len(classes), 32)
            if plan.quick
            else partial(fp.ResNet18, len(classes), x.shape[1])
        )
        order = np.random.default_rng(plan.seed).permutation(len(y))
        by_class = torch.from_numpy(order[np.argsort(y.numpy()[order], kind="stable")])
        held = torch.arange(len(y)) % round(1 / HELD_OUT) == 0
        self.train, self.validation = ((x[rows], y[rows]) for rows in (by_class[~held], by_class[held]))
        self.clients: dict[int, list[Any]] = {}
        same = {name: getattr(plan, name) for name in ("quick", "trials", "batch_size", "seed", "precision")}
        runs.claim(same | {"data": f"{list(x.shape)}, mean size {x[:1000].double().abs().mean():.5f}"})

    def complete(self) -> None:
        """Run what is missing. The level that is tuned on goes first, to give a full panel early."""
        plan = self.plan
        for level in sorted(plan.levels, key=lambda level: level != plan.tune_level):
            for variant in plan.variants:
                lr, tried = self.tune(plan.tune_level or level, variant)
                chosen = Run(level, variant, lr, plan.rounds)
                self.score(chosen)
                self.runs.choose(chosen, at_edge=lr in (min(tried), max(tried)))

    def tune(self, level: int, variant: str) -> tuple[float, list[float]]:
        """The best step size and all those tried. A search goes on until both neighbours are worse."""
        plan, first = self.plan, VARIANTS[variant]
        given = plan.grids.get(variant)
        tried = list(given or [first.first_quick_lr if plan.quick else first.first_lr])
        while True:
            best = max(
                tried, key=lambda lr: self.score(Run(level, variant, lr, plan.tune_rounds or plan.rounds))
            )
            untried = [lr for lr in neighbours(best) if lr not in tried]
            if given or not untried or len(tried) >= _MOST_STEP_SIZES:
                return best, tried
            tried += untried

    def score(self, run: Run) -> tuple[float, ...]:
        """Higher is better: fewer diverged trials, then validation accuracy, then validation loss."""
        if self.runs.rows(run).empty:
            checkpoint = self.runs.folder / "checkpoints" / run.name
            self.runs.add(run, self._history(run, checkpoint if self.plan.checkpoints else None))
            shutil.rmtree(checkpoint, ignore_errors=True)
            rows = self.runs.rows(run)
            self.tell(
                f"{run.name}: validation accuracy {rows['validation_accuracy'].mean():.1%}, "
                f"{rows['seconds'].sum() / self.plan.trials:.1f} s"
            )
        last = self.runs.rows(run).drop_duplicates("trial", keep="last")
        loss = last["validation_loss"].fillna(math.inf).mean()
        return -last["diverged"].sum(), round(last["validation_accuracy"].mean(), 9), -loss, -run.lr

    def _history(self, run: Run, checkpoint: Any) -> pd.DataFrame:
        plan, variant = self.plan, VARIANTS[run.variant]
        if run.level not in self.clients:
            scheme = fp.MainClass(run.level / 100)
            self.clients[run.level] = fp.partition(self.train, CLIENTS, scheme, seed=plan.seed)
        method = fp.SAVIC.paper(
            lr=run.lr,
            scaling=variant.scaling,
            scope=variant.scope,
            local_steps=LOCAL_STEPS,
            batch_size=plan.batch_size,
            relative_floor=RELATIVE_FLOOR,
        )
        result = fp.simulate(
            self.model,
            self.clients[run.level],
            method,
            rounds=run.rounds,
            test=self.test,
            trials=plan.trials,
            seed=plan.seed,
            device=plan.device,
            precision=plan.precision,
            checkpoint=checkpoint,
        )
        history = result.history[["trial", "round", "train_loss", "test_loss", "test_accuracy", "seconds"]]
        ends = pd.DataFrame(
            [self._validate(model) for model in result.models],
            index=history.drop_duplicates("trial", keep="last").index,
        )
        failed = np.equal(result.stops, "diverged") | np.isin(range(plan.trials), result.drops["trial"])
        return history.join(ends).assign(diverged=failed[history["trial"]])

    @torch.no_grad()
    def _validate(self, model: nn.Module) -> dict[str, float]:
        (x, y), device = self.validation, next(model.eval().parameters()).device
        output = torch.cat([model(part.to(device)).cpu() for part in x.split(self.plan.batch_size)])
        return {
            "validation_loss": nn.functional.cross_entropy(output, y).item(),
            "validation_accuracy": (output.argmax(1) == y).double().mean().item(),
        }


def neighbours(lr: float) -> list[float]:
    """The step sizes on either side in the series 0.01, 0.03, 0.1, 0.3, 1."""
    position = round(2 * math.log10(lr))
    return [float(f"{3 if each % 2 else 1}e{each // 2}") for each in (position - 1, position + 1)]
