"""Time one contender on one job, and compare what two contenders reached."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.job import Job, now, score

EXACT = 1e-4
"""The largest distance between two contenders' weights in the deterministic variant, over the distance moved.
The peers keep updates in float32."""


class Band(NamedTuple):
    """How far two runs with different random batches may end from each other."""

    loss: float = 0.1
    """As a share of the smaller loss."""
    accuracy: float = 0.04

    def holds(self, first: Sequence[float], second: Sequence[float]) -> bool:
        losses_agree = abs(first[0] - second[0]) <= self.loss * min(first[0], second[0])
        return losses_agree and abs(first[1] - second[1]) <= self.accuracy


@dataclass
class Measurement:
    rounds: int
    round_ms: float
    job_seconds: float
    remark: str = ""
    scores: dict[int, tuple[float, float]] = field(default_factory=dict)
    """Test loss and accuracy by the number of rounds."""

    def job_seconds_at(self, rounds: int) -> float:
        """The whole job's time, extended or shortened at the steady rate."""
        return self.job_seconds + (rounds - self.rounds) * self.round_ms / 1000


def steady_ms(seconds: Sequence[float]) -> float:
    """The median of five stretches of the later half. A stretch's mean counts work done every few rounds."""
    late = np.asarray(seconds[len(seconds) // 2 :])
    return 1000 * float(np.median([part.mean() for part in np.array_split(late, min(5, len(late)))]))


def measure(job: Job, contender: str, rounds: int, also_score: Sequence[int] = ()) -> Measurement:
    """The clock covers the contender's imports, set-up and compilation, but not loading PyTorch or data."""
    module, precision, _ = CONTENDERS[contender]
    job = replace(job, precision=precision)
    own = _with_own_model(job)
    start = now(job.device)
    run = import_module(module).run
    outcome = run(own, rounds)
    measurement = Measurement(rounds, steady_ms(outcome.seconds), now(job.device) - start, outcome.remark)
    test = [part.to(job.device) for part in job.test]
    for count in {rounds, *also_score}:
        model = outcome.model if count == rounds else run(_with_own_model(job), count).model
        measurement.scores[count] = score(model.to(job.device), *test)
    return measurement


def exact_change(job: Job, contender: str) -> np.ndarray:
    """How the weights move in a variant without randomness: three small clients, full batches, no dropout."""
    model = copy.deepcopy(job.model).double()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    clients = [(x[:8].double(), y[:8]) for x, y in job.clients[:3]]
    method = replace(job.method, batch_size=None)
    if getattr(method, "local_steps", None):
        method = replace(method, local_steps=2)
    start = _weights(model)
    variant = Job(model, clients, method, job.test, device=job.device)
    trained = import_module(CONTENDERS[contender].module).run(variant, 2).model
    return _weights(trained) - start


def _weights(model: torch.nn.Module) -> np.ndarray:
    return np.concatenate([parameter.numpy(force=True).ravel() for parameter in model.parameters()])


def _with_own_model(job: Job) -> Job:
    torch.manual_seed(0)
    return replace(job, model=copy.deepcopy(job.model))
