"""Recurrent layers step by step, against PyTorch's own."""

from functools import partial

import pytest
import torch
from small_federations import assert_close, assert_same_weights, labelled, plain_fedavg, seeded
from torch import nn

import fedpoint as fp
from fedpoint.models.stackable import SpelledOut

KINDS = {"gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
OPTIONS = [
    {},
    {"bias": False, "batch_first": True},
    {"num_layers": 3, "bidirectional": True},
    {"num_layers": 2, "dropout": 0.5},
]
WHOLE = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_stacked_layers_give_what_pytorchs_own_give(kind, options):
    layer = seeded(lambda: KINDS[kind](4, 3, **options)).double()
    x = seeded(lambda: torch.randn(2, 5, 5, 4)).double()
    start = seeded(lambda: torch.randn(layer.num_layers * (1 + layer.bidirectional), 5, 3)).double()
    with SpelledOut():
        found = seeded(lambda: torch.vmap(layer, (0, None), randomness="same")(x, start))
    for part, expected in zip(found, seeded(lambda: layer(x[1], start)), strict=True):
        assert_close(part[1].detach(), expected.detach())


class Reader(nn.Module):
    def __init__(self, packs=False):
        super().__init__()
        self.packs, self.layer, self.head = packs, nn.GRU(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        if self.packs:
            x = nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), batch_first=True)
        return self.head(self.layer(x)[1][0])


@pytest.mark.parametrize(
    ("clients", "packs", "mode"), [(8, False, "stacked"), (2, False, "sequential"), (8, True, "sequential")]
)
def test_a_gru_is_stacked_where_that_pays_and_trains_as_in_a_plain_loop(clients, packs, mode):
    model, data = seeded(lambda: Reader(packs)).double(), labelled([5, 3] * (clients // 2), (3, 4))
    result = fp.simulate(model, data, WHOLE, rounds=2, test=data[0], trials=2)
    assert result.execution.mode == mode
    assert_same_weights(result.model, plain_fedavg(model, data, rounds=2, lr=0.1, steps=2))


def test_stacked_curvature_agrees_with_sequential():
    model, data = seeded(Reader).double(), labelled([5, 3], (3, 4))
    method = fp.SAVIC(scaling="oasis", local_steps=2)
    assert_same_weights(
        *(fp.simulate(model, data, method, rounds=2, mode=mode).model for mode in ("stacked", "sequential"))
    )
