import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

import fedpoint as fp

X, Y = make_classification(240, 20, random_state=0)
ORDER = np.argsort(X[:, 0] + 2 * Y)
CLIENTS = [(X[rows], Y[rows]) for rows in np.split(ORDER, [40, 100, 160])]
OPTIMUM = (
    LogisticRegression(alpha=0.3 * 240, fit_intercept=False, solver="newton-cg", tol=1e-13).fit(X, Y).coef_
)


def logistic(method, **options):
    return fp.simulate(fp.Logistic(20, l2=0.3, bias=False), CLIENTS, method, **options)


def pulled_towards(*targets):
    """A client for each target t, whose loss on `scalar`'s model is (z - t)^2 / 2."""
    return [(np.ones((1, 1)), np.array([float(target)])) for target in targets]


def scalar(clients, method, l2=0.0, **options):
    return fp.simulate(fp.Ridge(1, l2=l2, bias=False), clients, method, **options)


def weights(result):
    return torch.cat([model.weight.detach().cpu() for model in result.models]).numpy()


def one_step(lr, **options):
    return fp.FedAvg(lr=lr, local_steps=1, batch_size=None, **options)


@pytest.mark.parametrize(
    ("method", "down", "up"),
    [
        (fp.FedGD(), 1, 1),
        (fp.FedAvg(), 1, 1),
        (fp.FedProx(), 1, 1),
        (fp.FedAdam(), 1, 1),
        (fp.FedVARP(), 1, 1),
        (fp.DiLoCo(), 1, 1),
        (fp.FedAvg(momentum=0.9), 2, 2),
        (fp.Scaffold(), 2, 2),
        (fp.SAVIC(), 3, 3),
        (fp.SAVIC(momentum=0), 2, 2),
        (fp.SAVIC(statistic="fresh-squares"), 3, 3),
        (fp.SAVIC(scope="local"), 2, 2),
        (fp.SAVIC(correct_drift=True), 4, 4),
    ],
    ids=lambda value: type(value).__name__ if not isinstance(value, int) else value,
)
def test_bytes_of_each_method_and_that_only_the_model_is_compressed(method, down, up):
    vector, quantized = 20 * 8, 20 + 8
    plain = logistic(method, rounds=2, participation=fp.Cohort(3)).history.iloc[-1]
    assert (plain.bytes_down, plain.bytes_up) == (3 * down * vector, 3 * up * vector)
    small = logistic(
        method, rounds=2, participation=fp.Cohort(3), uplink=fp.Quantize(), downlink=fp.Quantize()
    )
    saved = 3 * (vector - quantized)
    last = small.history.iloc[-1]
    assert (last.bytes_down, last.bytes_up) == (plain.bytes_down - saved, plain.bytes_up - saved)


@pytest.mark.parametrize(("method", "down", "up"), [(fp.SAVIC(), 3, 3), (fp.LBFGS(), 1, 1)])
def test_a_first_scaling_is_one_more_vector_up(method, down, up):
    history = logistic(method, rounds=2).history
    assert (history.bytes_up / (4 * 160)).tolist() == [0, up + 1, up]
    assert (history.bytes_down / (4 * 160)).tolist() == [0, down, down]


@pytest.mark.parametrize(
    ("compressor", "each"),
    [(fp.Quantize(3), 8 + 8), (fp.TopK(0.1), 2 * 8 + 2), (fp.TopK(0.5), 10 * 8 + 3), (fp.RandK(0.2), 4 * 8)],
    ids=str,
)
def test_bytes_of_each_compressor(compressor, each):
    assert logistic(fp.FedAvg(), rounds=2, uplink=compressor).history.bytes_up.tolist() == [
        0,
        4 * each,
        4 * each,
    ]
    history = logistic(fp.FedAvg(), rounds=2, downlink=compressor).history
    assert (history.bytes_down[2], history.bytes_up[2]) == (4 * each, 4 * 160)


def test_rounding_costs_what_the_values_need():
    # The updates are 0, 3 and 1,000 steps of the grid, which take 0, 3 and 11 bits.
    result = scalar(pulled_towards(0.4, 3.2, 1000), one_step(1), rounds=1, uplink=fp.Round(1))
    assert result.history.bytes_up[1] == 1 + 2 + 3
    assert weights(result).item() == pytest.approx(1003 / 3)


@pytest.mark.parametrize(("error_feedback", "expected"), [(None, 1), (False, 0)])
def test_error_feedback_sends_later_what_was_lost(error_feedback, expected):
    uplink = fp.Round(1, error_feedback=error_feedback)
    assert weights(scalar(pulled_towards(4), one_step(0.1), rounds=2, uplink=uplink)).item() == expected


@pytest.mark.parametrize(
    "compressor", [fp.TopK(0.2), fp.RandK(0.2), fp.Quantize(1), fp.Quantize(2), fp.Quantize()], ids=str
)
@pytest.mark.parametrize("link", ["uplink", "downlink"])
def test_compressed_fedgd_reaches_the_exact_optimum(compressor, link):
    rounds = 2500 if compressor == fp.Quantize(1) else 800
    assert_allclose(
        weights(logistic(fp.FedGD(), rounds=rounds, **{link: compressor})), OPTIMUM, rtol=0, atol=1e-11
    )


def test_also_with_both_links_compressed_and_clients_missing():
    conditions = {"uplink": fp.TopK(0.2), "downlink": fp.TopK(0.2), "participation": fp.Bernoulli(0.5)}
    assert_allclose(weights(logistic(fp.FedGD(), rounds=1500, **conditions)), OPTIMUM, rtol=0, atol=1e-11)


