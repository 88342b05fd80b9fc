"""Where an operator's fixed point lies. What the user claims is checked, and its error is accounted for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import NoGuarantee
from fedpoint.operators import Operator
from fedpoint.theory.bounds.arguments import Array

_FIRST_REFINEMENTS = 500
_LATER_REFINEMENTS = 20
# A claimed fixed point may be this inexact, relative to its length and its distance from the start.
_ROUGHEST_CLAIM = 1e-3
# B3 multiplies by the gain matrix in every step.
_MOST_BLOCKS_WITH_GAINS = 512


class Track(NamedTuple):
    """Bounds on the true fixed points of contractions. The first axis is the step, or has length 1."""

    start: float
    block_starts: Array
    drifts: Array
    block_drifts: Array
    errors: Array
    """How far the reference point may be from the true one."""
    size: float


def length(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def block_lengths(x: Tensor) -> Array:
    return torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1, dtype=torch.float64).cpu().numpy()


def relative_rounding(x: Tensor) -> float:
    """The error that one evaluation of an operator is taken to have, relative to the state's length."""
    return torch.finfo(x.dtype).eps * (8 + x.numel() ** 0.5)


def usable_gains(operator: Operator, blocks: int) -> Array | None:
    return operator.gain_matrix(blocks) if blocks <= _MOST_BLOCKS_WITH_GAINS else None


def checked_residual(operator: Operator, point: Tensor, x0: Tensor, step: int, claimed: bool) -> float:
    """A bound on `|point - T point|`, after a test of the operator's constants on `point` and `x0`."""
    image, first_image = operator(point), operator(x0)
    apart, residual = length(x0 - point), length(point - image)
    rounding = relative_rounding(x0) * (length(point) + length(x0))
    lipschitz, alpha = operator.constants
    stretched = length(first_image - image) - lipschitz * apart
    reflected = length(first_image - image - (1 - alpha) * (x0 - point)) - alpha * apart
    if not (stretched <= 100 * rounding and reflected <= 100 * rounding):
        raise NoGuarantee(
            f"The constants of {operator} are false in step {step}: it moves two points {apart:.6g} apart to "
            f"{length(first_image - image):.6g} apart. Correct lipschitz= or averaged=."
        )
    if (gains := usable_gains(operator, len(x0))) is not None:
        excess = block_lengths(first_image - image) - gains @ block_lengths(x0 - point)
        if excess.max() > 100 * rounding:
            raise NoGuarantee(
                f"The gains of {operator} are false in step {step}: block {excess.argmax()} moves further "
                "than they allow. Correct gains=."
            )
    if claimed and residual > _ROUGHEST_CLAIM * (length(point) + apart):
        raise NoGuarantee(
            f"fixed_point is not a fixed point in step {step}: the operator moves it by {residual:.3g}. "
            "Correct it, or leave it out."
        )
    return residual + rounding


def track(
    operator_at: Callable[[int], Operator],
    x0: Tensor,
    steps: int,
    fixed_point_at: Callable[[int], Tensor] | None,
    drift: float | None,
) -> Track:
    """Follow the fixed points of `steps` contractions, from the given points or else by iterating."""
    point, errors, drifts, block_drifts, size = x0, [], [0.0], [np.zeros(len(x0))], 0.0
    for step in range(steps):
        operator, before = operator_at(step), point
        if fixed_point_at is None:
            point = _refined(operator, point, _LATER_REFINEMENTS if step else _FIRST_REFINEMENTS)
        else:
            point = fixed_point_at(step)
        residual = checked_residual(operator, point, x0, step, claimed=fixed_point_at is not None)
        errors.append(residual / (1 - operator.constants.lipschitz))
        size = max(size, length(point))
        if step == 0:
            start, block_starts = length(x0 - point) + errors[0], block_lengths(x0 - point) + errors[0]
            continue
        moved, doubt = length(point - before), errors[-1] + errors[-2]
        if drift is not None and moved - doubt > drift:
            raise NoGuarantee(
                f"drift={drift:g} is too small: in step {step} the fixed point moves by at least "
                f"{moved - doubt:.6g}. Raise it."
            )
        most = moved + doubt if drift is None or fixed_point_at is not None else min(moved + doubt, drift)
        drifts.append(most)
        block_drifts.append(np.minimum(block_lengths(point - before) + doubt, most))
    return Track(start, block_starts, np.array(drifts), np.array(block_drifts), np.array(errors), size)


def _refined(operator: Operator, point: Tensor, refinements: int) -> Tensor:
    for _ in range(refinements):
        point, before = operator(point), point
        if not length(point - before) > relative_rounding(point) * length(point):
            break
    return point
