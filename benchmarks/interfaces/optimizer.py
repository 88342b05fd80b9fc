"""Whole training steps with `fp.LocalOptimizer`, beside local steps of `torch.optim` and an all-reduce.

Alone in its process group, a side pays for its collectives but waits for no peer. Further ranks run on the
CPU, each on a core of its own if there are enough.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fedpoint as fp
from benchmarks.contenders.plain_steps import Batch, Network, Scaled, join
from benchmarks.data import Pair
from benchmarks.job import Job, now, score, timed_rounds
from benchmarks.measurement import Measurement, steady_ms


def take_steps(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Batch]) -> None:
    for x, y in batches:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


class ByHand:
    """Fused SGD for FedAvg, and fused AdamW with an outer step for DiLoCo. SAVIC is the plain loop's."""

    def __init__(self, job: Job, groups: list[dict[str, Any]]) -> None:
        self.network, method = Network(job), job.method
        self.x, self.savic, self.outer = self.network.read(), None, None
        if isinstance(method, fp.SAVIC):
            self.savic = Scaled(method, self.network, dist.all_reduce)
        else:
            kind = torch.optim.SGD if isinstance(method, fp.FedAvg) else torch.optim.AdamW
            self.inner = kind(groups, method.lr, weight_decay=method.weight_decay, fused=True)
        if outer := method.outer:
            self.outer = torch.optim.SGD([self.x], outer.lr, outer.momentum, nesterov=True, fused=True)

    def __call__(self, batches: list[Batch]) -> None:
        network, buffers = self.network, self.network.buffers
        if savic := self.savic:
            # The first statistic is of the first step's gradient, so with the same dropout.
            with nullcontext() if savic.mass else torch.random.fork_rng():
                savic.begin(self.x, buffers, {0: 1 / dist.get_world_size()}, lambda client: batches[0])
            savic.train(0, 1 / dist.get_world_size(), batches)
            dist.all_reduce(savic.next_momentum)
            savic.end()
        else:
            take_steps(network.model, self.inner, batches)
        dist.all_reduce(mean := join(network.values + buffers).div_(dist.get_world_size()))
        x, *rest = mean.split([len(self.x), *map(Tensor.numel, buffers)])
        if self.outer:
            self.x.grad = torch.sub(self.x, x, out=x)
            self.outer.step()
        network.write(self.x if self.outer else x, list(map(Tensor.view_as, rest, buffers, strict=True)))


class Training(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Pair, Pair]]
    method: Any
    groups: bool = False
    """Whether the later half of the parameters take a third of the step size."""
    ranks: int = 1

    def measure(self, side: str, rounds: int, device: str) -> Measurement:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(self.ranks, spawn) as others:
            run = partial(self._run, side, rounds, device if self.ranks == 1 else "cpu", f"{folder}/store")
            for rank in range(1, self.ranks):
                others.submit(run, rank)
            return run(0)

    def _run(self, side: str, rounds: int, device: str, store: str, rank: int) -> Measurement:
        if rank and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {(max(os.sched_getaffinity(0)) - rank) % (os.cpu_count() or 1)})
        dist.init_process_group(
            "gloo" if device == "cpu" else None, f"file://{store}", rank=rank, world_size=self.ranks
        )
        torch.manual_seed(0)
        model, method, seconds = self.model().to(device), self.method, []
        (x, y), test = ([part.to(device) for part in pair] for pair in self.data())
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": trained}]
        if self.groups:
            half = len(trained) // 2
            groups = [{"params": trained[:half]}, {"params": trained[half:], "lr": method.lr / 3}]
        torch.manual_seed(rank)
        start = now(device)
        if side == "fedpoint":
            run_round = partial(take_steps, model, fp.LocalOptimizer(model, method, params=groups))
        else:
            run_round = ByHand(Job(model, None, method, test, device=device), groups)
        for _ in timed_rounds(rounds, device, seconds):
            draws = torch.randint(len(x), (method.local_steps, method.batch_size), device=device)
            run_round([(x[rows], y[rows]) for rows in draws])
        job_seconds = now(device) - start
        dist.destroy_process_group()
        return Measurement(rounds, steady_ms(seconds), job_seconds, scores={rounds: score(model, *test)})
