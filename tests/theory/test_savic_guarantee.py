import numpy as np
import pytest
import torch
from theory_checks import violations
from theory_problems import UNEQUAL, clients, model

import fedpoint as fp
from fedpoint import bounds

DELTA = 0.1


def certified(**settings):
    plain = {"lr": 0.002, "floor": 1.0, "ceiling": 1.5, "local_steps": 3, "batch_size": 4}
    return fp.SAVIC.certified(**plain | settings)


def average_distances(result, name, data):
    optimum = fp.simulate(model(name, 1), data, fp.FedGD(), rounds=500, tolerance=1e-9).model
    flat = [
        torch.nn.utils.parameters_to_vector(one.parameters()) for one in (optimum, *result.average_models)
    ]
    return (torch.stack(flat[1:]) - flat[0]).norm(dim=1).detach().numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scaling": "oasis", "local_steps": 1},
        {"scaling": "adagrad", "additive_floor": True, "statistic": "accumulated"},
        {"beta": 0.0, "batch_size": None, "floor": 0.3, "ceiling": 0.6, "lr": 0.001},
    ],
    ids=["adam", "oasis", "adagrad", "exact"],
)
@pytest.mark.parametrize(("name", "identical"), [("logistic", True), ("logistic", False), ("softmax", False)])
def test_no_bound_is_violated(name, identical, settings):
    data = clients(name)[:1] * 4 if identical else clients(name)
    result = fp.simulate(model(name, 1), data, certified(**settings), rounds=300, trials=40)
    guarantee = result.guarantee(DELTA)
    assert not violations(result.history, guarantee, DELTA)
    assert (
        np.mean(average_distances(result, name, data) ** 2) <= guarantee["average_rms"].iloc[-1] ** 2 < np.inf
    )


def test_the_constants_of_a_problem_worked_by_hand():
    """Rows of length 2 whose gradients cancel at the optimum 0: L = 1 + 1, and each is 1 long there."""
    rows = (np.full((4, 1), 2.0), np.array([0, 1, 0, 1]))
    start = fp.Logistic(1, l2=1, bias=False)
    torch.nn.init.constant_(start.weight, 3)
    last = (
        fp.simulate(start, [rows] * 2, certified(lr=0.02, batch_size=2), rounds=10).guarantee(0.25).iloc[-1]
    )
    constants = bounds.SavicConstants(smoothness=2, mu=1, floor=1, ceiling=1.5, clients=2, local_steps=3)
    run, gap = {"lr": 0.02, "steps": 30}, 4.5 + np.log(np.cosh(3))
    a = bounds.savic_identical(constants, start=3, sigma=(4 / 3) ** 0.5, **run)
    b = bounds.savic_heterogeneous(constants, start=3, sigma=(1 / 3) ** 0.5, **run)
    c = bounds.savic_any_beta(constants, gap=gap, sigma=(4 / 3) ** 0.5, **run)
    assert (last["rms"] ** 2, last["average_rms"] ** 2) == pytest.approx((min(a, 2 * c), 2 * b))
    assert (last["quantile"], last["average_quantile"]) == pytest.approx(
        (2 * last["rms"], 2 * last["average_rms"])
    )
    assert last["bound"] == ("A" if a < 2 * c else "C")


def test_least_squares_on_differing_data_is_bounded_only_on_average():
    data = clients("ridge")
    result = fp.simulate(model("ridge", 1), data, certified(), rounds=300, trials=20)
    last = result.guarantee().iloc[-1]
    assert (last["quantile"], last["bound"]) == (np.inf, "none")
    assert np.mean(average_distances(result, "ridge", data) ** 2) <= last["average_rms"] ** 2 < np.inf


def test_without_noise_it_falls_to_the_rounding_of_the_run():
    data = clients("ridge")[:1] * 2
    result = fp.simulate(model("ridge", 1), data, certified(lr=0.2, batch_size=None), rounds=300)
    rms = result.guarantee()["rms"]
    assert (result.history["distance"] <= rms).all()
    assert rms.iloc[-1] < 1e-9


def test_an_overstated_strong_convexity_leaves_only_bound_c():
    result = fp.simulate(model(), clients()[:1] * 2, certified(strong_convexity=0.31), rounds=2)
    last = result.guarantee().iloc[-1]
    assert (last["bound"], last["average_rms"]) == ("C", np.inf)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": fp.SAVIC()}, "SAVIC.certified"),
        ({"method": certified(lr=0.5)}, "lr of at most"),
        ({"method": certified(momentum=0.5, correct_drift=True)}, "momentum or correct_drift"),
        ({"method": certified(relative_floor=0.1)}, "relative_floor"),
        ({"method": certified(weight_decay=0.1)}, "weight_decay"),
        ({"method": certified(clip=1)}, "clip"),
        ({"method": certified(outer=fp.Nesterov())}, "outer"),
        ({"method": certified(aggregate=fp.Median())}, "aggregate"),
        ({"method": certified(local_steps=None, local_epochs=1)}, "local_epochs"),
        ({"method": certified(local_steps=lambda round: 2)}, "schedule"),
        ({"noise": fp.Gaussian(0.1)}, "noise"),
        ({"uplink": fp.Round(0.1)}, "uplink"),
        ({"participation": fp.Cohort(2)}, "every client in every round"),
        ({"clients": clients(sizes=UNEQUAL)}, 'weights="equal"'),
        ({"clients": lambda round: clients()}, "does not change"),
    ],
)
def test_an_unmet_assumption_is_named(changes, cause):
    result = fp.simulate(
        **{"model": model(), "clients": clients(), "method": certified()} | changes, rounds=2
    )
    with pytest.raises(fp.NoGuarantee, match=cause):
        result.guarantee()


def test_an_average_that_may_have_stopped_early_has_no_bound():
    bound = fp.simulate(model(), clients(), certified(), rounds=3, tolerance=1e-9).guarantee()
    assert np.isinf(bound["average_rms"]).tolist() == [False, True, True, True]
