"""What the guarantees of all engines share: checks of the conditions, and the choice among bounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedpoint.conditions.compression import Compressor
from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Bernoulli, Cohort, Participation
from fedpoint.errors import NoGuarantee
from fedpoint.theory.bounds import ORDERS, quantile_from_moments
from fedpoint.theory.bounds.arguments import Array

# Covers the rounding of a bound's own arithmetic, since some bounds are attained.
MARGIN = 1 + 1e-9


@dataclass(frozen=True)
class Conditions:
    participation: Participation | None = None
    uplink: Compressor | None = None
    downlink: Compressor | None = None
    noise: Noise | None = None


class Curve(NamedTuple):
    name: str
    rms: Array
    quantile: Array

    @classmethod
    def from_moments(cls, name: str, moments: Array, delta: float) -> Curve:
        """From `[steps + 1]` root mean squares, or `[steps + 1, k]` moments of the first k `ORDERS`."""
        table = moments.reshape(len(moments), -1)
        return cls(name, table[:, 0], quantile_from_moments(table, delta, ORDERS[: table.shape[1]]))


def tightest(index: str, curves: Sequence[Curve], allowance: Array | float) -> pd.DataFrame:
    """The least bound in each row. All of them are fixed before the run, so choosing costs no confidence."""
    names = np.array([curve.name for curve in curves])
    columns: dict[str, object] = {index: np.arange(len(curves[0].rms))}
    used = {}
    for column, label in (("rms", "rms_bound"), ("quantile", "bound")):
        values = np.array([getattr(curve, column) for curve in curves])
        least = values.min(0)
        columns[column] = least * MARGIN + allowance
        used[label] = np.where(np.isfinite(least), names[values.argmin(0)], "none")
    return pd.DataFrame(columns | {"bound": used["bound"], "rms_bound": used["rms_bound"]})


def exact_probabilities(participation: Participation | None, needed: Sequence[bool], word: str) -> Array:
    """The chance per round of each client or block that is `needed`."""
    participation = participation or Participation()
    if type(participation) not in (Participation, Cohort, Bernoulli):
        raise NoGuarantee(
            f"The proofs need each {word} to take part with a known probability, independently of the past, "
            f"which {type(participation).__name__} does not promise. Use fp.Bernoulli or fp.Cohort."
        )
    chances = np.asarray(participation.probabilities(len(needed)))
    if len(absent := np.flatnonzero(np.asarray(needed) & (chances == 0))):
        raise NoGuarantee(
            f"The proofs need every {word} to take part, but {word} {absent[0]} has probability 0."
        )
    return chances[np.asarray(needed)]


def check_variance(spread: Array, bias: Array, noise: object) -> None:
    if not (np.isfinite(spread).all() and np.isfinite(bias).all()):
        raise NoGuarantee(
            f"The proofs need errors of finite variance, which {noise} does not have. Use a lighter tail."
        )
