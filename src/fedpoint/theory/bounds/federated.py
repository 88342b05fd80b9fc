"""Federated gradient descent as a block operator: block `i` is `z - lr * grad f_i(z)`, `z` the blocks' mean.

Each `f_i` is convex and smooth. `mu` and `smoothness` belong to their weighted mean `f`, and hold everywhere.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedpoint.errors import InputError, NoGuarantee, check_count, check_number
from fedpoint.theory.bounds.arguments import Array, shaped, sizes


class Gains(NamedTuple):
    clients: Array
    """The Lipschitz constant of each client's gradient step: the gains of B3."""
    stacked: float
    """That of the whole operator, in the weighted norm: `zeta` of B2."""
    server: float
    """That of a gradient step on `f`. It applies only if every client takes part in every round."""


def federated_gains(
    *,
    lr: float,
    mu: float,
    smoothness: float,
    client_mu: ArrayLike,
    client_smoothness: ArrayLike,
    weights: ArrayLike | None = None,
) -> Gains:
    """B5: the contraction factors. The operator contracts if `mu > 0`, even where every `client_mu` is 0."""
    check_number("mu", mu, least=0)
    check_number("smoothness", smoothness, least=mu)
    highest = np.atleast_1d(sizes("client_smoothness", client_smoothness))
    lowest = shaped("client_mu", client_mu, highest.shape, "(clients,)")
    shares = None if weights is None else shaped("weights", weights, highest.shape, "(clients,)")
    if shares is not None and abs(shares.sum() - 1) > 1e-9:
        raise InputError(f"weights must sum to 1, not {shares.sum():g}.")
    _check_lr(lr, highest.max())
    clients = np.maximum(abs(1 - lr * lowest), abs(1 - lr * highest))
    squares = np.average(clients**2, weights=shares), 1 - lr * mu * (2 - lr * highest.max())
    server = max(abs(1 - lr * mu), abs(1 - lr * smoothness))
    return Gains(clients, float(np.sqrt(max(min(squares), 0))), float(server))


def federated_averagedness(*, lr: float, largest_smoothness: float) -> float:
    """B5 without strong convexity: the operator is `2 / (4 - lr * Lmax)`-averaged, so B4 applies."""
    _check_lr(lr, largest_smoothness)
    return 2 / (4 - lr * largest_smoothness)


class ServerRecursion(NamedTuple):
    """B6 as `E|z - z*|^2 <= rate^l * start + (1 - rate^l) * limit`."""

    rate: float
    start: float
    limit: float

    def rms(self, steps: int) -> Array:
        check_count("steps", steps, least=0)
        left = self.rate ** np.arange(steps + 1)
        return np.sqrt(left * self.start + (1 - left) * self.limit)


def server_recursion(
    *,
    clients: int,
    p: float,
    lr: float,
    mu: float,
    smoothness: float,
    largest_smoothness: float,
    start: float,
    disagreement: float = 0.0,
    spread: float = 0.0,
) -> ServerRecursion:
    """B6: the server's distance, in which independent errors and absences average out over the clients.

    It needs equal weights, one `p`, independent participation, no drift, and centred errors that are
    independent between clients. `spread^2` bounds their mean variance, `start` bounds `|z - z*|`, and
    `disagreement^2` the mean of `|(x_i - x*_i) - (z - z*)|^2`, both at the start.
    """
    check_count("clients", clients)
    check_number("p", p, above=0, most=1)
    check_number("mu", mu, above=0)
    check_number("smoothness", smoothness, least=mu)
    for name, value in {"start": start, "disagreement": disagreement, "spread": spread}.items():
        check_number(name, value, least=0)
    _check_lr(lr, largest_smoothness)
    share = 4 * (1 - p) / clients
    margin = 2 - p * lr * smoothness - 6 * (1 - p) * lr * largest_smoothness / clients
    rate = max(1 - p * lr * mu * margin, 0.0 if p == 1 else 1 - p / 2)
    if rate >= 1:
        raise NoGuarantee(f"B6 needs p lr L + 6 (1 - p) lr Lmax / n below 2, not {2 - margin:g}. Lower lr.")
    limit = p * spread**2 * (1 / clients + share) / (1 - rate)
    return ServerRecursion(rate, start**2 + share * disagreement**2, limit)


def _check_lr(lr: float, largest_smoothness: float) -> None:
    check_number("lr", lr, above=0)
    check_number("The largest smoothness", largest_smoothness, least=0)
    if lr * largest_smoothness >= 2:
        raise NoGuarantee(
            f"The proof needs lr below 2 / Lmax = {2 / largest_smoothness:.4g}, where Lmax is the largest "
            f"smoothness constant of a client, but lr is {lr:g}. Lower it."
        )
