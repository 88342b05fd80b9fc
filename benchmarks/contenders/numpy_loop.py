"""Logistic FedGD by hand: a NumPy loop over trials and active clients, with the closed-form gradient."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.job import Job, Outcome, timed_rounds


def run(job: Job, rounds: int) -> Outcome:
    lr, l2 = job.method.lr, job.model.l2
    signed = [(2 * y.numpy()[:, None] - 1) * np.c_[np.ones(len(x)), x.numpy()] for x, y in job.clients]

    def step(client: int, z: np.ndarray) -> np.ndarray:
        rows = signed[client]
        return z - lr * (l2 * z - (1 / (1 + np.exp(rows @ z))) @ rows / len(rows))

    return federate(job, rounds, step)


def federate(job: Job, rounds: int, step: Callable[[int, np.ndarray], np.ndarray]) -> Outcome:
    """Active clients step from the mean of all clients' latest models. A model's first entry is its bias."""
    random, seconds = np.random.default_rng(0), []
    chance = job.participation.p if job.participation else 1
    latest = np.zeros((job.trials, len(job.clients), 1 + job.model.weight.numel()))
    for _ in timed_rounds(rounds, "cpu", seconds):
        for models, active in zip(latest, random.random(latest.shape[:2]) < chance, strict=True):
            z = models.mean(0)
            for client in np.flatnonzero(active):
                models[client] = step(client, z)
    z = torch.from_numpy(latest[0].mean(0))
    job.model.load_state_dict({"bias": z[:1], "weight": z[None, 1:]})
    return Outcome(job.model, seconds)
