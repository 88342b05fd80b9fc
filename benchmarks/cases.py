"""The cases of the wide suite, on synthetic data. Most are the mlp workload with one thing changed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import fedpoint as fp
from benchmarks import networks
from benchmarks.data import Pair, blotches, clusters, correlated, sentences
from benchmarks.interfaces.commands import TRAIN_TABLE, Command
from benchmarks.interfaces.iteration import Iterating, diffusion, rotation
from benchmarks.interfaces.optimizer import Training
from benchmarks.interfaces.tuning import Tuning
from benchmarks.job import Job
from benchmarks.measurement import Band

EPOCH = fp.FedAvg(lr=0.1, local_epochs=1, batch_size=10)
STEPS = fp.FedAvg(lr=0.1, local_steps=6, batch_size=10)


class Case(NamedTuple):
    build: Callable[[], Job] | Iterating | Training | Tuning | Command
    """A job for `fp.simulate`, or the work for another interface."""
    rounds: int = 16
    """The plain loop's. fedpoint runs `longer` times as many, so that its later half is past tracing."""
    against: str | None = None
    """Another case, whose round in fedpoint should take as long."""
    cold: bool = False
    """Whether each side starts in a fresh process."""
    band: Band = Band(0.15, 0.06)
    longer: int = 3
    whole: bool = False
    """Whether the whole job is what counts, and not the time per round."""


def mlp(method: Any = EPOCH, split: Callable[[Pair], Any] | None = None, **changes: Any) -> Job:
    train, test = clusters(60_000, (784,))
    clients = split(train) if split else fp.partition(train, 1000)
    return replace(Job(fp.MLP(784, 10, 64), clients, method, test, participation=fp.Cohort(100)), **changes)


def on_mlp(rounds: int = 16, against: str | None = None, **changes: Any) -> Case:
    return Case(partial(mlp, **changes), rounds, against)


def savic(scaling: str, scope: str = "global") -> Case:
    case = on_mlp(10, method=fp.SAVIC(scaling=scaling, scope=scope, local_steps=6, batch_size=10))
    # The later half of both sides must be past the first 100 steps, if those are clamped.
    clamped = scope == "global" and scaling in ("adam", "rmsprop", "adagrad")
    return case._replace(rounds=34, longer=1) if clamped else case


def log_normal(train: Pair, count: int = 1000) -> list[Pair]:
    """The same rows over as many clients, with sizes of log-deviation 1."""
    shares = np.random.default_rng(0).lognormal(size=count)
    ends = np.rint(shares.cumsum() / shares.sum() * (len(train[0]) - count)).astype(int)
    return fp.partition(train, by=np.arange(count).repeat(1 + np.diff(ends, prepend=0)))


def on_tabular(split: Callable[[Pair, int], Any], against: str | None = None, **length: int) -> Case:
    def build() -> Job:
        train, test = clusters(20_000, (50,), classes=2)
        return Job(nn.Linear(50, 2), split(train, 200), fp.FedAvg(lr=0.1, batch_size=20, **length), test)

    return Case(build, 16, against, longer=100)


class Rows(Dataset):
    def __init__(self, client: Pair) -> None:
        self.x, self.y = client

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> Pair:
        return self.x[row], self.y[row]


def as_datasets(train: Pair) -> list[Dataset]:
    return [Rows(client) for client in fp.partition(train, 1000)]


def drifting(train: Pair) -> Callable[[int], list[Pair]]:
    """Each of 200 clients gets other rows every round."""
    pool = fp.partition(train, 1000)
    return lambda round: pool[round % 800 :][:200]


def population(count: int) -> Job:
    train, test = clusters(4 * count, (20,))
    method = fp.FedAvg(lr=0.1, local_epochs=1, batch_size=2)
    return Job(fp.MLP(20, 10, 64), fp.partition(train, count), method, test, participation=fp.Cohort(100))


def network(
    make: Callable[[], nn.Module],
    data: Callable[[], tuple[Pair, Pair]],
    lr: float,
    cohort: int = 20,
    kind: Callable[..., Any] = fp.FedAvg,
) -> Case:
    def build() -> Job:
        train, test = data()
        method = kind(lr=lr, local_steps=4, batch_size=16)
        return Job(make(), fp.partition(train, 100), method, test, participation=fp.Cohort(cohort))

    # SAVIC's later half must be past its first 100 steps, which are clamped.
    rounds, longer = (56, 1) if kind is fp.SAVIC else (8, 5)
    return Case(build, rounds, band=Band(0.25, 0.1), longer=longer)


def short_job() -> Job:
    train, test = clusters(1500, (64,))
    return Job(fp.MLP(64, 10), fp.partition(train, 10), fp.FedAvg(lr=0.1), test, eval_every=1)


