import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

import fedpoint as fp
from fedpoint import operators as ops

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_trace_by_hand():
    swap = ops.affine([[0, 0.5], [0.5, 0]])
    x0 = torch.tensor([4.0, 8.0], dtype=torch.float64)
    result = fp.iterate(swap, x0, steps=3, participation=fp.Trace([[1, 0], [0, 0], [1, 1]]), fixed_point=0)
    # The states are (4, 8), (4, 8), (4, 8) and (4, 2).
    assert result.x.tolist() == [[4, 2]]
    assert result.history.step.tolist() == [0, 1, 2, 3]
    assert_allclose(result.history.residual, [6, 6, 6, 3])
    assert_allclose(result.history.cumulative_residual, [36, 36, 36, 117 / 4])
    assert_allclose(result.history.distance**2, [80, 80, 80, 20])
    assert x0.tolist() == [4, 8]


def test_distance_is_from_the_fixed_point_of_the_operator_just_applied():
    targets = [2.0, 4.0]
    result = fp.iterate(
        lambda step: ops.affine(0.5, targets[step] / 2), [0], steps=2, fixed_point=targets.__getitem__
    )
    # The states are 0, 1 and 2.5.
    assert result.history.distance.tolist() == [2, 1, 1.5]
    assert result.history.residual.tolist() == [1, 1.5, 0.75]


@pytest.mark.parametrize("function", [lambda x: x / 2, lambda x: x.div(2), lambda step: lambda x: x / 2])
def test_bare_functions_work(function):
    result = fp.iterate(function, [[8, 16]], steps=3, trials=2)
    assert result.x.tolist() == [[[1, 2]]] * 2
    assert "distance" not in result.history


def test_blocks_update_with_their_own_chances_and_only_they_get_noise():
    chances = fp.Bernoulli([0.1, 0.5, 1])
    x = fp.iterate(
        ops.affine(1), np.zeros(3), steps=1, participation=chances, noise=fp.Gaussian(1), trials=4000
    ).x
    assert_allclose((x != 0).double().mean(0), [0.1, 0.5, 1], atol=0.025)
    x = fp.iterate(ops.affine(0, 1), np.zeros(5), steps=1, participation=fp.Cohort(2), trials=50).x
    assert (x.sum(1) == 2).all()


def test_the_noise_floor_and_its_guarantee():
    setting = {"participation": fp.Bernoulli(0.5), "noise": fp.Gaussian(0.1), "fixed_point": 0}
    result = fp.iterate(ops.affine(0.8), np.zeros((2, 2)), steps=60, trials=3000, **setting)
    floor = 0.1 * 2 / 0.6
    assert result.x.square().sum((1, 2)).mean().sqrt().item() == pytest.approx(floor, rel=0.03)
    assert result.guarantee(0.01).rms.iloc[-1] == pytest.approx(floor, rel=1e-4)
    assert len(result.plot("distance", guarantee=result.guarantee()).axes[0].lines) == 3


def test_a_trial_depends_on_the_seed_and_its_number_alone():
    def run(trials, seed):
        setting = {"participation": fp.Bernoulli(0.5), "noise": fp.Uniform(1)}
        return fp.iterate(ops.affine(0.5), np.ones(4), steps=9, trials=trials, seed=seed, **setting).x

    assert torch.equal(run(2, 0), run(5, 0)[:2])
    assert not torch.equal(run(2, 0), run(2, 1))


