"""`fp.iterate` beside a plain loop: noisy random block updates of a contraction, all trials at once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import fedpoint as fp
from benchmarks.job import now
from benchmarks.measurement import Measurement

BLOCKS, WIDTH, TRIALS, CHANCE, NOISE = 20, 10, 100, 0.5, 0.01


def measure_iteration(contender: str, steps: int, device: str) -> Measurement:
    """The score is the mean final distance from the fixed point, which is zero."""
    size = BLOCKS * WIDTH
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size))).Q
    matrix = torch.tensor(0.9 * rotation, device=device)

    def contract(x: Tensor) -> Tensor:
        return (x.reshape(-1, size) @ matrix).view_as(x)

    x0 = matrix.new_ones(BLOCKS, WIDTH)
    run = _with_fedpoint if contender == "fedpoint" else _by_hand
    start = now(device)
    run(contract, x0, 1)
    warm = now(device)
    distance = run(contract, x0, steps).flatten(1).norm(dim=1).mean().item()
    end = now(device)
    return Measurement(steps, 1000 * (end - warm) / steps, end - start, scores={steps: (distance, 0.0)})


def _with_fedpoint(function: Callable[[Tensor], Tensor], x0: Tensor, steps: int) -> Tensor:
    conditions = {"participation": fp.Bernoulli(CHANCE), "noise": fp.Gaussian(NOISE)}
    operator = fp.operators.Operator(function)
    return fp.iterate(operator, x0, steps=steps, trials=TRIALS, fixed_point=0 * x0, **conditions).x


def _by_hand(function: Callable[[Tensor], Tensor], x0: Tensor, steps: int) -> Tensor:
    x, history = x0.repeat(TRIALS, 1, 1), x0.new_empty(2, steps, TRIALS)
    for step in range(steps):
        image = function(x)
        history[0, step], history[1, step] = (x - image).flatten(1).norm(dim=1), x.flatten(1).norm(dim=1)
        active = torch.rand(TRIALS, BLOCKS, 1, device=x.device) < CHANCE
        x = torch.where(active, image.add_(torch.randn_like(x), alpha=NOISE), x)
    return x