def convex(make: Callable[[], nn.Module], rows: int, features: int, classes: int) -> Job:
    train, test = correlated(rows, features, classes)
    return Job(make(), fp.partition(train, 20), fp.FedAvg(lr=0.01), test, eval_every=1)


def whole(build: Any, rounds: int, **settings: Any) -> Case:
    return Case(build, rounds, longer=1, whole=True, **settings)


def tuning(build: Callable[[], Job], method: Any, rounds: int, trials: int, **grid: list[Any]) -> Case:
    return whole(Tuning(build, {"only": method}, {"only": grid}, trials), rounds)


def training(model: Callable[[], nn.Module], data: Any, rounds: int, method: Any, **settings: Any) -> Case:
    """Both sides take the same batches."""
    return Case(Training(model, data, method, **settings), rounds, band=Band(0.02, 0.01), longer=1)


def command(*settings: Any) -> Case:
    """The two sides hold out different rows."""
    return whole(Command(*settings), 1, band=Band(0.5, 0.05))


_TEXT = partial(sentences, 10_000, networks.LENGTH, networks.VOCABULARY, networks.CLASSES)
_IMAGES = partial(blotches, 10_000)
_COMPRESSORS = {
    "quantize": fp.Quantize(8),
    "round": fp.Round(1e-4),
    "topk": fp.TopK(0.1),
    "randk": fp.RandK(0.1),
}
_NOISES = {
    "gaussian": fp.Gaussian(0.01),
    "uniform": fp.Uniform(0.01),
    "weibull": fp.Weibull(1.5, 0.01),
    "student": fp.StudentT(3, 0.01),
}
_AGGREGATORS = {"median": fp.Median(), "trimmed": fp.TrimmedMean(0.1), "clipped": fp.ClippedMean(1.0)}
_ROWS = partial(clusters, 10_000, (784,))
_SHORT_ROWS = partial(clusters, 10_000, (20,))
_TRAINED = {
    "small": (partial(fp.MLP, 20, 10, 64), _SHORT_ROWS, 100),
    "large": (partial(fp.MLP, 784, 10, (2048, 2048)), _ROWS, 12),
    "transformer": (networks.Transformer, _TEXT, 12),
    "batchnorm": (partial(networks.normalized_cnn, nn.BatchNorm2d), _IMAGES, 12),
    "frozen": (networks.adapted_backbone, _ROWS, 20),
}
_OPTIMIZERS = {"sgd": fp.FedAvg(lr=0.03), "savic": fp.SAVIC(lr=1e-4), "diloco": fp.DiLoCo(lr=3e-4)}
_SOFTMAX = partial(convex, partial(fp.Softmax, 784, 10), 20_000, 784, 10)
_LSTM = network(partial(networks.Recurrent, nn.LSTM), _TEXT, lr=2.0)
_PREDICT = "predict run sites --out predictions.csv", "predict_table.py sites"

