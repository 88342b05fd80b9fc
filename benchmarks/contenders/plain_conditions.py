"""The plain loop's participation, compression, noise and aggregation. fedpoint's objects only name them."""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fedpoint as fp


def cohorts(participation: Any, population: int) -> Iterator[dict[int, int]]:
    """For each round, the clients that take part and how many rounds old their model is."""
    random = np.random.default_rng(0)
    if isinstance(participation, fp.Buffered):
        yield from _arrivals(participation.size, participation.delays, population, random)
    for round in count():
        match participation:
            case fp.Cohort(size=size):
                cohort = random.choice(population, size, replace=False)
            case fp.Bernoulli(p=p):
                cohort = np.flatnonzero(random.random(population) < p)
            case fp.Trace(mask=mask):
                cohort = np.flatnonzero(mask[round])
            case _:
                cohort = np.arange(population)
        yield dict.fromkeys(cohort.tolist(), 0)


def _arrivals(
    size: int, delay: float, population: int, random: np.random.Generator
) -> Iterator[dict[int, int]]:
    jobs = sorted((random.exponential(delay), client, 0) for client in range(population))
    for round in count():
        done = [heapq.heappop(jobs) for _ in range(size)]
        for _, client, _ in done:
            heapq.heappush(jobs, (done[-1][0] + random.exponential(delay), client, round + 1))
        yield {client: round - started for _, client, started in done}


class Link:
    """A compressor, with error feedback for each sender if it is biased."""

    def __init__(self, compressor: Any, feedback: bool = True) -> None:
        self.compressor, self.residuals = compressor, {}
        self.feedback = feedback and compressor is not None and compressor.feeds_back
        self.unbiased = feedback and not self.feedback

    def send(self, v: Tensor, sender: int = 0) -> Tensor:
        if sender in self.residuals:
            v = v + self.residuals[sender]
        received = self._compress(v)
        if self.feedback:
            self.residuals[sender] = v - received
        return received

    def _compress(self, v: Tensor) -> Tensor:
        match self.compressor:
            case fp.Quantize(bits=bits):
                step = v.abs().max().clamp(min=1e-30) / (2 ** (bits - 1) - 1)
                return (v / step).add_(torch.rand_like(v) if self.unbiased else 0.5).floor_().mul_(step)
            case fp.Round(step=step):
                return (v / step).round_().mul_(step)
            case fp.TopK(fraction=fraction):
                kept = v.abs().topk(math.ceil(fraction * len(v)), sorted=False).indices
                return torch.zeros_like(v).index_copy_(0, kept, v[kept])
            case fp.RandK(fraction=fraction):
                kept = torch.randperm(len(v), device=v.device)[: math.ceil(fraction * len(v))]
                return torch.zeros_like(v).index_copy_(0, kept, v[kept] / (fraction if self.unbiased else 1))
        return v


def draw_noise(noise: Any, like: Tensor) -> Tensor:
    match noise:
        case fp.Gaussian():
            drawn = torch.randn_like(like)
        case fp.Uniform():
            drawn = torch.empty_like(like).uniform_(-1, 1)
        case fp.Weibull(theta=theta):
            uniform = torch.empty_like(like).uniform_(-1, 1)
            drawn = uniform.abs().clamp_(min=1e-9).log_().neg_().pow_(theta).copysign_(uniform)
        case fp.StudentT(df=df):
            drawn = torch.distributions.StudentT(like.new_full((), df), validate_args=False).sample(
                like.shape
            )
    return drawn.mul_(noise.scale)


class Average:
    """Means are summed as updates arrive. The median and the trimmed mean assume equal weights."""

    def __init__(self, aggregator: Any, like: Tensor) -> None:
        self.aggregator, self.total, self.updates = aggregator, torch.zeros_like(like), []

    def add(self, update: Tensor, share: float) -> None:
        if isinstance(self.aggregator, fp.Median | fp.TrimmedMean):
            self.updates.append(update)
            return
        if isinstance(self.aggregator, fp.ClippedMean):
            update *= (self.aggregator.radius / update.norm()).clamp_(max=1)
        self.total.add_(update, alpha=share)

    def result(self) -> Tensor:
        if not (size := len(self.updates)):
            return self.total
        is_median = isinstance(self.aggregator, fp.Median)
        cut = (size - 1) // 2 if is_median else int(self.aggregator.fraction * size)
        return torch.stack(self.updates, 1).sort().values[:, cut : size - cut].mean(1)
