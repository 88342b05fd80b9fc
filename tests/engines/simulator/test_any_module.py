"""Models as people write them, against a plain PyTorch loop."""

import copy
import warnings
from functools import partial

import pytest
import torch
from small_federations import assert_same_weights, labelled, plain_fedavg, seeded, trace_at_once
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fedpoint as fp

SIZES = (6, 6, 4, 3)


class Wired(nn.Module):
    """Named parts, and a function `(self, x)` that connects them."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def around(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def two_layers(wiring):
    return lambda: Wired(wiring, a=nn.Linear(4, 6), b=nn.Linear(6, 3))


def tied():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 3))
    model[3].weight = model[1].weight
    return model


def factored(wiring):
    """Weights large enough for their gradients to be multiplied straight into place."""
    return lambda: Wired(
        lambda m, x: m.head((m.stem(x) @ wiring(m)).tanh()),
        stem=nn.Linear(4, 64),
        head=nn.Linear(64, 3),
        u=nn.Parameter(torch.randn(128, 64) / 8),
        v=nn.Parameter(torch.randn(64, 64) / 8),
    )


def hooked():
    model = around()
    model[0].register_forward_hook(lambda part, inputs, output: 2 * output)
    model[2].register_forward_pre_hook(lambda part, inputs: inputs[0] + 1)
    return model


def backward_hooked():
    model = around()
    model[2].register_full_backward_hook(lambda part, inputs, outputs: (-inputs[0],))
    return model


def masked_gradient():
    model = around().double()
    model[0].weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1, 0]))
    return model


def pruned():
    model = around().double()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def held_in_eval_mode():
    model = around(nn.BatchNorm1d(6), nn.Dropout(0.5))
    model[1].eval(), model[2].eval()
    return model


def quietly(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def constrained(m, x):
    m.a.weight.data.clamp_(-0.2, 0.2)
    return m.b(m.a(x).tanh())


class Centring(nn.Module):
    """Replaces its buffer rather than writing into it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        return x - self.centre


def tokens():
    return seeded(lambda: [(torch.randint(7, (n, 5)), torch.randint(3, (n,))) for n in SIZES])


def embedded(**options):
    return lambda: nn.Sequential(nn.Embedding(7, 4, **options), nn.Flatten(), nn.Linear(20, 3))


def recurrent(kind):
    return lambda: Wired(
        lambda m, x: m.head(m.cell(x)[0][:, -1]), cell=kind(4, 5, batch_first=True), head=nn.Linear(5, 3)
    )


def convolution(wiring, *middle):
    return lambda: Wired(
        wiring, body=nn.Sequential(nn.Conv2d(2, 4, 3), *copy.deepcopy(middle)), head=nn.Linear(36, 3)
    )


def viewed(m, x):
    return m.head(m.body(x).view(len(x), -1))


def written_through_a_view(m, x):
    features = m.body(x)
    features.view(len(x), -1)[:, :9] *= 2
    return m.head(features.flatten(1))


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(20, 3))


rows, sequences, images = (partial(labelled, SIZES, shape) for shape in ((4,), (5, 4), (2, 5, 5)))


def narrow(wiring):
    """With fewer outputs than rows, which a trace lays out by columns."""
    return lambda: Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 3))


def written_through_flatten(m, x):
    features = m.body(x)
    features.flatten(1)[:, ::2] = 0
    return m.head(features.flatten(1))


def zeroed_through_a_reshape(m, x):
    hidden = m.a(x)
    hidden.reshape(-1)[::2] = 0
    return m.b(hidden)


def shifted_in_place(m, x):
    hidden = m.a(x)
    hidden.contiguous().add_(1)
    return m.b(hidden)


def added_to_in_place(m, x):
    hidden = m.a(x)
    hidden += m.up(m.down(hidden))
    return m.b(hidden)


def with_a_frozen_projection():
    model = narrow(added_to_in_place)()
    model.down, model.up = nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 4)
    return model


def in_frequencies():
    return Wired(
        lambda m, x: functional.linear(torch.fft.fft(m.a(x)), torch.view_as_complex(m.pairs)).abs(),
        a=nn.Linear(4, 4),
        pairs=nn.Parameter(torch.randn(3, 4, 2)),
    )


