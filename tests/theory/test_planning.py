import numpy as np
import pytest
import torch
from command_line import refusal, run, run_json
from theory_checks import distances
from theory_problems import UNEQUAL, clients, model

import fedpoint as fp

CONDITIONS = {
    "plain": {},
    "equal weights": {"weights": "equal", "participation": fp.Cohort(2)},
    "noisy": {"participation": fp.Bernoulli([0.5, 1, 0.7, 0.9]), "noise": fp.Gaussian(3e-4)},
    "rounded": {"uplink": fp.Round(1e-3, stochastic=True), "downlink": fp.Round(1e-4)},
}


@pytest.mark.parametrize("conditions", CONDITIONS.values(), ids=CONDITIONS)
@pytest.mark.parametrize("name", ["logistic", "softmax", "ridge"])
def test_the_plan_is_the_first_round_at_which_the_runs_guarantee_meets_the_target(name, conditions):
    data = clients(name, UNEQUAL)
    plan = fp.plan(model(name), data, distance=0.05, delta=0.05, **conditions)
    result = fp.simulate(model(name), data, plan.method, rounds=plan.rounds, trials=100, **conditions)
    proved = result.guarantee(0.05)["quantile"]
    assert proved.iloc[-1] == pytest.approx(plan.quantile)
    assert plan.quantile <= 0.05 < proved.iloc[-2]
    assert (distances(result.history).iloc[-1] > 0.05).mean() <= 0.05
    traffic = result.history[["bytes_up", "bytes_down"]].sum().to_numpy() / 100
    if "uplink" in conditions:
        assert (traffic <= [plan.bytes_up, plan.bytes_down]).all()
        unrounded = plan.rounds * len(data) * 8 * sum(part.numel() for part in model(name).parameters())
        assert max(plan.bytes_up, plan.bytes_down) < 0.4 * unrounded
    else:
        assert traffic == pytest.approx([plan.bytes_up, plan.bytes_down], rel=0.03)


def test_it_finds_the_textbook_step():
    """Curvatures 1 and 9: the step 2 / (1 + 9) gains 0.8 a round, and 0.8^31 is below 0.001."""
    data = [(np.diag([1.0, 17**0.5]), np.array([2.0, 0]))]
    plan = fp.plan(fp.Ridge(2, l2=0.5, bias=False), data, distance=1e-3, delta=0.5)
    assert (plan.lr, plan.batch_size, plan.rounds, plan.bytes_up) == (0.2, None, 32, 32 * 16)


def test_a_loose_target_is_met_with_small_batches():
    data, far = clients(sizes=[2000] * 30), model()
    torch.nn.init.constant_(far.weight, 1000)
    full, auto = (fp.plan(far, data, distance=0.5, delta=0.1, batch_size=size) for size in (None, "auto"))
    assert auto.batch_size <= 1024
    assert auto.rounds <= 1.25 * full.rounds + 1


def test_a_given_batch_size_is_paid_for_with_a_smaller_step():
    full, small = (
        fp.plan(model(), clients(), distance=0.5, delta=0.1, batch_size=size) for size in (None, 2)
    )
    assert small.method.batch_size == 2
    assert small.lr < full.lr / 5
    result = fp.simulate(model(), clients(), small.method, rounds=small.rounds)
    assert result.guarantee(0.1)["quantile"].iloc[-1] <= 0.5


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("noise", {"noise": fp.Gaussian(0.1), "uplink": fp.Round(1e-3)}),
        ("uplink", {"noise": fp.Gaussian(1e-3), "uplink": fp.Round(0.1)}),
        ("downlink", {"downlink": fp.Round(0.1), "participation": fp.Cohort(2)}),
        ("minibatch", {"batch_size": 1, "max_rounds": 200}),
        ("rounds", {"max_rounds": 3}),
        ("rounding", {"distance": 1e-17}),
    ],
)
def test_an_unreachable_target_gets_a_floor_that_can_be_reached(cause, settings):
    settings = {"distance": 0.01} | settings
    with pytest.raises(fp.Unreachable, match=cause) as raised:
        fp.plan(model(), clients(), **settings)
    assert raised.value.cause == cause
    assert raised.value.floor > settings["distance"]
    above = 1.05 * raised.value.floor
    assert fp.plan(model(), clients(), **settings | {"distance": above}).quantile <= above


