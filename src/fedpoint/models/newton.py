"""Damped Newton's method for the reference optimum of a convex model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel

_LARGEST_FACTORIZED = 1200
_MOST_STEPS = 300
_DRAWS_PER_FEATURE = 4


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
    quick = None if len(start) <= _LARGEST_FACTORIZED else _quick_copy(model, block)
    previous = math.inf
    for _ in range(_MOST_STEPS):
        level = float(value)
        if quick is None:
            step = _factorized_step(model.hessian(z, block)[0, 0], gradient[0, 0]).view_as(z)
        else:
            step = _conjugate_gradient_step(model, quick, z, gradient, level)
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
    times, precondition = model.hessian_operator(z.to(block.x), block), _preconditioner(model, block, z)
    step, residual = torch.zeros_like(z), gradient.clone()
    direction = precondition(residual)
    size = float((residual * direction).sum())
    # Rough steps serve far from the optimum. Tightening them on the way keeps convergence superlinear.
    share = min(0.1, max(math.sqrt(size / max(value, 1e-300)), torch.finfo(block.x.dtype).eps))
    goal = max(size * share, 1e-33 * value)
    for _ in range(10 * z.numel()):
        curved = times(direction.to(block.x)).double()
        curvature = float((direction * curved).sum())
        if size <= goal or not curvature > 0:
            break
        step.add_(direction, alpha=size / curvature)
        residual.sub_(curved, alpha=size / curvature)
        improved = precondition(residual)
        size, before = float((residual * improved).sum()), size
        direction = improved.add(direction, alpha=size / before)
    return step


def _preconditioner(model: ConvexModel, block: Block, z: Tensor) -> Callable[[Tensor], Tensor]:
    """The inverse of each output's own block of the Hessian, estimated from the rows that curve most."""
    features, outputs = model.features, model.outputs
    if outputs == 1 or model.l2 == 0 or outputs * features**2 > 2**25:
        return _inverse(model.hessian_diagonal(z.to(block.x), block).double()).mul
    diagonal, coupling = model.row_curvatures(z.to(block.x), block)
    assert coupling is not None
    curvatures, blocks = (diagonal - coupling.square())[0, 0] * block.weights, []
    for own in curvatures.double():
        # Evenly spaced draws in proportion to curvature, which few rows carry near the optimum.
        running, draws = own.cumsum(0), _DRAWS_PER_FEATURE * features
        marks = running[-1] * (torch.arange(draws, device=z.device) + 0.5) / draws
        rows, counts = torch.searchsorted(running, marks).unique(return_counts=True)
        drawn = Block(block.x[:, rows], block.encoded[:, rows], None, block.bias).design()[0]
        drawn *= (counts * running[-1] / draws).sqrt()[:, None]
        gram = (drawn.mT @ drawn).double()
        gram.diagonal().mul_(1 + 1e-4).add_(model.l2)
        factor, failed = torch.linalg.cholesky_ex(gram)
        blocks.append(
            (gram.diagonal().reciprocal().diag() if failed else factor.cholesky_inverse()).to(block.x)
        )
    inverses = torch.stack(blocks)

    def precondition(residual: Tensor) -> Tensor:
        weight, bias = residual[0, 0].tensor_split([outputs * features])
        by_output = torch.cat([weight.view(outputs, -1), bias.view(outputs, int(block.bias))], 1)
        # Moving all outputs alike changes no loss, so along those moves only the penalty curves.
        common = by_output.mean(0)
        solved = torch.bmm((by_output - common).to(inverses)[:, None], inverses)[:, 0].double()
        solved += common / model.l2 - solved.mean(0)
        return torch.cat([solved[:, :features].flatten(), solved[:, features:].flatten()]).view_as(residual)

    return precondition


def _quick_copy(model: ConvexModel, block: Block) -> Block:
    """The block in float32, if the Hessian is well enough conditioned. Only steps are found from it, never
    gradients, so the optimum is as precise."""
    if float((model.row_smoothness(block) * block.weights).sum()) > 1e7 * model.l2:
        return block
    return model.block(block.x.float(), block.encoded, block.row_weights)


def _inverse(diagonal: Tensor) -> Tensor:
    return torch.where(diagonal > 1e-300, 1 / diagonal, 1.0)
