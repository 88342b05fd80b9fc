"""The cases of the wide suite. Most are the mlp workload, on synthetic data, with one thing changed."""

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
from benchmarks.data import Pair, blotches, clusters, sentences
from benchmarks.job import Job
from benchmarks.measurement import Band

EPOCH = fp.FedAvg(lr=0.1, local_epochs=1, batch_size=10)
STEPS = fp.FedAvg(lr=0.1, local_steps=6, batch_size=10)


class Case(NamedTuple):
    build: Callable[[], Job] | None
    """None stands for `fp.iterate`, which takes no job."""
    rounds: int = 16
    """The plain loop's. fedpoint runs `longer` times as many, so that its later half is past tracing."""
    against: str | None = None
    """Another case, whose round in fedpoint should take as long."""
    cold: bool = False
    """Whether each side starts in a fresh process, and the whole job is what counts."""
    band: Band = Band(0.15, 0.06)
    longer: int = 3


def mlp(method: Any = EPOCH, split: Callable[[Pair], Any] | None = None, **changes: Any) -> Job:
    train, test = clusters(60_000, (784,))
    clients = split(train) if split else fp.partition(train, 1000)
    return replace(Job(fp.MLP(784, 10, 64), clients, method, test, participation=fp.Cohort(100)), **changes)


def on_mlp(rounds: int = 16, against: str | None = None, **changes: Any) -> Case:
    return Case(partial(mlp, **changes), rounds, against)


def savic(scaling: str, scope: str = "global") -> Case:
    return on_mlp(10, method=fp.SAVIC(scaling=scaling, scope=scope, local_steps=6, batch_size=10))


def log_normal(train: Pair) -> list[Pair]:
    """The same rows over as many clients, with sizes of log-deviation 1."""
    shares = np.random.default_rng(0).lognormal(size=1000)
    ends = np.rint(shares.cumsum() / shares.sum() * (len(train[0]) - 1000)).astype(int)
    return fp.partition(train, by=np.arange(1000).repeat(1 + np.diff(ends, prepend=0)))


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


def network(make: Callable[[], nn.Module], data: Callable[[], tuple[Pair, Pair]], lr: float) -> Case:
    def build() -> Job:
        train, test = data()
        method = fp.FedAvg(lr=lr, local_steps=4, batch_size=16)
        return Job(make(), fp.partition(train, 100), method, test, participation=fp.Cohort(20))

    return Case(build, rounds=8, band=Band(0.25, 0.1))


def short_job() -> Job:
    train, test = clusters(1500, (64,))
    return Job(fp.MLP(64, 10), fp.partition(train, 10), fp.FedAvg(lr=0.1), test, eval_every=1)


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

CASES = {
    "epochs": on_mlp(),
    "steps": on_mlp(method=STEPS),
    "unequal-epochs": on_mlp(split=log_normal, against="epochs"),
    "unequal-steps": on_mlp(split=log_normal, method=STEPS, against="steps"),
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
    "lstm": network(networks.LSTM, _TEXT, lr=2.0),
    "batchnorm": network(partial(networks.normalized_cnn, nn.BatchNorm2d), _IMAGES, lr=0.03),
    "groupnorm": network(partial(networks.normalized_cnn, partial(nn.GroupNorm, 4)), _IMAGES, lr=0.03),
    "adapters": network(networks.adapted_backbone, partial(clusters, 10_000, (784,)), lr=0.05),
    "iterate": Case(None, rounds=1000, longer=1),
    "short-job": Case(short_job, rounds=3, cold=True, longer=1),
}


def job_of(case: Case, **settings: Any) -> Job:
    torch.manual_seed(0)
    return replace(case.build(), **settings)
