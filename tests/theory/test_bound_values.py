"""Worked values of each bound, and the arguments that it refuses."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import fedpoint as fp
from fedpoint import bounds

K = np.array(bounds.ORDERS)
GAUSSIAN = (math.sqrt(2) * np.exp((special.gammaln((1 + K) / 2) - special.gammaln(0.5)) / K))[:, None]
SAVIC = bounds.SavicConstants(smoothness=1, mu=0.1, floor=1, ceiling=2, clients=4, local_steps=5)
SERVER = {"clients": 10, "p": 0.5, "lr": 0.1, "mu": 1, "smoothness": 2, "largest_smoothness": 4, "start": 1}


def printed(value):
    return pytest.approx(value, abs=6e-7)


def test_proposition_1_and_lemma_9():
    mean = bounds.mean_distance(zeta=0.9, p=0.5, start=1, error=0.1, steps=10)
    assert mean[-1] == printed(1.414148)
    assert bounds.markov_quantile(mean, 0.1)[-1] == pytest.approx(14.14148)
    assert bounds.mean_distance(zeta=0.9, p=0.5, start=1, error=1, steps=1000)[-1] == printed(20.540157)


def test_drift_as_a_path():
    assert bounds.weighted_path_length([4, 0, 1], rate=0.5, steps=3).tolist() == [0, 4, 2, 2]
    for bound in (bounds.mean_distance, bounds.contraction_rms):
        assert bound(zeta=0.5, start=0, drift=[4, 0, 1], steps=3).tolist() == [0, 2, 1, 1]


@pytest.mark.parametrize(("errors", "limit"), [({"spread": 1}, 2.294157), ({"bias": 1}, 10)])
def test_b2_limits(errors, limit):
    assert bounds.contraction_rms_limit(zeta=0.9, p=0.5, **errors) == printed(limit)
    assert bounds.contraction_rms(zeta=0.9, p=0.5, start=1, steps=1000, **errors)[-1] == printed(limit)


def test_b2_with_unequal_probabilities():
    curve = bounds.contraction_rms(zeta=0.9, p=(0.5, 1), start=1, drift=0.1, bias=0.2, spread=0.3, steps=10)
    assert curve[[1, 10]] == printed([1.648059, 3.209355])


def test_b3():
    moments = bounds.block_moments(gain=0.9, p=0.5, start=1, spread=0.1 * GAUSSIAN, steps=10)
    assert moments[-1, np.isin(K, (2, 4))] == printed([0.633858, 0.741834])
    settled = bounds.block_moments(gain=0.9, p=0.5, start=1, spread=GAUSSIAN, steps=1500)[-1]
    assert bounds.quantile_from_moments(settled, 1e-3) == pytest.approx(25.47554, abs=5e-6)
    assert settled == pytest.approx(bounds.moment_limit(zeta=0.9, spread=GAUSSIAN[:, 0]))


def test_b3_keeps_tiny_huge_and_infinite_moments_apart():
    tiny, huge = (bounds.block_moments(gain=0.5, p=0.5, start=start, steps=3) for start in (1e-200, 1e200))
    assert tiny * 1e200 == pytest.approx(huge * 1e-200)
    spread = np.where(K < 4, 1, np.inf)[:, None]
    moments = bounds.block_moments(gain=np.eye(2) / 2, p=(0.5, 1), start=(0, 0), spread=spread, steps=3)
    assert (np.isfinite(moments[-1]) == (K < 4)).all()


def test_b4():
    assert bounds.averaged_residual(alpha=0.5, start=2, spread=0.1, steps=100)[-1] == pytest.approx(0.05)
    # V0 = 1/0.5 + 4; the bias adds 1 + 6 and the drift (4 + 12)/0.5.
    curve = bounds.averaged_residual(alpha=0.5, p=(0.5, 1), start=(1, 2), bias=1, drift=2, radius=3, steps=2)
    assert curve.tolist() == [math.inf, 45, 42]


def test_b5():
    curvatures = {"client_mu": (0.1, 0.9), "client_smoothness": (0.1, 0.9)}
    gains = bounds.federated_gains(lr=1, mu=0.5, smoothness=0.5, **curvatures)
    assert (*gains.clients, gains.stacked, gains.server) == printed((0.9, 0.1, 0.640312, 0.5))
    flat = bounds.federated_gains(lr=1, mu=0.5, smoothness=0.5, client_mu=0, client_smoothness=(0.1, 0.9))
    assert flat.stacked == printed(0.670820)
    assert bounds.federated_averagedness(lr=1, largest_smoothness=1) == pytest.approx(2 / 3)


def test_b6():
    recursion = bounds.server_recursion(**SERVER, spread=0.1)
    assert (recursion.rms(100)[-1], math.sqrt(recursion.limit)) == printed((0.130161, 0.129823))


def test_b7_is_attained():
    assert bounds.gradient_certificate(2 * 3, mu=2) == 3
    assert bounds.fixed_point_certificate(4 - 0.75 * 4, zeta=0.75) == 4


def test_one_block():
    curve = bounds.one_block_quantile(zeta=0.9, p=0.5, start=1, steps=100, delta=0.01)
    assert curve[[0, 100]] == printed([1, 0.018248])
    assert bounds.one_block_residual(alpha=0.5, p=0.5, start=1, steps=100, delta=0.01)[-1] == 1 / 39
    assert bounds.one_block_quantile(zeta=0.5, p=1, start=4, steps=2, delta=0.01).tolist() == [4, 2, 1]


def test_savic_bounds():
    run = {"lr": 0.02, "steps": 1000, "sigma": 1}
    assert bounds.savic_identical(SAVIC, start=1, **run) == printed(1.541074)
    assert bounds.savic_heterogeneous(SAVIC, start=1, **run) == printed(0.181460)
    assert bounds.savic_heterogeneous(replace(SAVIC, mu=0), start=1, **run) == printed(0.209)
    assert bounds.savic_any_beta(SAVIC, gap=0.5, **run) == printed(0.249848)
    # U = 0.0004 * (12 + 96) and N = 0.005 + U.
    assert bounds.savic_any_beta_nonconvex(SAVIC, gap=0.5, heterogeneity=1, **run) == printed(0.1964)


def test_savic_conditions():
    for rule in ("square", "linear"):
        assert bounds.savic_smallest_beta(SAVIC, lr=0.02, rule=rule) == pytest.approx(0.99975)
        assert bounds.savic_smallest_beta(replace(SAVIC, mu=0), lr=0.02, rule=rule) == 1
    names = ("A", "B", "C identical", "C heterogeneous")
    assert [bounds.savic_largest_lr(SAVIC, name) for name in names] == [1 / 4, 1 / 40, 1, 1 / 16]


@pytest.mark.parametrize("a", [80, 1000])
def test_the_corrected_corollary_2_follows_from_a(a):
    lr, steps, bound = bounds.savic_identical_schedule(SAVIC, a=a, start=1, sigma=1)
    assert (lr, steps) == (20 / a, math.ceil(4 * a * math.log(a)))
    assert 1 <= bound / bounds.savic_identical(SAVIC, lr=lr, steps=steps, start=1, sigma=1) <= 9 / 8


def test_the_best_step_matches_calculus():
    """At mu = 0 and one local step, B is `2.4 / (lr T) + 1.25 lr`."""
    constants = replace(SAVIC, mu=0, local_steps=1)
    best = bounds.savic_best_lr(constants, steps=10_000, start=1, sigma=1)
    assert best == pytest.approx(math.sqrt(2.4e-4 / 1.25), rel=0.03)
    assert bounds.savic_best_lr(constants, steps=10_000, start=1, sigma=0) == 1 / 8


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bounds.contraction_rms(zeta=1, start=1, steps=1), "contraction"),
        (lambda: bounds.averaged_residual(alpha=0.5, start=1, bias=1, steps=1), "radius"),
        (lambda: bounds.federated_averagedness(lr=2, largest_smoothness=1), "2 / Lmax"),
        (lambda: bounds.server_recursion(**SERVER | {"clients": 1, "lr": 0.4}), "Lower lr"),
        (lambda: bounds.savic_identical(SAVIC, lr=0.3, steps=1, start=1, sigma=1), "at most 0.25"),
        (lambda: bounds.savic_any_beta(replace(SAVIC, mu=0), lr=0.1, steps=1, gap=1, sigma=1), "l2"),
    ],
)
def test_an_unmet_assumption_is_refused(call, cause):
    with pytest.raises(fp.NoGuarantee, match=cause):
        call()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bounds.contraction_rms(zeta=0.5, p=0, start=1, steps=1), "p must"),
        (lambda: bounds.contraction_rms(zeta=0.5, start=1, steps=3, drift=[1, 2]), "drift has shape"),
        (lambda: bounds.contraction_rms(zeta=0.5, start=1, steps=3, bias=math.nan), "bias must"),
        (lambda: bounds.block_moments(gain=0.5, start=(1, 1), steps=1), "2 x 2"),
        (lambda: bounds.block_moments(gain=0.5, start=1, steps=1, orders=1), "at least 2"),
        (lambda: bounds.markov_quantile(1, 0), "delta"),
        (lambda: replace(SAVIC, ceiling=0.5), "ceiling"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(fp.InputError, match=cause):
        call()