MODELS = {
    "complex weights": (in_frequencies, rows),
    "a frozen projection of what is then added to": (with_a_frozen_projection, rows),
    "an alias reshaped in place": (
        two_layers(lambda m, x: m.b((h := m.a(x)) * h.detach().unsqueeze_(0).sigmoid()[0])),
        rows,
    ),
    "a transpose reshaped in place": (
        two_layers(lambda m, x: m.b((h := m.a(x)) * h.detach().T.T.unsqueeze_(0).sigmoid()[0])),
        rows,
    ),
    "tied weights": (tied, rows),
    "a product of weights": (factored(lambda m: m.u[:64] @ m.v), rows),
    "a product with a chunk of a weight": (factored(lambda m: m.u.chunk(2)[0] @ m.v), rows),
    "in place on the input": (lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), around()), rows),
    "an unused layer": (lambda: Wired(lambda m, x: m.a(x), a=nn.Linear(4, 3), b=nn.Linear(2, 2)), rows),
    "weight norm": (lambda: around(parametrizations.weight_norm(nn.Linear(6, 6))), rows),
    "spectral norm": (lambda: around(parametrizations.spectral_norm(nn.Linear(6, 6))), rows),
    "weight norm by hook": (lambda: around(quietly(nn.utils.weight_norm, nn.Linear(6, 6))), rows),
    "spectral norm by hook": (lambda: around(nn.utils.spectral_norm(nn.Linear(6, 6))), rows),
    "orthogonal": (lambda: around(parametrizations.orthogonal(nn.Linear(6, 6))), rows),
    "pruned": (pruned, rows),
    "batch norm": (lambda: around(nn.BatchNorm1d(6)), rows),
    "cumulative batch norm": (lambda: around(nn.BatchNorm1d(6, momentum=None)), rows),
    "untracked batch norm": (lambda: around(nn.BatchNorm1d(6, track_running_stats=False)), rows),
    "parts held in eval mode": (held_in_eval_mode, rows),
    "a replaced buffer": (lambda: around(Centring()), rows),
    "forward hooks": (hooked, rows),
    "a backward hook": (backward_hooked, rows),
    "a hook on a weight's gradient": (masked_gradient, rows),
    "an autograd function": (two_layers(lambda m, x: m.b(Reversal.apply(m.a(x)))), rows),
    "a detached path": (two_layers(lambda m, x: m.b(m.a(x) + (m.a(x).sign() - m.a(x)).detach())), rows),
    "weights clamped in forward": (two_layers(constrained), rows),
    "checkpointing": (two_layers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)), rows),
    "reentrant checkpointing": (two_layers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), rows),
    "mixed rows": (two_layers(lambda m, x: m.b(m.a(x - x.mean(0)).tanh())), rows),
    "rows mixed with earlier ones": (two_layers(lambda m, x: m.b(m.a(x).cumsum(0).tanh())), rows),
    "a branch on the data": (two_layers(lambda m, x: m.b(m.a(x) if x.sum() > 0 else m.a(x).tanh())), rows),
    "a branch on the batch size": (two_layers(lambda m, x: m.b(m.a(x) * (2 if len(x) > 4 else 1))), rows),
    "a forward derivative": (
        narrow(lambda m, x: sum(torch.func.jvp(lambda h: m.b(h.tanh()), (m.a(x),), (m.a(x).cos(),)))),
        rows,
    ),
    "a write through a reshape": (narrow(zeroed_through_a_reshape), rows),
    "a write to what is already contiguous": (narrow(shifted_in_place), rows),
    "a write to a transposed copy": (
        narrow(lambda m, x: m.b((h := m.a(x)) + h.T.contiguous().mul_(2).T)),
        rows,
    ),
    "a weight added to the input": (narrow(lambda m, x: m.b(x.add_(m.a.bias))), rows),
    "strides": (narrow(lambda m, x: m.b((h := m.a(x)).as_strided(h.shape, (h.shape[1], 1)))), rows),
    "a write through flattened images": (convolution(written_through_flatten), images),
    "padding index": (embedded(padding_idx=0), tokens),
    "renormalized embedding": (embedded(max_norm=1.0), tokens),
    "sparse embedding": (embedded(sparse=True), tokens),
    "embedding scaled by frequency": (embedded(scale_grad_by_freq=True), tokens),
    "embedding bag": (lambda: nn.EmbeddingBag(7, 3), tokens),
    "gru": (recurrent(nn.GRU), sequences),
    "lstm": (recurrent(nn.LSTM), sequences),
    "attention": (transformer, sequences),
    "a view of a convolution": (convolution(viewed, nn.ReLU(inplace=True)), images),
    "a write through such a view": (convolution(written_through_a_view), images),
    "image batch norm": (convolution(viewed, nn.BatchNorm2d(4)), images),
    "group norm": (convolution(viewed, nn.GroupNorm(2, 4)), images),
    "instance norm": (
        convolution(viewed, nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
        images,
    ),
}


