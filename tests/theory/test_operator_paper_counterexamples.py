"""Statements of the operator paper that fail as printed, each beside the bound that replaces it."""

import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

import fedpoint as fp
from fedpoint import bounds


def c(theta):
    return (2 * math.e / theta) ** theta if theta else 1


def lemma_6(theta, delta):
    return c(theta) * math.log(2 / delta) ** theta


def printed_failure_chance(p, epsilon, steps):
    return math.exp(-steps * stats.entropy([p - epsilon, 1 - p + epsilon], [p, 1 - p]))


def every_path(matrix, p, start, steps):
    """The end and the probability of each path on which only the first of two blocks ever idles."""
    for updates in product((False, True), repeat=steps):
        x = np.array(start, float)
        for update in updates:
            x = np.where([update, True], matrix @ x, x)
        yield x, p ** sum(updates) * (1 - p) ** (steps - sum(updates))


def test_lemmas_5_and_6_fail_for_the_constant_1():
    assert lemma_6(20, 0.1) == pytest.approx(0.016442, abs=5e-7)
    assert lemma_6(4, 0.99) == pytest.approx(0.834386, abs=5e-7)
    assert 2 * math.exp(-((1 / c(20)) ** (1 / 20))) == pytest.approx(0.0505, abs=5e-5)
    assert min(fp.SubWeibull(20, 1).quantile(0.1), fp.SubWeibull(4, 1).quantile(0.99)) >= 1
    assert fp.SubWeibull(20, 1).tail(1) == 1


def test_lemma_6_follows_from_b1_up_to_its_threshold():
    assert lemma_6(0.5, 0.01) == pytest.approx(7.590078, abs=5e-7)
    for theta, delta in product(np.linspace(0, 3.768, 20), [1e-12, 1e-3, 0.1, 0.5, 0.9, 1 - 1e-9]):
        assert fp.SubWeibull(theta, 1).quantile(delta) <= lemma_6(theta, delta)
    assert lemma_6(3.769, 1 - 1e-9) < 1


def test_lemma_10_forgets_to_square():
    assert (fp.SubWeibull(0, 10) ** 2).nu == 100
    assert sum([fp.SubWeibull(1, 3) ** 2] * 5) == fp.SubWeibull(2, 4 * 5 * 9)


def test_proposition_2_fails_when_errors_leave_the_domain():
    iterates = 2 * (1 - 0.5 ** np.arange(100))
    truth, claim = np.mean((iterates / 2) ** 2), (1 + 2 * 0.02) / 3
    assert (claim, truth) == pytest.approx((0.346667, 0.973333), abs=5e-7)
    assert bounds.averaged_residual(alpha=0.25, start=0, bias=1, radius=2, steps=100)[-1] >= truth


def test_proposition_2_needs_a_chain_of_fixed_points():
    """The identity, then T = 0: the fixed point 1 must move to 0, though the paper's drift is 0."""
    common = {"alpha": 0.5, "start": 0, "radius": 1, "steps": 1}
    assert bounds.averaged_residual(**common)[-1] == 0
    assert bounds.averaged_residual(**common, drift=1)[-1] >= 1


def test_corollary_1_fails_for_bounded_errors():
    from scipy.signal import lfilter

    errors = 2.0 * (np.random.default_rng(0).random(10**6) < 0.25)
    highest = lfilter([1], [1, -0.5], errors).max()
    assert 1 / (1 - 0.5) < 3.98 < highest <= bounds.bounded_error_limit(zeta=0.5, error=2) == 4


def test_corollary_2_gives_only_mean_square_convergence():
    chances = 1 / np.arange(1, 10**5 + 1)
    assert 1 - np.prod(1 - chances[10**4 :]) == pytest.approx(0.9)
    assert bounds.contraction_rms(zeta=0.5, start=1, bias=np.sqrt(chances), steps=10**5)[-1] < 0.01


