"""The outcome of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import nn

from fedpoint.errors import NoGuarantee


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


@dataclass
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
    """A row per client: `client`, `rows` and, with a test set per client, `test_rows` and trial 0's metrics."""
    label_counts: pd.DataFrame | None = None
    """Training rows by client (index) and class (columns), where the targets are classes."""
    certificates: Sequence[float] | None = None
    prove: Callable[[float], pd.DataFrame] | None = field(default=None, repr=False)

    @property
    def model(self) -> nn.Module:
        return self.models[0]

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
