"""FedAvg in pfl-research: one process, data on the device, and no evaluation on clients after round 0."""

import asyncio
import os

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.job import Job, Outcome, now, score


class _Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Weighted]:
        loss, accuracy = score(self.network, x, y)
        return {"loss": Weighted(loss * len(x), len(x)), "accuracy": Weighted(accuracy * len(x), len(x))}


class _Clock(TrainingProcessCallback):
    def __init__(self, device: str) -> None:
        self.device, self.times = device, []

    def on_train_begin(self, *, model: PyTorchModel) -> Metrics:
        self.times.append(now(self.device))
        return Metrics()

    def after_central_iteration(self, *_: object, central_iteration: int) -> tuple[bool, Metrics]:
        self.times.append(now(self.device))
        return False, Metrics()


def run(job: Job, rounds: int) -> Outcome:
    os.environ["PFL_PYTORCH_DEVICE"] = job.device
    np.random.seed(0)
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects one to be there.
    classifier = _Classifier(job.model).to(job.device)
    model = PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), lr=1.0))
    clients = {number: [part.to(job.device) for part in client] for number, client in enumerate(job.clients)}
    sampler = get_user_sampler("random" if job.participation else "minimize_reuse", list(clients))
    backend = SimulatedBackend(FederatedDataset.from_slices(clients, sampler), None, [WeightByDatapoints()])
    evaluation = NNEvalHyperParams(local_batch_size=None)
    clock = _Clock(job.device)
    callbacks = [clock]
    if job.eval_every:
        test = Dataset([part.to(job.device) for part in job.test])
        callbacks.insert(0, CentralEvaluationCallback(test, evaluation, frequency=job.eval_every))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=job.participation.size if job.participation else len(clients),
            val_cohort_size=0,
        ),
        backend,
        model,
        NNTrainHyperParams(
            local_learning_rate=job.method.lr,
            local_num_epochs=job.method.local_epochs,
            local_batch_size=job.method.batch_size,
        ),
        evaluation,
        callbacks,
        send_metrics_to_platform=False,
    )
    return Outcome(job.model, np.diff(clock.times).tolist())
