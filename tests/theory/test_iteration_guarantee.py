import math

import numpy as np
import pytest
import torch
from theory_checks import violations

import fedpoint as fp
from fedpoint.operators import Operator, affine

DELTA = 0.1
ROTATION = np.array([[1.0, -1.0], [1.0, 1.0]]) / math.sqrt(2)
MIXING = np.array([[0.5, 0.2, -0.1], [0.1, -0.6, 0.2], [0.0, 0.3, 0.5]])
NOISES = {
    "none": None,
    "gaussian": fp.Gaussian(0.1),
    "uniform": fp.Uniform(0.3),
    "heavy": fp.Weibull(2, 0.02),
    "biased": fp.Weibull(1, 0.1, signed=False),
    "student": fp.StudentT(4.5, 0.1),
    "vanishing": fp.Gaussian(lambda step: max(0, 1 - step / 20)),
}
PARTICIPATIONS = {
    "all": None,
    "equal": fp.Bernoulli(0.3),
    "unequal": fp.Bernoulli([0.2, 0.6, 1]),
    "cohort": fp.Cohort(1),
}


def shrink(factor, towards=0.0):
    return Operator(lambda x: towards + factor * (x - towards), lipschitz=factor, batched=True)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("participation", PARTICIPATIONS)
def test_no_bound_is_violated(noise, participation):
    result = fp.iterate(
        affine(MIXING),
        [3.0, -1.0, 2.0],
        steps=80,
        participation=PARTICIPATIONS[participation],
        noise=NOISES[noise],
        trials=500,
        fixed_point=0,
    )
    assert not violations(result.history, result.guarantee(DELTA), DELTA)


def test_the_check_fails_for_a_bound_that_is_too_small():
    """This operator attains B2, so even a tenth off is caught."""
    settings = {"participation": fp.Bernoulli(0.5), "noise": fp.Gaussian(1), "trials": 4000, "fixed_point": 0}
    result = fp.iterate(shrink(0.9), [0.0, 0.0], steps=100, **settings)
    bound = result.guarantee(DELTA)
    assert not violations(result.history, bound, DELTA)
    assert violations(result.history, bound.assign(rms=0.9 * bound["rms"]), DELTA) == {"rms"}
    assert violations(result.history, bound.assign(quantile=0.4 * bound["quantile"]), DELTA) == {"quantile"}


