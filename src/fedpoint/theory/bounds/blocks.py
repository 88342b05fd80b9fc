"""Higher moments block by block, and the quantiles that follow from them."""

import numpy as np
from numpy.typing import ArrayLike

from fedpoint.errors import InputError, check_count
from fedpoint.theory.bounds.arguments import Array, check_delta, contractions, probabilities, shaped, sizes
from fedpoint.theory.bounds.contraction import contraction_rms_limit

ORDERS = (2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0)
"""The moments that guarantees try. Since the grid is fixed, taking the best costs no confidence."""


def quantile_from_moments(moments: ArrayLike, delta: float, orders: ArrayLike = ORDERS) -> Array:
    """B1: the least of `||X||_k * delta^(-1/k)`, where the last axis of `moments` runs over the orders."""
    check_delta(delta)
    with np.errstate(over="ignore"):
        return np.min(sizes("moments", moments) * delta ** (-1 / _orders(orders, least=1)), axis=-1)


def block_moments(
    *,
    gain: ArrayLike,
    p: ArrayLike = 1.0,
    start: ArrayLike,
    steps: int,
    bias: ArrayLike = 0.0,
    spread: ArrayLike = 0.0,
    drift: ArrayLike = 0.0,
    orders: ArrayLike = ORDERS,
    weights: ArrayLike | None = None,
    p_most: ArrayLike | None = None,
    spread_of_parts: ArrayLike | None = None,
) -> Array:
    """B3: bounds on `(E|x - x*|^k)^(1/k)`, as `[steps + 1, orders]`. Pass them to `quantile_from_moments`.

    `start` bounds each block's first distance. `gain` is the Lipschitz constant of a single block, or a
    matrix `M` with `|T_i x - T_i y| <= sum_j M_ij |x_j - y_j|`.

    With `weights`, `gain` has one entry per block, `M_ij = gain[i] * weights[j]`, and the result is for the
    weighted sum of the blocks: the server's model.

    `bias` and `spread` broadcast to `[steps, orders, blocks]`; `drift`, and `gain` with weights, to
    `[steps, blocks]`. With `p_most`, the bound holds for any probabilities from `p` up to it. If a block's
    error is a sum of independent parts, `spread_of_parts` is the root of the sum of their squared spreads.
    """
    check_count("steps", steps, least=0)
    k = _orders(orders, least=2)[:, None]
    first = np.atleast_1d(sizes("start", start))
    blocks = len(first)
    ends = [shaped("p", probabilities(end), (blocks,), "(blocks,)") for end in (p, p_most) if end is not None]
    b = shaped("bias", bias, (steps, len(k), blocks), "(steps, orders, blocks)")
    s = shaped("spread", spread, b.shape, "(steps, orders, blocks)")
    parts = s if spread_of_parts is None else shaped("spread_of_parts", spread_of_parts, s.shape, "spread")
    sigma = shaped("drift", drift, (steps, blocks), "(steps, blocks)")
    if weights is None:
        matrix, scale = np.atleast_2d(sizes("gain", gain)).T, np.ones(steps)
        if matrix.shape != (blocks, blocks):
            raise InputError(f"gain must be a {blocks} x {blocks} matrix, as start has {blocks} entries.")
    else:
        matrix = shaped("weights", weights, (blocks,), "(blocks,)")[:, None]
        scale = shaped("gain", gain, (steps, blocks), "(steps, blocks)")

    def combined(moments: Array) -> Array:
        return np.asarray(np.hypot.reduce(moments, axis=1) if weights is None else moments @ matrix[:, 0])

    a = np.tile(first, (len(k), 1))
    curve = np.empty((steps + 1, len(k)))
    curve[0] = combined(a)
    root, always = np.sqrt(k - 1), bool((ends[0] == 1).all())
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        logs = [(np.log1p(-end), np.log(end)) for end in ends]
        for step in range(steps):
            a = a + sigma[step]
            known = (a @ matrix) * scale[step] + b[step]
            fresh = np.minimum(known + s[step], np.hypot(known, root * parts[step]))
            if always:
                a = fresh
            else:
                old, new = k * np.log(a), k * np.log(fresh)
                mixtures = [np.logaddexp(old + idle, new + active) for idle, active in logs]
                a = np.exp(np.maximum(mixtures[0], mixtures[-1]) / k)
            curve[step + 1] = combined(a)
    curve[np.isnan(curve)] = np.inf
    return curve


def moment_limit(
    *, zeta: float, bias: ArrayLike = 0.0, spread: ArrayLike = 0.0, orders: ArrayLike = ORDERS
) -> Array:
    """Where each block's moments in B3 settle at most, for row sums up to `zeta`, any `p` and no drift."""
    b, s = sizes("bias", bias), sizes("spread", spread)
    centred = contraction_rms_limit(zeta=zeta, bias=b, spread=np.sqrt(_orders(orders, least=2) - 1) * s)
    return np.fmin((b + s) / (1 - contractions(zeta)), centred)


def _orders(orders: ArrayLike, least: int) -> Array:
    array = np.atleast_1d(np.asarray(orders, float))
    if array.ndim > 1 or not (np.isfinite(array) & (array >= least)).all():
        raise InputError(f"orders must be finite numbers of at least {least}, not {orders!r}.")
    return array
