"""Damped Newton's method for the reference optimum of a convex model."""

import math

import torch
from torch import Tensor

from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel
from fedpoint.models.preconditioner import Preconditioner, inverse_or_one

_LARGEST_FACTORIZED = 1200
_MOST_STEPS = 300
_CHEAP_HESSIAN = 2**26
"""Multiplications."""
_ROWS_PER_SAMPLED = 16
_NEAR = 0.05
"""After a step with this decrement, as a share of the value, the curvatures hardly move again."""
_ROUNDING = 1e-31
"""The decrement that rounding in the gradient leaves, likewise."""


def minimize(model: ConvexModel, block: Block, start: Tensor, tolerance: float = 1e-25) -> Tensor:
    """The minimizer of the objective of a block with one group. Tests on the Newton decrement decide when
    to stop, so the units of the features do not matter."""
    rows, size = block.x.shape[1], len(start)
    iterative = rows * size**2 > _CHEAP_HESSIAN and _well_conditioned(model, block)
    if iterative and rows > 2 * _ROWS_PER_SAMPLED * size and not start.any():
        start = minimize(model, _sample(model, block), start, tolerance=1e-3)
    # From far away, where the loss is all but piecewise linear, Newton's method crawls. Zero is safe.
    starts = torch.stack([torch.zeros_like(start), start] if start.any() else [start])[None]
    values, gradients = model.value_and_gradient(starts, block)
    better = int(values[0, -1] < values[0, 0])
    z, value, gradient = starts[:, better, None], values[:, better], gradients[:, better, None]
    if not (value.isfinite().all() and gradient.isfinite().all()):
        return start + math.nan
    preconditioner = None
    if size > _LARGEST_FACTORIZED:
        preconditioner = Preconditioner(model, _quick_copy(model, block) if iterative else block)
    elif iterative:
        preconditioner = Preconditioner(model, block)
    previous = math.inf
    for _ in range(_MOST_STEPS):
        level = float(value)
        if preconditioner is None:
            step = _factorized_step(model.hessian(z, block)[0, 0], gradient[0, 0]).view_as(z)
        else:
            preconditioner.move_to(z, lasting=previous <= _NEAR * level)
            step = _conjugate_gradient_step(preconditioner, z, gradient, level)
        decrement = float((step * gradient).sum())
        # Once values no longer tell points apart, steps are taken for as long as they keep shrinking.
        flat = decrement <= 1e-13 * level
        if not decrement > 0 or (flat and decrement > previous / 2):
            break
        if decrement <= tolerance * level:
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
    scale = inverse_or_one(hessian.diagonal()).sqrt()
    scaled = hessian * scale * scale[:, None]
    for damping in (1e-14, 1e-12, 1e-9, 1e-6, 1e-3, 1.0):
        scaled.diagonal().fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if not failed:
            break
    return scale * torch.cholesky_solve((scale * gradient)[:, None], factor)[:, 0]


def _conjugate_gradient_step(
    precondition: Preconditioner, z: Tensor, gradient: Tensor, value: float
) -> Tensor:
    block = precondition.block
    times = precondition.model.hessian_operator(z.to(block.x), block)
    step, residual = torch.zeros_like(z), gradient.clone()
    direction = precondition(residual)
    size = float((residual * direction).sum())
    # Rough steps serve far from the optimum. Tightening them on the way keeps convergence superlinear.
    share = min(0.1, max((size / max(value, 1e-300)) ** 0.75, torch.finfo(block.x.dtype).eps ** 1.5))
    goal = max(size * share, _ROUNDING * value)
    for _ in range(10 * z.numel()):
        if size <= goal:
            break
        curved = times(direction.to(block.x)).double()
        curvature = float((direction * curved).sum())
        if not curvature > 0:
            break
        step.add_(direction, alpha=size / curvature)
        residual.sub_(curved, alpha=size / curvature)
        improved = precondition(residual)
        size, before = float((residual * improved).sum()), size
        direction = improved.add(direction, alpha=size / before)
    return step


def _sample(model: ConvexModel, block: Block) -> Block:
    """A few of the rows. Their optimum is a start that saves the first steps on all of them."""
    x, encoded, weights = (part[:, ::_ROWS_PER_SAMPLED] for part in (block.x, block.encoded, block.weights))
    return model.block(x.contiguous(), encoded, weights / weights.sum())


def _quick_copy(model: ConvexModel, block: Block) -> Block:
    """The block in float32. Only steps are found from it, never gradients, so the optimum is as precise."""
    return model.block(block.x.float(), block.encoded, block.row_weights)


def _well_conditioned(model: ConvexModel, block: Block) -> bool:
    return float((model.row_smoothness(block) * block.weights).sum()) <= 1e7 * model.l2
