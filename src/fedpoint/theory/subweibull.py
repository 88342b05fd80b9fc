"""Sub-Weibull random variables."""

import math
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpoint.errors import InputError, check_number

FEWEST_SAMPLES = 20


@dataclass(frozen=True)
class SubWeibull:
    """The claim that `(E|X|^k)^(1/k) <= nu * k^theta` for every `k >= 1`.

    `theta` is 0 for bounded variables, 1/2 for Gaussian tails and 1 for exponential ones. The operators
    `+`, `*` and `**` give the claim for the result, however the variables depend on each other.

    >>> round(SubWeibull(0.5, 1.0).quantile(0.01), 3)
    5.004
    """

    theta: float
    nu: float
    estimated: bool = field(default=False, kw_only=True)
    """True for what `fit` returns and all that is derived from it. Such a claim is not a guarantee."""
    theta_interval: tuple[float, float] | None = field(default=None, kw_only=True, repr=False)
    """From `fit`: a rough 95% interval, which leaves out the estimator's bias."""

    def __post_init__(self) -> None:
        check_number("SubWeibull's theta", self.theta, least=0)
        check_number("SubWeibull's nu", self.nu, least=0)

    def __add__(self, other: SubWeibull | float) -> SubWeibull:
        other = _as_variable(other)
        estimated = self.estimated or other.estimated
        return SubWeibull(max(self.theta, other.theta), self.nu + other.nu, estimated=estimated)

    def __mul__(self, other: SubWeibull | float) -> SubWeibull:
        """Any product. Unless a factor is bounded, Cauchy-Schwarz costs `2^(theta1 + theta2)`."""
        other = _as_variable(other)
        product = self.times_independent(other)
        cost = 2**product.theta if self.theta and other.theta else 1
        return SubWeibull(product.theta, cost * product.nu, estimated=product.estimated)

    __radd__ = __add__
    __rmul__ = __mul__

    def times_independent(self, other: SubWeibull) -> SubWeibull:
        """The product with a variable that is independent of this one."""
        estimated = self.estimated or other.estimated
        return SubWeibull(self.theta + other.theta, self.nu * other.nu, estimated=estimated)

    def __pow__(self, power: float) -> SubWeibull:
        check_number("The power of a SubWeibull", power, above=0)
        theta = power * self.theta
        return SubWeibull(theta, self.nu**power * max(1, power**theta), estimated=self.estimated)

    def quantile(self, delta: float) -> float:
        """A level that `|X|` exceeds with probability at most `delta`.

        With `L = log(1/delta)` it is `nu * (e * L / theta)^theta`, or `nu / delta` if `L < theta`.
        """
        check_number("delta", delta, above=0, below=1)
        if self.theta == 0:
            return self.nu
        order = max(1, -math.log(delta) / self.theta)
        return self.nu * order**self.theta * delta ** (-1 / order)

    def tail(self, x: ArrayLike) -> float | NDArray[np.float64]:
        """An upper bound on `P(|X| >= x)`: the inverse of `quantile`."""
        levels = np.asarray(x, float)
        if np.isnan(levels).any():
            raise InputError("SubWeibull.tail needs numbers, not NaN.")
        with np.errstate(all="ignore"):
            ratio = levels / self.nu
            chance = np.zeros_like(ratio)
            if self.theta:
                order = ratio ** (1 / self.theta) / math.e
                chance = np.where(order >= 1, np.exp(-self.theta * order), 1 / ratio)
        chance = np.where(levels > self.nu, chance, 1.0)
        return chance if chance.ndim else float(chance)

    @classmethod
    def fit(cls, samples: ArrayLike) -> SubWeibull:
        """Estimate `theta` from the largest `2 sqrt(N)` magnitudes, and `nu` from the sample moments.

        This is a diagnostic: no sample can rule out a rare, large value, and on norms of vectors the estimate
        of `theta` tends to be too low.
        """
        sizes = np.sort(np.abs(np.asarray(samples, float)), axis=None)[::-1]
        count = len(sizes)
        if count < FEWEST_SAMPLES or not np.isfinite(sizes).all():
            raise InputError(f"SubWeibull.fit needs at least {FEWEST_SAMPLES} samples, all of them finite.")
        top = math.ceil(2 * math.sqrt(count))
        if sizes[top] == 0:
            raise InputError(f"SubWeibull.fit needs more than {top} of these {count} samples to be nonzero.")
        positions = np.log(np.log((count + 1) / np.arange(1, top + 2)))
        theta = float(np.log(sizes[:top] / sizes[top]).mean() / (positions[:top] - positions[top]).mean())
        orders = range(1, int(math.log(count)) + 1)
        nu = sizes[0] * max(np.mean((sizes / sizes[0]) ** k) ** (1 / k) / k**theta for k in orders)
        margin = 1.96 / math.sqrt(top)
        interval = (theta / (1 + margin), theta / (1 - margin))
        return cls(theta, float(nu), estimated=True, theta_interval=interval)


def _as_variable(value: SubWeibull | float) -> SubWeibull:
    if isinstance(value, SubWeibull):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"A SubWeibull combines with a number or another SubWeibull, not with {value!r}.")
    return SubWeibull(0.0, abs(float(value)))
