"""Layers that are spelled out for vmap stack, and train as PyTorch's own do."""

from functools import partial

import pytest
import torch
from small_federations import assert_same_weights, labelled, plain_fedavg, seeded, trace_at_once
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.parametrizations import weight_norm

import fedpoint as fp
from fedpoint.models import derivatives

SIZES, MANY = (6, 6, 4), 2**13
SEQUENCES = labelled(SIZES, (2, 4))
TOKENS = seeded(lambda: [(torch.randint(7, (n, 2)), torch.randint(3, (n,))) for n in SIZES])
WHOLE = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)


class Around(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x), width=8):
        super().__init__()
        self.layer, self.call, self.head = layer, call, nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.call(self.layer, x).flatten(1))


def through_a_cell(cell, x):
    state = cell(x[:, 1], cell(x[:, 0]))
    return state[0] + state[1] if isinstance(state, tuple) else state


def cell(kind, **options):
    return lambda: Around(kind(4, 8, **options), through_a_cell), SEQUENCES


def table(rows, **options):
    return lambda: Around(nn.Embedding(rows, 4, **options)), TOKENS


def bag(rows, mode):
    return lambda: Around(nn.EmbeddingBag(rows, 8, mode=mode)), TOKENS


def looked_up(call):
    return lambda: Around(nn.ParameterList([torch.randn(MANY, 4)]), lambda own, x: call(x, own[0])), TOKENS


MODELS = {
    "gru cell": cell(nn.GRUCell),
    "lstm cell": cell(nn.LSTMCell),
    "lstm cell without biases": cell(nn.LSTMCell, bias=False),
    "tanh cell": cell(nn.RNNCell, bias=False),
    "relu cell": cell(nn.RNNCell, nonlinearity="relu"),
    "bilinear": (lambda: Around(nn.Bilinear(4, 3, 4), lambda layer, x: layer(x, x[..., 1:])), SEQUENCES),
    "weight norm": (lambda: Around(weight_norm(nn.Linear(4, 4))), SEQUENCES),
    "weight norm on a later axis": (lambda: Around(weight_norm(nn.Conv1d(2, 4, 3), dim=2)), SEQUENCES),
    "weight norm of all entries": (lambda: Around(weight_norm(nn.Linear(4, 4), dim=None)), SEQUENCES),
    "small table": table(7, padding_idx=-2),
    "large table": table(MANY),
    "large padded table": table(MANY, padding_idx=3),
    "large table scaled by frequency": table(MANY, scale_grad_by_freq=True),
    "small bag": bag(7, "sum"),
    "large bag": bag(MANY, "mean"),
    "a sparse lookup": looked_up(partial(functional.embedding, sparse=True)),
    "two lookups": looked_up(lambda x, own: functional.embedding(x, own) * functional.embedding(x + 1, own)),
    "a lookup and a mean": looked_up(lambda x, own: functional.embedding(x, own) + own.mean(0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_stacks_and_trains_as_in_a_plain_loop(name, monkeypatch):
    build, clients = MODELS[name]
    model = seeded(build).double()
    expected = plain_fedavg(seeded(build).double(), clients, rounds=2, lr=0.1, steps=2)
    trace_at_once(monkeypatch)
    for mode, compile in (("stacked", False), ("stacked", None), ("sequential", None)):
        result = fp.simulate(model, clients, WHOLE, rounds=2, mode=mode, compile=compile, device="cpu")
        assert result.execution.compilation == ("eager" if compile is False else "traced from round 1")
        assert_same_weights(result.model, expected)


@pytest.mark.parametrize("name", ["weight norm", "small bag", "large bag"])
def test_a_hessian_product_is_the_slope_of_the_gradient(name):
    build, ((x, y), *_) = MODELS[name]
    model = seeded(build).double()
    parameters = list(model.parameters())
    directions = seeded(lambda: [torch.randn_like(parameter) for parameter in parameters])

    def loss():
        return functional.cross_entropy(model(x.double() if x.is_floating_point() else x), y)

    def gradient_after(step):
        torch._foreach_add_([parameter.data for parameter in parameters], directions, alpha=step)
        return parameters_to_vector(torch.autograd.grad(loss(), parameters))

    with derivatives.twice_differentiable(False):
        product = parameters_to_vector(derivatives.hessian_products(loss(), parameters, directions))
    torch.testing.assert_close(product, (gradient_after(1e-6) - gradient_after(-2e-6)) / 2e-6)


def test_a_traced_lookup_also_gives_whole_gradients(monkeypatch):
    trace_at_once(monkeypatch)
    model, method = seeded(MODELS["large padded table"][0]).double(), fp.SAVIC(local_steps=3, batch_size=4)
    traced, eager = (
        fp.simulate(model, TOKENS, method, rounds=2, compile=one, device="cpu") for one in (None, False)
    )
    assert_same_weights(traced.model, eager.model)


@pytest.mark.parametrize("compile", [False, None])
@pytest.mark.parametrize(("rows", "wrong"), [(7, 7), (7, -1), (MANY, MANY), (MANY, -1)])
def test_a_wrong_id_does_not_reach_another_clients_table(rows, wrong, compile, monkeypatch):
    trace_at_once(monkeypatch)
    clients = [(x.clone(), y) for x, y in TOKENS]
    clients[1][0][0, 0] = wrong
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fp.simulate(table(rows)[0](), clients, WHOLE, rounds=1, mode="stacked", compile=compile, device="cpu")
