"""An approximate inverse of a convex model's Hessian, for the conjugate gradients of Newton's method."""

import torch
from torch import Tensor

from fedpoint.models.block import Block, gram_matrices
from fedpoint.models.convex import ConvexModel

_DRAWS_PER_FEATURE = 4
_WIDEST_SINGLE_OUTPUT = 1200
_TOLERATED_CHANGE = 0.1
_LASTING_WORTH = 4
"""An estimate that lasts to the end serves about this many times the uses that came before it."""


class Preconditioner:
    """The inverse of each output's own block of the Hessian, estimated from the rows that curve most.
    Where such blocks are too large, or may be singular, it is the inverse of the diagonal."""

    def __init__(self, model: ConvexModel, block: Block) -> None:
        self.model, self.block = model, block
        features, outputs, rows = model.features, model.outputs, block.x.shape[1]
        fits = outputs * features**2 <= 2**25 if outputs > 1 else features <= _WIDEST_SINGLE_OUTPUT
        self._in_blocks = fits and model.l2 > 0
        # As many as can be had for the cost of a few passes over the rows.
        self._draws = max(_DRAWS_PER_FEATURE * features, min(rows // 8, 32 * rows // (features * outputs)))
        self._cost = self._draws * features / (5 * rows)
        """Of an estimate, in uses: each goes with a product of the Hessian."""
        self._curvatures: Tensor | None = None
        self._uses = 0

    def move_to(self, z: Tensor, lasting: bool) -> None:
        """An estimate lasts until its uses have cost as much as a new one, and the curvatures have moved.
        A new one is made sooner if it will be `lasting`, since the optimum is near."""
        model, block, z = self.model, self.block, z.to(self.block.x)
        if not self._in_blocks:
            self._diagonal = inverse_or_one(model.hessian_diagonal(z, block).double())
            return
        worth = self._uses * (_LASTING_WORTH if lasting else 1)
        if (old := self._curvatures) is not None and worth < self._cost:
            return
        diagonal, coupling = model.row_curvatures(z, block)
        new = (diagonal if coupling is None else diagonal - coupling.square())[0, 0] * block.weights
        if old is None or (new - old).abs().sum() > _TOLERATED_CHANGE * new.sum():
            alike = bool((new == new[0]).all())  # As at a start of zero.
            self._factors = torch.stack([self._factor(own) for own in new[: 1 if alike else None].double()])
            self._curvatures, self._uses = new, 0

    def _factor(self, curvatures: Tensor) -> Tensor:
        """The upper Cholesky factor of one output's block."""
        block, draws, running = self.block, self._draws, curvatures.cumsum(0)
        # Evenly spaced draws in proportion to curvature, which few rows carry near the optimum.
        marks = running[-1] * (torch.arange(draws).to(running) + 0.5) / draws
        rows, counts = torch.searchsorted(running, marks).unique_consecutive(return_counts=True)
        scales, features = (counts * running[-1] / draws).sqrt().to(block.x)[:, None], self.model.features
        design = scales.new_empty(len(rows), features + block.bias)
        torch.mul(block.x[0].index_select(0, rows), scales, out=design[:, :features])
        design[:, features:] = scales
        gram = gram_matrices(design[None])[0]
        gram.diagonal().mul_(1 + 1e-4).add_(self.model.l2)
        factor, failed = torch.linalg.cholesky_ex(gram)
        return gram.diagonal().sqrt().diag() if failed else factor.mT

    def _solve(self, by_output: Tensor) -> Tensor:
        """Two triangular solves read as much as a product with the inverse, which is costly to form."""
        factors = self._factors
        columns = by_output.to(factors).reshape(len(factors), -1, factors.shape[2]).mT
        halfway = torch.linalg.solve_triangular(factors.mT, columns, upper=False)
        return torch.linalg.solve_triangular(factors, halfway, upper=True).mT.reshape_as(by_output).double()

    def __call__(self, residual: Tensor) -> Tensor:
        if not self._in_blocks:
            return self._diagonal * residual
        self._uses += 1
        features, outputs = self.model.features, self.model.outputs
        if outputs == 1:
            return self._solve(residual)
        weight, bias = residual[0, 0].tensor_split([outputs * features])
        by_output = torch.cat([weight.view(outputs, -1), bias.view(outputs, int(self.block.bias))], 1)
        # Moving all outputs alike changes no loss, so along those moves only the penalty curves.
        common = by_output.mean(0)
        solved = self._solve(by_output - common)
        solved += common / self.model.l2 - solved.mean(0)
        return torch.cat([solved[:, :features].flatten(), solved[:, features:].flatten()]).view_as(residual)


def inverse_or_one(diagonal: Tensor) -> Tensor:
    return torch.where(diagonal > 1e-300, 1 / diagonal, 1.0)
