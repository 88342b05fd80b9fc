"""Common models keep the fast paths, and unusual ones give them up rather than train wrongly."""

import copy
import itertools
import random
from typing import cast

import numpy as np
import pytest
import torch
from small_federations import (
    assert_close,
    assert_same_weights,
    labelled,
    network,
    plain_fedavg,
    seeded,
    trace_at_once,
    vector,
)
from torch import nn
from torch.nn import functional

import fedpoint as fp
from fedpoint.models import derivatives

ROWS, IMAGES = labelled([6, 6, 4]), labelled([6, 6, 4], (3, 16, 16))
TOKENS = seeded(lambda: [(torch.randint(7, (n, 5)), torch.randint(3, (n,))) for n in (6, 6, 4)])
WHOLE = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)


class Custom(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.body = wiring, network()

    def forward(self, x):
        return self.wiring(self, x)


def survey_of(model, clients=ROWS, **options):
    return fp.Simulation(model, clients, WHOLE, rounds=1, **options)._assembly.survey


def assert_trains_plainly(build, clients=ROWS, **options):
    result = fp.simulate(seeded(build), clients, WHOLE, rounds=2, **options)
    assert_same_weights(
        result.model, plain_fedavg(seeded(build), clients, rounds=2, lr=0.1, steps=2, **options)
    )
    return result


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Embedding(7, 4), layer, nn.Flatten(), nn.Linear(20, 3))


def normalized(norm):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2), norm, nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(196, 3)
    )


COMMON = {
    "dropout": (lambda: nn.Sequential(nn.Dropout(), network()), ROWS, True),
    "a forward of its own": (lambda: Custom(lambda m, x: m.body(x).relu()), ROWS, True),
    "functional dropout": (lambda: Custom(lambda m, x: m.body(functional.dropout(x))), ROWS, False),
    "group norm": (lambda: normalized(nn.GroupNorm(2, 4)), IMAGES, True),
    "batch norm": (lambda: normalized(nn.BatchNorm2d(4)), IMAGES, False),
    "attention": (attention, TOKENS, False),
}


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", COMMON)
def test_common_models_can_be_traced_and_stacked(name, precision):
    build, clients, paddable = COMMON[name]
    found = survey_of(seeded(build).float(), clients, precision=precision)
    assert found.traceable and not found.python_state
    if precision is None:
        assert found.obstacle is None and found.paddable == paddable


@pytest.mark.parametrize("index", [0, -2])
def test_a_padding_row_stays_fixed_in_stacked_lanes(index, monkeypatch):
    def build():
        model = Custom(lambda m, x: m.body(functional.embedding(x, m.table, index).sum(1)))
        model.table = nn.Parameter(torch.randn(7, 4).double())
        return model

    trace_at_once(monkeypatch)
    result = assert_trains_plainly(build, TOKENS)
    assert result.execution.mode == "stacked" and "traced" in result.execution.compilation
    assert torch.equal(result.model.table[index], seeded(build).table[index])


def test_a_gradient_that_stacking_gets_wrong_is_noticed(monkeypatch):
    def build():
        table = nn.Embedding(7, 4, padding_idx=int(TOKENS[0][0][0, 0]))
        return nn.Sequential(table, nn.Flatten(), nn.Dropout(), nn.Linear(20, 3)).double()

    monkeypatch.setattr(derivatives, "SpelledOut", torch.enable_grad)
    assert "changes" in survey_of(seeded(build), TOKENS).obstacle


def clipped(model, x):
    output = model.body(x)
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return output


def renormalized(model, x):
    layer = model.body[0]
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.25)
    return model.body(x)