def test_steady_noise_leaves_a_floor_and_vanishing_noise_does_not():
    def error(noise):
        result = scalar(pulled_towards(1, 3), fp.FedGD(lr=0.5), rounds=60, noise=noise, trials=2000)
        return np.sqrt(np.mean((weights(result) - 2) ** 2))

    # The error halves, and gains the mean of two draws.
    assert error(fp.Gaussian(0.1)) == pytest.approx(0.1 / math.sqrt(2 * (1 - 0.25)), rel=0.05)
    last = 0.1 * 0.8**59
    assert error(fp.Gaussian(lambda round: 0.1 * 0.8**round)) == pytest.approx(
        last / math.sqrt(2 * (1 - 0.25 / 0.64)), rel=0.05
    )


def test_distance_follows_a_drifting_optimum():
    # With l2 = 1 the optimum is round + 1, and a step of 1/4 halves the distance: 1, 1/2, 3/4, 7/8.
    result = scalar(lambda round: pulled_towards(2 * round, 2 * round + 4), fp.FedGD(lr=0.25), l2=1, rounds=3)
    assert_allclose(result.history.distance, [1, 0.5, 0.75, 0.875])


def test_buffered_updates_are_really_stale():
    buffered = fp.Buffered(1, delays=lambda client, round: (1.0, 2.5)[client])
    result = scalar(pulled_towards(4, 8), one_step(0.5), rounds=4, participation=buffered)
    # The quick client takes z to 2 and 3. The slow one's step of 4, from z = 0, comes two rounds late.
    # Then the quick one's step of 1/2, from z = 3, is one round late.
    assert weights(result).item() == pytest.approx(3 + 4 / math.sqrt(3) + 0.5 / math.sqrt(2))
    assert result.history.clock.tolist() == [0, 1, 2, 2.5, 3]


def test_a_buffer_of_everyone_is_fedavg():
    method = fp.FedAvg(lr=0.1, local_steps=3, batch_size=8)
    buffered = logistic(method, rounds=5, participation=fp.Buffered(4, [1, 2, 3, 4]))
    assert_allclose(weights(buffered), weights(logistic(method, rounds=5)), rtol=1e-12)


@pytest.mark.parametrize(("method", "expected"), [(one_step(0.5), 5), (fp.FedGD(lr=0.5), 3.25)])
def test_a_trace(method, expected):
    # FedAvg goes to 2, stays, and goes to 5. FedGD's blocks go to (2, 0), stay, and go to (2, 4.5).
    result = scalar(pulled_towards(4, 8), method, rounds=3, participation=fp.Trace([[1, 0], [0, 0], [0, 1]]))
    assert weights(result).item() == expected
    assert result.history.clients.tolist() == [0, 1, 0, 1]
    assert result.history.bytes_up.tolist() == [0, 8, 0, 8]


def test_a_zeroth_order_step_is_exact_on_a_parabola():
    method = one_step(0.5, gradient=fp.ZerothOrder(radius=0.25))
    assert weights(scalar(pulled_towards(4), method, rounds=2)).item() == 3


def test_zeroth_order_descent_converges():
    method = fp.FedGD(lr=0.2, gradient=fp.ZerothOrder(directions=5, radius=1e-5))
    result = fp.simulate(fp.Logistic(20, l2=0.3, bias=False), [(X, Y)], method, rounds=300)
    assert_allclose(weights(result), OPTIMUM, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "aggregate", [fp.Median(), fp.TrimmedMean(0.25), fp.ClippedMean(0.03), fp.Mean()], ids=str
)
def test_robust_aggregators_converge_under_cauchy_noise_and_the_mean_does_not(aggregate):
    # A weighted mean of Cauchy draws is again one draw, so the mean's typical error stays at 1.
    clients, method = pulled_towards(*[1] * 48), one_step(0.03, aggregate=aggregate)
    result = scalar(clients, method, rounds=400, noise=fp.StudentT(1, 0.03), trials=15)
    typical = np.median(np.abs(weights(result) - 1))
    assert typical > 0.5 if aggregate == fp.Mean() else typical < 0.05


@pytest.mark.parametrize("clip", [1, None])
def test_clipping_converges_on_gradients_with_cauchy_noise(clip):
    generator = np.random.default_rng(0)
    clients = [(np.ones((20000, 1)), 1 + generator.standard_t(1, 20000)) for _ in range(4)]
    method = fp.FedAvg(lr=lambda round: 2 / (round + 2), local_steps=1, batch_size=1, clip=clip)
    typical = np.median(np.abs(weights(scalar(clients, method, rounds=400, trials=40)) - 1))
    assert typical < 0.1 if clip else typical > 0.5


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda: logistic(fp.SAVIC.paper(), rounds=1, participation=fp.Buffered(2)), "extra exchange"),
        (lambda: fp.SAVIC(scaling="oasis", gradient=fp.ZerothOrder()), "Hessian-vector"),
        (lambda: logistic(fp.LBFGS(), rounds=1, uplink=fp.Quantize()), "compression would spoil"),
        (lambda: logistic(fp.Auto(), rounds=1, participation=fp.Buffered(2)), "same point"),
        (lambda: fp.FedVARP(aggregate=fp.Median()), "running mean"),
        (lambda: logistic(fp.FedAvg(), rounds=1, participation=fp.Cohort(5)), "population has 4"),
        (lambda: logistic(fp.FedAvg(), rounds=2, participation=fp.Trace([[1] * 4])), "records 1 rounds"),
    ],
)
def test_senseless_combinations_are_refused(run, reason):
    with pytest.raises(fp.InputError, match=reason):
        run()