def test_proposition_3_fails_when_a_block_idles():
    claim = lemma_6(1, 2e-4) * bounds.mean_distance(zeta=0.1, p=0.5, start=1, steps=12)[-1]
    assert claim == pytest.approx(0.830517, abs=5e-7)
    assert 0.5**12 > 2e-4
    assert (
        bounds.quantile_from_moments(bounds.block_moments(gain=0.1, p=0.5, start=1, steps=12), 2e-4)[-1] >= 1
    )


def test_proposition_3_inherits_the_fault_of_lemma_6():
    claim = lemma_6(19 + 1, 0.1) * bounds.mean_distance(zeta=0.5, start=0, error=1, steps=1)[-1]
    assert claim == pytest.approx(0.016442, abs=5e-7)
    assert (
        bounds.quantile_from_moments(bounds.block_moments(gain=0.5, start=0, bias=1, steps=1), 0.1)[-1] >= 1
    )


def test_proposition_4_loses_a_factor_of_p():
    """T = 0 from 1: the mean squared residual stays 1 until the first update."""
    assert pytest.approx(0.9135, abs=5e-5) == 0.99**9
    assert bounds.averaged_residual(alpha=0.5, p=1, start=1, steps=10)[-1] == 0.1
    assert bounds.averaged_residual(alpha=0.5, p=0.01, start=1, steps=10)[-1] >= 1


def test_proposition_5_fails_for_two_independent_blocks():
    claim, ends = 0.9 ** (2 * 0.01), list(every_path(0.9 * np.eye(2)[::-1], 0.5, (1, 0), 2))
    assert (claim, printed_failure_chance(0.5, 0.49, 2)) == pytest.approx((0.997895, 0.279629), abs=5e-7)
    assert sum(chance for x, chance in ends if np.linalg.norm(x) > claim) == 0.5
    squares = sum(chance * x @ x for x, chance in ends)
    assert squares <= bounds.contraction_rms(zeta=0.9, p=(0.5, 1), start=1, steps=2)[-1] ** 2


def test_proposition_5_fails_for_dependent_blocks():
    distance = math.hypot(1, 1e-4)
    assert printed_failure_chance(0.25, 0.2, 1) == pytest.approx(0.8658, abs=5e-5)
    assert distance > 1e-4**0.05 * math.sqrt(2)
    assert bounds.contraction_rms(zeta=1e-4, p=0.5, start=math.sqrt(2), steps=1)[-1] == pytest.approx(
        distance
    )


def test_proposition_6_fails_for_two_blocks():
    matrix = 0.05 * np.eye(2) + 0.95 * np.array([[-0.6, -0.8], [0.8, -0.6]])

    def residuals(steps):
        return [(np.sum((x - matrix @ x) ** 2), odds) for x, odds in every_path(matrix, 0.9, (1, 1), steps)]

    assert printed_failure_chance(0.9, 0.5, 10) == pytest.approx(5.493e-4, abs=5e-8)
    assert sum(odds for square, odds in residuals(9) if square > 9.5) == pytest.approx(1.7146e-3, abs=5e-8)
    mean = sum(square * odds for steps in range(10) for square, odds in residuals(steps)) / 10
    assert mean <= bounds.averaged_residual(alpha=0.95, p=(0.9, 1), start=(1, 1), steps=10)[-1]


def test_a_contraction_can_have_a_power_law_tail():
    matrix = 0.7 * np.array([[1, -1], [1, 1]])
    first, second = (
        np.linalg.matrix_power(np.where(np.eye(2)[:, [i]], matrix, np.eye(2)), 3) for i in (0, 1)
    )
    assert np.linalg.norm(matrix, 2) == pytest.approx(0.98995, abs=5e-6)
    assert np.linalg.eigvals(second @ first).min() == pytest.approx(-1.5901, abs=5e-5)
    assert bounds.block_moments(gain=abs(matrix), p=0.5, start=(1, 1), steps=100)[-1].min() > 1e6
