"""Gradients from loss values alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.errors import check_count, check_number
from fedpoint.methods.protocol import Batch


@dataclass(frozen=True)
class ZerothOrder:
    """`g = mean of u * (f(y + radius u) - f(y - radius u)) / (2 radius)` over random sign vectors `u`."""

    directions: int = 1
    radius: float = 1e-3

    def __post_init__(self) -> None:
        check_count("ZerothOrder's directions", self.directions)
        check_number("ZerothOrder's radius", self.radius, above=0)

    def estimate(self, batch: Batch, y: Tensor) -> Tensor:
        total = torch.zeros_like(y)
        for keys in streams.words(batch.keys("directions"), self.directions).T:
            signs = streams.signs(keys, y.shape[1], y)
            above, below = batch.losses([y.add(signs, alpha=self.radius), y.sub(signs, alpha=self.radius)])
            total.addcmul_(signs, (above - below)[:, None], value=0.5 / (self.radius * self.directions))
        return total
