"""The six standard workloads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

import fedpoint as fp
from benchmarks.data import Images, clusters
from benchmarks.job import Job
from benchmarks.measurement import Band


class Workload(NamedTuple):
    build: Callable[[Images], Job]
    device: str
    rounds: dict[str, int]
    """The contenders and their rounds. Slow ones run fewer, since their rounds all take the same time."""
    band: Band = Band()

    def job(self, images: Images, **settings: Any) -> Job:
        torch.manual_seed(0)
        return replace(self.build(images), **settings)


def one_epoch(batch_size: int, lr: float = 0.1) -> fp.FedAvg:
    return fp.FedAvg(lr=lr, local_epochs=1, batch_size=batch_size)


def convex(images: Images) -> Job:
    """10 x 150 rows x 10 features, each active with probability 0.5; logistic, FedGD, 100 trials."""
    (x, y), (x_test, y_test) = clusters(1500, (10,), classes=2)
    clients = fp.partition((x.double(), y), 10)
    model, method = fp.Logistic(10, l2=0.075), fp.FedGD(lr=0.184)
    return Job(model, clients, method, (x_test.double(), y_test), participation=fp.Bernoulli(0.5), trials=100)


def tabular(images: Images) -> Job:
    """200 x 100 rows x 50 features, all active; one dense layer, batch 20, one epoch."""
    train, test = clusters(20_000, (50,), classes=2)
    return Job(nn.Linear(50, 2), fp.partition(train, 200), one_epoch(20), test)


def mlp(images: Images) -> Job:
    """Fashion-MNIST, 1,000 x 60, cohort 100; 784-64-10, batch 10, one epoch."""
    train, test = images.load("fashion")
    model = fp.MLP(784, 10, hidden=(64,))
    return Job(model, fp.partition(train, 1000), one_epoch(10, lr=0.05), test, participation=fp.Cohort(100))


def cnn(images: Images) -> Job:
    """Fashion-MNIST, 1,000 x 60, cohort 50; the small CNN, batch 10, one epoch."""
    train, test = images.load("fashion")
    model = fp.CNN((1, 28, 28))
    return Job(model, fp.partition(train, 1000), one_epoch(10, lr=0.02), test, participation=fp.Cohort(50))


def cifar_cnn(images: Images) -> Job:
    """pfl's benchmark: CIFAR-10, 1,000 x 50, cohort 50; the CNN with dropout, batch 10, test every 10."""
    train, test = images.load("cifar")
    model = fp.CNN((3, 32, 32), dropout=True)
    return Job(
        model, fp.partition(train, 1000), one_epoch(10), test, eval_every=10, participation=fp.Cohort(50)
    )


def resnet(images: Images) -> Job:
    """SAVIC's experiment: CIFAR-10, 10 x 4,500; ResNet-18, batch 256, 18 local steps with Adam's scaling."""
    (x, y), test = images.load("cifar")
    kept = torch.arange(len(x)) % 10 > 0
    clients = fp.partition((x[kept], y[kept]), 10, fp.MainClass(0.5))
    return Job(fp.ResNet18(), clients, fp.SAVIC(lr=1e-3, local_steps=18, batch_size=256), test)


WORKLOADS = {
    "convex": Workload(convex, "cpu", {"fedpoint": 1000, "numpy": 1000, "tvopt": 20}),
    "tabular": Workload(tabular, "cpu", {"fedpoint": 5000, "plain": 50, "pfl": 50, "fedjax": 50}),
    "mlp": Workload(mlp, "cpu", {"fedpoint": 1000, "plain": 50, "pfl": 50, "fedjax": 50}),
    "cnn": Workload(cnn, "cpu", {"fedpoint": 30, "fedpoint-bf16": 30, "plain": 8, "pfl": 8}),
    "cifar-cnn": Workload(
        cifar_cnn, "cuda", {"fedpoint": 1500, "fedpoint-bf16": 1500, "plain": 12, "pfl": 12}
    ),
    # Early rounds of ResNet-18 on skewed clients vary a lot from run to run. fedpoint compiles after about
    # 40 rounds, and the later half of its rounds is timed.
    "resnet": Workload(
        resnet, "cuda", {"fedpoint": 80, "fedpoint-bf16": 80, "plain": 4, "plain-bf16": 4}, Band(0.25, 0.1)
    ),
}
