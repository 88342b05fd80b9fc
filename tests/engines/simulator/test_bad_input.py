"""Mistakes are refused when the run is built, in words that name the culprit."""

import pytest
import torch
from small_federations import labelled, network
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedpoint as fp

CLIENTS = labelled([5, 5, 5])
X, Y = CLIENTS[1]


def spoiled(tensor, value):
    return tensor.index_fill(0, torch.tensor([3]), value)


def second(*client):
    return {"clients": [CLIENTS[0], client, CLIENTS[2]]}


MISTAKES = {
    "nan": (second(spoiled(X, torch.nan), Y), "Client 1, row 3: x holds NaN"),
    "infinity": (second(spoiled(X, torch.inf), Y), "Client 1, row 3: x holds an infinite"),
    "too large for float32": (second(spoiled(X, 1e300), Y) | {"model": network().float()}, "Client 1, row 3"),
    "a high label": (second(X, spoiled(Y, 3)), "Client 1, row 3: label 3 .* 0 to 2"),
    "a negative label": (second(X, spoiled(Y, -1)), "Client 1, row 3: label -1"),
    "text labels": (second(X, list("abcab")), "Client 1.*not numbers"),
    "ragged rows": (second([[1.0, 2.0], [3.0]], [0, 1]), "Client 1"),
    "unequal lengths": (second(X, Y[:4]), "Client 1: x has 5 rows, y has 4 rows"),
    "a missing feature": (second(X[:, :3], Y), "Client 1"),
    "an extra field": (second(X, Y, Y), "Client 1"),
    "no rows": ({"clients": [(X[:0], Y[:0])]}, "no rows"),
    "no clients": ({"clients": []}, "one entry per client"),
    "one data set as clients": ({"clients": TensorDataset(X, Y)}, "partition"),
    "a loader": ({"clients": [DataLoader(TensorDataset(X, Y))]}, "Client 0 is a DataLoader"),
    "a dict without an objective": ({"clients": [{"x": X, "y": Y}]}, "objective="),
    "regression without a loss": ({"clients": [(X, X[:, :3])]}, "loss="),
    "targets that would broadcast": (
        {"model": nn.Linear(4, 1), "clients": [(X, X[:, 0])], "loss": nn.MSELoss()},
        r"\[5, 1\]",
    ),
    "nan in the test set": ({"test": (spoiled(X, torch.nan), Y)}, "test set, row 3"),
    "a high test label": ({"test": (X, spoiled(Y, 7))}, "test set, row 3: label 7"),
    "a narrow test set": ({"test": (X[:, :3], Y)}, "test set"),
    "too few test sets": ({"test": CLIENTS[:2]}, "2 sets for 3 clients"),
    "a model of another width": ({"model": nn.Linear(9, 3)}, "fit the data"),
    "a frozen model": ({"model": network().requires_grad_(False)}, "no trainable"),
    "a lazy model": ({"model": nn.LazyLinear(3)}, "Call the model once"),
    "a state dict": ({"model": network().state_dict()}, "nn.Module"),
    "a method's class": ({"method": fp.FedAvg}, "method object"),
    "a loss per row": ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
    "a loss's class": ({"loss": nn.CrossEntropyLoss}, "loss must be"),
    "a detached loss": ({"loss": lambda output, y: functional.cross_entropy(output.detach(), y)}, "loss"),
    "loss and objective": ({"loss": max, "objective": max}, "not both"),
    "a large cohort": ({"participation": fp.Cohort(4)}, "at most 3"),
    "a fraction as participation": ({"participation": 0.5}, "fp.Cohort"),
    "a short trace": ({"participation": fp.Trace([[1, 1, 1]])}, "1 rounds, not 2"),
    "negative rounds": ({"rounds": -1}, "rounds"),
    "no trials": ({"trials": 0}, "trials"),
    "unknown weights": ({"weights": "uniform"}, "'samples', 'equal'"),
    "an unknown device": ({"device": "gpu"}, "device"),
    "a metric without a test set": ({"metrics": {"f1": max}}, "test="),
    "a metric under a taken name": ({"metrics": {"round": max}, "test": (X, Y)}, "'round'"),
    "a tolerance for a network": ({"tolerance": 0.1}, "strongly convex"),
    "no step for a network": ({"method": fp.FedGD()}, "lr="),
    "a sweep over sizes": ({"sweep": {"batch_size": [2, 4]}}, "batch_size"),
}


@pytest.mark.parametrize(("mistake", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_refused_before_training(mistake, words):
    arguments = {"model": network(), "clients": CLIENTS, "method": fp.FedAvg(), "rounds": 2}
    with pytest.raises(fp.InputError, match=words):
        fp.Simulation(**arguments | mistake)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (fp.FedAvg, {"lr": -0.1}),
        (fp.FedAvg, {"lr": float("nan")}),
        (fp.FedAvg, {"local_steps": 0}),
        (fp.FedAvg, {"local_steps": 2, "local_epochs": 1}),
        (fp.FedAvg, {"batch_size": 0.5}),
        (fp.FedAvg, {"aggregate": "median"}),
        (fp.FedGD, {"lr": -1}),
        (fp.FedAdam, {"server_lr": -1}),
        (fp.FedVARP, {"aggregate": fp.Median()}),
        (fp.SAVIC, {"scaling": "adamw"}),
        (fp.SAVIC, {"momentum": 1.0}),
        (fp.SAVIC, {"floor": 0}),
        (fp.SAVIC, {"scaling": "oasis", "gradient": fp.ZerothOrder()}),
        (fp.SAVIC.certified, {"ceiling": 0.1, "floor": 1.0, "lr": 0.01}),
    ],
)
def test_a_bad_method_argument_is_named(kind, settings):
    with pytest.raises(fp.InputError, match=next(iter(settings))):
        kind(**settings)


def test_a_schedule_that_turns_negative_is_refused_and_earlier_rounds_are_kept():
    simulation = fp.Simulation(network(), CLIENTS, fp.FedAvg(lr=lambda round: 0.1 - round), rounds=3)
    with pytest.raises(fp.InputError, match=r"lr\(1\)"):
        simulation.run()
    assert simulation.result().rounds == 1
