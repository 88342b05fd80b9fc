"""The sites' figures for one model, checked and pooled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.engines.simulator.evaluation import TrainingLoss
from fedpoint.engines.totals import Totals
from fedpoint.flower.faults import Fault
from fedpoint.flower.job import BaseJob
from fedpoint.flower.shapes import require_finite
from fedpoint.flower.wire import group_of, grouped
from fedpoint.methods.aggregators import Mean
from fedpoint.methods.protocol import State
from fedpoint.theory.certificate import finish_certificate


def blank_observation(job: BaseJob, x: Tensor, certify: bool, tally: State) -> State:
    seen = {"figures": torch.zeros(len(job.columns), dtype=torch.float64), "test_rows": torch.tensor(0)}
    if certify:
        seen["pieces"] = torch.zeros(1, x.shape[1] + 2, dtype=torch.float64)
    return seen | grouped("tally", tally)


def check_observation(seen: State) -> None:
    """Figures may be NaN, as a regression's accuracy is. Pieces that are not finite certify nothing."""
    require_finite(group_of("tally", seen))
    if seen["test_rows"] < 0 or ("pieces" in seen and (seen["pieces"][0, -2:] < 0).any()):
        raise Fault("malformed")


@dataclass(frozen=True)
class Observation:
    job: BaseJob
    weights: NDArray[np.float64]
    """Of all sites, in the objective."""
    seen: Mapping[int, State]
    """By site, for those that answered."""

    def figures(self) -> dict[str, float]:
        """Each column's mean over the sites that have a value."""
        metrics, means = self.job.engine_options().metrics or {}, {}
        test_rows = np.array([int(seen["test_rows"]) for seen in self.seen.values()])
        for place, column in enumerate(self.job.columns):
            values = np.array([float(seen["figures"][place]) for seen in self.seen.values()])
            on_training_data = isinstance(metrics.get(column), TrainingLoss)
            weights = self.weights[list(self.seen)] if on_training_data else test_rows
            if (known := (weights > 0) & ~np.isnan(values)).any():
                means[column] = float(np.average(values[known], weights=weights[known]))
        return means

    def per_site(self) -> dict[int, dict[str, float]]:
        return {
            site: {"test_rows": int(seen["test_rows"])}
            | dict(zip(self.job.columns, seen["figures"].tolist(), strict=True))
            for site, seen in self.seen.items()
        }

    def tally(self, blank: State) -> State:
        tallies = [group_of("tally", seen) for seen in self.seen.values()]
        return {name: sum((tally[name] for tally in tallies), zeros) for name, zeros in blank.items()}

    def certificate(self, strong_convexity: float, sites: Sequence[int]) -> float | None:
        """For the fit to these sites' rows. None unless each has sent its piece: fewer bound nothing."""
        if not all("pieces" in self.seen.get(site, ()) for site in sites):
            return None
        totals = Totals(1, Mean(), ())
        pieces = torch.cat([self.seen[site]["pieces"] for site in sites])
        if not pieces.isfinite().all():
            return None
        totals.add({"pieces": pieces}, np.zeros(len(sites), np.int64), self.weights[list(sites)])
        return float(finish_certificate(totals.means()["pieces"], strong_convexity, len(sites))[0])
