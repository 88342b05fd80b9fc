"""A trace is used only if it can stand for the eager step."""

import pytest
import torch
from small_federations import assert_same_weights, labelled, network, plain_fedavg, seeded, trace_at_once
from torch import nn

import fedpoint as fp
from fedpoint.models import rewrites

ROWS = labelled((6, 6, 6))
METHOD = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)
pytestmark = pytest.mark.parametrize("mode", ["stacked", "sequential"])


def with_dropout():
    return seeded(
        lambda: nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.5), nn.Tanh(), nn.Linear(9, 3)).double()
    )


def forget_the_slope_of_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default):
        node.replace_all_uses_with(node.args[0])


def test_a_faulty_rewrite_leaves_steps_eager(mode, monkeypatch):
    trace_at_once(monkeypatch)
    monkeypatch.setattr(rewrites, "match_pooling_layouts", forget_the_slope_of_tanh)
    results = [
        fp.simulate(build(), ROWS, METHOD, rounds=2, mode=mode, device="cpu")
        for build in (network, with_dropout)
    ]
    assert all(result.execution.compilation.startswith("eager; tracing failed") for result in results)
    assert_same_weights(results[0].model, plain_fedavg(network(), ROWS, rounds=2, lr=0.1, steps=2))


def test_a_faulty_direct_call_leaves_steps_eager(mode, monkeypatch):
    trace_at_once(monkeypatch)
    monkeypatch.setattr(rewrites, "_METHODS", {"tanh_backward"})  # Tensors have no such method.
    result = fp.simulate(network(), ROWS, METHOD, rounds=1, mode=mode, device="cpu")
    assert result.execution.compilation.startswith("eager; tracing failed")


@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul, torch.div])
@pytest.mark.parametrize("number", [2, 0.5])
def test_a_number_may_be_the_first_operand(mode, operation, number, monkeypatch):
    def objective(model, batch):
        return operation(number, model(batch[0]).exp()).square().mean()

    trace_at_once(monkeypatch)
    traced, eager = (
        fp.simulate(network(), ROWS, METHOD, rounds=1, mode=mode, objective=objective, device="cpu", **extra)
        for extra in ({}, {"compile": False})
    )
    assert traced.execution.compilation == "traced from round 1"
    assert_same_weights(traced.model, eager.model)


@pytest.mark.parametrize("noisy", [False, True])
def test_random_models_are_traced(mode, noisy, monkeypatch):
    def objective(model, batch):
        return model(batch[0] + torch.randn_like(batch[0]) if noisy else batch[0]).square().mean()

    trace_at_once(monkeypatch)
    result = fp.simulate(with_dropout(), ROWS, METHOD, rounds=1, mode=mode, objective=objective, device="cpu")
    assert result.execution.compilation == "traced from round 1"


def test_two_passes_can_share_their_dropout_masks(mode, monkeypatch):
    def objective(model, batch):
        with torch.random.fork_rng(devices=[]):
            first = model(batch[0])
        return (first - model(batch[0])).square().mean()

    trace_at_once(monkeypatch)
    result = fp.simulate(with_dropout(), ROWS, METHOD, rounds=2, mode=mode, objective=objective, device="cpu")
    assert result.history["train_loss"].tolist()[1:] == [0, 0]


def test_a_trace_in_bf16_is_tried_before_its_use(mode, monkeypatch):
    trace_at_once(monkeypatch)
    monkeypatch.setattr(rewrites, "_METHODS", {"tanh_backward"})
    model = network().float()
    result = fp.simulate(model, ROWS, METHOD, rounds=1, mode=mode, precision="bf16", device="cpu")
    assert result.execution.compilation.startswith("eager; tracing failed")
