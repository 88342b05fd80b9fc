"""One lane's step on a CPU against autograd, with large embedding tables in particular."""

import copy
from types import MethodType

import pytest
import torch
from small_federations import assert_close, assert_same_weights, plain_fedavg, seeded
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import fedpoint as fp
from fedpoint.data import trees
from fedpoint.models.objective import Objective
from fedpoint.models.plain_step import PlainSteps
from fedpoint.models.survey import survey

ROWS, WIDTH = 2**13, 8
CLIENTS = seeded(lambda: [(torch.randint(7, (n, 5)), torch.randint(3, (n,))) for n in (6, 4)])


class Pooled(nn.Module):
    def __init__(self, table, tied=False):
        super().__init__()
        self.table, self.head, self.unused = table, nn.Linear(WIDTH, ROWS), nn.Parameter(torch.ones(2))
        if tied:
            self.head.weight = table.weight

    def forward(self, x):
        return self.head(self.table(x).view(len(x), -1, WIDTH).mean(1))


def hooked():
    table = nn.Embedding(ROWS, WIDTH).double()
    table.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return table


class SparseGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.clone())
    backward = staticmethod(lambda context, slopes: slopes.to_sparse())


def with_a_sparse_gradient(layer, x):
    return functional.linear(x, SparseGradient.apply(layer.weight), layer.bias)


MODELS = {
    "plain": (lambda: Pooled(nn.Embedding(ROWS, WIDTH)), True),
    "padded": (lambda: Pooled(nn.Embedding(ROWS, WIDTH, padding_idx=2)), True),
    "tied": (lambda: Pooled(nn.Embedding(ROWS, WIDTH), tied=True), False),
    "bag": (lambda: Pooled(nn.EmbeddingBag(ROWS, WIDTH, padding_idx=2)), True),
    "bag of maxima": (lambda: Pooled(nn.EmbeddingBag(ROWS, WIDTH, mode="max")), False),
    "by frequency": (lambda: Pooled(nn.Embedding(ROWS, WIDTH, scale_grad_by_freq=True)), False),
    "normalized": (lambda: Pooled(parametrizations.weight_norm(nn.Embedding(ROWS, WIDTH))), False),
    "hooked": (lambda: Pooled(hooked()), False),
    "small": (lambda: Pooled(nn.Embedding(7, WIDTH)), False),
}


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_deposits_the_scaled_gradient(name, add):
    (build, sparse), (x, y) = MODELS[name], CLIENTS[0]
    model = seeded(build).double()
    objective = Objective(model, None, None, trees.PAIR, torch.device("cpu"), False)
    assert bool(survey(objective, iter([[x, y]]), True).table_bytes) == sparse
    parameters = [parameter.detach().clone() for parameter in model.parameters()]
    targets = copy.deepcopy(parameters)
    (loss,) = PlainSteps(objective)([(targets, (torch.tensor(-0.5), parameters, [], [x, y]))], add, None)

    expected = functional.cross_entropy(model(x), y)
    expected.backward()
    assert_close(loss, expected.detach())
    for target, parameter in zip(targets, model.parameters(), strict=True):
        assert_close(target, parameter.detach() * add - (0 if parameter.grad is None else parameter.grad / 2))


def test_a_gradient_of_single_sparse_entries_reaches_its_own_parameter():
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(3, 3))).double()
    clients = [(x.double(), y) for x, y in CLIENTS]
    expected = plain_fedavg(copy.deepcopy(model), clients, rounds=2, lr=0.1, steps=2)
    model[1].forward = MethodType(with_a_sparse_gradient, model[1])
    result = fp.simulate(model, clients, fp.FedAvg(lr=0.1, local_steps=2), rounds=2)
    assert_same_weights(result.model, expected)


@pytest.mark.parametrize("mode", ["sequential", "stacked"])
def test_a_large_table_trains_as_in_a_plain_loop(mode):
    model = seeded(MODELS["padded"][0]).double()
    result = fp.simulate(model, CLIENTS, fp.FedAvg(lr=0.1, local_steps=2), rounds=2, mode=mode)
    assert_same_weights(result.model, plain_fedavg(model, CLIENTS, rounds=2, lr=0.1, steps=2))
