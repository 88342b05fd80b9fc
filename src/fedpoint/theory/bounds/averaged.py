"""Bounds on the residual `|x - T x|` of an `alpha`-averaged operator, which need not contract."""

import numpy as np
from numpy.typing import ArrayLike

from fedpoint.errors import NoGuarantee, check_number
from fedpoint.theory.bounds.arguments import Array, per_step, probabilities, shaped, sizes
from fedpoint.theory.bounds.contraction import sure_updates


def averaged_residual(
    *,
    alpha: float,
    p: ArrayLike = 1.0,
    start: ArrayLike,
    steps: int,
    bias: ArrayLike = 0.0,
    spread: ArrayLike = 0.0,
    drift: ArrayLike = 0.0,
    radius: float | None = None,
) -> Array:
    """B4, which corrects Propositions 2 and 4: a bound on `E[mean |x - T x|^2]`.

    Entry `N` is for the mean over the first `N` iterates, the start included, so entry 0 is infinite.
    Divided by `delta`, it bounds that mean, and so the best residual, with probability `1 - delta`.

    `start` bounds the first distance to a fixed point, as one number or one per block. With bias or drift,
    `radius` must bound `|x - x*|` and `|T x - x*|` along the whole run.
    """
    check_number("alpha", alpha, above=0, below=1)
    chances, first = probabilities(p), sizes("start", start)
    b, sigma = per_step("bias", bias, steps), per_step("drift", drift, steps)
    if radius is None:
        if b.any() or sigma.any():
            raise NoGuarantee(
                "With biased errors or drift, an averaged operator needs a sure bound on the iterates' "
                "distance to the fixed points. Give radius=, or use centred errors and no drift."
            )
        radius = 0.0
    check_number("radius", radius, least=0)
    potential = np.sum(
        first**2 / (shaped("p", chances, first.shape, "(blocks,)") if first.ndim else chances.min())
    )
    added = per_step("spread", spread, steps) ** 2 + b * (b + 2 * radius)
    added = added + sigma * (sigma + 2 * radius) / chances.min()
    means = (potential + added.cumsum()) / np.arange(1, steps + 1)
    return np.concatenate([[np.inf], alpha / (1 - alpha) * means])


def one_block_residual(*, alpha: float, p: float, start: float, steps: int, delta: float) -> Array:
    """Proposition 6 where it is true: one block, no error, no drift.

    With probability `1 - delta`, the last `|x - T x|^2` is at most `alpha / (1 - alpha) * start^2 / (j + 1)`,
    where `j` updates have been made with that probability.
    """
    check_number("alpha", alpha, above=0, below=1)
    return alpha / (1 - alpha) * sizes("start", start) ** 2 / (sure_updates(p, steps, delta) + 1)
