import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model

import fedpoint as fp
from fedpoint.models.problem import ConvexProblem


def pooled(model, x, y, sizes=None, weights=None):
    sizes = np.array(sizes or [len(x)])
    weights = sizes / sizes.sum() if weights is None else np.array(weights)
    return ConvexProblem(model, torch.tensor(x), torch.tensor(y), sizes, weights)


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def flat(coefficients):
    coefficients = np.atleast_2d(coefficients)
    return np.concatenate([coefficients[:, :-1].ravel(), coefficients[:, -1]])


def gradient_norm(problem, z):
    return problem.value_and_gradient(z[None])[1].norm().item()


@pytest.mark.parametrize("classes", [2, 4])
def test_the_optimum_is_scikit_learns(classes):
    x, y = datasets.make_classification(200, 6, n_informative=4, n_classes=classes, random_state=0)
    model = fp.Logistic(6, l2=0.01) if classes == 2 else fp.Softmax(6, classes, l2=0.01)
    problem = pooled(model, x, y, [20, 0, 180], [0.5, 0, 0.5])
    reference = linear_model.LogisticRegression(
        alpha=0.01, fit_intercept=False, solver="newton-cg", tol=1e-13
    )
    reference.fit(with_ones(x), y, np.repeat([0.5 / 20, 0.5 / 180], [20, 180]))
    assert_allclose(problem.optimum(), flat(reference.coef_), atol=1e-9)
    assert gradient_norm(problem, problem.optimum()) < 1e-15


@pytest.mark.parametrize("features", [5, 1500])
def test_the_ridge_optimum_is_scikit_learns(features):
    x, y = datasets.make_regression(40, features, noise=1, bias=3, random_state=0)
    reference = linear_model.Ridge(alpha=0.1 * 40, fit_intercept=False).fit(with_ones(x), y)
    assert_allclose(pooled(fp.Ridge(features, l2=0.1), x, y).optimum(), reference.coef_, atol=1e-11)


def test_a_large_softmax_is_solved_without_its_hessian():
    x, y = datasets.make_classification(150, 300, n_informative=20, n_classes=5, random_state=0)
    problem = pooled(fp.Softmax(300, 5, l2=0.01), x + 1, y)
    assert gradient_norm(problem, problem.optimum()) < 1e-14


def test_the_units_of_the_features_do_not_matter():
    x, y = datasets.make_classification(300, 5, n_redundant=0, flip_y=0.2, random_state=1)
    units = np.array([1e-8, 1e-3, 1, 1e4, 1e9])
    plain = pooled(fp.Logistic(5, l2=0), x, y).optimum()
    assert_allclose(
        pooled(fp.Logistic(5, l2=0), x * units, y).optimum().numpy() * [*units, 1], plain, rtol=1e-11
    )


@pytest.mark.parametrize("start", [None, 1e4, -50.0, np.nan])
def test_raw_nearly_separable_data_from_any_start(start):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    problem = pooled(fp.Logistic(30, l2=1e-6), x, y)
    assert gradient_norm(problem, problem.optimum(start and torch.full((31,), start))) < 1e-11


def test_without_a_penalty_a_singular_problem_still_gets_a_stationary_point():
    x, y = datasets.make_classification(100, 6, n_informative=3, n_classes=3, flip_y=0.3, random_state=0)
    x[:, 0] = 0
    for problem in (pooled(fp.Softmax(6, 3, l2=0), x, y), pooled(fp.Logistic(6, l2=0), x, x[:, 1] > 0)):
        assert gradient_norm(problem, problem.optimum()) < 1e-12


@pytest.mark.parametrize("sizes", [[6, 0, 6], [1, 0, 5, 7, 33, 30000]])
def test_client_constants_match_each_client_alone(sizes):
    generator = np.random.default_rng(0)
    x, y, z = generator.normal(size=(sum(sizes), 3)), generator.normal(size=sum(sizes)), np.arange(4.0)
    problem = pooled(fp.Ridge(3, l2=0.5), x, y, sizes)
    gradients, cuts = problem.client_gradients(torch.tensor(z)), np.cumsum(sizes)[:-1]
    for client, (a, b) in enumerate(zip(np.split(with_ones(x), cuts), np.split(y, cuts), strict=True)):
        rows = max(len(a), 1)
        assert_allclose(gradients[client], a.T @ (a @ z - b) / rows + 0.5 * z)
        assert_allclose(problem.client_smoothness[client], np.linalg.eigvalsh(a.T @ a / rows)[-1] + 0.5)
    assert_allclose(problem.smoothness, np.linalg.norm(with_ones(x), 2) ** 2 / len(x) + 0.5)
    assert problem.strong_convexity == 0.5


def test_data_that_is_not_finite_has_no_optimum():
    problem = pooled(fp.Ridge(1), np.array([[1.0], [np.nan]]), np.ones(2), [1, 1])
    assert problem.optimum().isnan().all()
    assert np.isfinite(problem.client_smoothness).tolist() == [True, False]


@pytest.mark.parametrize(
    "rows, features, classes", [(30_000, 60, 2), (8000, 30, 4), (500, 400, 2), (600, 250, 5)]
)
def test_a_costly_hessian_is_not_formed_for_all_rows(rows, features, classes, monkeypatch):
    x, y = datasets.make_classification(rows, features, n_informative=8, n_classes=classes, random_state=0)
    x[:, 0] = np.arange(rows) == 1  # A rare category, which a sample of the rows misses.
    model = fp.Logistic(features) if classes == 2 else fp.Softmax(features, classes)
    formed, hessian = [0], model.hessian
    monkeypatch.setattr(
        model, "hessian", lambda z, block: formed.append(len(block.x[0])) or hessian(z, block)
    )
    problem = pooled(model, x, y)
    optimum = problem.optimum()
    reference = linear_model.LogisticRegression(
        alpha=1e-3 * rows, fit_intercept=False, solver="newton-cg", tol=1e-13
    )
    assert_allclose(optimum, flat(reference.fit(with_ones(x), y).coef_), atol=1e-9)
    assert gradient_norm(problem, optimum) < 1e-14
    assert max(formed) < rows / 10


@pytest.mark.parametrize("rows", [130, 300])
def test_the_constants_of_wide_clients(rows):
    x = np.random.default_rng(0).normal(size=(2 * rows, 140))
    expected = [np.linalg.norm(with_ones(own), 2) ** 2 / rows + 0.5 for own in np.split(x, 2)]
    assert_allclose(pooled(fp.Ridge(140, l2=0.5), x, x[:, 0], [rows, rows]).client_smoothness, expected)
