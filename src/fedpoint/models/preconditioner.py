"""An approximate inverse of a convex model's Hessian, for the conjugate gradients of Newton's method."""

import torch
from torch import Tensor

from fedpoint.models.block import Block, gram_matrices
from fedpoint.models.convex import ConvexModel

_DRAWS_PER_FEATURE = 4
_WIDEST_SINGLE_OUTPUT = 1200
_TOLERATED_CHANGE = 0.1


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

    def move_to(self, z: Tensor) -> None:
        """An estimate lasts until its uses have cost as much as a new one, and the curvatures have moved."""
        model, block, z = self.model, self.block, z.to(self.block.x)
        if not self._in_blocks:
            self._diagonal = inverse_or_one(model.hessian_diagonal(z, block).double())
            return
        if (old := self._curvatures) is not None and self._uses < self._cost:
            return
        diagonal, coupling = model.row_curvatures(z, block)
        new = (diagonal if coupling is None else diagonal - coupling.square())[0, 0] * block.weights
        if old is None or (new - old).abs().sum() > _TOLERATED_CHANGE * new.sum():
            alike = bool((new == new[0]).all())  # As at a start of zero.
            inverses = [self._inverse(own) for own in new[: 1 if alike else None].double()]
            self._inverses = torch.stack(inverses).expand(model.outputs, -1, -1)
            self._curvatures, self._uses = new, 0

    def _inverse(self, curvatures: Tensor) -> Tensor:
        block, draws, running = self.block, self._draws, curvatures.cumsum(0)
        # Evenly spaced draws in proportion to curvature, which few rows carry near the optimum.
        marks = running[-1] * (torch.arange(draws).to(running) + 0.5) / draws
        rows, counts = torch.searchsorted(running, marks).unique_consecutive(return_counts=True)
        drawn = Block(block.x[0].index_select(0, rows)[None], block.encoded[:, rows], None, block.bias)
        design = drawn.design().mul_((counts * running[-1] / draws).sqrt().to(block.x)[:, None])
        gram = gram_matrices(design)[0]
        gram.diagonal().mul_(1 + 1e-4).add_(self.model.l2)
        factor, failed = torch.linalg.cholesky_ex(gram)
        return gram.diagonal().reciprocal().diag() if failed else factor.cholesky_inverse()

    def __call__(self, residual: Tensor) -> Tensor:
        if not self._in_blocks:
            return self._diagonal * residual
        self._uses += 1
        features, outputs, inverses = self.model.features, self.model.outputs, self._inverses
        if outputs == 1:
            return (residual.to(inverses) @ inverses).double()
        weight, bias = residual[0, 0].tensor_split([outputs * features])
        by_output = torch.cat([weight.view(outputs, -1), bias.view(outputs, int(self.block.bias))], 1)
        # Moving all outputs alike changes no loss, so along those moves only the penalty curves.
        common = by_output.mean(0)
        solved = torch.bmm((by_output - common).to(inverses)[:, None], inverses)[:, 0].double()
        solved += common / self.model.l2 - solved.mean(0)
        return torch.cat([solved[:, :features].flatten(), solved[:, features:].flatten()]).view_as(residual)


def inverse_or_one(diagonal: Tensor) -> Tensor:
    return torch.where(diagonal > 1e-300, 1 / diagonal, 1.0)
