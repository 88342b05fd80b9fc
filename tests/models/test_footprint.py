"""Updates that hold only the touched rows of a table give what whole ones give."""

import copy
from dataclasses import dataclass

import pytest
import torch
from small_federations import assert_same_weights, plain_fedavg, seeded
from torch import nn

import fedpoint as fp
from fedpoint.engines.simulator.network_worker import NetworkWorker
from fedpoint.models.footprint import Support

ROWS, WIDTH = 2**16, 6
CLIENTS = seeded(lambda: [(torch.randint(40, (n, 5)), torch.randint(3, (n,))) for n in (9, 6, 4)])
CLIENTS[1][0][:, 0] = ROWS - 1
STEPS = {"lr": 0.5, "local_steps": 3, "batch_size": 4}


class Words(nn.Module):
    """Parameters lie before, between and after its two tables. `aside` runs for client 1 alone."""

    def __init__(self, aside=None, **options):
        super().__init__()
        self.scale, self.aside = nn.Parameter(torch.ones(WIDTH)), aside
        self.words, self.norm = nn.Embedding(ROWS, WIDTH, **options), nn.BatchNorm1d(WIDTH)
        self.bags, self.head = nn.EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        words = self.aside(self, x) if self.aside and self.training and x[0, 0] == ROWS - 1 else None
        words = self.words(x) if words is None else words
        return self.head(self.norm(words.mean(1) * self.scale) + self.bags(x))


class Refilling(Words):
    """It looks up a tensor of its own, as for negative samples."""

    def __init__(self):
        super().__init__()
        self.register_buffer("negatives", torch.zeros(4, 5, dtype=torch.int64))

    def forward(self, x):
        return super().forward(self.negatives.copy_(x * 7 % ROWS))


class Shrinking(Words):
    def forward(self, x):
        self.words.weight[3].data.mul_(0.9)
        return super().forward(x)


def writes_through_data(model, x):
    model.words.weight.data.mul_(0.9)


def writes_through_numpy(model, x):
    model.words.weight.detach().numpy()[500] += 1


def writes_to_a_row_of_the_next_client(model, x):
    model.words.weight.data[CLIENTS[2][0][0, 0]] += 1
    return model.words(torch.full_like(x, ROWS - 1))


def copies_itself(model, x):
    return model.words(x) + copy.deepcopy(model.words).weight.data[0]


def writes_without_a_gradient(model, x):
    with torch.no_grad():
        model.words.weight[100] += 1


def computes_its_table(model, x):
    return torch.func.functional_call(model.words, {"weight": model.words.weight.tanh()}, x)


def multiplies_with_its_table(model, x):
    return model.words(x) + model.words.weight.mean(0)


def skips_a_table(model, x):
    return x[..., None].double().cos().expand(-1, -1, WIDTH)


def overflows(model, x):
    return model.words(x) * torch.inf


@dataclass(frozen=True, kw_only=True)
class Shifted(fp.FedAvg):
    def reply(self, *arguments):
        reply = super().reply(*arguments)
        return reply | {"update": reply["update"].roll(1) / 2}


@dataclass(frozen=True, kw_only=True)
class Wrapping(fp.methods.Method):
    inner: fp.methods.Method

    def reply(self, *arguments):
        return {"update": self.inner.reply(*arguments)["update"] + 1}

    def update(self, *arguments):
        return self.inner.update(*arguments)


def both_ways(monkeypatch, model, method, **options):
    """Check the result against that of whole updates, and count the shortened ones."""
    calls, add = [], Support.add
    monkeypatch.setattr(Support, "add", lambda *arguments: calls.append(add(*arguments)))
    short = fp.simulate(model, CLIENTS, method, rounds=2, device="cpu", **options)
    monkeypatch.setattr(NetworkWorker, "follow_tables", lambda self: None)
    whole = fp.simulate(model, CLIENTS, method, rounds=2, device="cpu", **options)
    for one, other in zip(short.models, whole.models, strict=True):
        assert_same_weights(one, other)
    columns = ["bytes_up", "bytes_down", "dropped"]
    assert short.history[columns].equals(whole.history[columns])
    return len(calls)


def test_two_tables_train_as_in_a_plain_loop():
    model = seeded(lambda: Words(padding_idx=3)).double()
    result = fp.simulate(model, CLIENTS, fp.FedAvg(lr=0.1, local_steps=2), rounds=2, device="cpu")
    assert result.execution.chunk == 1
    assert_same_weights(result.model, plain_fedavg(model, CLIENTS, rounds=2, lr=0.1, steps=2))


@pytest.mark.parametrize(
    ("method", "options", "shortened"),
    [
        (fp.FedAvg(**STEPS), {}, 6),
        (fp.FedAdam(lr=0.5, local_epochs=2, batch_size=4), {"trials": 2, "participation": fp.Cohort(2)}, 8),
        (fp.FedAvg(**STEPS), {"sweep": {"lr": [0.1, 0.2]}}, 12),
        (fp.FedAvg(**STEPS), {"chunk": 2}, 2),
        (fp.FedAvg(weight_decay=0.1, **STEPS), {}, 0),
        (fp.FedAvg(aggregate=fp.ClippedMean(0.1), **STEPS), {}, 0),
        (fp.FedAvg(**STEPS), {"noise": fp.Gaussian(0.1)}, 0),
        (fp.FedAvg(**STEPS), {"participation": fp.Buffered(2, 1.0)}, 4),
        (fp.Scaffold(**STEPS), {}, 0),
        (fp.FedVARP(**STEPS), {}, 0),
        (Shifted(**STEPS), {}, 0),
        (Wrapping(inner=fp.FedAvg(**STEPS)), {}, 0),
    ],
)
def test_only_plain_steps_that_are_simply_summed_are_shortened(method, options, shortened, monkeypatch):
    assert both_ways(monkeypatch, seeded(Words).double(), method, **options) == shortened


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(
    ("model", "shortened"),
    [
        (lambda: Words(max_norm=1.0), 0),
        (lambda: Words(writes_through_data), 3),
        (lambda: Words(writes_through_numpy), 3),
        (lambda: Words(writes_to_a_row_of_the_next_client), 3),
        (lambda: Words(copies_itself), 6),
        (Refilling, 6),
        (Shrinking, 0),
        (lambda: Words(writes_without_a_gradient), 1),
        (lambda: Words(computes_its_table), 1),
        (lambda: Words(multiplies_with_its_table), 1),
        (lambda: Words(skips_a_table), 6),
        (lambda: Words(overflows), 4),
    ],
)
def test_whatever_one_client_does_to_a_table_stays_its_own(model, shortened, monkeypatch):
    assert both_ways(monkeypatch, seeded(model).double(), fp.FedAvg(**STEPS)) == shortened


def test_many_lookups_are_reduced_to_distinct_rows(monkeypatch):
    monkeypatch.setattr("fedpoint.models.footprint._NOT_WORTH_SORTING", 0)
    assert both_ways(monkeypatch, seeded(Words).double(), fp.FedAvg(**STEPS)) == 6
