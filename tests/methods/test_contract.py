"""What every method promises, whatever its rule."""

import copy
import dataclasses
import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from small_federations import assert_close, labelled, network, numbers, seeded, trace_at_once, vectors
from torch import nn

import fedpoint as fp
from fedpoint.methods import LocalMethod, Method

STEPS = {"local_steps": 2, "batch_size": 4}
savic = partial(fp.SAVIC, **STEPS)
METHODS = {
    "fedavg": fp.FedAvg(**STEPS),
    "fedavg with momentum": fp.FedAvg(momentum=0.5, weight_decay=0.01, clip=0.5, **STEPS),
    "fedavg on schedules": fp.FedAvg(
        lr=lambda r: 0.1 / (1 + r), local_steps=lambda r: 1 + r, batch_size=None
    ),
    "zeroth order": fp.FedAvg(gradient=fp.ZerothOrder(2, 0.01), **STEPS),
    "median": fp.FedAvg(aggregate=fp.Median(), **STEPS),
    "trimmed mean": fp.FedAvg(aggregate=fp.TrimmedMean(0.25), **STEPS),
    "clipped mean": fp.FedAvg(aggregate=fp.ClippedMean(0.05), **STEPS),
    "fedprox": fp.FedProx(mu=0.5, **STEPS),
    "scaffold": fp.Scaffold(**STEPS),
    "fedvarp": fp.FedVARP(**STEPS),
    "fedadam": fp.FedAdam(**STEPS),
    "fedyogi": fp.FedYogi(**STEPS),
    "fedadagrad": fp.FedAdagrad(**STEPS),
    "diloco": fp.DiLoCo(weight_decay=0.1, **STEPS),
    "fedgd": fp.FedGD(lr=0.1),
    "fedgd on batches": fp.FedGD(lr=0.1, batch_size=4),
    "auto": fp.Auto(),
    "lbfgs": fp.LBFGS(),
    "savic unscaled": savic(scaling="none"),
    **{
        f"savic {scope} {scaling}": savic(scaling=scaling, scope=scope)
        for scaling in ("adam", "rmsprop", "adagrad", "adahessian", "oasis")
        for scope in ("global", "local")
    },
    "savic fresh squares": savic(statistic="fresh-squares", beta=0.5, floor=0.1),
    "savic fresh mean": savic(statistic="fresh-mean"),
    "savic additive floor": savic(additive_floor=True, floor=0.01, heavy_ball=True),
    "savic outer": savic(outer=fp.Nesterov()),
    "savic drift corrected": savic(correct_drift=True),
    "savic paper": fp.SAVIC.paper(lr=1e-3, **STEPS),
    "savic certified": fp.SAVIC.certified(lr=0.01, floor=0.1, ceiling=1.0, **STEPS),
}
CONVEX_ONLY = ("auto", "lbfgs")
SIZES = (7, 0, 13, 3, 7)
CLIENTS, (TEST,) = labelled(SIZES), labelled([9], seed=1)

every_method = pytest.mark.parametrize("name", METHODS)


def model_for(name):
    return fp.Softmax(4, 3) if name in CONVEX_ONLY else network()


def run(name, model=None, method=None, clients=CLIENTS, **options):
    options = {"rounds": 8 if name in CONVEX_ONLY else 3, "trials": 2, "test": TEST} | options
    return fp.simulate(model or model_for(name), clients, method or METHODS[name], **options)


def assert_agree(result, expected, tolerance=1e-10):
    """On the trials that `result` has."""
    trials = len(result.models)
    assert_close(vectors(result), vectors(expected)[:trials], tolerance)
    history = numbers(expected)
    pd.testing.assert_frame_equal(numbers(result), history[history.trial < trials], rtol=0, atol=tolerance)


def assert_trained(result, name):
    assert set(result.stops) == {"rounds"} and result.drops.empty
    start = nn.utils.parameters_to_vector(model_for(name).parameters())
    assert (vectors(result) != start).any(1).all() and vectors(result).isfinite().all()


def test_the_table_holds_every_exported_method():
    exported = (getattr(fp, name) for name in dir(fp) if name[0].isupper())
    methods = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, Method)}
    assert methods == {type(method) for method in METHODS.values()}


@every_method
def test_one_seed_has_one_result_in_every_mode_and_chunk(name):
    expected = run(name, mode="stacked")
    assert_trained(expected, name)
    assert_agree(run(name, mode="stacked"), expected, 0)
    assert_agree(run(name, mode="sequential", trials=1), expected)
    assert_agree(run(name, mode="stacked", chunk=3), expected)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in (*CONVEX_ONLY, "zeroth order")])
def test_tracing_changes_no_result(name, monkeypatch):
    expected = run(name, compile=False)
    trace_at_once(monkeypatch)
    traced = run(name)
    assert expected.execution.compilation == "eager"
    assert traced.execution.compilation == "traced from round 1"
    assert_agree(traced, expected)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in CONVEX_ONLY])
