import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from theory_checks import distances, violations
from theory_problems import EQUAL, UNEQUAL, clients, model

import fedpoint as fp
from fedpoint.theory import fedgd

DELTA = 0.1
PARTICIPATIONS = {
    "all": None,
    "equal": fp.Bernoulli(0.4),
    "unequal": fp.Bernoulli([0.3, 1, 0.6, 0.8]),
    "cohort": fp.Cohort(2),
}
ERRORS = {
    "exact": {},
    "gaussian": {"noise": fp.Gaussian(0.05)},
    "heavy": {"noise": fp.Weibull(2, 0.01)},
    "biased": {"noise": fp.Weibull(1, 0.05, signed=False)},
    "student": {"noise": fp.StudentT(4.5, 0.05)},
    "vanishing": {"noise": fp.Uniform(lambda round: 0.8**round)},
    "nearest": {"uplink": fp.Round(0.2)},
    "stochastic": {"uplink": fp.Round(0.2, stochastic=True)},
    "downlink": {"downlink": fp.Round(0.2)},
    "batch": {"batch_size": 4},
    "everything": {
        "batch_size": 2,
        "noise": fp.Gaussian(0.05),
        "uplink": fp.Round(0.1),
        "downlink": fp.Round(0.1, stochastic=True),
    },
}


def run(name="logistic", data=None, *, lr=None, batch_size=None, rounds=60, trials=200, **conditions):
    method = fp.FedGD(lr=lr, batch_size=batch_size)
    return fp.simulate(model(name), data or clients(name), method, rounds=rounds, trials=trials, **conditions)


def assert_holds(result):
    guarantee = result.guarantee(DELTA)
    assert not violations(result.history, guarantee, DELTA)
    return guarantee


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("participation", PARTICIPATIONS)
@pytest.mark.parametrize("sizes", [EQUAL, UNEQUAL], ids=["even", "uneven"])
def test_no_bound_is_violated(sizes, participation, errors):
    assert_holds(
        run(data=clients(sizes=sizes), participation=PARTICIPATIONS[participation], **ERRORS[errors])
    )


@pytest.mark.parametrize("participation", PARTICIPATIONS)
@pytest.mark.parametrize(
    ("name", "errors"), [("softmax", "everything"), ("ridge", "biased"), ("ridge", "gaussian")]
)
def test_other_models_with_an_empty_client(name, errors, participation):
    data = clients(name, (30, 0, 3, 9))
    conditions = {"participation": PARTICIPATIONS[participation], "weights": "equal", **ERRORS[errors]}
    assert_holds(run(name, data, **conditions))


@pytest.mark.parametrize("participation", PARTICIPATIONS)
@pytest.mark.parametrize(
    ("name", "errors"), [("logistic", "batch"), ("ridge", "exact"), ("ridge", "gaussian")]
)
def test_drifting_data(name, errors, participation):
    def data(round):
        return clients(name, UNEQUAL, turn=0.05 * round + (round >= 20))

    assert_holds(
        run(name, data, lr=0.2, rounds=40, participation=PARTICIPATIONS[participation], **ERRORS[errors])
    )


@pytest.mark.parametrize("participation", PARTICIPATIONS)
def test_a_falling_step(participation):
    assert_holds(
        run(lr=lambda round: 4 / (5 + round), batch_size=4, participation=PARTICIPATIONS[participation])
    )


def test_each_trial_may_have_its_own_start():
    def make():
        made = model()
        torch.nn.init.normal_(made.weight, std=5)
        return made

    result = fp.simulate(make, clients(), fp.FedGD(), rounds=20, trials=30)
    assert (distances(result.history).max(axis=1) <= result.guarantee()["rms"]).all()


@pytest.mark.parametrize("name", ["logistic", "softmax", "ridge"])
@pytest.mark.parametrize("participation", ["all", "equal"])
def test_it_holds_once_only_rounding_is_left(name, participation):
    result = run(name, rounds=1500, trials=3, participation=PARTICIPATIONS[participation])
    assert assert_holds(result)["quantile"].iloc[-1] < 1e-9


def flat_clients(sizes):
    """Least squares with the Hessian `1.3 I` at every client, for which the bounds are attained."""
    rows = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], float)
    return [(np.tile(rows, (size, 1)), np.zeros(4 * size)) for size in sizes]


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (91, 3, 3, 3)])
def test_the_check_fails_for_a_bound_that_is_too_small(sizes):
    result = run("ridge", flat_clients(sizes), lr=0.2, noise=fp.Gaussian(1), rounds=30, trials=1500)
    bound = assert_holds(result)
    assert bound["rms"].iloc[-1] == pytest.approx(
        2 * np.linalg.norm(sizes) / sum(sizes) / (1 - 0.74**2) ** 0.5
    )
    assert violations(result.history, bound.assign(rms=0.9 * bound["rms"]), DELTA) == {"rms"}
    assert violations(result.history, bound.assign(quantile=0.35 * bound["quantile"]), DELTA) == {"quantile"}


def test_noise_then_nearest_rounding_is_more_than_their_plain_sum():
    """Each entry is +-0.51 and rounds to +-1, where adding bias and spread would claim 0.714."""
    noisy = {"noise": fp.Weibull(0, 0.51), "uplink": fp.Round(1)}
    result = run("ridge", flat_clients([1]), lr=1 / 1.3, rounds=1, **noisy)
    assert distances(result.history).iloc[-1].tolist() == [2] * 200
    assert_holds(result)


