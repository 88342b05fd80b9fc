"""The outcome of a run."""

import platform
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from fedpoint.errors import NoGuarantee
from fedpoint.results.storage import StrPath
from fedpoint.results.weights import state_of
from fedpoint.version import __version__
lazy from fedpoint.report.curves import final_values
lazy from fedpoint.report.plots import plot_curves
lazy from fedpoint.report.words import upper_bound
lazy from fedpoint.results.folder import save


def _versions() -> dict[str, str]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, np, pd)}
    return {"fedpoint": __version__, "python": platform.python_version(), **libraries}


@dataclass(frozen=True)
class Execution:
    """How the rounds were run, and why."""

    mode: str
    chunk: int
    compilation: str
    device: str
    reason: str

    def __str__(self) -> str:
        return f"{self.mode} on {self.device}, chunk {self.chunk}, {self.compilation}: {self.reason}"


@dataclass(repr=False, eq=False)
class Result:
    """What `simulate` returns. Singular fields speak of trial 0, plural ones of every trial."""

    models: Sequence[nn.Module]
    history: pd.DataFrame
    """A row per trial and round; round 0 is the start."""
    stops: Sequence[str]
    execution: Execution
    settings: dict[str, Any]
    """The run's arguments as JSON values."""
    drops: pd.DataFrame
    """`trial`, `round` and `client` of each update that was left out."""
    per_client: pd.DataFrame | None = None
    """A row per client: `client`, `rows` and, given a test set each, `test_rows` and trial 0's metrics."""
    label_counts: pd.DataFrame | None = None
    """Training rows by client (index) and class (columns), where the targets are classes."""
    certificates: Sequence[float] | None = None
    prove: Callable[[float], pd.DataFrame] | None = None
    average_models: Sequence[nn.Module] | None = None
    """Each trial's weighted average of its iterates, for methods whose guarantee speaks of that."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells runs apart, so that none is saved over another. A continued run keeps it."""
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values of your own, saved with the run. `fedpoint.report.notes` lists those in the report."""
    versions: dict[str, str] = field(default_factory=_versions)

    @property
    def model(self) -> nn.Module:
        return self.models[0]

    @property
    def average_model(self) -> nn.Module | None:
        return None if self.average_models is None else self.average_models[0]

    @property
    def state_dict(self) -> dict[str, Tensor]:
        """The weights and buffers. A loaded run has them even where it cannot rebuild the model."""
        return state_of(self.models, 0)

    @property
    def state_dicts(self) -> list[dict[str, Tensor]]:
        return [state_of(self.models, trial) for trial in range(len(self.models))]

    @property
    def rounds(self) -> int:
        """How many rounds the longest trial ran."""
        return int(self.history["round"].to_numpy().max(initial=0))

    @property
    def stopped(self) -> str:
        """Why the run ended: "rounds", "converged" or "diverged"."""
        return self.stops[0]

    @property
    def certificate(self) -> float | None:
        """A sure upper bound on the distance to the optimum, if the problem is strongly convex."""
        return None if self.certificates is None else self.certificates[0]

    def guarantee(self, delta: float = 0.01) -> pd.DataFrame:
        """The tightest proved bound for each round: `round`, `rms` and `quantile`."""
        if self.prove is None:
            raise NoGuarantee("A guarantee needs the run's data. Call guarantee() on what simulate returned.")
        return self.prove(delta)

    def plot(
        self,
        y: str | Sequence[str] | None = None,
        *,
        x: str = "round",
        delta: float | None = 0.01,
        log: bool | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Plot the trials' median and quantile band of history columns (default: every metric).

        `x` is "round", "bytes" or "seconds". The guarantee at `delta` is drawn too, where one applies.
        Example: `result.plot("test_accuracy", x="bytes").savefig("accuracy.png")`.
        """
        try:
            guarantee = None if delta is None else self.guarantee(delta)
        except NoGuarantee:
            guarantee = None
        return plot_curves(self.history, y, x=x, guarantee=guarantee, log=log, ax=ax)

    def save(self, folder: StrPath) -> Path:
        """Write the run folder, which `fedpoint.load` opens. It is never written over another run."""
        return save(self, folder)

    def __repr__(self) -> str:
        facts = [f"rounds={self.rounds}", f"stopped={self.stopped!r}"]
        if len(self.stops) > 1:
            facts.insert(0, f"trial 0 of {len(self.stops)}")
        finals = final_values(self.history[self.history["trial"] == 0]).dropna(axis=1)
        facts += [f"{name}={values.iloc[0]:.4g}" for name, values in finals.items() if len(values)]
        if self.certificate is not None:
            facts.append(f"certificate={upper_bound(self.certificate)}")
        return f"Result({', '.join(facts)})"