def assert_trains_as_a_plain_loop(build, clients, monkeypatch, **options):
    """In the automatic mode and one client at a time, each eager and traced."""

    def make():
        return seeded(build).double()

    expected = plain_fedavg(make(), clients, rounds=2, lr=0.1, steps=2, **options)
    trace_at_once(monkeypatch)
    for mode in (None, "sequential"):
        for compile in (False, None):
            method = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)
            result = fp.simulate(make(), clients, method, rounds=2, mode=mode, compile=compile, **options)
            try:
                assert_same_weights(result.model, expected)
                assert "tracing failed" not in result.execution.compilation
            except AssertionError as error:
                raise AssertionError(f"{result.execution}\n{error}") from None


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_a_plain_loop(name, monkeypatch):
    build, clients = MODELS[name]
    assert_trains_as_a_plain_loop(build, clients(), monkeypatch)


LOSSES = {
    "class weights": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double()),
    "label smoothing": nn.CrossEntropyLoss(label_smoothing=0.2),
    "an ignored class": nn.CrossEntropyLoss(ignore_index=2),
    "a sum": nn.CrossEntropyLoss(reduction="sum"),
    "the worst row": lambda output, y: functional.cross_entropy(output, y, reduction="none").max(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_is_no_plain_mean_sees_only_real_rows(name, monkeypatch):
    assert_trains_as_a_plain_loop(around, rows(), monkeypatch, loss=LOSSES[name])


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 3.0]))]
)
def test_entrywise_losses_are_exact_on_clients_of_unequal_size(loss, monkeypatch):
    clients = [(x, functional.one_hot(y, 3).double()) for x, y in rows()]
    assert_trains_as_a_plain_loop(around, clients, monkeypatch, loss=loss)


def test_outputs_may_be_a_dict(monkeypatch):
    def loss(output, y):
        return functional.cross_entropy(output["scores"], y) + output["hidden"].square().mean()

    build = two_layers(lambda m, x: {"scores": m.b(m.a(x)), "hidden": m.a(x)})
    assert_trains_as_a_plain_loop(build, rows(), monkeypatch, loss=loss)


def test_an_objective_may_penalize_the_gradient_in_the_input(monkeypatch):
    def objective(model, batch):
        x = batch[0].clone().requires_grad_()
        loss = functional.cross_entropy(model(x), batch[1])
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    assert_trains_as_a_plain_loop(around, rows(), monkeypatch, objective=objective)


def test_a_weight_that_is_also_kept_in_a_list_trains_or_is_refused(monkeypatch):
    def build():
        model = two_layers(lambda m, x: m.b(x @ m.listed[0].T))().double()
        model.listed = [model.a.weight]
        return model

    try:
        assert_trains_as_a_plain_loop(build, rows(), monkeypatch)
    except fp.InputError as error:
        assert "a.weight" in str(error)


def test_a_loss_that_reaches_for_the_callers_model_is_refused():
    model = seeded(around).double()

    def loss(output, y):
        return functional.cross_entropy(output, y) + sum(p.square().sum() for p in model.parameters())

    with pytest.raises(fp.InputError, match="objective"):
        fp.Simulation(model, rows(), fp.FedAvg(), rounds=1, loss=loss)


def test_a_compiled_module_trains_as_the_module_within():
    method = fp.FedAvg(local_steps=2)
    expected = fp.simulate(seeded(around), rows(), method, rounds=1).model
    result = fp.simulate(torch.compile(seeded(around), backend="eager"), rows(), method, rounds=1)
    assert_same_weights(result.model, expected, 0)
