"""The search behind `fp.plan`: which step and batch size reach a target soonest, or what stands in the way.

Closed forms rank the candidates. Only the guarantee itself decides whether the winner reaches the target.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedpoint.errors import NoGuarantee
from fedpoint.theory.bounds.arguments import Array
from fedpoint.theory.constants import Constants
from fedpoint.theory.fedgd import Analysis, K
from fedpoint.theory.frames import Conditions

# As shares of the largest step that the proofs allow.
_STEPS = np.concatenate([[0.99, 0.97, 0.94, 0.9, 0.85], np.geomspace(0.8, 1e-5, 50)])
_HORIZONS = np.unique(np.geomspace(1, 1e9, 700).round())
# A smaller batch is worth this factor in rounds.
_PATIENCE = 1.25

_REMEDIES = {
    "noise": "Lower the noise's scale",
    "uplink": "Round the uplink more finely",
    "downlink": "Round the downlink more finely",
}


class Unreachable(NoGuarantee):
    """No proved bound reaches the target. `floor` is about the least distance that one does reach.

    `cause` is "noise", "uplink", "downlink", "minibatch", "rounding" or "rounds".
    """

    def __init__(self, message: str, floor: float = np.nan, cause: str = "") -> None:
        super().__init__(message)
        self.floor, self.cause = floor, cause


class Candidate(NamedTuple):
    rounds: float
    """An estimate, like the next three."""
    reached: float
    """Where the bound stands then."""
    floor: float
    """Its least within the rounds allowed."""
    limit: float
    """Its least in any number of rounds."""
    analysis: Analysis


@dataclass(frozen=True)
class Search:
    constants: Constants
    conditions: Conditions
    start: Array
    distance: float
    delta: float
    max_rounds: int

    def solve(self, batch_size: int | None, smaller_batches: bool) -> tuple[Analysis, pd.DataFrame]:
        """The chosen run, and its guarantee up to the first round that reaches the target."""
        candidates = self._candidates(batch_size)
        best = _soonest(candidates)
        cheaper = self._smaller_batch(best) if smaller_batches and best.rounds <= self.max_rounds else best
        for candidate in (best,) if cheaper is best else (cheaper, best):
            if (frame := self._confirmed(candidate)) is not None:
                return candidate.analysis, frame
        raise self._unreachable(candidates, batch_size)

    def _smaller_batch(self, best: Candidate) -> Candidate:
        chosen = best
        if self.constants.problem.model.slope is not None:
            for power in reversed(range(int(self.constants.sizes.max() - 1).bit_length())):
                smaller = _soonest(self._candidates(2**power))
                if smaller.rounds > _PATIENCE * best.rounds:
                    break
                chosen = smaller
        return chosen

    def _candidates(self, batch_size: int | None) -> list[Candidate]:
        steps = _STEPS * 2 / self.constants.client_smoothness.max()
        # A step that is written in three digits can be typed again without leaving the plan.
        rounded = [float(f"{step:.3g}") for step in steps]
        usable = [step for step in rounded if step * self.constants.mu > 1e-14] or rounded[:1]
        return [
            self._rated(Analysis([(self.constants, step)], batch_size, self.conditions, self.start))
            for step in usable
        ]

    def _rated(self, analysis: Analysis) -> Candidate:
        horizons = np.union1d(_HORIZONS, [self.max_rounds])
        estimates = [
            (route.limit + route.start * route.rate ** horizons[:, None])
            / self.delta ** (1 / K[: len(route.limit)])
            for route in analysis.routes()
        ]
        curve = np.nanmin(np.hstack(estimates), axis=1) + analysis.allowance(horizons)
        first = int(np.argmax(curve <= self.distance))
        rounds = horizons[first] if curve[first] <= self.distance else np.inf
        return Candidate(
            rounds, curve[first], curve[horizons <= self.max_rounds].min(), curve.min(), analysis
        )

    def _confirmed(self, candidate: Candidate) -> pd.DataFrame | None:
        if candidate.rounds > 3 * self.max_rounds:
            return None
        horizon = int(candidate.rounds) + 2
        while True:
            frame = candidate.analysis.frame(min(horizon, self.max_rounds), self.delta)
            if len(reached := np.flatnonzero(frame["quantile"].to_numpy()[1:] <= self.distance)):
                return frame.iloc[: reached[0] + 2]
            if horizon >= self.max_rounds:
                return None
            horizon *= 2

    def _unreachable(self, candidates: list[Candidate], batch_size: int | None) -> Unreachable:
        floor = min(candidate.floor for candidate in candidates)
        cause, account = self._cause(candidates, batch_size)
        return Unreachable(
            f"No proved bound reaches a distance of {self.distance:g} with probability "
            f"{1 - self.delta:.12g}. Within {self.max_rounds:,} rounds the floor is about {floor:.3g}. "
            + account,
            floor,
            cause,
        )

    def _cause(self, candidates: list[Candidate], batch_size: int | None) -> tuple[str, str]:
        full = self._candidates(None) if self.constants.samples(batch_size) else candidates
        best = _soonest(full)
        if full is not candidates and best.rounds <= self.max_rounds:
            return (
                "minibatch",
                "Its main cause is the minibatch, whose noise forces a small step. Raise batch_size.",
            )
        calm = replace(self, conditions=Conditions(self.conditions.participation))
        blocked_anyway = calm._limit() > self.distance
        ratio, p = self.constants.client_smoothness.max() / self.constants.mu, best.analysis.p.min()
        if np.isfinite(best.rounds) or (blocked_anyway and ratio / p > self.max_rounds):
            needed = f"about {float(f'{best.rounds:.2g}'):,.0f}" if np.isfinite(best.rounds) else "far more"
            return "rounds", (
                f"The target takes {needed} rounds, as the condition number is {ratio:.3g} and the rarest "
                f"client's probability is {p:.3g}. Scale the features alike, raise l2, or raise max_rounds."
            )
        if blocked_anyway:
            return "rounding", "Its main cause is float64's rounding. Raise l2, or accept a larger distance."
        without = {
            name: replace(self, conditions=replace(self.conditions, **{name: None}))._limit()
            for name in _REMEDIES
            if getattr(self.conditions, name) is not None
        }
        cause = min(without, key=without.__getitem__)
        return cause, (
            f"Its main cause is the {cause}, without which it would fall to {without[cause]:.3g}. "
            f"{_REMEDIES[cause]}, raise l2, or accept a larger distance or delta."
        )

    def _limit(self) -> float:
        return min(candidate.limit for candidate in self._candidates(None))


def _soonest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: (candidate.rounds, candidate.reached))