@pytest.mark.parametrize(
    ("sizes", "participation", "used"),
    [
        ([1] * 30, fp.Bernoulli(0.5), True),
        ([1] * 30, fp.Cohort(15), False),
        ([900] + [1] * 29, fp.Bernoulli(0.5), False),
    ],
)
def test_b6_needs_equal_weights_and_independent_clients(sizes, participation, used):
    result = run("ridge", flat_clients(sizes), lr=0.2, noise=fp.Gaussian(1), participation=participation)
    assert ("B6" in set(assert_holds(result)["rms_bound"])) == used


@pytest.mark.parametrize("p", [1, 0.5, np.linspace(0.3, 0.9, 100)], ids=["all", "equal", "unequal"])
def test_grouping_many_clients_loosens_the_bound_only_a_little(p, monkeypatch):
    conditions = {"participation": fp.Bernoulli(p), "batch_size": 3, "noise": fp.Gaussian(0.1), "trials": 20}
    result = run(data=clients(sizes=[10, 14] * 50), **conditions)
    grouped = assert_holds(result)
    monkeypatch.setattr(fedgd, "_MOST_GROUPS", 100)
    ratios = grouped["quantile"] / result.guarantee(DELTA)["quantile"]
    assert 1 - 1e-12 <= ratios.min() <= ratios.max() < 1.5


@pytest.mark.parametrize(("p", "rounds", "within"), [(1, 500, 6), (0.3, 1500, 15)])
def test_tightness_on_the_papers_problem(p, rounds, within):
    x, y = make_classification(1650, 10, random_state=0)
    data = list(zip(np.split(x[:1500], 10), np.split(y[:1500], 10), strict=True))
    conditions = {"participation": fp.Bernoulli(p), "noise": fp.Gaussian(0.01), "trials": 100}
    result = fp.simulate(
        fp.Logistic(10, 0.075, bias=False), data, fp.FedGD(lr=0.184), rounds=rounds, **conditions
    )
    observed = np.quantile(distances(result.history).iloc[rounds // 2 :], 0.99)
    assert 1 < result.guarantee(0.01)["quantile"].iloc[-1] / observed < within


def test_it_is_known_before_the_run():
    short, long = (
        run(rounds=rounds, trials=1, seed=rounds, **ERRORS["everything"]).guarantee() for rounds in (5, 9)
    )
    assert short.equals(long.iloc[:6])
    assert short["round"].tolist() == [0, 1, 2, 3, 4, 5]


class Alternating(fp.Bernoulli):
    """Stands for any participation of the user's own."""


class Changed(fp.FedGD):
    """Stands for a method that overrides the rule."""


UNSEEDED = iter(range(10**6))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": fp.FedAvg(lr=0.1)}, "No bound is proved for FedAvg"),
        ({"method": Changed()}, "No bound is proved for Changed"),
        ({"method": fp.FedGD(lr=5)}, "2 / Lmax"),
        ({"method": fp.FedGD(lr=0)}, "lr is 0"),
        ({"method": fp.FedGD(clip=1)}, "clip="),
        ({"method": fp.FedGD(gradient=fp.ZerothOrder(2, 0.1))}, "gradient="),
        ({"model": model(l2=0)}, "l2 above 0"),
        ({"model": model().float()}, "float64"),
        ({"model": torch.nn.Linear(3, 2)}, "convex"),
        ({"loss": lambda output, target: (output - target).sin().mean()}, "convex"),
        ({"model": model("ridge"), "method": fp.FedGD(batch_size=2)}, "batch_size=None"),
        ({"participation": fp.Trace(np.ones((3, 4)))}, "Trace"),
        ({"participation": fp.Buffered(2)}, "Buffered"),
        ({"participation": Alternating(0.5)}, "Alternating"),
        ({"participation": fp.Bernoulli([1, 1, 0, 1])}, "client 2 has probability 0"),
        ({"noise": fp.StudentT(2, 0.1)}, "finite variance"),
        ({"uplink": fp.TopK(0.5)}, "uplink=TopK"),
        ({"downlink": fp.Quantize()}, "downlink=Quantize"),
        ({"clients": lambda round: clients(sizes=(5, 5 + round))}, "keep its weight"),
        ({"clients": lambda round: clients(turn=next(UNSEEDED))}, "function of the round alone"),
    ],
)
def test_an_unmet_assumption_is_named(changes, cause):
    result = fp.simulate(
        **{"model": model(), "clients": clients(), "method": fp.FedGD(lr=0.1)} | changes, rounds=3
    )
    with pytest.raises(fp.NoGuarantee, match=cause):
        result.guarantee()


@pytest.mark.parametrize("participation", ["all", "equal"])
def test_it_allows_for_the_rounding_that_loud_noise_leaves_behind(participation):
    fading = fp.Gaussian(lambda round: 1e6 * 0.5**round)
    result = run(rounds=600, trials=20, noise=fading, participation=PARTICIPATIONS[participation])
    assert distances(result.history).iloc[-1].min() > 1e-11
    assert assert_holds(result)["quantile"].iloc[-1] < 0.01