def test_closed_forms_train_as_autograd_does(name):
    model = fp.Softmax(4, 3, l2=0.1)
    method = METHODS[name]
    if name == "savic certified":
        method = dataclasses.replace(method, strong_convexity=0.1)
    closed, automatic = run(name, model, method), run(name, model, method, loss=nn.CrossEntropyLoss())
    assert closed.execution.compilation != automatic.execution.compilation
    assert_close(vectors(closed), vectors(automatic), 1e-10)
    assert_close(closed.history.train_loss, automatic.history.train_loss, 1e-10)


@pytest.mark.parametrize(
    "name", [name for name, method in METHODS.items() if isinstance(method, LocalMethod)]
)
def test_epochs_over_unequal_clients_agree_in_every_mode(name):
    method = dataclasses.replace(METHODS[name], local_steps=None, local_epochs=1)
    options = {"method": method, "participation": fp.Cohort(4)}
    expected = run(name, mode="stacked", **options)
    assert_trained(expected, name)
    assert_agree(run(name, mode="sequential", chunk=1, trials=1, **options), expected)


def global_generators():
    return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state()[1:3])


@every_method
def test_dtypes_survive_and_nothing_of_the_callers_changes(name):
    layers = seeded(
        lambda: [nn.Dropout(0.2, inplace=True), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)]
    )
    model = (fp.Softmax(4, 3) if name in CONVEX_ONLY else nn.Sequential(*layers)).float().eval()
    clients, test = [(x.float(), y.clone()) for x, y in CLIENTS], (TEST[0].float(), TEST[1].clone())
    given = model.state_dict(), clients, test
    before, generators = copy.deepcopy(given), global_generators()
    result = run(name, model, clients=clients, test=test, rounds=2)
    assert global_generators() == generators
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
    assert result.stopped == "rounds" and type(result.model) is type(model)
    assert {k: v.dtype for k, v in result.state_dict.items()} == {k: v.dtype for k, v in given[0].items()}


@every_method
def test_a_round_without_data_changes_no_state(name):
    everyone, nobody, only_the_empty = np.ones(5), np.zeros(5), np.equal(SIZES, 0)
    trace = fp.Trace([nobody, everyone, nobody, only_the_empty])
    simulation = fp.Simulation(model_for(name), CLIENTS, METHODS[name], rounds=4, participation=trace)

    def state():
        kept = simulation.state_dict().items()
        return {key: value.clone() for key, value in kept if key.startswith(("server.", "clients."))}

    states = [state(), *(state() for _ in simulation)]
    for round in (1, 3, 4):
        torch.testing.assert_close(states[round], states[round - 1], rtol=0, atol=0)
    result = simulation.result()
    assert result.stopped == "rounds" and result.history.clients.tolist() == [0, 0, 4, 0, 0]


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.stackable])
def test_a_sweep_equals_separate_runs(name):
    method = METHODS[name]
    if isinstance(method, LocalMethod):
        method = dataclasses.replace(method, local_steps=None, local_epochs=1)
    values = {"lr": [0.01, 0.002], "floor": [0.1, 0.01], "server_lr": [0.1, 0.01]}
    sweep = {argument: values.get(argument, [0.3, 0.6]) for argument in method.stackable}
    options = {"participation": fp.Cohort(4), "rounds": 2}
    swept = vectors(run(name, method=method, sweep=sweep, **options))
    for variant, together in enumerate(swept.split(2)):
        alone = dataclasses.replace(method, **{argument: row[variant] for argument, row in sweep.items()})
        assert_close(together, vectors(run(name, method=alone, **options)), 1e-10)


def drifting(round):
    return [(x + round / 10, y) for x, y in CLIENTS]


# Conditions share a run where they can, which keeps the table quick. The first of each decides on refusal.
CONDITIONS = {
    "absence": {"participation": fp.Bernoulli(0.7), "clients": drifting, "weights": "equal"},
    "asynchrony": {"participation": fp.Buffered(3, [1, 1, 2, 3, 1])},
    "biased links": {"uplink": fp.TopK(0.5), "downlink": fp.Round(1e-3), "participation": fp.Cohort(4)},
    "random links": {"uplink": fp.Quantize(bits=4), "downlink": fp.RandK(0.5), "noise": fp.StudentT(3, 1e-3)},
}


def makes_no_sense(name, condition):
    if name in CONVEX_ONLY:
        return condition != "absence"
    fresh = ("global adahessian", "global oasis", "fresh squares", "fresh mean", "paper", "certified")
    return condition == "asynchrony" and name.endswith(fresh)


@pytest.mark.parametrize("condition", CONDITIONS)
@every_method
def test_a_condition_is_refused_at_once_or_keeps_the_contract(name, condition):
    options = CONDITIONS[condition]
    if makes_no_sense(name, condition):
        with pytest.raises(fp.InputError, match="Use "):
            fp.Simulation(model_for(name), CLIENTS, METHODS[name], rounds=1, **options)
        return
    generators = global_generators()
    expected = run(name, mode="stacked", test=None, **options)
    assert global_generators() == generators
    assert set(expected.stops) == {"rounds"} and expected.drops.empty
    assert_agree(run(name, mode="sequential", chunk=1, trials=1, test=None, **options), expected)
