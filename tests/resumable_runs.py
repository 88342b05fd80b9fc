"""Runs for the tests of continuation. As a script, it plays their other processes."""

import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedpoint as fp
from fedpoint.results import storage

STEPS = {"local_steps": 2, "batch_size": 4}
METHODS = {
    "FedAvg": lambda: fp.FedAvg(lr=lambda round: 0.1 / (1 + round), momentum=0.9, **STEPS),
    "epochs": lambda: fp.FedAvg(local_epochs=1, batch_size=4, outer=fp.Nesterov(), aggregate=fp.Median()),
    "zeroth-order": lambda: fp.FedAvg(lr=0.01, gradient=fp.ZerothOrder(2, 1e-2), **STEPS),
    "FedProx": lambda: fp.FedProx(mu=0.1, local_steps=lambda round: 1 + round % 2, batch_size=4),
    "Scaffold": lambda: fp.Scaffold(**STEPS),
    "FedVARP": lambda: fp.FedVARP(**STEPS),
    "FedAdagrad": lambda: fp.FedAdagrad(**STEPS),
    "FedAdam": lambda: fp.FedAdam(**STEPS),
    "FedYogi": lambda: fp.FedYogi(**STEPS),
    "DiLoCo": lambda: fp.DiLoCo(**STEPS),
    "FedGD": lambda: fp.FedGD(lr=0.1, batch_size=4),
    "SAVIC": lambda: fp.SAVIC(correct_drift=True, **STEPS),
    "SAVIC-local": lambda: fp.SAVIC(scope="local", **STEPS),
    "SAVIC-paper": lambda: fp.SAVIC.paper(lr=1e-3, scaling="oasis", **STEPS),
    "SAVIC-certified": lambda: fp.SAVIC.certified(lr=0.01, floor=0.5, ceiling=2, **STEPS),
}
CONDITIONS = {
    "plain": {},
    "cohort": {"participation": fp.Cohort(2), "uplink": fp.TopK(0.3), "downlink": fp.Quantize(bits=4)},
    "bernoulli": {"participation": fp.Bernoulli(0.4), "uplink": fp.RandK(0.5), "noise": fp.Gaussian(0.01)},
    "buffered": {"participation": fp.Buffered(2, [1, 2, 3, 9]), "downlink": fp.TopK(0.5)},
    "trace": {"participation": fp.Trace(np.arange(24).reshape(6, 4) % 3 > 0), "uplink": fp.Round(0.01)},
}
CASES = [
    (model, method, conditions)
    for model in ("network", "convex")
    for method in METHODS
    for conditions in CONDITIONS
    # A fresh statistic needs an exchange that asynchronous clients do not hold.
    if not (conditions == "buffered" and method in ("SAVIC-paper", "SAVIC-certified"))
]
# These are for convex models, and the first two refuse noise, compression and asynchrony.
TUNING_FREE = {"Auto": fp.Auto, "LBFGS": fp.LBFGS, "FedGD-automatic": fp.FedGD}
METHODS |= TUNING_FREE
CONDITIONS["partial"] = {"participation": fp.Bernoulli(0.7)}
CASES += [("convex", method, conditions) for method in TUNING_FREE for conditions in ("plain", "partial")]


def rows(count, shift=0.0):
    """Data from a formula, so that it is the same with any version of any library."""
    x = (torch.arange(3 * count).view(count, 3) * 7 % 17 - 8) / 8 + shift
    return x, (x.sum(1) > 3 * shift).long()


def clients(round=0):
    return [rows(count, shift + round / 16) for count, shift in ((5, 0), (12, 0.25), (12, -0.5), (21, 0.5))]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2))


def arguments(model="network", method="SAVIC", conditions="cohort", **changes):
    return {
        "model": network if model == "network" else fp.Logistic(3, l2=0.1),
        "clients": clients(),
        "method": METHODS[method](),
        "test": rows(16),
        "eval_every": 2,
        "trials": 2,
        "device": "cpu",
        **CONDITIONS[conditions],
        **changes,
    }


def run(*case, **changes):
    return fp.simulate(**arguments(*case, **changes))


def start_every_case(folder):
    for case in CASES:
        run(*case, rounds=3, checkpoint=folder / "-".join(case))


def _forked(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return child


def kill_repeatedly(folder):
    """Kill a run at random moments, every third time halfway through a write. Print the rounds kept."""
    run(rounds=1)
    moments = random.Random(0)

    def work(during_a_write, ready):
        def torn(tensors, path, metadata):
            save_file(tensors, path, metadata)
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        save_file = storage.save_file
        simulation = fp.Simulation(**arguments(rounds=10**6, checkpoint=folder))
        for step, record in enumerate(simulation):
            if step == 0:
                print(record.round - 1, flush=True)
                os.write(ready, b"!")
                storage.save_file = torn if during_a_write else save_file

    for attempt in range(12):
        wait, ready = os.pipe()
        child = _forked(lambda: work(attempt % 3 == 2, ready))  # noqa: B023
        os.close(ready)
        os.read(wait, 1)
        if attempt % 3 != 2:
            time.sleep(moments.uniform(0, 0.1))
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def hold(folder):
    for _ in fp.Simulation(**arguments(rounds=6, checkpoint=folder)):
        print("running", flush=True)
        sys.stdin.read()


def write_fixture(folder):
    run("convex", rounds=3, eval_every=1, checkpoint=folder).save(folder)
    for needless in ("report.html", ".fedpoint-lock"):
        (folder / needless).unlink(missing_ok=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]))
