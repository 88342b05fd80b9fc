"""Bounds for SAVIC's certified preset: local SGD with a shared scaling `floor <= D <= ceiling`.

`steps` counts local steps, and may be an array. Bounds A and B also need the growth condition: from one round
to the next, `D` grows by at most the factor `1 + lr * mu / (2 * ceiling)`.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedpoint.errors import NoGuarantee, check_choice, check_count, check_number
from fedpoint.theory.bounds.arguments import Array, sizes


@dataclass(frozen=True, kw_only=True)
class SavicConstants:
    """The problem and the method's settings. With an additive floor, the ceiling is `ceiling + floor`."""

    smoothness: float
    """`L` of every client's loss; for bound B, of every minibatch's loss."""
    mu: float
    """Strong convexity of every client's loss; for B, of every minibatch's; for C, of the mean loss."""
    floor: float
    ceiling: float
    clients: int
    local_steps: int

    def __post_init__(self) -> None:
        check_number("smoothness", self.smoothness, above=0)
        check_number("mu", self.mu, least=0, most=self.smoothness)
        check_number("floor", self.floor, above=0)
        check_number("ceiling", self.ceiling, least=self.floor)
        check_count("clients", self.clients)
        check_count("local_steps", self.local_steps)

    def growth(self, lr: float) -> float:
        """`eta`, by which the scaling may grow in a round."""
        return lr * self.mu / (2 * self.ceiling)


def savic_largest_lr(constants: SavicConstants, bound: str) -> float:
    """The step-size condition of "A", "B", "C identical" or "C heterogeneous"."""
    later = constants.local_steps - 1
    divisors = {"A": 4, "B": max(8, 10 * later), "C identical": 1, "C heterogeneous": max(1, 4 * later)}
    check_choice("bound", bound, divisors)
    return constants.floor / (constants.smoothness * divisors[bound])


def savic_identical(
    constants: SavicConstants, *, lr: float, steps: ArrayLike, start: float, sigma: float
) -> Array:
    """A, the corrected Theorem 1: `E|x - x*|^2` on identical data with gradient variance `sigma^2`."""
    c = constants
    _check(c, "A", lr, start=start, sigma=sigma)
    _check_strongly_convex(c)
    eta = c.growth(lr)
    noise = 2 * lr / (c.clients * c.floor**2) + 4 * c.smoothness * lr**2 * (c.local_steps - 1) / c.floor**3
    transient = (1 - eta) ** sizes("steps", steps) * c.ceiling / c.floor * start**2
    return transient + (1 + eta) * c.ceiling * sigma**2 / c.mu * noise


def savic_identical_schedule(
    constants: SavicConstants, *, a: float, start: float, sigma: float
) -> tuple[float, int, float]:
    """Corollary 2, corrected: `(lr, steps, bound on E|x - x*|^2)`, for `a >= 4 L ceiling / (mu floor)`."""
    c = constants
    _check_strongly_convex(c)
    ratio = c.ceiling / c.floor
    check_number("a", a, least=4 * ratio * c.smoothness / c.mu)
    noise = 2 * ratio**2 / (c.mu**2 * c.clients * a)
    noise += 4 * ratio**3 * c.smoothness * (c.local_steps - 1) / (c.mu**3 * a**2)
    bound = ratio * start**2 / a**2 + 9 / 8 * sigma**2 * noise
    return c.ceiling / (c.mu * a), math.ceil(4 * a * math.log(a)), bound


def savic_heterogeneous(
    constants: SavicConstants, *, lr: float, steps: ArrayLike, start: float, sigma: float
) -> Array:
    """B, the corrected Theorem 2: `E f - f*` at the weighted average iterate, not at the last one.

    Iterate `t < steps` has weight `(1 - eta)^-(t + 1)`. `sigma^2` bounds the mean over clients of
    `E|minibatch gradient at x*|^2`, which includes their disagreement.
    """
    c = constants
    _check(c, "B", lr, start=start, sigma=sigma)
    eta, count = c.growth(lr), sizes("steps", steps)
    noise = 5 * lr / (c.clients * c.floor) + 10 * c.smoothness * (lr * (c.local_steps - 1) / c.floor) ** 2
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        total = np.expm1(-count * math.log1p(-eta)) / eta if eta else count
        return np.where(count > 0, 1.2 * c.ceiling * start**2 / (lr * total), np.inf) + sigma**2 * noise


