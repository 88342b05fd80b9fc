"""Damped Newton's method for the reference optimum of a convex model."""

import math

import torch
from torch import Tensor

from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel

_LARGEST_FACTORIZED = 1200
_MOST_STEPS = 300


def minimize(model: ConvexModel, block: Block, start: Tensor) -> Tensor:
    """The minimizer of the objective of a block with one group. Tests on the Newton decrement decide when
    to stop, so the units of the features do not matter."""
    # From far away, where the loss is all but piecewise linear, Newton's method crawls. Zero is safe.
    starts = torch.stack([torch.zeros_like(start), start])[None]
    values, gradients = model.value_and_gradient(starts, block)
    better = int(values[0, 1] < values[0, 0])
    z, value, gradient = starts[:, better, None], values[:, better], gradients[:, better, None]
    if not (value.isfinite().all() and gradient.isfinite().all()):
        return start + math.nan
    previous = math.inf
    for _ in range(_MOST_STEPS):
        level = float(value)
        if len(start) <= _LARGEST_FACTORIZED:
            step = _factorized_step(model.hessian(z, block)[0, 0], gradient[0, 0]).view_as(z)
        else:
            step = _conjugate_gradient_step(model, block, z, gradient, level)
        decrement = float((step * gradient).sum())
        # Once values no longer tell points apart, steps are taken for as long as they keep shrinking.
        flat = decrement <= 1e-13 * level
        if not decrement > 0 or (flat and decrement > previous / 2):
            break
        if decrement <= 1e-25 * level:
            return (z - step)[0, 0]
        for halvings in range(60):
            moved = z - 0.5**halvings * step
            value, gradient = model.value_and_gradient(moved, block)
            if flat or float(value) < level - 1e-4 * 0.5**halvings * decrement:
                break
        else:
            break
        z, previous = moved, decrement
    return z[0, 0]


def _factorized_step(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Solve with the Hessian scaled to a unit diagonal, and damped just enough to be definite."""
    scale = _inverse(hessian.diagonal()).sqrt()
    scaled = hessian * scale * scale[:, None]
    for damping in (1e-14, 1e-12, 1e-9, 1e-6, 1e-3, 1.0):
        scaled.diagonal().fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if not failed:
            break
    return scale * torch.cholesky_solve((scale * gradient)[:, None], factor)[:, 0]


def _conjugate_gradient_step(
    model: ConvexModel, block: Block, z: Tensor, gradient: Tensor, value: float
) -> Tensor:
    preconditioner = _inverse(model.hessian_diagonal(z, block))
    step, residual = torch.zeros_like(z), gradient.clone()
    direction = preconditioner * residual
    size = float((residual * direction).sum())
    # Rough steps serve far from the optimum. Tightening them on the way keeps convergence superlinear.
    goal = max(size * min(0.1, math.sqrt(size / max(value, 1e-300))), 1e-33 * value)
    for _ in range(10 * z.numel()):
        curved = model.hessian_product(z, direction, block)
        curvature = float((direction * curved).sum())
        if size <= goal or not curvature > 0:
            break
        step.add_(direction, alpha=size / curvature)
        residual.sub_(curved, alpha=size / curvature)
        improved = preconditioner * residual
        size, before = float((residual * improved).sum()), size
        direction = improved.add_(direction, alpha=size / before)
    return step


def _inverse(diagonal: Tensor) -> Tensor:
    return torch.where(diagonal > 1e-300, 1 / diagonal, 1.0)
