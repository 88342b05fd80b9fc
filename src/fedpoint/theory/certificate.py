"""The certificate `|z - z*| <= |grad f(z)| / mu`, with room for the rounding of its own evaluation.

A sum of `n` terms is off by at most `n u` times the sum of their magnitudes, in whatever order it is taken,
where `u` is half of machine epsilon. The allowance applies that to both sums in a linear model's gradient,
over the features and over the rows, and doubles the result to cover terms of higher order.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.models.block import Block
from fedpoint.models.problem import ConvexProblem

EPSILON = float(np.finfo(float).eps)
# Rows are summed in groups, so that the allowance grows far more slowly than the data.
_GROUP = 1024


class _Prepared(NamedTuple):
    blocks: list[Block]
    """Groups of rows whose gradients average to that of the problem."""
    depth: int
    """The most roundings that one row's term passes through, once its outputs are known."""
    columns: Tensor
    """The root mean square of the feature that each parameter multiplies."""
    row_norm: float


_prepared: WeakKeyDictionary[ConvexProblem, _Prepared] = WeakKeyDictionary()


def certificate(problem: ConvexProblem, z: Tensor) -> NDArray[np.float64]:
    """A sure bound on the distance from each row of `z[T, P]` to the optimum. It may be infinite."""
    return finish_certificate(certificate_pieces(problem, z), problem.strong_convexity, clients=1)


def certificate_pieces(problem: ConvexProblem, z: Tensor) -> Tensor:
    """What a client sends, for the problem of its own rows with weight 1: `[T, P + 2]` in float64.

    The columns are the gradient, a bound on its rounding error, and its length.
    """
    if (prepared := _prepared.get(problem)) is None:
        prepared = _prepared[problem] = _prepare(problem)
    model, z = problem.model, z.detach().to(problem.pooled.x)
    parts = [model.value_and_gradient(z.expand(len(block.x), -1, -1), block) for block in prepared.blocks]
    value, gradient = (torch.cat(groups).mean(0) for groups in zip(*parts, strict=True))
    # A loss without a bound on its slope still has slope^2 <= 2 curvature loss.
    slope = (2 * model.curvature * value).sqrt() if model.slope is None else model.slope
    over_rows = prepared.depth * (slope * prepared.row_norm + model.l2 * z.norm(dim=1))
    through_outputs = model.curvature * prepared.row_norm * (z.abs() @ prepared.columns)
    rounding = EPSILON * (over_rows + (model.features + 4) * through_outputs)
    if model.weight.dtype != torch.float64:
        # The rows were cast to the model's dtype, which moved the optimum.
        rounding += 2 * torch.finfo(model.weight.dtype).eps * (slope * prepared.row_norm + through_outputs)
    return torch.cat([gradient, rounding[:, None], gradient.norm(dim=1, keepdim=True)], 1)


def finish_certificate(mean_pieces: Tensor, strong_convexity: float, clients: int) -> NDArray[np.float64]:
    """The certificate from the weighted mean of `clients` clients' pieces, taken in float64."""
    pieces = mean_pieces.cpu().numpy()
    with np.errstate(all="ignore"):
        length = np.linalg.norm(pieces[:, :-2], axis=1) * (1 + (pieces.shape[1] + 4) * EPSILON)
        bound = (length + pieces[:, -2] + (clients + 2) * EPSILON * pieces[:, -1]) / strong_convexity
    return np.where(np.isnan(bound), np.inf, bound)


def _prepare(problem: ConvexProblem) -> _Prepared:
    model, pooled = problem.model, problem.pooled
    x, encoded, weights = pooled.x[0], pooled.encoded[0], pooled.weights[0]
    whole, groups = len(x) // _GROUP * _GROUP, -(-len(x) // _GROUP)
    blocks = []
    for rows, size in ((slice(whole), _GROUP), (slice(whole, None), len(x) - whole)):
        if len(x[rows]):
            grouped = [part[rows].unflatten(0, (-1, size)) for part in (x, encoded, weights * groups)]
            blocks.append(model.block(*grouped))
    squares = torch.stack([part.weights[0] @ part.x[0].square() for part in pooled.parts(1)]).sum(0)
    columns = torch.cat([squares.sqrt().repeat(model.outputs), x.new_ones(model.outputs * pooled.bias)])
    depth = min(len(x), _GROUP) + groups + model.outputs + 16
    return _Prepared(blocks, depth, columns, float(squares.sum() + pooled.bias) ** 0.5)