def savic_best_lr(constants: SavicConstants, *, steps: int, start: float, sigma: float) -> float:
    """In place of Corollary 3: the allowed step that makes bound B least, to within 3%."""
    check_count("steps", steps)
    allowed = savic_largest_lr(constants, "B") * np.geomspace(1, 1e-8, 640)
    gaps = [savic_heterogeneous(constants, lr=lr, steps=steps, start=start, sigma=sigma) for lr in allowed]
    return float(allowed[np.argmin(gaps)])


def savic_any_beta(
    constants: SavicConstants,
    *,
    lr: float,
    steps: ArrayLike,
    gap: float,
    sigma: float,
    heterogeneity: float | None = None,
) -> Array:
    """C: `E f - f*` at the last iterate, from a first gap of `gap`. It needs no growth condition.

    `sigma^2` bounds the gradient variance and `heterogeneity^2` the mean of `|grad f_m - grad f|^2`, both
    everywhere. `heterogeneity=None` claims identical, convex data.
    """
    c = constants
    _check_strongly_convex(c)
    noise = _descent_noise(c, lr, gap, sigma, heterogeneity)
    return (1 - lr * c.mu / c.ceiling) ** sizes("steps", steps) * gap + c.ceiling * noise / (2 * c.mu)


def savic_any_beta_nonconvex(
    constants: SavicConstants, *, lr: float, steps: ArrayLike, gap: float, sigma: float, heterogeneity: float
) -> Array:
    """C without convexity: the mean of `E|grad f|^2` over the first `steps` iterates."""
    check_number("heterogeneity", heterogeneity, least=0)
    noise, count = _descent_noise(constants, lr, gap, sigma, heterogeneity), sizes("steps", steps)
    with np.errstate(divide="ignore", invalid="ignore"):
        return constants.ceiling * (np.where(count > 0, 2 * gap / (lr * count), np.inf) + noise)


def scaling_growth(*, beta: float, floor: float, ceiling: float, rule: str, additive: bool = False) -> float:
    """Lemma 1, corrected: the most that one update by the "square" or "linear" rule can multiply `D` by."""
    check_choice("rule", rule, ("square", "linear"))
    check_number("beta", beta, least=0, most=1)
    check_number("floor", floor, above=0)
    check_number("ceiling", ceiling, least=floor)
    ratio = ceiling / floor
    if rule == "linear":
        return 1 + (1 - beta) * ratio
    return 1 + (math.sqrt(1 - beta) * ratio if additive else (1 - beta) * ratio**2 / 2)


def savic_smallest_beta(constants: SavicConstants, *, lr: float, rule: str) -> float:
    """Corollary 1: the smoothing that gives the growth condition without a cap, for the max floor."""
    check_number("lr", lr, above=0)
    most = scaling_growth(beta=0, floor=constants.floor, ceiling=constants.ceiling, rule=rule) - 1
    return max(0.0, 1 - constants.growth(lr) / most)


def _descent_noise(
    c: SavicConstants, lr: float, gap: float, sigma: float, heterogeneity: float | None
) -> float:
    later = c.local_steps - 1
    if heterogeneity is None:
        _check(c, "C identical", lr, gap=gap, sigma=sigma)
        scatter = later * sigma**2
    else:
        _check(c, "C heterogeneous", lr, gap=gap, sigma=sigma, heterogeneity=heterogeneity)
        scatter = 3 * later * sigma**2 + 6 * (later * heterogeneity) ** 2
    averaged = c.smoothness * lr * sigma**2 / (c.clients * c.floor**2)
    return averaged + (c.smoothness * lr) ** 2 * scatter / c.floor**3


def _check(constants: SavicConstants, bound: str, lr: float, **norms: float) -> None:
    check_number("lr", lr, above=0)
    for name, value in norms.items():
        check_number(name, value, least=0)
    largest = savic_largest_lr(constants, bound)
    # A step worked out from the same condition may differ from it in the last bits.
    if lr > largest * (1 + 1e-14):
        raise NoGuarantee(
            f"Bound {bound} needs lr of at most {largest:.4g}, not {lr:g}. Lower lr or raise the floor."
        )


def _check_strongly_convex(constants: SavicConstants) -> None:
    if constants.mu == 0:
        raise NoGuarantee("This bound needs strong convexity, but mu is 0. Add an l2 penalty.")