def test_unscaled_features_are_blamed_on_the_condition_number():
    def stretched(factor):
        return [(x * [1, 1, factor], y) for x, y in clients()]

    with pytest.raises(fp.Unreachable, match="far more rounds, as the condition number"):
        fp.plan(model(), stretched(1e5), distance=0.01)
    with pytest.raises(fp.NoGuarantee, match="scale the features alike"):
        fp.plan(model(), stretched(1e10), distance=0.01)


def test_a_start_at_the_target_needs_one_round():
    fitted = fp.simulate(model(), clients(), fp.FedGD(), rounds=100).model
    assert fp.plan(fitted, clients(), distance=0.01).rounds == 1


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"model": torch.nn.Linear(3, 2)}, fp.NoGuarantee, "convex"),
        ({"model": model().requires_grad_(False)}, fp.NoGuarantee, "trainable"),
        ({"model": model().float()}, fp.NoGuarantee, "float64"),
        ({"model": model(l2=0)}, fp.NoGuarantee, "l2"),
        ({"uplink": fp.TopK(0.5)}, fp.NoGuarantee, "TopK"),
        ({"participation": fp.Buffered(2)}, fp.NoGuarantee, "Buffered"),
        ({"participation": fp.Cohort(5)}, fp.InputError, "at most 4"),
        ({"participation": 0.5}, fp.InputError, "participation"),
        ({"noise": fp.Gaussian(lambda round: 1)}, fp.InputError, "one scale"),
        ({"clients": lambda round: clients()}, fp.InputError, "does not change"),
        ({"clients": [(np.full((2, 3), np.nan), np.ones(2))]}, fp.InputError, "NaN"),
        ({"clients": [(np.ones((2, 5)), np.ones(2))]}, fp.InputError, "features"),
        ({"distance": 0}, fp.InputError, "distance"),
        ({"delta": 1}, fp.InputError, "delta"),
        ({"batch_size": "all"}, fp.InputError, "batch_size"),
    ],
)
def test_what_cannot_be_planned_is_named(changes, error, cause):
    with pytest.raises(error, match=cause):
        fp.plan(**{"model": model(), "clients": clients(), "distance": 0.1} | changes)


@pytest.fixture
def table(tmp_path):
    rows = np.vstack([np.column_stack(client) for client in clients(sizes=[50] * 4)])
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header="a,b,c,sick", comments="", fmt="%g")
    return [tmp_path / "rows.csv", "--target", "sick", "--clients", 4, "--l2", 0.1]


def test_the_command_prints_a_run_that_reaches_the_target(table, tmp_path):
    asked = ["plan", *table, "--distance", 0.01, "--cohort", 2]
    plan = run_json(*asked)
    assert plan["reachable"]
    assert plan["quantile"] <= 0.01
    assert plan["bytes_up"] == plan["rounds"] * 2 * 4 * 8
    settings = run(*asked).out.rpartition("data options and ")[2].split()
    trained = run_json("train", *table, *settings, "--out", tmp_path / "run")
    assert trained["rounds"] <= plan["rounds"]
    assert trained["certificate"] < 0.01


def test_the_command_explains_a_floor(table):
    assert "main cause is the noise" in refusal("plan", *table, "--noise", 1)
    outcome = run("plan", *table, "--rounding", 1, "--participation", 0.5, "--json")
    assert outcome.status == 1
    assert '"reachable": false' in outcome.out
    assert '"cause": "uplink"' in outcome.out
    assert "--model linear" in refusal("plan", *table[:5], "--model", "mlp")
