import pytest
import torch
from scipy import stats
from small_federations import assert_same_weights, seeded
from torch import nn
from torch.nn import functional

import fedpoint as fp
from fedpoint.engines.simulator import execution
from fedpoint.models import cpu_layers


@pytest.fixture(autouse=True)
def traced_at_once(monkeypatch):
    monkeypatch.setattr(execution, "_SECONDS_BEFORE_TRACING", 0.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


@pytest.mark.parametrize("chance", [0.0, 0.003, 0.5, 0.9, 1.0])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_mask_has_its_chance_and_the_layout_of_its_model(chance, dtype):
    like = torch.empty(333, 301, dtype=dtype).T
    mask = seeded(lambda: cpu_layers.random_mask(like, chance))
    assert (mask.dtype, mask.shape, mask.stride()) == (dtype, like.shape, like.stride())
    assert ((mask == 0) | (mask == 1)).all()
    assert stats.binomtest(int(mask.count_nonzero()), mask.numel(), chance).pvalue > 1e-3


def test_masks_follow_the_seed_and_are_independent_of_each_other():
    first, second = seeded(lambda: [cpu_layers.random_mask(torch.empty(10**5), 0.5) for _ in range(2)])
    assert torch.equal(first, seeded(lambda: cpu_layers.random_mask(first, 0.5)))
    for one, other in ((first, second), (first[1:], first[:-1])):
        assert stats.binomtest(int((one == other).sum()), len(one)).pvalue > 1e-3


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 5000, dtype=torch.float64))

    def forward(self, x):
        """Each of a batch's two calls gives a row of the weight its own mask."""
        return sum((functional.dropout(x, 0.25) * row).sum(1) for row in self.weight)


@pytest.mark.parametrize(
    "options", [{"mode": "stacked"}, {"mode": "sequential"}, {"mode": "sequential", "compile": True}]
)
def test_each_client_and_call_of_a_trace_has_its_own_mask(options, monkeypatch):
    """With rows of ones, a weight ends as the number of its 4 masks that kept it."""
    draws, generator = [], cpu_layers.np.random.SFC64
    monkeypatch.setattr(cpu_layers.np.random, "SFC64", lambda seed: draws.append(seed) or generator(seed))
    clients, method = [(torch.ones(1, 5000), torch.zeros(1))] * 2, fp.FedAvg(lr=1.5, local_steps=2)
    result = fp.simulate(
        Dropped(), clients, method, rounds=1, loss=lambda out, _: -out.mean(), device="cpu", **options
    )
    assert draws and "traced" in result.execution.compilation
    kept = result.model.weight.detach().round().long()
    expected = stats.binom.pmf(range(5), 4, 0.75) * kept.numel()
    assert stats.chisquare(kept.flatten().bincount(), expected).pvalue > 1e-3
    assert abs(stats.pearsonr(*kept.numpy()).statistic) < 0.06


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 3)

    def forward(self, x):
        """Where a row's first entry is negative, it may attend to nothing."""
        mask, values = (x[..., :1] > 0).expand(-1, -1, x.shape[1]), self.project(x)
        return functional.scaled_dot_product_attention(values, values, values, mask).mean(1)


@pytest.mark.parametrize("shift", [0.0, 10.0])
def test_attention_keeps_its_zeros_for_rows_that_are_all_masked(shift, monkeypatch):
    calls, softmax = [], cpu_layers.masked_softmax
    monkeypatch.setattr(
        cpu_layers, "masked_softmax", lambda *arguments: calls.append(1) or softmax(*arguments)
    )
    model = seeded(Attending).double()
    clients = seeded(lambda: [(torch.randn(4, 5, 3) + shift, torch.randint(3, (4,))) for _ in range(3)])
    traced, eager = (
        fp.simulate(
            model, clients, fp.FedAvg(lr=0.01, local_steps=2), rounds=2, device="cpu", compile=compile
        )
        for compile in (None, False)
    )
    assert calls and traced.stopped == "rounds"
    assert_same_weights(traced.model, eager.model)
