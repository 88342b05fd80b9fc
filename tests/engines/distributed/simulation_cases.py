"""Simulations that three ranks share. Run it under torchrun, with a folder for the reports."""

import contextlib
import io
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from engines.distributed.problems import clients, network, weights
from engines.distributed.processes import error_of, report
from torch.nn.functional import cross_entropy

import fedpoint as fp
from fedpoint.engines.simulator import spreading

SIZES = (9, 30, 0, 4, 17, 12, 6)
STEPS = {"local_steps": 3, "batch_size": 8}
STATEFUL = {
    "method": fp.SAVIC(lr=0.01, correct_drift=True, **STEPS),
    "participation": fp.Cohort(4),
    "uplink": fp.TopK(0.5),
    "downlink": fp.Quantize(8),
}
RANK = int(os.environ.get("RANK", 0))


def spoils_one_client(model, batch):
    return cross_entropy(model(batch[0]), batch[1]) / (len(batch[0]) != 4)


RUNS = {
    "plain": {"test": clients([20], 1)[0]},
    "state and links": STATEFUL | {"noise": fp.Gaussian(0.001), "trials": 2},
    "BatchNorm": {"model": network(norm=True), "method": fp.SAVIC(lr=0.01, statistic="fresh-mean", **STEPS)},
    "idle ranks": {"model": network(norm=True), "participation": fp.Bernoulli(0.15)},
    "buffered": {"participation": fp.Buffered(3), "method": fp.DiLoCo(**STEPS), "downlink": fp.TopK(0.5)},
    "epochs and a sweep": {"method": fp.FedAvg(local_epochs=1, batch_size=8), "sweep": {"lr": [0.1, 0.01]}},
    "drops": {"objective": spoils_one_client, "method": fp.Scaffold(**STEPS)},
    "median": {"objective": spoils_one_client, "method": fp.FedAvg(aggregate=fp.Median(), **STEPS)},
    "trimmed ties": {
        "method": fp.FedAvg(aggregate=fp.TrimmedMean(0.2), **STEPS),
        "uplink": fp.Round(0.05),
        "trials": 2,
    },
    "drift": {"clients": lambda round: clients(SIZES[round:] + SIZES[:round], round), "method": fp.FedVARP()},
    "convergence": {"model": fp.Softmax(4, 3, l2=0.5), "method": fp.LBFGS(), "tolerance": 1e-4, "rounds": 40},
    "divergence": {"model": fp.Softmax(4, 3), "method": fp.FedAvg(**STEPS), "sweep": {"lr": [0.1, 1e80]}},
}


def simulation(**changes):
    plain = {"model": network(), "clients": clients(SIZES), "method": fp.SAVIC(lr=0.01, **STEPS)}
    return fp.Simulation(**plain | {"rounds": 5, "device": "cpu"} | changes)


def digest(result):
    history = torch.tensor(result.history.drop(columns="seconds").to_numpy(float))
    models = torch.stack([weights(model) for model in result.models])
    return {"models": models, "history": history, "drops": torch.tensor(result.drops.to_numpy(int))}


def shared(**changes):
    return digest(simulation(workers=3, **changes).run())


def one_rank_leaves():
    run = simulation(workers=3, **STATEFUL)
    for record in run:
        if (RANK, record.round) == (0, 1):
            run.state_dict()
        if (RANK, record.round) == (1, 2):
            break
    return run.result().rounds, digest(run.run())


def resumed(folder):
    # Only rank 0's folder exists, as on machines with no shared disk.
    folder, shown = folder / f"disk-{RANK}", io.StringIO()
    shared(rounds=2, checkpoint=folder, **STATEFUL)
    with contextlib.redirect_stderr(shown):
        result = shared(checkpoint=folder, progress=True, model=network(seed=RANK), **STATEFUL)
    return result, folder.exists(), "round" in shown.getvalue()


def failing_rank():
    def objective(model, batch):
        if armed and os.environ["RANK"] == "1":
            raise KeyError("a broken batch")
        return cross_entropy(model(batch[0]), batch[1])

    armed = []
    run = simulation(workers=3, objective=objective, compile=False)
    armed.append(True)
    return error_of(run.run)


def rank_0_alone():
    spreading.JOIN_TIMEOUT = timedelta(seconds=0.5)
    return (digest(simulation(**RUNS["plain"]).run()), error_of(shared)) if RANK == 0 else None


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cases = {name: partial(shared, **changes) for name, changes in RUNS.items()} | {
        "leaving": one_rank_leaves,
        "resumed": partial(resumed, folder),
        "other data": partial(error_of, shared, clients=clients(SIZES, RANK // 2)),
        "failing": failing_rank,
        "alone": rank_0_alone,
    }
    report(cases, folder, RANK)
