"""Traced steps follow whatever the loss refers to beside the model, as eager ones do."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from small_federations import assert_same_weights, labelled, network, plain_fedavg, seeded, trace_at_once
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import fedpoint as fp
from fedpoint.models.references import Watch

ROWS = labelled([6, 6, 4])
WHOLE = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)
in_both_modes = pytest.mark.parametrize("mode", ["stacked", "sequential"])


def scaled_by(factor):
    return lambda output, y: functional.cross_entropy(output * factor(), y)


def library_loss(name, value):
    criterion = nn.CrossEntropyLoss(torch.ones(3).double() if name == "weight" else None)
    return lambda output, y: criterion(output, y), lambda: setattr(criterion, name, value)


def built_key():
    weights = {"main": 1.0, "extra0": 1.0}
    return scaled_by(lambda level=0: weights["main"] * weights[f"extra{level}"]), partial(
        weights.update, extra0=3.0
    )


def built_attribute():
    weights = SimpleNamespace(extra0=1.0)
    return scaled_by(lambda level=0: getattr(weights, f"extra{level}")), lambda: setattr(weights, "extra0", 3)


def keyword():
    loss = partial(functional.cross_entropy, label_smoothing=0.0)
    return loss, partial(loss.keywords.update, label_smoothing=0.5)


def members():
    chosen = {1}
    return scaled_by(lambda: max(chosen)), partial(chosen.symmetric_difference_update, {1, 3})


def with_layers(change):
    layers = nn.Sequential(nn.Linear(3, 3)).double().requires_grad_(False)
    nn.init.eye_(layers[0].weight)
    nn.init.zeros_(layers[0].bias)
    return lambda output, y: functional.cross_entropy(layers(output), y), partial(change, layers)


def replace_weights(layers):
    layers.load_state_dict({name: 3 * one for name, one in layers.state_dict().items()}, assign=True)


def replace_data(layers):
    layers[0].weight.data = 3 * layers[0].weight.data


def values_in_python():
    factor = torch.ones(1)
    return scaled_by(lambda: factor.tolist()[0]), lambda: factor.data.mul_(3)


CHANGES = {
    "a library loss's number": partial(library_loss, "label_smoothing", 0.5),
    "a library loss's buffer": partial(library_loss, "weight", torch.tensor([5, 1, 0.1]).double()),
    "a built key": built_key,
    "a built attribute": built_attribute,
    "a keyword": keyword,
    "a set's members": members,
    "a module's weights": partial(with_layers, replace_weights),
    "a module's data": partial(with_layers, replace_data),
    "a module's layer": partial(with_layers, lambda layers: layers.add_module("0", nn.Tanh())),
    "values read into Python": values_in_python,
}


@in_both_modes
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_rounds_takes_effect(name, mode, monkeypatch):
    trace_at_once(monkeypatch)
    loss, change = CHANGES[name]()
    expected = plain_fedavg(network(), ROWS, rounds=1, lr=0.1, steps=2, loss=loss)
    simulation = fp.Simulation(network(), ROWS, WHOLE, rounds=2, loss=loss, mode=mode, device="cpu")
    next(iter(simulation))
    change()
    plain_fedavg(expected, ROWS, rounds=1, lr=0.1, steps=2, loss=loss)
    assert_same_weights(simulation.run().model, expected)


def test_bookkeeping_beside_a_setting_leaves_steps_traced(monkeypatch):
    settings = {"loss": {"scale": 1.0, "calls": 0}, "history": []}
    trace_at_once(monkeypatch)
    loss = scaled_by(lambda: settings["loss"]["scale"])
    for record in (simulation := fp.Simulation(network(), ROWS, WHOLE, rounds=3, loss=loss, device="cpu")):
        settings["history"].append(record)
        settings["loss"]["calls"] += 1
    assert simulation.result().execution.compilation == "traced from round 1"


def test_unread_records_do_not_crowd_a_setting_out_of_the_watch():
    table = {"scale": 1.0, "rows": [{"x": [1.0] * 20} for _ in range(2000)]}
    settings = SimpleNamespace(loss=SimpleNamespace(weight=1.0))
    watch = Watch([lambda: table.get("scale") * settings.loss.weight])
    assert watch.changes() == 0
    settings.loss.weight = 0.0
    assert watch.changes() == 1


@pytest.mark.parametrize(
    "prepare",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        lambda layer: torch.compile(layer, backend="eager", fullgraph=True),
    ],
    ids=["pruned", "compiled"],
)
def test_an_unusual_teacher_stacks(prepare):
    teacher = prepare(seeded(lambda: nn.Linear(4, 3).double().requires_grad_(False)))

    def objective(model, batch):
        return functional.mse_loss(model(batch[0]), teacher(batch[0]))

    result = fp.simulate(network(), ROWS, WHOLE, rounds=1, objective=objective, mode="stacked", device="cpu")
    assert_same_weights(
        result.model, plain_fedavg(network(), ROWS, rounds=1, lr=0.1, steps=2, objective=objective)
    )


def test_a_change_that_rules_out_stacking_is_named():
    branching = []

    def loss(output, y):
        return functional.cross_entropy(output * (2 if branching and output.sum() > 0 else 1), y)

    with pytest.raises(RuntimeError, match="Pass mode='sequential'"):
        for _ in fp.Simulation(network(), ROWS, WHOLE, rounds=2, loss=loss):
            branching.append(True)


@in_both_modes
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.filterwarnings("ignore:reduction")
def test_distillation_from_a_teacher_that_is_not_frozen(mode, reduction, log_target, monkeypatch):
    teacher, divergence = network(1), nn.KLDivLoss(reduction=reduction, log_target=log_target)

    def objective(model, batch):
        with torch.no_grad():
            chances = teacher(batch[0]).softmax(1)
        target = chances.log() if log_target else chances * (chances > 0.2)
        return divergence(model(batch[0]).log_softmax(1), target).mean()

    trace_at_once(monkeypatch)
    result = fp.simulate(network(), ROWS, WHOLE, rounds=2, objective=objective, mode=mode, device="cpu")
    assert result.execution.compilation == "traced from round 1"
    assert_same_weights(
        result.model, plain_fedavg(network(), ROWS, rounds=2, lr=0.1, steps=2, objective=objective)
    )
