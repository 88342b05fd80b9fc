"""`fp.iterate` beside a plain loop: random block updates of a contraction, all trials at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import fedpoint as fp
from benchmarks.job import now
from benchmarks.measurement import Measurement

Map = Callable[[Tensor], Tensor]


def rotation(x0: Tensor) -> Map:
    torch.manual_seed(0)
    matrix = 0.9 * torch.linalg.qr(torch.randn(x0.numel(), x0.numel()).to(x0)).Q
    return lambda x: (x.reshape(-1, len(matrix)) @ matrix).view_as(x)


def diffusion(x0: Tensor) -> Map:
    """So cheap that the loop around it is most of the work."""
    return lambda x: (x.roll(1, -2) + x.roll(-1, -1)).mul_(0.499)


class Iterating(NamedTuple):
    operator: Callable[[Tensor], Map]
    shape: tuple[int, int]
    trials: int
    chance: float | None = 0.5
    noise: float | None = 0.01

    def measure(self, side: str, steps: int, device: str) -> Measurement:
        """The score is the mean distance from the fixed point, which is zero, over all steps and trials."""
        x0 = torch.ones(self.shape, dtype=torch.float64, device=device)
        function, run = self.operator(x0), self._with_fedpoint if side == "fedpoint" else self._by_hand
        start = now(device)
        run(function, x0, 1)
        warm = now(device)
        distance = float(run(function, x0, steps))
        end = now(device)
        return Measurement(steps, 1000 * (end - warm) / steps, end - start, scores={steps: (distance, 0.0)})

    def _with_fedpoint(self, function: Map, x0: Tensor, steps: int) -> float:
        result = fp.iterate(
            fp.operators.Operator(function),
            x0,
            steps=steps,
            trials=self.trials,
            fixed_point=0 * x0,
            participation=self.chance and fp.Bernoulli(self.chance),
            noise=self.noise and fp.Gaussian(self.noise),
        )
        return result.history["distance"].mean()

    def _by_hand(self, function: Map, x0: Tensor, steps: int) -> Tensor:
        x, fixed_point = x0.repeat(self.trials, 1, 1), 0 * x0
        history = x0.new_empty(2, steps + 1, self.trials)
        for step in range(steps + 1):
            image = function(x)
            history[0, step] = (x - image).flatten(1).norm(dim=1)
            history[1, step] = (x - fixed_point).flatten(1).norm(dim=1)
            if step == steps:
                break
            if self.noise:
                image.add_(torch.randn_like(x), alpha=self.noise)
            if self.chance:
                image = image.where(torch.rand(*x.shape[:2], 1, device=x.device) < self.chance, x)
            x = image
        return history[1].mean()