def test_it_gives_the_worked_value_and_names_the_tightest_bound():
    noisy = {"participation": fp.Bernoulli(0.5), "noise": fp.Gaussian(1), "steps": 1500}
    last = fp.iterate(shrink(0.9), [1.0], **noisy).guarantee(1e-3).iloc[-1]
    assert (last["step"], last["bound"]) == (1500, "B3")
    assert (last["rms"], last["quantile"]) == pytest.approx((2.294157, 25.47554), abs=5e-6)
    assert fp.iterate(affine(0.9 * ROTATION), [1.0, 0.0], **noisy).guarantee(1e-3)["bound"].iloc[-1] == "B2"
    last = fp.iterate(shrink(0.9), [1.0], participation=fp.Bernoulli(0.5), steps=100).guarantee().iloc[-1]
    assert (last["bound"], last["quantile"]) == ("Proposition 5", pytest.approx(0.018248, abs=5e-7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_holds_below_the_rounding_of_the_run(dtype):
    offset = np.array([1000.0, 1 / 3, -7.0])
    target = np.linalg.solve(np.eye(3) - MIXING, offset)
    result = fp.iterate(affine(MIXING, offset), torch.zeros(3, dtype=dtype), steps=300, fixed_point=target)
    bound = result.guarantee()["rms"]
    assert (result.history["distance"] <= bound).all()
    assert bound.iloc[-1] < 1e6 * torch.finfo(dtype).eps


def target(step):
    return torch.tensor([math.cos(step / 10), math.sin(step / 10)], dtype=torch.float64)


def track(**settings):
    common = {"steps": 100, "participation": fp.Bernoulli(0.5), "noise": fp.Gaussian(0.01), "trials": 300}
    return fp.iterate(lambda step: shrink(0.7, target(step)), [0.0, 0.0], **common, **settings)


@pytest.mark.parametrize(
    "known", [{"fixed_point": target}, {"drift": 0.1}, {"fixed_point": target, "drift": 1}]
)
def test_a_moving_fixed_point(known):
    bound = track(**known).guarantee(DELTA)
    assert not violations(track(fixed_point=target).history, bound, DELTA)
    assert bound["rms"].iloc[-1] < 0.8


def test_an_averaged_operator_gets_a_bound_on_its_residual():
    operator = fp.operators.relax(Operator(lambda x: x.flip(0), lipschitz=1), 0.5)
    settings = {"participation": fp.Bernoulli([0.4, 0.9]), "noise": fp.Gaussian(0.1), "trials": 1000}
    result = fp.iterate(operator, [1.0, -1.0], steps=50, fixed_point=0, **settings)
    bound = result.guarantee(DELTA)
    assert set(bound["bound"]) == {"B4"}
    assert not violations(result.history, bound, DELTA)
    assert bound["cumulative_residual_mean"].iloc[-1] == pytest.approx((1 / 0.4 + 1 / 0.9 + 50 * 0.02) / 51)
    residuals = result.history.groupby("step")["cumulative_residual"]
    assert (residuals.mean() <= bound["cumulative_residual_mean"]).all()
    assert (residuals.quantile(1 - DELTA) <= bound["cumulative_residual_quantile"]).all()


def test_no_steps():
    assert fp.iterate(shrink(0.5), [3.0, 4.0], steps=0).guarantee()["rms"].tolist() == [pytest.approx(5)]


def run(operator, **settings):
    return fp.iterate(operator, [1.0, 2.0], steps=5, **settings)


AVERAGED = fp.operators.project_box(0, 1)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: run(lambda x: x / 2), "Declare lipschitz"),
        (lambda: run(Operator(lambda x: 0.9 * x, lipschitz=0.5)), "constants .* are false"),
        (lambda: run(Operator(lambda x: -x, averaged=0.5), fixed_point=0), "constants .* are false"),
        (lambda: run(shrink(0.5), fixed_point=1), "not a fixed point in step 0"),
        (lambda: run(shrink(0.5), fixed_point=lambda step: float(step)), "not a fixed point in step 1"),
        (lambda: run(shrink(0.5), participation=fp.Trace(np.ones((5, 2)))), "Trace"),
        (lambda: run(shrink(0.5), participation=fp.Bernoulli([1, 0])), "block 1 has probability 0"),
        (lambda: run(shrink(0.5), noise=fp.StudentT(2, 1)), "finite variance"),
        (lambda: run(AVERAGED), "fixed_point="),
        (lambda: run(AVERAGED, fixed_point=1, noise=NOISES["biased"]), "biased noise"),
        (lambda: run(lambda step: AVERAGED, fixed_point=1), "changes"),
        (lambda: fp.iterate(shrink(0.5), torch.ones(1).bfloat16(), steps=1), "float64"),
        (track, "drift= or fixed_point="),
        (lambda: track(drift=0.09), "too small"),
        (lambda: track(drift=0.09, fixed_point=target), "too small"),
    ],
)
def test_an_unmet_assumption_is_named(result, cause):
    finished = result()
    with pytest.raises(fp.NoGuarantee, match=cause):
        finished.guarantee()


@pytest.mark.parametrize("reader", ["operator", "noise"])
def test_a_variable_that_has_changed_since_the_run_is_noticed(reader):
    size = 1.0
    result = {
        "operator": lambda: run(lambda step: shrink(0.5, size * step), drift=2),
        "noise": lambda: run(shrink(0.5), noise=fp.Gaussian(lambda step: size), trials=3),
    }[reader]()
    assert result.guarantee()["rms"].iloc[-1] > 1
    size = 0.001
    with pytest.raises(fp.NoGuarantee, match="fixed in advance"):
        result.guarantee()


def test_a_random_operator_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(fp.NoGuarantee, match="must not be random"):
        run(Operator(lambda x: x / 2 + 1e-4 * rng.normal(), lipschitz=0.9), fixed_point=0).guarantee()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_rounding_of_another_number_of_trials_is_not_taken_for_a_change(dtype):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200))).Q
    settings = {"participation": fp.Bernoulli(0.5), "noise": fp.Gaussian(0.1), "trials": 9}
    result = fp.iterate(affine(0.999 * rotation, 1), torch.ones(20, 10, dtype=dtype), steps=300, **settings)
    assert len(result.guarantee()) == 301


def test_gains_are_enough_for_a_guarantee_and_false_ones_are_refused():
    halve = Operator(lambda x: x / 2, gains=np.eye(2) / 2)
    assert run(halve).guarantee()["rms"].iloc[-1] == pytest.approx(5**0.5 / 32)
    with pytest.raises(fp.NoGuarantee, match="Correct gains="):
        run(Operator(lambda x: 0.9 * x, lipschitz=0.9, gains=np.eye(2) / 9)).guarantee()
