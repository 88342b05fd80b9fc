import numpy as np
import pytest
import torch
from scipy import special

import fedpoint as fp
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.certificate import certificate, certificate_pieces, finish_certificate

MODELS = {
    "logistic": lambda: fp.Logistic(5),
    "softmax": lambda: fp.Softmax(5, 3),
    "ridge": lambda: fp.Ridge(5),
}


def problem_of(name, sizes, weights=None, scales=1.0):
    rng, sizes = np.random.default_rng(0), np.array(sizes)
    x = rng.normal(size=(sizes.sum(), 5))
    score = x.sum(1) + rng.normal(size=len(x))
    y = {"logistic": (score > 0) * 1, "softmax": np.digitize(score, [-1, 1]), "ridge": score}[name]
    weights = sizes / sizes.sum() if weights is None else weights
    return ConvexProblem(MODELS[name](), torch.tensor(x * scales), torch.tensor(y), sizes, weights)


def extended_gradient(name, problem, z):
    wide, pooled = np.longdouble, problem.pooled
    x, y, z = (tensor.numpy().astype(wide) for tensor in (pooled.x[0], pooled.encoded[0], z))
    outputs = problem.model.outputs
    scores = x @ z[:-outputs].reshape(outputs, -1).T + z[-outputs:]
    if name == "softmax":
        slopes = special.softmax(scores, axis=1) - (y[:, None] == np.arange(3))
    else:
        slopes = scores - y[:, None] if name == "ridge" else -y[:, None] / (1 + np.exp(y[:, None] * scores))
    slopes *= np.repeat(problem.weights.astype(wide) / problem.sizes, problem.sizes)[:, None]
    return np.append(slopes.T @ x, slopes.sum(0)) + wide(problem.model.l2) * z


def test_it_is_attained_by_a_parabola():
    zeros = torch.zeros(1, 1)
    problem = ConvexProblem(fp.Ridge(1, l2=2, bias=False), zeros, zeros[0], np.array([1]), np.ones(1))
    (bound,) = certificate(problem, torch.tensor([[3.0]]))
    assert 3 <= bound <= 3 + 1e-12


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
@pytest.mark.parametrize("scales", [1.0, np.geomspace(1e-3, 1e4, 5)], ids=["even", "uneven"])
@pytest.mark.parametrize("sizes", [[7, 3], [1024, 1024], [5000, 90]])
@pytest.mark.parametrize("name", MODELS)
def test_the_allowance_covers_the_rounding_of_the_gradient(name, sizes, scales):
    problem = problem_of(name, sizes, np.array([0.3, 0.7]), scales)
    points = problem.optimum() * torch.tensor([[1], [1 + 1e-15], [1 + 1e-9], [3]], dtype=torch.float64)
    for z, pieces, bound in zip(
        points, certificate_pieces(problem, points), certificate(problem, points), strict=True
    ):
        exact = extended_gradient(name, problem, z)
        assert np.linalg.norm(pieces[:-2].numpy() - exact) <= pieces[-2].item()
        assert bound >= np.linalg.norm(exact) / problem.strong_convexity


@pytest.mark.parametrize("name", MODELS)
def test_it_bounds_the_distance_and_is_tiny_at_the_optimum(name):
    problem = problem_of(name, [20_000, 0, 300])
    optimum = problem.optimum()
    points = torch.stack([optimum, optimum.float().double(), optimum + 0.1, 0 * optimum])
    bounds = certificate(problem, points)
    assert (bounds >= (points - optimum).norm(dim=1).numpy()).all()
    assert bounds[0] < 1e-8


@pytest.mark.parametrize("name", MODELS)
def test_clients_pieces_add_up_to_it(name):
    problem = problem_of(name, [30, 10])
    z = torch.linspace(-1, 1, 2 * problem.size).view(2, -1)
    x, y = problem.pooled.x[0], problem.pooled.encoded[0]
    own = [
        ConvexProblem(problem.model, x[rows], y[rows], np.array([len(x[rows])]), np.ones(1))
        for rows in (slice(30), slice(30, 40))
    ]
    mean = 0.75 * certificate_pieces(own[0], z) + 0.25 * certificate_pieces(own[1], z)
    assert finish_certificate(mean, 1e-3, clients=2) == pytest.approx(certificate(problem, z), rel=1e-9)


def test_a_model_that_is_not_finite_certifies_nothing():
    points = torch.tensor([[torch.nan], [torch.inf], [1e300]], dtype=torch.float64).expand(3, 6)
    assert np.isposinf(certificate(problem_of("ridge", [10]), points)).all()


def test_it_allows_for_rows_that_were_cast_to_float32():
    rng = np.random.default_rng(0)
    for _ in range(10):
        x, y = rng.normal(size=5) / 10, rng.normal(size=5)
        result = fp.simulate(fp.Ridge(1, 10, bias=False).float(), [(x[:, None], y)], fp.FedGD(), rounds=10)
        assert abs(result.model.weight.item() - x @ y / (x @ x + 50)) <= result.certificate < 1e-7