@pytest.mark.parametrize("guard", [torch.clone, np.asarray_chkfinite])
def test_a_diverging_trial_does_not_spoil_the_others(guard):
    def square(x):
        return guard(x) ** 2

    kick = fp.Uniform(lambda step: 2.0 * (step == 0))
    with np.errstate(over="ignore"):
        result = fp.iterate(ops.Operator(square), [0.0], steps=30, noise=kick, trials=20)
    first = fp.iterate(ops.Operator(square), [0.0], steps=1, noise=kick, trials=20).x[:, 0]
    assert result.diverged.tolist() == (first.abs() > 1).tolist()
    assert 0 < result.diverged.sum() < 20
    assert (result.x[~result.diverged] == 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"participation": fp.Buffered(1)}, "Buffered"),
        ({"participation": 0.5}, "Bernoulli"),
        ({"participation": fp.Trace([[1, 1]])}, "records 1 rounds"),
        ({"participation": fp.Bernoulli([0.5] * 3)}, "3 entries"),
        ({"noise": 0.1}, "Gaussian"),
        ({"fixed_point": [0, 0, 0]}, "fixed_point has shape"),
        ({"x0": 1.0}, "blocks"),
        ({"x0": [np.nan]}, "finite"),
        ({"operator": np.eye(2)}, "function"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(fp.InputError, match=message):
        fp.iterate(**{"operator": ops.affine(0.5), "x0": [1, 1], "steps": 2, **change})


def test_the_lasso_example_finds_scikit_learns_solution():
    names = runpy.run_path(EXAMPLES / "lasso.py")
    reference = Lasso(names["penalty"], fit_intercept=False, tol=1e-13).fit(names["a"], names["b"])
    for x in names["result"].x:
        assert_allclose(x.flatten(), reference.coef_, atol=1e-8)


def test_the_tracking_example_stays_within_its_guarantee():
    names = runpy.run_path(EXAMPLES / "tracking.py")
    # The first step attains the bound, so a sample's mean can fall on either side of it.
    assert names["bound"].rms[1] == pytest.approx((4 * (0.3 + 0.7 * 0.49) + 0.7 * 8 * 2e-4) ** 0.5)
    assert (names["observed"].to_numpy() <= names["bound"].rms.to_numpy())[5:].all()
    assert names["bound"].rms.iloc[-1] < 3 * names["observed"].iloc[-1]


@pytest.mark.parametrize("shape, trials", [((3,), 1), ((3, 5000), 2), ((3, 30_000), 2), ((2, 60_000), 5)])
def test_every_step_is_measured_however_many_are_gathered(shape, trials):
    steps = 700 if trials == 1 else 4
    result = fp.iterate(lambda x: x * 0.99, np.ones(shape), steps=steps, trials=trials, fixed_point=0)
    lengths = np.prod(shape) ** 0.5 * 0.99**result.history.step
    assert_allclose(result.history.distance, lengths)
    assert_allclose(result.history.residual, 0.01 * lengths)


@pytest.mark.parametrize(
    "function, expected, calls",
    [
        (lambda x: x.flip(0), [[2, 1], [4, 3]], 1),
        (lambda x: torch.ones(2), [[1, 1], [1, 1]], 1),
        (torch.func.grad(lambda x: torch.nn.functional.mse_loss(x, 0 * x.detach())), [[1, 2], [3, 4]], 1),
        (lambda x: x if x[0] > 2 else -x, [[-1, -2], [3, 4]], 3),
        (lambda x: x + 0 * torch.rand(2), [[1, 2], [3, 4]], 3),
    ],
)
@pytest.mark.filterwarnings("error")
def test_one_call_serves_all_trials_unless_it_branches_or_draws(function, expected, calls):
    shapes = []
    operator = ops.Operator(lambda x: shapes.append(x.shape) or function(x))
    assert operator.batched(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist() == expected
    assert shapes == [(2,)] * calls
    assert torch.rand(2).shape == (2,)  # It would raise if the mapping were still on.


@pytest.mark.parametrize("batched, trials", [(False, 1), (True, 2)])
def test_a_function_may_reuse_its_output(batched, trials):
    out = torch.empty((trials, 2) if batched else 2, dtype=torch.float64)
    halve = ops.Operator(lambda x: torch.div(x, 2, out=out), batched=batched)
    assert (
        fp.iterate(halve, [8.0, 0.0], steps=2, trials=trials).history.residual.tolist() == [4, 2, 1] * trials
    )
    result = fp.iterate(ops.relax(halve, 0.5) @ halve, [8.0, 0.0], steps=1, trials=trials)
    assert result.x.tolist() == [[3, 0]] * trials


@pytest.mark.parametrize("participation", [None, fp.Bernoulli(1.0)])
@pytest.mark.parametrize(
    "function, factor",
    [
        (lambda x: x.mul_(0.5), 0.5),
        (lambda x: x, 1.0),
        (lambda x: np.divide(x.numpy(), 2, out=x.numpy()), 0.5),
    ],
)
def test_a_function_may_write_to_a_large_state(function, factor, participation):
    operator = fp.operators.Operator(function)
    result = fp.iterate(operator, np.ones((4, 40_000)), steps=3, trials=3, participation=participation)
    assert_allclose(result.history.residual, 400 * (1 - factor) * factor**result.history.step)
    assert (result.x == factor**3).all()
