"""Auto and LBFGS."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from torch.nn.utils import parameters_to_vector

import fedpoint as fp

both = pytest.mark.parametrize("method", [fp.Auto(), fp.LBFGS()], ids=["Auto", "LBFGS"])


def point(model):
    return parameters_to_vector(model.parameters()).detach().numpy()


def random_problem(seed):
    """Correlated features of scales from 0.01 to 100, and clients that differ in size, inputs and rule."""
    random = np.random.default_rng(seed)
    features, kind = int(random.integers(5, 40)), seed % 3
    scales = 10 ** random.uniform(-2, 2, features)
    mixing = np.eye(features) + random.uniform() * random.normal(size=(features, features)) / features**0.5
    rule, clients = random.normal(size=(features, 4)), []
    for rows in random.integers(20, 200, random.integers(3, 12)):
        x = (
            random.normal(size=(rows, features)) * random.uniform(0.5, 2) + random.normal(size=features)
        ) @ mixing
        scores = x @ (2 * rule + random.normal(size=rule.shape)) / features**0.5 + random.normal(
            size=(rows, 4)
        )
        clients.append((x * scales, (scores[:, 0], 1 * (scores[:, 0] > 0), scores.argmax(1))[kind]))
    l2 = 10 ** random.uniform(-4, -2)
    return (fp.Ridge(features, l2), fp.Logistic(features, l2), fp.Softmax(features, 4, l2))[kind], clients


@cache
def cancer():
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)
    return x, y, fp.partition((x, y), by=y)


def test_lbfgs_by_hand():
    """The Hessian is [[1, 1/2], [1/2, 1/2]], and the first gradient (-1/2, 0).

    The first step is scaled by the diagonal. Its pair s = (1/2, 0), y = (1/2, 1/4) rescales that by 2/3, and
    turns the next gradient (0, 1/4) into the step (1/6, -1/3).
    """
    clients = [(np.array([[1.0, 0.0]]), np.array([1.0])), (np.array([[1.0, 1.0]]), np.array([0.0]))]
    for rounds, expected in enumerate([(0, 0), (1 / 2, 0), (2 / 3, -1 / 3)], 1):
        result = fp.simulate(fp.Ridge(2, l2=0, bias=False), clients, fp.LBFGS(), rounds=rounds)
        assert point(result.model) == pytest.approx(expected, abs=1e-14)
    vectors = 2 * 2 * 8
    assert list(result.history["bytes_up"] / vectors) == [0, 2, 1, 1]
    assert list(result.history["bytes_down"] / vectors) == [0, 1, 1, 1]


def test_auto_by_hand():
    """The losses are x^2 / 2 and 3 (x - 1)^2 / 2, so D = 2, g = -3/2 and the steps are 1/2 and 1/3.

    Two corrected steps take the clients to 9/8 and 1/2. The slopes at 0 and halfway to their mean give 3/4.
    """
    clients = [(np.array([[1.0]]), np.array([0.0])), (np.array([[3**0.5]]), np.array([3**0.5]))]
    for rounds, expected in enumerate([0, 0, 13 / 32, 3 / 4], 1):
        result = fp.simulate(fp.Ridge(1, l2=0, bias=False), clients, fp.Auto(local_steps=2), rounds=rounds)
        assert point(result.model) == pytest.approx([expected], abs=1e-14)
    assert list(result.history["bytes_up"] / 16) == [0, 2, 2, 1, 2]
    assert list(result.history["bytes_down"] / 16) == [0, 1, 3, 1, 3]


@both
def test_solves_random_ill_scaled_problems(method):
    solved = 0
    for seed in range(2000, 2030):
        model, clients = random_problem(seed)
        x, y = (torch.from_numpy(np.concatenate(part)) for part in zip(*clients, strict=True))
        result = fp.simulate(model, clients, method, rounds=500, tolerance=1e-2)
        start, end = (
            each.loss(each(x), y) + model.l2 / 2 * parameters_to_vector(each.parameters()).square().sum()
            for each in (model, result.model)
        )
        gradient = parameters_to_vector(torch.autograd.grad(end, [*result.model.parameters()]))
        assert result.stopped != "diverged" and end < start
        # Strong convexity bounds the gap from above, and start - end is at most the first gap.
        solved += bool(gradient.square().sum() / (2 * model.l2) <= 1e-6 * (start - end))
    assert solved >= 28


@both
def test_matches_the_pooled_fit_when_each_client_has_one_label(method):
    x, y, clients = cancer()
    pooled = LogisticRegression(alpha=1e-3 * len(y), fit_intercept=False, solver="newton-cholesky", tol=1e-14)
    pooled.fit(np.c_[x, np.ones(len(y))], y)
    result = fp.simulate(fp.Logistic(30, l2=1e-3), clients, method, rounds=500, tolerance=1e-8)
    assert result.stopped == "converged"
    assert np.linalg.norm(point(result.model) - pooled.coef_[0]) < 2e-8


@both
def test_goes_on_to_rounding_and_stays_there_with_a_loss_that_never_rises(method):
    metrics = {"full": fp.TrainingLoss()}
    history = fp.simulate(fp.Logistic(30, l2=1e-2), cancer()[2], method, rounds=400, metrics=metrics).history
    assert history["distance"][200:].to_numpy().max() < 1e-12
    assert np.diff(history["full"]).max() < 1e-15


@both
def test_one_hot_features_with_rare_levels_and_sites_sorted_by_label(method):
    random = np.random.default_rng(0)
    x = np.hstack([np.eye(k)[np.minimum(random.zipf(1.4, 1000), k) - 1] for k in (2, 5, 12, 80)])
    y = 1 * (x @ random.normal(size=99) + random.logistic(size=1000) > 0)
    clients = [(x[rows], y[rows]) for rows in np.array_split(y.argsort(kind="stable"), 5)]
    assert (
        fp.simulate(fp.Logistic(99, l2=1e-4), clients, method, rounds=500, tolerance=1e-6).stopped
        == "converged"
    )


@both
@pytest.mark.parametrize("y", [[0.0, 0.0], [1.0, -1.0]], ids=["starts at the optimum", "exact fit"])
def test_no_penalty_an_unused_feature_and_a_zero_gradient(method, y):
    clients = [(np.array([[1.0, 0.0]]), np.array(y[:1])), (np.array([[-1.0, 0.0]]), np.array(y[1:]))]
    result = fp.simulate(fp.Ridge(2, l2=0), clients, method, rounds=60)
    assert result.stopped == "rounds" and result.drops.empty
    assert point(result.model) == pytest.approx([y[0], 0, 0], abs=1e-12)


@both
def test_absent_clients_cost_rounds_but_leave_the_path_alone(method):
    model, clients = random_problem(1)
    present = np.eye(len(clients), dtype=bool)[[0, 1, -1]]
    present[1] = present[0] | present[1]
    present[2, 1:] = True  # Everyone has answered after three rounds, some of them twice.
    whole = fp.simulate(model, clients, method, rounds=12)
    gappy = fp.simulate(model, clients, method, rounds=36, participation=fp.Trace(np.tile(present, (12, 1))))
    assert gappy.history["distance"][::3].to_numpy() == pytest.approx(whole.history["distance"], rel=1e-8)


@both
def test_trials_with_their_own_absences_decide_for_themselves(method):
    options = {"rounds": 400, "participation": fp.Bernoulli(0.7), "tolerance": 1e-6}
    stacked = fp.simulate(fp.Logistic(30, l2=0.1), cancer()[2], method, trials=3, **options)
    alone = fp.simulate(fp.Logistic(30, l2=0.1), cancer()[2], method, **options).history["distance"]
    assert stacked.stops == ["converged"] * 3
    assert stacked.history["distance"][:20].to_numpy() == pytest.approx(alone[:20], rel=1e-6)


@both
def test_follows_data_that_changes(method):
    def clients(round):
        return [(x, y if round < 40 else np.arange(len(y)) % 2) for x, y in cancer()[2]]

    assert fp.simulate(fp.Logistic(30, l2=0.1), clients, method, rounds=130).certificate < 1e-6


@both
def test_continues_exactly(method, tmp_path):
    arguments = fp.Logistic(30), cancer()[2], method
    fp.simulate(*arguments, rounds=7, checkpoint=tmp_path)
    continued = fp.simulate(*arguments, rounds=15, checkpoint=tmp_path)
    assert (point(continued.model) == point(fp.simulate(*arguments, rounds=15).model)).all()


@both
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"loss": lambda output, target: output.square().mean()}, "exact curvature.*SAVIC"),
        ({"noise": fp.Gaussian(0.1)}, "noise would spoil.*FedGD"),
        ({"uplink": fp.TopK(0.5)}, "compression would spoil.*FedGD"),
        ({"participation": fp.Buffered(1, [1.0, 2.0])}, "same point.*Cohort"),
    ],
)
def test_refusals(method, options, reason):
    with pytest.raises(fp.InputError, match=reason):
        fp.simulate(fp.Logistic(30), cancer()[2], method, rounds=1, **options)
