"""Operators made of others, with their constants derived."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import InputError, check_number
from fedpoint.operators.operator import Constants, Gains, Operator, check_operators


def compose(outer: Operator, *inner: Operator) -> Operator:
    """`compose(f, g)(x) = f(g(x))`, also written `f @ g`.

    Lipschitz constants multiply, and averagedness a and b gives `(a + b - 2 a b) / (1 - a b)`.
    """
    check_operators(outer)
    return reduce(Operator.__matmul__, inner, outer)


def relax(operator: Operator, weight: float) -> Operator:
    """`(1 - weight) x + weight T(x)`, which multiplies the averagedness by `weight`. At 2 it reflects."""
    check_operators(operator)
    check_number("A relaxation's weight", weight, above=0)
    weight, rest = float(weight), abs(1 - float(weight))

    def constants() -> Constants:
        return Constants(rest + weight * operator.constants.lipschitz, weight * operator.constants.alpha)

    def gains(blocks: int) -> Gains:
        inner = operator.gain_matrix(blocks)
        return None if inner is None else rest * np.eye(blocks) + weight * inner

    return Operator.derived(lambda x: torch.lerp(x, operator.batched(x), weight), constants, gains)


def combine(operators: Sequence[Operator], weights: Sequence[float] | None = None) -> Operator:
    """The convex combination `sum_i weights[i] T_i(x)`, by default the mean. Constants combine likewise."""
    operators = list(operators)
    check_operators(*operators)
    shares = [1 / len(operators) for _ in operators] if weights is None else list(weights)
    for share in shares:
        check_number("A combination's weight", share, least=0)
    if len(shares) != len(operators) or not math.isclose(total := math.fsum(shares), 1, rel_tol=1e-6):
        raise InputError("A convex combination needs a weight for each operator, and weights that sum to 1.")
    terms = [(float(share) / total, each) for share, each in zip(shares, operators, strict=True) if share]

    def apply(x: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for share, each in terms:
            result.add_(each.batched(x), alpha=share)
        return result

    def mean(values: list[float]) -> float:
        # Rounding must not turn a mean of ones into a contraction.
        weighted = math.fsum(share * value for (share, _), value in zip(terms, values, strict=True))
        return min(max(weighted, min(values)), max(values))

    def constants() -> Constants:
        return Constants(*(mean([each.constants[field] for _, each in terms]) for field in (0, 1)))

    def gains(blocks: int) -> Gains:
        result = np.zeros((blocks, blocks))
        for share, each in terms:
            if (matrix := each.gain_matrix(blocks)) is None:
                return None
            result += share * matrix
        return result

    return Operator.derived(apply, constants, gains)


def forward_backward(forward: Operator, backward: Operator) -> Operator:
    """A gradient step on f, then the proximal map of g with the same step. Fixed points minimize f + g."""
    return compose(backward, forward)


def douglas_rachford(first: Operator, second: Operator, relaxation: float = 1.0) -> Operator:
    """`x + relaxation * (second(2 first(x) - x) - first(x))`, for the proximal maps of f and g with one step.

    It is `relaxation / 2`-averaged. At a fixed point x, it is `first(x)` that minimizes f + g.
    """
    check_number("relaxation", relaxation, above=0, most=2)
    return relax(relax(second, 2) @ relax(first, 2), relaxation / 2)
