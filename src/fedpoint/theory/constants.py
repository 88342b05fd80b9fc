"""The constants of a convex problem that the proofs use. Each is a proved bound, never an estimate."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedpoint.conditions.moments import Moments
from fedpoint.errors import NoGuarantee
from fedpoint.models.block import Block
from fedpoint.models.convex import Ridge
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.bounds import ORDERS
from fedpoint.theory.bounds.arguments import Array
from fedpoint.theory.certificate import EPSILON, certificate_pieces, finish_certificate

_LARGEST_HESSIANS = 2**24


class Constants:
    """Arrays run over the clients that have rows. `near` is a guess at the optimum, to find it sooner."""

    def __init__(self, problem: ConvexProblem, near: Array | None = None) -> None:
        if problem.strong_convexity <= 0:
            raise NoGuarantee("A bound on the distance needs strong convexity. Give the model an l2 above 0.")
        self.problem, self.present = problem, problem.sizes > 0
        self.sizes, self.weights = problem.sizes[self.present], problem.weights[self.present]
        optimum = problem.optimum(None if near is None else torch.from_numpy(near))
        if not optimum.isfinite().all():
            raise NoGuarantee("The proofs need finite data. Remove the rows that hold NaN or infinity.")
        self.optimum: Array = optimum.cpu().numpy()
        self.smoothness, self.client_smoothness = problem.smoothness, problem.client_smoothness[self.present]
        self.mu = float(self._strong_convexity(problem.pooled)[0])
        pieces = certificate_pieces(problem, optimum[None])
        self.optimum_error = float(finish_certificate(pieces, self.mu, clients=1)[0])
        self.gradient_rounding = float(pieces[0, -2])
        self.gradients: Array = problem.client_gradients(optimum).cpu().numpy()[self.present]
        self.gradient_norms: Array = np.linalg.norm(self.gradients, axis=1)
        self._batch_spreads: dict[int, Array] = {}

    @cached_property
    def client_mu(self) -> Array:
        moduli = np.zeros(len(self.present))
        for clients, block in self.problem.client_blocks:
            moduli[clients] = self._strong_convexity(block)
        return moduli[self.present]

    @property
    def equal_weights(self) -> bool:
        return bool(np.ptp(self.weights) <= 4 * EPSILON * self.weights.max())

    def distance(self, points: Array) -> float:
        """A bound on the distance from the true optimum to the farthest of `points`."""
        return float(np.linalg.norm(points - self.optimum, axis=-1).max()) + self.optimum_error

    def by_client(self, values: Tensor) -> list[Array]:
        """Split one value per pooled row."""
        return np.split(values.flatten().cpu().numpy(), self.sizes.cumsum()[:-1])

    def row_gradient_bounds(self) -> list[Array] | None:
        bounds = self.problem.model.row_gradient_bounds(self.problem.pooled)
        return None if bounds is None else self.by_client(bounds)

    def samples(self, batch_size: int | None) -> bool:
        """Whether any client's batch is less than all of its rows."""
        return batch_size is not None and bool(batch_size < self.sizes.max())

    def batch_spread(self, batch_size: int | None) -> Array:
        """The moments of each client's minibatch gradient about its mean, anywhere: `[orders, clients]`."""
        if batch_size is None or not self.samples(batch_size):
            return np.zeros((len(ORDERS), len(self.sizes)))
        if batch_size not in self._batch_spreads:
            if (bounds := self.row_gradient_bounds()) is None:
                raise NoGuarantee(
                    f"The minibatch noise of {type(self.problem.model).__name__} grows without bound away "
                    "from the optimum, and the proof needs one that holds everywhere. Use batch_size=None."
                )
            spreads = [Moments.minibatch(rows, batch_size).spread(ORDERS) for rows in bounds]
            self._batch_spreads[batch_size] = np.stack(spreads, 1)
        return self._batch_spreads[batch_size]

    def _strong_convexity(self, block: Block) -> Array:
        """Of each group. Only least squares has one Hessian everywhere, so only there does the data count."""
        model, size = self.problem.model, self.problem.size
        groups, rows, _ = block.x.shape
        if not isinstance(model, Ridge) or rows < size or groups * size**2 > _LARGEST_HESSIANS:
            return np.full(groups, model.l2)
        spectra = torch.linalg.eigvalsh(model.hessian(block.x.new_zeros(groups, 1, size), block)[:, 0])
        least = spectra[:, 0] - 4 * (rows + size) * EPSILON * spectra.sum(1)
        return least.clamp(min=model.l2).cpu().numpy()
