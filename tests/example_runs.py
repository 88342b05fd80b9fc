"""Results made by hand, for the tests of run folders and reports."""

import resource
from contextlib import contextmanager

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedpoint.results.result import Execution, Result


def history(trials=3, rounds=8, seed=0):
    random = np.random.default_rng(seed)
    trial, round = np.divmod(np.arange(trials * (rounds + 1)), rounds + 1)
    decay = np.exp(-6 * round / max(rounds, 1) + 0.3 * random.normal(size=len(round)))
    started = (round > 0).astype(np.int64)
    return pd.DataFrame(
        {
            "trial": trial,
            "round": round,
            "train_loss": np.where(started, 0.3 + 0.3 * decay, np.nan),
            "clients": 4 * started,
            "dropped": 0 * started,
            "bytes_up": 1000 * started,
            "bytes_down": 3000 * started,
            "seconds": 0.01 * started,
            "test_loss": 0.35 + 0.3 * decay,
            "test_accuracy": 0.9 - 0.4 * decay / (1 + decay),
            "distance": decay,
        }
    )


def guarantee(rounds=8):
    rms = 2 * np.exp(-4 * np.arange(rounds + 1) / max(rounds, 1))
    return pd.DataFrame(
        {"round": np.arange(rounds + 1), "rms": rms, "quantile": 3 * rms, "bound": "contraction"}
    )


def result(trials=3, rounds=8, make=lambda: nn.Linear(3, 2), **fields):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        models = [make() for _ in range(trials)]
    counts = pd.DataFrame([[50, 70], [80, 20], [33, 44], [61, 12]]).rename_axis(
        index="client", columns="label"
    )
    defaults = {
        "models": models,
        "history": history(trials, rounds),
        "stops": ["rounds"] * trials,
        "execution": Execution("stacked", 4, "not compiled", "cpu", "the model is small"),
        "settings": {
            "method": {"name": "FedAvg", "lr": 0.1, "clip": None},
            "rounds": rounds,
            "seed": 0,
            "weights": "samples",
        },
        "drops": pd.DataFrame({"trial": [], "round": [], "client": []}, dtype=np.int64),
        "per_client": pd.DataFrame({"client": np.arange(4), "rows": counts.sum(axis=1).to_numpy()}),
        "label_counts": counts,
    }
    return Result(**defaults | fields)


@contextmanager
def full_disk(room):
    """Make writes fail once a file reaches `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
