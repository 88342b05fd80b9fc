"""Logistic FedGD on tvopt's own cost and gradient solver."""

import numpy as np
from tvopt import costs, solvers

from benchmarks.contenders.numpy_loop import federate
from benchmarks.job import Job, Outcome

# tvopt calls `float` on arrays of one entry, which NumPy no longer allows.
costs.float = lambda value: np.asarray(value).item()


def run(job: Job, rounds: int) -> Outcome:
    # tvopt's cost is a sum over rows, not a mean.
    local = [
        costs.LogisticRegression(x.numpy(), y.numpy().copy(), job.model.l2 * len(x)) for x, y in job.clients
    ]

    def step(client: int, z: np.ndarray) -> np.ndarray:
        cost = local[client]
        return solvers.gradient({"f": cost}, job.method.lr / cost.m, x_0=z[:, None], num_iter=1)[:, 0]

    return federate(job, rounds, step)
