"""The guarantee of `fp.iterate`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Participation
from fedpoint.errors import NoGuarantee
from fedpoint.operators import Operator
from fedpoint.theory import bounds
from fedpoint.theory.bounds.arguments import Array, check_delta
from fedpoint.theory.error_moments import noise_moments
from fedpoint.theory.fixed_points import (
    Track,
    block_lengths,
    checked_residual,
    length,
    relative_rounding,
    track,
    usable_gains,
)
from fedpoint.theory.frames import MARGIN, Curve, check_variance, exact_probabilities, tightest


class Setting(NamedTuple):
    operator_at: Callable[[int], Operator]
    x0: Tensor
    steps: int
    participation: Participation
    noise: Noise | None
    fixed_point_at: Callable[[int], Tensor] | None
    drift: float | None
    changing: bool
    """Whether the operator is a function of the step."""


def guarantee(setting: Setting, delta: float) -> pd.DataFrame:
    """Bounds on the distance: `rms`, and `quantile` with probability `1 - delta` in any one step.

    For an operator that is only averaged, `cumulative_residual_mean` and `cumulative_residual_quantile` bound
    that column of the history.
    """
    check_delta(delta)
    operator_at, x0, steps, participation, noise, fixed_point_at, drift, changing = setting
    if x0.element_size() < 4:
        raise NoGuarantee(f"The bounds cannot allow for the rounding of {x0.dtype}. Give x0 in float64.")
    p = exact_probabilities(participation, [True] * len(x0), "block")
    horizon = max(steps, 1)
    bias, spread = noise_moments(noise, x0.numel(), horizon)
    check_variance(spread[:, 0], bias[:, 0], noise)
    zeta = np.array([operator_at(step).constants.lipschitz for step in range(horizon if changing else 1)])
    if zeta.max() >= 1:
        _check_averaged(operator_at(int(zeta.argmax())), changing, biased=bool(bias.any()))
        point = _one_fixed_point(fixed_point_at, horizon)
        return _averaged(operator_at(0), x0, point, p, spread[:, 0, 0], horizon, delta).iloc[: steps + 1]

    if changing and fixed_point_at is None and drift is None:
        raise NoGuarantee("The operator changes with the step, so the proof needs drift= or fixed_point=.")
    moving = changing or (fixed_point_at is not None and not _stays(fixed_point_at, horizon))
    fixed = track(operator_at, x0, horizon if moving else 1, fixed_point_at, drift)
    rms = bounds.contraction_rms(
        zeta=zeta,
        p=p,
        start=fixed.start,
        bias=bias[:, 0, 0],
        spread=spread[:, 0, 0],
        drift=fixed.drifts,
        steps=horizon,
    )
    curves = [Curve.from_moments("B2", rms, delta)]
    if len(p) == 1 or p.min() == 1:
        moments = bounds.block_moments(
            gain=zeta[:, None],
            weights=1,
            p=p[0],
            start=fixed.start,
            bias=bias,
            spread=spread,
            drift=fixed.drifts[:, None],
            steps=horizon,
        )
        curves.append(Curve.from_moments("B3", moments, delta))
    elif (gain := _largest_gains(operator_at, len(zeta), len(p))) is not None:
        curves.append(Curve.from_moments("B3", _by_blocks(gain, p, fixed, noise, x0, horizon), delta))
    if len(p) == 1 and not moving and not bias.any() and not spread.any():
        counted = bounds.one_block_quantile(
            zeta=zeta[0], p=p[0], start=fixed.start, steps=horizon, delta=delta
        )
        curves.append(Curve("Proposition 5", np.full(horizon + 1, np.inf), counted))
    memory = np.minimum(np.arange(1, horizon + 2), 1 / (1 - zeta.max())) * np.sqrt(p.max() / p.min())
    allowance = relative_rounding(x0) * (fixed.size + np.maximum.accumulate(rms)) * memory
    # The history measures from the given point, not from the true one.
    allowance += 0 if fixed_point_at is None else fixed.errors.max()
    return tightest("step", curves, allowance).iloc[: steps + 1]


def _largest_gains(operator_at: Callable[[int], Operator], steps: int, blocks: int) -> Array | None:
    largest = np.zeros((1, 1))
    for step in range(steps):
        if (gains := usable_gains(operator_at(step), blocks)) is None:
            return None
        largest = np.maximum(largest, gains)
    return largest


def _by_blocks(gain: Array, p: Array, fixed: Track, noise: Noise | None, x0: Tensor, steps: int) -> Array:
    bias, spread = noise_moments(noise, x0[0].numel(), steps)
    return bounds.block_moments(
        gain=gain,
        p=p,
        start=fixed.block_starts,
        bias=bias,
        spread=spread,
        drift=fixed.block_drifts,
        steps=steps,
    )


def _check_averaged(operator: Operator, changing: bool, biased: bool) -> None:
    if operator.averaged is None:
        raise NoGuarantee(
            f"The proofs need a contraction or an averaged operator, not {operator}. Declare lipschitz= "
            "below 1 or averaged=, or relax a nonexpansive operator with fp.operators.relax."
        )
    if changing or biased:
        raise NoGuarantee(
            f"With {'an operator that changes' if changing else 'biased noise'}, the iterates can stray "
            "without limit, and the proof for averaged operators needs them bounded. Use a contraction."
        )


def _stays(fixed_point_at: Callable[[int], Tensor], steps: int) -> bool:
    first = fixed_point_at(0)
    return all((point := fixed_point_at(step)) is first or point.equal(first) for step in range(steps))


def _one_fixed_point(fixed_point_at: Callable[[int], Tensor] | None, steps: int) -> Tensor:
    if fixed_point_at is None or not _stays(fixed_point_at, steps):
        raise NoGuarantee(
            "An averaged operator may have no fixed point, and its proof needs the distance to one. "
            "Give one point as fixed_point=."
        )
    return fixed_point_at(0)


def _averaged(
    operator: Operator, x0: Tensor, point: Tensor, p: Array, spread: Array, steps: int, delta: float
) -> pd.DataFrame:
    """B4 for the operator shifted so that `point` is exactly fixed. The shift counts as a bias."""
    shift = checked_residual(operator, point, x0, 0, claimed=True)
    starts, spreads = block_lengths(x0 - point), np.broadcast_to(spread, steps)
    radii = np.sqrt(np.sum(starts**2 / p) + np.concatenate([[0], np.cumsum(spreads**2)]))
    shift += relative_rounding(x0) * (length(point) + radii[-1])
    rms = np.sqrt(p.max()) * (radii + shift * np.arange(steps + 1))
    # Row l of the history averages l + 1 residuals, none of which depends on the error of step l + 1.
    mean = bounds.averaged_residual(
        alpha=operator.constants.alpha,
        p=p,
        start=starts,
        bias=shift,
        spread=np.append(spreads, 0),
        radius=rms[-1],
        steps=steps + 1,
    )
    mean = (np.sqrt(mean[1:]) + shift) ** 2 * MARGIN
    frame = tightest("step", [Curve.from_moments("B4", rms, delta)], shift)
    return frame.assign(cumulative_residual_mean=mean, cumulative_residual_quantile=mean / delta)