def taught():
    def wiring(model, x):
        for slow, fast in zip(model.teacher.parameters(), model.body.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        return model.body(x) + model.teacher(x)

    model = Custom(wiring)
    model.teacher = copy.deepcopy(model.body).requires_grad_(False)
    return model


def cached():
    def wiring(model, x):
        if model.ramp is None:
            model.register_buffer("ramp", torch.arange(4.0), persistent=False)
        return model.body(x + model.ramp)

    model = Custom(wiring)
    model.register_buffer("ramp", None, persistent=False)
    return model


def with_a_sparse_buffer():
    model = Custom(lambda m, x: m.body(torch.sparse.mm(m.links, x.T).T))
    model.register_buffer("links", torch.ones(4, 4).double().tril().to_sparse(), persistent=False)
    return model


@pytest.mark.parametrize(
    "build", [lambda: Custom(clipped), lambda: Custom(renormalized), taught, cached, with_a_sparse_buffer]
)
def test_unusual_models_train_as_in_a_plain_loop(build, monkeypatch):
    trace_at_once(monkeypatch)
    assert_trains_plainly(build)


def test_an_objective_may_use_the_transforms_of_torch_func():
    def objective(model, batch):
        return torch.func.grad(lambda x: model(x).sum())(batch[0]).square().mean()

    assert_trains_plainly(network, objective=objective)


def test_a_loss_without_a_gradient_serves_a_zeroth_order_method():
    method = fp.FedAvg(local_steps=1, gradient=fp.ZerothOrder())
    models = [
        fp.simulate(network(), ROWS, method, rounds=1, loss=loss).model
        for loss in (functional.cross_entropy, lambda output, y: functional.cross_entropy(output.detach(), y))
    ]
    assert_same_weights(*models, 1e-8)


SOURCES = {
    "numpy": lambda: np.random.default_rng(0).random,
    "legacy numpy": lambda: np.random.RandomState(0).rand,
    "python": lambda: random.Random(0).random,
    "torch": lambda: lambda own=torch.Generator(): torch.rand((), generator=own),  # noqa: B008
    "an iterator": lambda: itertools.count().__next__,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_generator_of_the_users_own_is_not_frozen_into_a_trace(name):
    draw = SOURCES[name]()
    found = survey_of(network(), loss=lambda output, y: functional.cross_entropy(output * draw(), y))
    assert found.python_state and not found.traceable


def test_a_loss_module_can_be_retuned_between_rounds(monkeypatch):
    class Scaled(nn.Module):
        factor = 1.0

        def forward(self, output, y):
            return self.factor * functional.cross_entropy(output, y)

    trace_at_once(monkeypatch)
    simulation = fp.Simulation(network(), ROWS, WHOLE, rounds=3, loss=(loss := Scaled()))
    for _ in simulation:
        loss.factor = 0.0
    expected = plain_fedavg(network(), ROWS, rounds=1, lr=0.1, steps=2)
    assert_close(vector(simulation.result().model), vector(expected))


def test_the_length_of_the_backward_pass_grows_with_the_depth():
    shallow, deep = (
        survey_of(nn.Sequential(nn.Linear(4, 3), *(nn.Tanh() for _ in range(depth)))) for depth in (1, 11)
    )
    assert deep.operations - shallow.operations == 10


LAZY_LOSS = """
lazy import torch.nn.functional as F
lazy import not_installed

def loss(output, target):
    return F.cross_entropy(output, target) if len(output) else not_installed.loss()
"""


def test_the_first_use_of_a_lazy_import_is_no_change_of_state():
    exec(LAZY_LOSS, script := {"__name__": "script"})
    first, second = (survey_of(network(), loss=script["loss"]) for _ in range(2))
    assert first == second and first.obstacle is None


def test_code_may_refer_to_a_type_variable():
    def loss[Value: torch.Tensor](output: Value, target):
        return cast(Value, functional.cross_entropy(output, target))

    assert_trains_plainly(network, loss=loss)


def test_a_model_may_read_its_own_table_of_parameters():
    def wiring(model, x):
        return model.body(x) + model.body[-1]._parameters["bias"]

    assert survey_of(Custom(wiring)).obstacle is None
    assert_trains_plainly(lambda: Custom(wiring))


def test_a_hook_that_the_first_batch_leaves_idle_still_acts(monkeypatch):
    def wiring(model, x):
        output = model.body(x)
        if output.requires_grad:
            output.register_hook(lambda slopes: slopes.clamp(-1, 1))
        return output

    trace_at_once(monkeypatch)
    clients = [(x, x[:, :3] * scale) for (x, _), scale in zip(ROWS, (0.01, 30, 30), strict=True)]
    result = assert_trains_plainly(lambda: Custom(wiring), clients, loss=functional.mse_loss)
    assert "hooks" in result.execution.reason


def from_a_generator():
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("draw", [from_a_generator, lambda: seeded(lambda: torch.randn(4, 4))])
def test_a_seeded_draw_stays_the_same_beside_other_noise(draw, monkeypatch):
    def wiring(model, x):
        return model.body((x + 0 * torch.randn_like(x)) @ draw().to(x))

    trace_at_once(monkeypatch)
    assert "seeds its own" in assert_trains_plainly(lambda: Custom(wiring)).execution.reason