CASES = {
    "epochs": on_mlp(),
    "steps": on_mlp(method=STEPS),
    "unequal-epochs": on_mlp(split=log_normal, against="epochs"),
    "unequal-steps": on_mlp(split=log_normal, method=STEPS, against="steps"),
    "tabular-epochs": on_tabular(fp.partition, local_epochs=1),
    "tabular-steps": on_tabular(fp.partition, local_steps=5),
    "tabular-unequal-epochs": on_tabular(log_normal, "tabular-epochs", local_epochs=1),
    "tabular-unequal-steps": on_tabular(log_normal, "tabular-steps", local_steps=5),
    **{f"savic-{name}": savic(name) for name in ("adam", "rmsprop", "adagrad", "adahessian", "oasis")},
    **{f"savic-local-{name}": savic(name, "local") for name in ("adam", "oasis")},
    "bernoulli": on_mlp(participation=fp.Bernoulli(0.1)),
    "trace": on_mlp(participation=fp.Trace(np.random.default_rng(0).random((5000, 1000)) < 0.1)),
    "buffered": on_mlp(participation=fp.Buffered(100, 1.0)),
    **{f"uplink-{name}": on_mlp(uplink=one) for name, one in _COMPRESSORS.items()},
    **{f"downlink-{name}": on_mlp(downlink=one) for name, one in _COMPRESSORS.items()},
    **{f"noise-{name}": on_mlp(noise=one) for name, one in _NOISES.items()},
    **{
        f"aggregate-{name}": on_mlp(10, method=replace(EPOCH, aggregate=one))
        for name, one in _AGGREGATORS.items()
    },
    "clip": on_mlp(method=replace(EPOCH, clip=1.0)),
    "zeroth-order": on_mlp(10, method=replace(EPOCH, lr=5e-3, gradient=fp.ZerothOrder())),
    "drift": on_mlp(split=drifting),
    "evaluation": on_mlp(eval_every=1),
    "checkpoints": on_mlp(checkpoint=True),
    "datasets": on_mlp(split=as_datasets),
    "thousand-clients": Case(partial(population, 1000), rounds=60),
    "million-clients": Case(partial(population, 1_000_000), rounds=60, against="thousand-clients"),
    "transformer": network(networks.Transformer, _TEXT, lr=0.1),
    "wide-transformer": network(partial(networks.Transformer, 256), _TEXT, lr=0.02, cohort=4),
    "wide-mlp": network(partial(fp.MLP, 784, 10, (1024, 1024)), _ROWS, lr=0.1),
    "lstm": _LSTM,
    "lstm-savic": network(partial(networks.Recurrent, nn.LSTM), _TEXT, lr=1e-3, kind=fp.SAVIC),
    "branching": network(networks.Branching, _SHORT_ROWS, lr=0.1)._replace(rounds=60),
    "branching-savic": network(networks.Branching, _SHORT_ROWS, lr=1e-3, kind=fp.SAVIC),
    "one-client": network(partial(fp.MLP, 20, 10, 64), _SHORT_ROWS, lr=0.1, cohort=1)._replace(rounds=400),
    "gru": network(partial(networks.Recurrent, nn.GRU), _TEXT, lr=1.0),
    "cells": network(networks.Cells, _TEXT, lr=1.0),
    "dense-embedding": network(networks.dense_bag_of_words, _TEXT, lr=0.5),
    "sparse-embedding": network(networks.bag_of_words, _TEXT, lr=0.5),
    "large-embedding": network(partial(networks.bag_of_words, 1_000_000), _TEXT, lr=0.5),
    "batchnorm": network(partial(networks.normalized_cnn, nn.BatchNorm2d), _IMAGES, lr=0.03),
    "groupnorm": network(partial(networks.normalized_cnn, partial(nn.GroupNorm, 4)), _IMAGES, lr=0.03),
    "adapters": network(networks.adapted_backbone, _ROWS, lr=0.05)._replace(longer=25),
    "short-job": whole(short_job, 3, cold=True),
    "convex-logistic": whole(partial(convex, partial(fp.Logistic, 200), 200_000, 200, 2), 30),
    "convex-softmax": whole(_SOFTMAX, 30),
    "iterate-small": Case(Iterating(rotation, (20, 10), 1), 10_000, longer=1),
    "iterate-small-trials": Case(Iterating(rotation, (20, 10), 100), 1000, longer=1),
    "iterate-small-exact": Case(Iterating(rotation, (20, 10), 1, None, None), 10_000, longer=1),
    "iterate-large": Case(Iterating(rotation, (100, 20), 1), 300, longer=1),
    "iterate-large-trials": Case(Iterating(diffusion, (100, 100), 100), 40, longer=1),
    "iterate-large-exact": Case(Iterating(diffusion, (100, 100), 100, None, None), 100, longer=1),
    **{
        f"optimizer-{name}-{rule}": training(*trained, method)
        for name, trained in _TRAINED.items()
        for rule, method in _OPTIMIZERS.items()
    },
    **{
        f"optimizer-groups-{rule}": training(*_TRAINED["large"], _OPTIMIZERS[rule], groups=True)
        for rule in ("sgd", "diloco")
    },
    **{
        f"optimizer-pair-{name}-{rule}": training(*_TRAINED[name], method, ranks=2)
        for name in ("small", "large")
        for rule, method in _OPTIMIZERS.items()
    },
    "compare-small": tuning(short_job, fp.FedAvg(), 5, 3, lr=[0.01, 0.03, 0.1, 0.3]),
    "compare-large": tuning(mlp, EPOCH, 8, 2, lr=[0.01, 0.03, 0.1]),
    "compare-unstacked": tuning(short_job, fp.SAVIC(), 5, 1, scaling=["adam", "oasis"], local_steps=[4, 8]),
    "compare-lstm": tuning(
        _LSTM.build, fp.FedAvg(local_steps=4, batch_size=16), 8, 1, lr=[0.25, 0.5, 1.0, 2.0]
    ),
    "compare-convex": tuning(_SOFTMAX, fp.FedAvg(), 10, 2, lr=[0.001, 0.003, 0.01]),
    "command-digits": command(("train --out run", "digits.py")),
    "command-compare": command(
        ("compare --method fedavg --grid lr=0.03,0.1,0.3 --rounds 10 --out run", "digits.py 0.03 0.1 0.3")
    ),
    "command-table-small": command(TRAIN_TABLE, 2000),
    "command-table-medium": command(TRAIN_TABLE, 40_000),
    "command-table-large": command(TRAIN_TABLE, 400_000),
    "command-predict-small": command(_PREDICT, 2000, TRAIN_TABLE),
    "command-predict-large": command(_PREDICT, 200_000, TRAIN_TABLE),
}


def job_of(case: Case, **settings: Any) -> Job:
    torch.manual_seed(0)
    return replace(case.build(), **settings)
