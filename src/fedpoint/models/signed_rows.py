"""Logistic regression at many points on the same rows, in two products and one sigmoid per row.

It is in NumPy, whose BLAS takes half the time of PyTorch's on matrices this small.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_LONGEST_PRODUCT = 256
_LOG_OF_UNDERFLOW = -690.0
_SMALLEST_EXACT_SUM = 0.1
"""A smaller sum of losses is lost in the rounding of a product that is near 1."""


class SignedRows:
    """G groups of design rows times their labels, `[G, R, P]`, of which `real[G, R]` marks those that count.

    A row's loss is `-log(chance)` and its slope `chance - 1`, with `chance = sigmoid(row . point)`. So the
    losses sum to minus the log of a product. Rows of zeros fill each group up, and have a chance of 1/2.
    """

    def __init__(self, rows: Tensor, real: Tensor) -> None:
        _, length, size = rows.shape
        self.pieces = math.ceil((length + 1) / _LONGEST_PRODUCT)
        self.width = self.pieces * 8 * math.ceil((length + 1) / (8 * self.pieces))
        rows, counts = pad(rows.where(real[..., None], 0), (0, 0, 0, self.width - length)), real.sum(1)
        # A product's width must fill whole vector registers, or it takes twice as long.
        weighted = pad(rows / counts[:, None, None], (0, -size % 4))
        # The last row, whose chance is 1/2, brings in the -1 of all slopes.
        weighted[:, -1] = -2 * weighted.sum(1)
        self.columns, self.weighted = list(rows.mT.contiguous().numpy()), list(weighted.numpy())
        self.halves = np.full(size, 0.5)
        self.counts = counts.double().numpy() if counts.min() < length else float(length)

    @np.errstate(all="ignore")
    def value_and_gradient(self, z: Tensor, edges: Sequence[int], l2: float) -> tuple[Tensor, Tensor] | None:
        """At `z[N, P]`, of which the points from `edges[g]` to `edges[g + 1]` belong to group g.

        None where a product would not give the loss to full precision.
        """
        points, (lanes, size) = z.numpy(), z.shape
        chances, pulls = np.empty((lanes, self.width)), np.empty((lanes, self.weighted[0].shape[1]))
        runs = list(map(slice, edges[:-1], edges[1:], strict=True))
        margins = [points[run].dot(rows, chances[run]) for run, rows in zip(runs, self.columns, strict=True)]
        pieces = torch.from_numpy(chances.reshape(lanes * self.pieces, -1))
        logs = np.log(pieces.sigmoid_().prod(1).numpy())
        for run, own, rows in zip(runs, margins, self.weighted, strict=True):
            own.dot(rows, pulls[run])
        counts = self.counts if isinstance(self.counts, float) else self.counts.repeat(np.diff(edges))
        totals = logs if self.pieces == 1 else logs.reshape(lanes, -1).sum(1)
        losses = (counts - self.width) * math.log(2) - totals
        if not (logs[logs.argmin()] > _LOG_OF_UNDERFLOW and losses[losses.argmin()] > _SMALLEST_EXACT_SUM):
            return None
        losses /= counts
        gradient = points * l2
        losses += (gradient * points).dot(self.halves)
        gradient += pulls[:, :size].copy()
        return torch.from_numpy(losses), torch.from_numpy(gradient)
