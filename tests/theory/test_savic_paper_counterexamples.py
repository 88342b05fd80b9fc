"""Statements of the SAVIC paper that fail as printed, each beside the bound that replaces it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedpoint as fp
from fedpoint import bounds


def constants(**changes):
    plain = {"smoothness": 1, "mu": 1, "floor": 1, "ceiling": 1, "clients": 2, "local_steps": 1}
    return bounds.SavicConstants(**plain | changes)


def average_iterate(iterates, eta):
    return np.average(iterates, weights=(1 - eta) ** -np.arange(1.0, len(iterates) + 1))


def test_lemma_1_fails_for_the_additive_floor():
    grown = (math.sqrt(0.01) + 1) / (0 + 1)
    settings = {"beta": 0.99, "floor": 1, "ceiling": 1, "rule": "square"}
    assert bounds.scaling_growth(**settings) == pytest.approx(1.005)
    assert bounds.scaling_growth(**settings, additive=True) == pytest.approx(grown) == 1.1


@given(st.floats(0, 1), st.floats(0.01, 1), st.sampled_from(["square", "linear"]), st.booleans())
def test_the_corrected_lemma_1_holds(beta, floor, rule, additive):
    old, new = np.meshgrid(np.linspace(-1, 1, 201), np.linspace(-1, 1, 21))
    raw = np.sqrt(beta * old**2 + (1 - beta) * new**2) if rule == "square" else beta * old + (1 - beta) * new
    floored = np.add if additive else np.maximum
    growth = (floored(abs(raw), floor) / floored(abs(old), floor)).max()
    allowed = bounds.scaling_growth(beta=beta, floor=floor, ceiling=1, rule=rule, additive=additive)
    assert growth <= allowed + 1e-12


def test_theorems_1_and_2_fail_without_the_growth_condition():
    """The scaling switches with the sign of the steep coordinate, which pushes x along the flat one."""
    mu, lr, steps = 1e-3, 0.1, 560_000
    steep = flat = weighted = total = 0.0
    eta = lr * mu / 4
    for noise in np.random.default_rng(0).choice([-1.0, 1.0], (steps, 2)).mean(axis=1).tolist():
        weighted, total = (1 - eta) * weighted + flat, (1 - eta) * total + 1
        coupling = 0.25 if steep > 0 else -0.25
        along, across = steep + noise, mu * flat
        steep -= lr * (0.75 * along + coupling * across)
        flat -= lr * (coupling * along + 0.75 * across)
    setting, run = constants(mu=mu, ceiling=2), {"lr": lr, "steps": steps, "sigma": 1}
    assert flat**2 == pytest.approx(1.5e3, rel=0.15)
    assert flat**2 > 3 * 400 > bounds.savic_identical(setting, start=0, **run)
    gap = mu * (weighted / total) ** 2 / 2
    assert gap == pytest.approx(0.75, rel=0.1)
    assert gap > 0.4 > bounds.savic_heterogeneous(setting, start=0, **run)
    assert gap < bounds.savic_any_beta(setting, gap=0, **run)


def test_theorem_2_needs_a_step_limit_at_one_local_step():
    gap = average_iterate((-2.0) ** np.arange(10), eta=0.15) ** 2 / 2
    assert (gap, 0.85**10 / 3) == pytest.approx((2250.76, 0.0656), rel=4e-4)
    with pytest.raises(fp.NoGuarantee, match=r"at most 0\.125"):
        bounds.savic_heterogeneous(constants(mu=0.1), lr=3, steps=10, start=1, sigma=0)


@pytest.mark.parametrize(("same_sample", "settles_at"), [(True, 0.6), (False, 0)])
def test_a_scaling_from_the_steps_own_sample_is_biased(same_sample, settles_at):
    rng, x = np.random.default_rng(0), np.zeros(200)
    for _ in range(12_000):
        gradient, other = x + np.where(rng.random((2, len(x))) < 0.25, 3, -1)
        x -= 1e-3 * gradient / abs(gradient if same_sample else other).clip(1, 3)
    assert x.mean() == pytest.approx(settles_at, abs=0.01)


def test_corollary_3_loses_a_factor_in_the_exponent():
    gap = average_iterate(0.9 ** np.arange(100), eta=0.05) ** 2 / 2
    assert gap == pytest.approx(1.7577e-5, abs=5e-10)
    assert math.exp(-100) < gap
    assert gap < bounds.savic_heterogeneous(constants(local_steps=2), lr=0.1, steps=100, start=1, sigma=0)


@pytest.mark.parametrize(
    ("tau", "from_tau_squared", "from_one"),
    [(1e-2, 0.04423, 0.62739), (1e-4, 0.04387, 0.99501), (1e-6, 0.04387, 0.99995)],
)
def test_fedadagrad_stalls_only_from_a_large_first_statistic(tau, from_tau_squared, from_one):
    x, v = np.ones(2), np.array([tau**2, 1])
    for _ in range(100):
        change = x * ((1 - tau) ** 5 - 1)
        v += change**2
        x += 0.1 * change / (np.sqrt(v) + tau)
    assert x == pytest.approx([from_tau_squared, from_one], abs=5e-6)
