import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import fedpoint as fp

ORDERS = np.geomspace(1, 60, 80)


def weibull_moments(theta, k):
    return np.exp(special.gammaln(1 + theta * k) / k)


def weibull(theta):
    return fp.SubWeibull(theta, math.gamma(1 + theta))


def covers(claim, moments):
    return bool((moments <= claim.nu * ORDERS**claim.theta * (1 + 1e-12)).all())


@pytest.mark.parametrize(
    ("theta", "delta", "level"),
    [(0.5, 0.01, 5.003629), (20, 0.1, 10), (0, 1e-9, 1), (1, math.exp(-1), math.e)],
)
def test_quantile_values(theta, delta, level):
    assert fp.SubWeibull(theta, 3).quantile(delta) == pytest.approx(3 * level, rel=2e-7)


@given(st.floats(0.05, 25), st.floats(1e-12, 0.99))
def test_tail_inverts_quantile_and_covers_a_weibull_law(theta, delta):
    claim = weibull(theta)
    assert covers(claim, weibull_moments(theta, ORDERS))
    assert claim.tail(claim.quantile(delta)) == pytest.approx(delta)
    assert claim.quantile(delta) >= stats.weibull_min(1 / theta).isf(delta)


def test_tail_of_bounded_and_zero_variables():
    assert fp.SubWeibull(0, 2).tail([-1, 0, 2, 2.1, np.inf]).tolist() == [1, 1, 1, 0, 0]
    assert fp.SubWeibull(1, 0).tail([0, 1]).tolist() == [1, 0]


def test_closure_values():
    x, y = fp.SubWeibull(0.5, 2), fp.SubWeibull(1.5, 3)
    assert x + y == fp.SubWeibull(1.5, 5)
    assert sum([x, x]) == -2 * x == x * 2 == fp.SubWeibull(0.5, 4)
    assert x + -1 == fp.SubWeibull(0.5, 3)
    assert x.times_independent(y) == fp.SubWeibull(2, 6)
    assert x * y == fp.SubWeibull(2, 24)
    assert x**2 == x * x == fp.SubWeibull(1, 8)
    assert fp.SubWeibull(2, 4) ** 0.5 == fp.SubWeibull(1, 2)


@given(st.floats(0.1, 4), st.floats(0.1, 4), st.floats(0.1, 5))
def test_products_and_powers_cover_exact_moments(first, second, power):
    """Powers of one exponential variable are Weibull variables that depend on each other completely."""
    x, y = weibull(first), weibull(second)
    assert covers(x * y, weibull_moments(first + second, ORDERS))
    assert covers(x.times_independent(y), weibull_moments(first, ORDERS) * weibull_moments(second, ORDERS))
    assert covers(x**power, weibull_moments(first * power, ORDERS))


def test_the_rule_for_independent_factors_fails_for_dependent_ones():
    assert not covers(weibull(1).times_independent(weibull(1)), weibull_moments(2, ORDERS))


def test_fit_worked_value():
    fit = fp.SubWeibull.fit(np.log(1001 / np.arange(1, 1001)) ** 2)
    assert (fit.theta, fit.nu) == pytest.approx((2, 1.963431), abs=5e-7)
    assert fit.theta_interval == pytest.approx((2 / 1.245, 2 / 0.755))
    assert "estimated=True" in repr(fit)
    assert ((2 * fit + weibull(1)) ** 2 * weibull(1)).estimated


def test_fit_interval_covers_a_weibull_law_but_not_norms_of_vectors():
    rng = np.random.default_rng(0)

    def coverage(draw):
        intervals = [fp.SubWeibull.fit(draw()).theta_interval for _ in range(100)]
        return np.mean([low <= 2 <= high for low, high in intervals])

    assert coverage(lambda: rng.weibull(0.5, 1000)) >= 0.9
    assert coverage(lambda: np.linalg.norm(rng.weibull(0.5, (1000, 10)), axis=1)) <= 0.1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp.SubWeibull(-1, 1), "theta"),
        (lambda: fp.SubWeibull(1, math.nan), "nu"),
        (lambda: weibull(1).quantile(1), "delta"),
        (lambda: weibull(1).tail(math.nan), "NaN"),
        (lambda: weibull(1) ** -1, "power"),
        (lambda: fp.SubWeibull.fit([1, 2, 3]), "at least 20"),
        (lambda: fp.SubWeibull.fit([math.inf] * 50), "finite"),
        (lambda: fp.SubWeibull.fit([0] * 49 + [1]), "nonzero"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(fp.InputError, match=cause):
        call()
