"""Groups of rows prepared for a convex model's closed forms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedpoint.models.signed_rows import SignedRows

_WIDE = 128


def gram_matrices(rows: Tensor) -> Tensor:
    """`rows.mT @ rows` for `[G, R, F]`. NumPy sees that a product is symmetric, and does half the work."""
    if len(rows) > 1 or rows.shape[2] < _WIDE or not rows.is_cpu:
        return rows.mT @ rows
    matrix = rows[0].detach().numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(matrix.T @ matrix)[None]


@dataclass(frozen=True, eq=False)
class Block:
    """G groups of R rows: `x[G, R, F]`, `encoded[G, R]`, and `row_weights[G, R]` or None for `1 / R`."""

    x: Tensor
    encoded: Tensor
    row_weights: Tensor | None
    bias: bool

    @cached_property
    def weights(self) -> Tensor:
        """Each row's weight, `[G, R]`."""
        if self.row_weights is not None:
            return self.row_weights
        return self.x.new_full((1, 1), 1 / max(self.x.shape[1], 1)).expand(self.x.shape[:2])

    def design(self) -> Tensor:
        """The rows, with a last column of ones if there is a bias. Mind that this copies them."""
        return torch.nn.functional.pad(self.x, (0, 1), value=1.0) if self.bias else self.x

    def parts(self, entries_per_row: int) -> list[Block]:
        """Runs of rows, short enough for their work to stay in cache. Their weights are not rescaled."""
        groups, rows, features = self.x.shape
        budget = 2**19 if self.x.is_cpu else 2**26
        length = max(512, budget // max(groups * max(features, entries_per_row), 1))
        if length >= rows:
            return [self]
        pieces = (whole.split(length, 1) for whole in (self.x, self.encoded, self.weights))
        return [Block(x, encoded, weights, self.bias) for x, encoded, weights in zip(*pieces, strict=True)]

    def row_norms(self) -> Tensor:
        """The length of each row of the design, `[G, R]`, and 0 on padding."""
        return (torch.linalg.vector_norm(self.x, dim=2).square_() + self.bias).sqrt_() * (self.weights > 0)

    def largest_eigenvalue(self) -> Tensor:
        """An upper bound on that of `sum_h weight_h a_h a_h^T`, or infinity if a row is not finite."""
        groups, rows, features = self.x.shape
        if groups > 1 and self.x.is_cpu and min(rows, features) >= _WIDE:
            alone = zip(*(whole.split(1) for whole in (self.x, self.encoded, self.weights)), strict=True)
            return torch.cat([Block(x, y, w, self.bias).largest_eigenvalue() for x, y, w in alone])
        # Both Gram matrices have the same largest eigenvalue, so the smaller one serves.
        parts = self.parts(features) if rows > features else [self]
        gram = torch.zeros((), dtype=torch.float64, device=self.x.device)
        for part in parts:
            scaled = part.design().double() * part.weights.double().sqrt()[..., None]
            gram = gram + gram_matrices(scaled if rows > features else scaled.mT)
        finite = gram.isfinite().flatten(1).all(1)
        largest = torch.linalg.eigvalsh(torch.where(finite[:, None, None], gram, 0))[:, -1]
        rounding = 4 * (rows + features + 1) * torch.finfo(torch.float64).eps * gram.diagonal(0, 1, 2).sum(1)
        return torch.where(finite, largest + rounding, torch.inf)

    @cached_property
    def signed(self) -> SignedRows:
        """For labels of -1 and 1, and weights that are equal on a group's real rows."""
        return SignedRows(self.design() * self.encoded[..., None], self.weights > 0)
