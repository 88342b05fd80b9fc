"""Bounds on the distance `|x - x*|` for random block updates of a `zeta`-contraction.

Block `i` updates with probability `p[i]`, independently of the past and of the error. The error's conditional
mean has root mean square at most `bias`, and the rest at most `spread`. The fixed point moves by at most
`drift` before each step. These three are one number, or one per step. `start` bounds the first distance.
"""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.stats import binom

from fedpoint.errors import check_count, check_number
from fedpoint.theory.bounds.arguments import (
    Array,
    check_delta,
    contractions,
    per_step,
    probabilities,
    sizes,
)


def contraction_rms(
    *,
    zeta: ArrayLike,
    p: ArrayLike = 1.0,
    start: float,
    steps: int,
    bias: ArrayLike = 0.0,
    spread: ArrayLike = 0.0,
    drift: ArrayLike = 0.0,
) -> Array:
    """B2: a bound on `sqrt(E|x - x*|^2)`. Divided by `sqrt(delta)`, it fails with probability <= `delta`.

    >>> contraction_rms(zeta=0.5, start=8, steps=3).tolist()
    [8.0, 4.0, 2.0, 1.0]
    """
    check_number("start", start, least=0)
    chances = probabilities(p)
    low, high = math.sqrt(chances.min()), math.sqrt(chances.max())
    named = {"zeta": contractions(zeta), "bias": bias, "spread": spread, "drift": drift}
    columns = [per_step(name, values, steps).tolist() for name, values in named.items()]
    radius = start / low
    curve = [float(start)]
    for gain, b, s, sigma in zip(*columns, strict=True):
        radius += sigma / low
        if math.isfinite(radius + b + s):
            worst = min(max(gain * b / (1 - gain * gain), low * radius), high * radius)
            idle = math.sqrt(radius - worst) * math.sqrt(radius + worst)
            radius = math.hypot(idle, gain * worst + b, s)
        else:
            radius = math.inf
        curve.append(high * radius)
    return np.array(curve)


def contraction_rms_limit(
    *, zeta: ArrayLike, p: ArrayLike = 1.0, bias: ArrayLike = 0.0, spread: ArrayLike = 0.0
) -> Array:
    """Where B2 settles without drift. For equal probabilities it does not depend on them."""
    gain, chances, b = contractions(zeta), probabilities(p), sizes("bias", bias)
    gap = 1 - gain**2
    level = (gain * b + np.hypot(b, np.sqrt(gap) * sizes("spread", spread))) / gap
    return np.sqrt(chances.max() / chances.min()) * level


def mean_rate(*, zeta: float, p: ArrayLike = 1.0) -> float:
    """The factor `chi = sqrt(1 - min(p) (1 - zeta^2))` that a step gains in the mean."""
    return math.sqrt(1 - probabilities(p).min() * (1 - contractions(zeta) ** 2))


def weighted_path_length(moves: ArrayLike, *, rate: float, steps: int) -> Array:
    """The sum of `rate^(l - h) * moves[h]` over the steps `h = 1..l`: old moves are forgotten."""
    check_number("rate", rate, least=0, most=1)
    lengths = per_step("moves", moves, steps).tolist()
    return np.array(list(accumulate(lengths, lambda total, move: rate * total + move, initial=0.0)))


def mean_distance(
    *,
    zeta: float,
    p: ArrayLike = 1.0,
    start: float,
    steps: int,
    error: ArrayLike = 0.0,
    drift: ArrayLike = 0.0,
) -> Array:
    """The operator paper's Proposition 1, a bound on `E|x - x*|`. `error` bounds the whole error's RMS."""
    check_number("start", start, least=0)
    chances, chi = probabilities(p), mean_rate(zeta=zeta, p=p)
    pushes = chi * per_step("drift", drift, steps) + per_step("error", error, steps)
    curve = chi ** np.arange(steps + 1) * start + weighted_path_length(pushes, rate=chi, steps=steps)
    return np.sqrt(chances.max() / chances.min()) * curve


def markov_quantile(mean: ArrayLike, delta: float) -> Array:
    """`mean / delta`. Applied to `mean_distance`, it is the operator paper's Lemma 9."""
    check_delta(delta)
    return sizes("mean", mean) / delta


def sure_updates(p: float, steps: int, delta: float) -> Array:
    """For each number of steps, the largest `j` with `P(fewer than j updates) <= delta`."""
    check_number("p", p, above=0, most=1)
    check_count("steps", steps, least=0)
    check_delta(delta)
    return binom.ppf(delta, np.arange(steps + 1), p)


def one_block_quantile(*, zeta: float, p: float, start: float, steps: int, delta: float) -> Array:
    """Proposition 5 where it is true: one block, no error, no drift. Each update gains `zeta`."""
    return sizes("start", start) * contractions(zeta) ** sure_updates(p, steps, delta)


def bounded_error_limit(*, zeta: ArrayLike, error: ArrayLike) -> Array:
    """Corollary 1, corrected: almost surely `limsup max_i |x_i - x*_i| <= error / (1 - zeta)`.

    `error` bounds every block's error surely, `zeta` bounds the gain matrix's row sums, and nothing drifts.
    """
    return sizes("error", error) / (1 - contractions(zeta))


def fixed_point_certificate(residual: ArrayLike, *, zeta: ArrayLike) -> Array:
    """B7 for an operator: `|x - x*| <= |x - T x| / (1 - zeta)`."""
    return sizes("residual", residual) / (1 - contractions(zeta))


def gradient_certificate(gradient_norm: ArrayLike, *, mu: float) -> Array:
    """B7 for a `mu`-strongly convex loss: `|z - z*| <= |grad f(z)| / mu`."""
    check_number("mu", mu, above=0)
    return sizes("gradient_norm", gradient_norm) / mu
