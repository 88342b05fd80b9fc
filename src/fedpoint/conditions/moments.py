"""Proved bounds on the size of an error, and the rules that combine them.

An error is `bias + w`, where `bias` is its mean given the past. With `|X|_k = (E |X|^k)^(1/k)` and Euclidean
lengths, `Moments` holds `b_k >= |bias|_k` and `s_k >= |w|_k` for every real order k.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Bound = Callable[[Floats], ArrayLike] | float
"""A function of an array of orders, all at least 2, or one number for every order."""


def _evaluate(bound: Bound, k: ArrayLike) -> Floats:
    # Norms grow with the order, so the bound at 2 also holds below it.
    orders = np.maximum(np.asarray(k, float), 2.0)
    with np.errstate(over="ignore"):
        return np.zeros_like(orders) + np.asarray(bound(orders) if callable(bound) else bound, float)


def plus_centred(first: Floats, centred: Floats, k: ArrayLike) -> Floats:
    """The k-norm of a sum whose second term has mean zero given the first."""
    return np.minimum(first + centred, np.hypot(first, np.sqrt(np.maximum(k, 2.0) - 1) * centred))


@dataclass(frozen=True, eq=False)
class Moments:
    """`bias(k)` and `spread(k)` give b_k and s_k, or infinity where none exists. `Moments()` is no error."""

    b: Bound = 0.0
    s: Bound = 0.0
    norm_only: bool = False
    """True if `b` bounds the whole error, whose mean is unknown."""

    def bias(self, k: ArrayLike) -> Floats:
        return _evaluate(self.b, k)

    def spread(self, k: ArrayLike) -> Floats:
        return _evaluate(self.s, k)

    def norm(self, k: ArrayLike) -> Floats:
        """A bound on the k-norm of the whole error."""
        return plus_centred(self.bias(k), self.spread(k), k)

    @property
    def is_zero(self) -> bool:
        return bool(self.bias(2) == 0 and self.spread(2) == 0)

    @classmethod
    def from_norm(cls, norm: Bound) -> Moments:
        """An error known only by `|e|_k <= norm(k)`."""
        return cls(norm, norm_only=True)

    @classmethod
    def bounded(cls, radius: float, *, centred: bool = False, rms: float | None = None) -> Moments:
        """An error that is never longer than `radius`: `|e|_k <= (rms^2 radius^(k-2))^(1/k)`."""
        ratio = 1.0 if rms is None or radius == 0 else min(rms / radius, 1.0)

        def norm(k: Floats) -> Floats:
            return radius * ratio ** (2 / k)

        return cls(s=norm) if centred else cls.from_norm(norm)

    @classmethod
    def minibatch(cls, row_bounds: ArrayLike, batch_size: int) -> Moments:
        """The error of a mean gradient over a fresh batch, drawn without replacement.

        Row h's gradient is nowhere longer than `row_bounds[h]`. Scale the result by the step size.
        """
        bounds = np.asarray(row_bounds, float).ravel()
        rows = len(bounds)
        if batch_size >= rows or (largest := bounds.max()) == 0:
            return cls()
        rms = math.sqrt((rows - batch_size) / (batch_size * (rows - 1)) * np.mean(bounds**2))
        mean, relative = bounds.mean(), bounds / largest
        sure = cls.bounded(largest + mean, centred=True, rms=rms)

        def spread(k: Floats) -> Floats:
            power_mean = largest * np.mean(relative ** k[..., None], axis=-1) ** (1 / k)
            return np.minimum(np.sqrt((k - 1) / batch_size) * (power_mean + mean), sure.spread(k))

        return cls(s=spread)

    def scaled(self, factor: float) -> Moments:
        """The moments of `factor` times this error."""
        if factor == 0:
            return Moments()
        size = abs(factor)
        return Moments(lambda k: size * self.bias(k), lambda k: size * self.spread(k), self.norm_only)

    def stacked(self, blocks: int) -> Moments:
        """The moments of `blocks` such errors laid end to end, however they depend on each other."""
        return self.scaled(math.sqrt(blocks))
