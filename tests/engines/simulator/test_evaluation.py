import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from small_federations import assert_close, labelled, network, seeded, vectors
from torch import nn
from torch.nn import functional

import fedpoint as fp
from fedpoint.engines.simulator import evaluation

CLIENTS, TESTS = labelled([9, 6, 3]), labelled([20, 0, 7], seed=1)
X, Y = map(torch.cat, zip(*TESTS, strict=True))


def run(model=None, clients=CLIENTS, **options):
    method = fp.FedAvg(local_steps=2, batch_size=4)
    return fp.simulate(model or network(), clients, method, **{"rounds": 2, "test": (X, Y)} | options)


@torch.no_grad()
def scores(model, x, y):
    output = model.eval()(x)
    return [functional.cross_entropy(output, y).item(), (output.argmax(1) == y).double().mean().item()]


def final(result, *columns):
    return result.history.groupby("trial").tail(1)[list(columns)].to_numpy()


@pytest.fixture(params=["at once", "in batches"])
def batching(request, monkeypatch):
    if request.param == "in batches":
        monkeypatch.setitem(evaluation._BATCH_BYTES, "cpu", 1500)


def test_each_trial_is_scored_in_eval_mode(batching):
    result = run(nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4), network()).double(), trials=3)
    assert_close(
        final(result, "test_loss", "test_accuracy"), [scores(model, X, Y) for model in result.models]
    )


def test_a_metric_sees_all_outputs_at_once(batching):
    def f1(output, target):
        return f1_score(target, output.argmax(1), average="macro")

    result = run(metrics={"f1": f1}, trials=2)
    assert_close(final(result, "f1")[:, 0], [f1(model(X), Y) for model in result.models])


def test_with_an_objective_a_metric_takes_the_model_and_a_batch(batching):
    def objective(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    result = run(
        objective=objective, metrics={"right": lambda m, b: (m(b[0]).argmax(1) == b[1]).double().mean()}
    )
    assert_close(final(result, "test_loss", "right"), [scores(result.model, X, Y)])


def test_a_class_weighted_test_loss_is_that_of_the_whole_set(batching):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 10.0, 0.1]).double())
    result = run(loss=loss)
    assert_close(final(result, "test_loss"), [[loss(result.model(X), Y).item()]])


def test_ignored_labels_count_neither_in_loss_nor_in_accuracy(batching):
    order = Y.argsort()
    result = run(loss=nn.CrossEntropyLoss(ignore_index=2), test=(X[order], Y[order]))
    assert_close(final(result, "test_loss", "test_accuracy"), [scores(result.model, X[Y != 2], Y[Y != 2])])


def test_logits_of_a_binary_loss_are_scored_by_their_sign():
    *clients, (x, y) = [(x, (y > 0).double()[:, None]) for x, y in [*CLIENTS, (X, Y)]]
    result = run(seeded(lambda: nn.Linear(4, 1).double()), clients, loss=nn.BCEWithLogitsLoss(), test=(x, y))
    assert_close(final(result, "test_accuracy"), [[((result.model(x) > 0) == y).double().mean()]])


def test_a_test_set_per_client_gives_pooled_and_separate_scores():
    result = run(test=TESTS)
    assert_close(final(result, "test_loss", "test_accuracy"), [scores(result.model, X, Y)])
    table = result.per_client
    assert table.rows.tolist() == [9, 6, 3] and table.test_rows.tolist() == [20, 0, 7]
    expected = [scores(result.model, *TESTS[0]), [np.nan] * 2, scores(result.model, *TESTS[2])]
    assert_close(table[["test_loss", "test_accuracy"]], expected)


@pytest.mark.parametrize(("weights", "shares"), [("samples", [9, 6, 3]), ("equal", [1, 1, 1])])
def test_the_training_loss_metric_follows_the_weights(weights, shares):
    result = run(test=None, metrics={"full": fp.TrainingLoss()}, weights=weights)
    losses = [scores(result.model, *client)[0] for client in CLIENTS]
    assert_close(final(result, "full"), [[np.average(losses, weights=shares)]])


def test_evaluation_comes_on_schedule_and_after_the_last_round():
    sparse, dense = run(rounds=5, eval_every=2).history.test_loss, run(rounds=5).history.test_loss
    assert sparse.dropna().to_dict() == dense[[0, 2, 4, 5]].to_dict()


def test_evaluation_cannot_change_the_training():
    model = seeded(lambda: nn.Sequential(nn.Embedding(7, 3, max_norm=0.5), nn.Flatten()))
    clients = [(torch.tensor([[0], [1]]), torch.tensor([0, 1]))]
    tested = run(model, clients, test=(torch.arange(7)[:, None], torch.arange(7) % 3))
    assert torch.equal(vectors(tested), vectors(run(model, clients, test=None)))


def test_an_objective_that_differentiates_can_be_evaluated():
    def objective(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    result = run(objective=objective)
    assert_close(final(result, "test_loss"), [[objective(result.model, (X, Y)).item()]])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(4, 3)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, x):
        padding = (torch.arange(4) == 3) & (x > 0)
        return self.head(self.body(self.embed(x[..., None]), src_key_padding_mask=padding)[:, 0])


class Switching(nn.Sequential):
    scale = 1

    def train(self, mode=True):
        self.scale = 1 if mode else 3
        return super().train(mode)

    def forward(self, x):
        return self.scale * super().forward(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        Encoder,
        lambda: Switching(network()),
    ],
    ids=["a masked transformer", "a train method of its own"],
)
def test_a_model_that_runs_other_code_in_eval_mode_is_scored_by_that_code(build):
    result = run(seeded(build).double(), trials=2, rounds=1)
    assert_close(
        final(result, "test_loss", "test_accuracy"), [scores(model, X, Y) for model in result.models]
    )


def test_integer_targets_of_a_custom_loss_need_not_be_classes():
    def loss(output, counts):
        return (output.sum(1) - counts).square().mean()

    result = run(clients=[(x, 5 * y) for x, y in CLIENTS], loss=loss, test=None)
    assert result.label_counts is None


def evaluated_batches(model, test, **options):
    """How many rows each call of the model has in the evaluation of one round."""
    rows = []
    model.register_forward_pre_hook(lambda part, inputs: None if part.training else rows.append(len(*inputs)))
    simulation = fp.Simulation(model, CLIENTS, fp.FedAvg(local_steps=1), rounds=1, test=test, **options)
    rows.clear()
    simulation.run()
    return rows


def test_metrics_cost_no_second_pass():
    assert evaluated_batches(network(), (X, Y), metrics={"sum": lambda output, _: output.sum()}) == [len(X)]


def test_the_activations_of_a_frozen_backbone_limit_a_batch(monkeypatch):
    monkeypatch.setitem(evaluation._BATCH_BYTES, "cpu", 2**20)
    backbone = nn.Sequential(nn.Linear(4, 2**12), nn.Tanh(), nn.Linear(2**12, 4)).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Linear(4, 3))
    assert max(evaluated_batches(model, labelled([200])[0])) * 2**12 * 4 <= 2**20


def test_a_model_larger_than_the_cache_is_not_read_for_every_row(monkeypatch):
    monkeypatch.setitem(evaluation._BATCH_BYTES, "cpu", 2**10)
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 3))
    assert evaluated_batches(model, (X, Y)) == [len(X)]
