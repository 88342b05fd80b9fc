"""A convex model on a federation's data: the objective, its constants and its optimum."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel
from fedpoint.models.newton import minimize
from fedpoint.streams import Indices

# A client with more entries than this fills a call alone, and is not worth a padded copy.
_LARGE_CLIENT = 2**16


class ConvexProblem:
    """`f(z) = sum_i weights[i] f_i(z)`, where f_i is client i's mean loss plus the penalty, in float64.

    `x` and `target` hold every client's rows, in client order. An empty client has weight 0, and its f_i
    is the penalty alone.
    """

    def __init__(
        self, model: ConvexModel, x: Tensor, target: Tensor, sizes: Indices, weights: NDArray[np.float64]
    ) -> None:
        self.model, self.strong_convexity = model, model.l2
        self.sizes, self.weights = np.asarray(sizes, np.int64), np.asarray(weights, float)
        self.size = sum(parameter.numel() for parameter in model.parameters())
        row_weights = torch.from_numpy(np.repeat(self.weights / np.maximum(self.sizes, 1), self.sizes))
        encoded = model.encode(target).to(x.device)
        self.pooled = model.block(x.detach().double()[None], encoded[None], row_weights.to(x.device)[None])

    @cached_property
    def smoothness(self) -> float:
        return float(self.model.smoothness(self.pooled))

    @cached_property
    def client_smoothness(self) -> NDArray[np.float64]:
        smoothness = np.full(len(self.sizes), self.model.l2)
        for clients, block in self.client_blocks:
            smoothness[clients] = self.model.smoothness(block).cpu().numpy()
        return smoothness

    def value_and_gradient(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """f and its gradient at each row of `z[K, P]`."""
        value, gradient = self.model.value_and_gradient(self._cast(z)[None], self.pooled)
        return value[0], gradient[0]

    def client_gradients(self, z: Tensor) -> Tensor:
        """The gradient of each f_i at `z[P]`: `[clients, P]`."""
        z = self._cast(z)
        gradients = (self.model.l2 * z).repeat(len(self.sizes), 1)
        for clients, block in self.client_blocks:
            gradients[clients] = self.model.value_and_gradient(z.repeat(len(clients), 1, 1), block)[1][:, 0]
        return gradients

    def optimum(self, start: Tensor | None = None) -> Tensor:
        """The minimizer `[P]` to machine precision, or NaN if the data is not finite.

        With `l2 = 0` there may be many, or none: then this is a point where the gradient all but vanishes.
        """
        z = self.pooled.x.new_zeros(self.size) if start is None else self._cast(start)
        return minimize(self.model, self.pooled, z)

    def _cast(self, z: Tensor) -> Tensor:
        return z.detach().to(self.pooled.x)

    @cached_property
    def client_blocks(self) -> list[tuple[Indices, Block]]:
        """Pairs of client numbers and a block with a group for each, whose first `sizes[client]` rows are
        that client's. Every client that has rows appears once."""
        filled = np.flatnonzero(self.sizes)
        sizes = self.sizes[filled]
        if (sizes == sizes[0]).all():
            return [(filled, self._view(0, len(filled), sizes[0]))]
        starts = sizes.cumsum() - sizes
        large = sizes * self.model.features > _LARGE_CLIENT
        blocks = [(filled[[one]], self._view(starts[one], 1, sizes[one])) for one in np.flatnonzero(large)]
        octave = np.where(large, -1, np.log2(sizes).astype(int))
        for level in np.unique(octave[~large]):
            alike = octave == level
            blocks.append((filled[alike], self._padded(starts[alike, None], sizes[alike, None])))
        return blocks

    def _view(self, start: int, clients: int, size: int) -> Block:
        rows, shape = slice(start, start + clients * size), (clients, int(size))
        x, encoded = self.pooled.x[0, rows], self.pooled.encoded[0, rows]
        return self.model.block(x.unflatten(0, shape), encoded.unflatten(0, shape))

    def _padded(self, starts: Indices, sizes: Indices) -> Block:
        position, device = np.arange(sizes.max()), self.pooled.x.device
        rows = torch.from_numpy(starts + np.minimum(position, sizes - 1)).to(device)
        weights = torch.from_numpy((position < sizes) / sizes).to(device)
        return self.model.block(self.pooled.x[0, rows], self.pooled.encoded[0, rows], weights)
