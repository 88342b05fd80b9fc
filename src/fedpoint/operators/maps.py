"""Gradient steps, proximal maps and projections."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedpoint.errors import InputError, check_number
from fedpoint.operators.operator import Constants, Operator, as_floats, finite_floats, fitted


def _firmly_nonexpansive() -> Constants:
    return Constants(1.0, 0.5)


def gradient_step(
    gradient: Callable[[Tensor], Any],
    step: float | None = None,
    *,
    smoothness: float | None = None,
    strong_convexity: float = 0.0,
    batched: bool = False,
) -> Operator:
    """`x - step * gradient(x)`, for a convex function with curvature between mu and L everywhere.

    With `smoothness` L and `strong_convexity` mu, it is `max(|1 - step mu|, |1 - step L|)`-Lipschitz and
    `step L / 2`-averaged. The step defaults to `1 / L`. Leave L out if the function is not convex.
    """
    if smoothness is not None:
        check_number("smoothness", smoothness, above=0)
        step = 1 / smoothness if step is None else step
    if step is None:
        raise InputError("A gradient step needs step=, or smoothness= to take the step from.")
    check_number("step", step, above=0)
    check_number("strong_convexity", strong_convexity, least=0, most=smoothness)
    constants = Constants()
    if smoothness is not None:
        least, most = float(step * strong_convexity), float(step * smoothness)
        constants = Constants(max(abs(1 - least), abs(1 - most)), most / 2)
    slope = Operator(gradient, batched=batched)
    return Operator.derived(lambda x: torch.add(x, slope.batched(x), alpha=-step), lambda: constants)


def proximal(function: Callable[[Tensor], Any], *, batched: bool = False) -> Operator:
    """Your own proximal map of a convex function, or projection on a convex set. It is 1/2-averaged."""
    return Operator(function, averaged=0.5, batched=batched)


def prox_l1(threshold: float | ArrayLike) -> Operator:
    """The proximal map of `threshold * |x|_1`: each entry moves that far towards 0, and stops there."""
    limit = finite_floats("threshold", threshold)
    if (limit < 0).any():
        raise InputError("threshold must be at least 0.")

    def shrink(x: Tensor) -> Tensor:
        high = fitted("threshold", limit, x)
        return x - x.clamp(-high, high)

    return Operator.derived(shrink, _firmly_nonexpansive, np.eye)


def project_box(low: float | ArrayLike = -math.inf, high: float | ArrayLike = math.inf) -> Operator:
    """The nearest state with `low <= x <= high` in every entry."""
    lower, upper = as_floats(low).clone(), as_floats(high).clone()
    try:
        ordered = bool((lower <= upper.to(lower.device)).all())
    except RuntimeError:
        ordered = False
    if not ordered:
        raise InputError("A box needs low <= high in every entry, in shapes that fit each other.")
    return Operator.derived(
        lambda x: x.clamp(fitted("low", lower, x), fitted("high", upper, x)), _firmly_nonexpansive, np.eye
    )


def project_ball(radius: float, center: float | ArrayLike = 0.0, *, per_block: bool = False) -> Operator:
    """The nearest state within `radius` of `center`, as a whole or, with `per_block`, in each block."""
    check_number("radius", radius, above=0)
    middle = finite_floats("center", center)

    def project(x: Tensor) -> Tensor:
        origin = fitted("center", middle, x)
        offset = (x - origin).reshape(len(x), x.shape[1] if per_block else 1, -1)
        length = torch.linalg.vector_norm(offset, dim=2, keepdim=True)
        return (offset * (radius / length).clamp_(max=1)).reshape(x.shape).add_(origin)

    return Operator.derived(
        project, _firmly_nonexpansive, lambda blocks: np.eye(blocks) if per_block else None
    )


def project_consensus() -> Operator:
    """The nearest state whose blocks are all equal: each becomes their mean."""
    return Operator.derived(
        lambda x: x.mean(1, keepdim=True).expand_as(x).contiguous(),
        _firmly_nonexpansive,
        lambda blocks: np.full((blocks, blocks), 1 / blocks),
    )
