"""What an expert writes by hand: one reused model, data preloaded as tensors, one client at a time."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import Dataset, default_collate

import fedpoint as fp
from benchmarks.contenders.plain_conditions import Average, Link, cohorts, draw_noise
from benchmarks.contenders.plain_steps import Batch, Network, local_rule
from benchmarks.job import Job, Outcome, score, timed_rounds


class Clients:
    """Tensors are joined and moved to the device once. Datasets and drifting data are read when needed."""

    def __init__(self, job: Job) -> None:
        self.job, self.method = job, job.method
        self.current = job.clients(0) if callable(job.clients) else job.clients
        self.lazy = isinstance(self.current[0], Dataset)
        self.sizes = [len(client if self.lazy else client[0]) for client in self.current]
        self.pooled = None
        if not self.lazy and not callable(job.clients):
            self.pooled = [torch.cat(parts).to(job.device) for parts in zip(*self.current, strict=True)]
            self.starts = [0, *torch.tensor(self.sizes).cumsum(0).tolist()]

    def begin(self, round: int) -> None:
        if callable(self.job.clients):
            self.current = self.job.clients(round)

    def batches(self, client: int) -> Iterator[Batch]:
        """Shuffled passes, for as long as the method's steps or epochs last."""
        size = self.sizes[client]
        batch_size = min(self.method.batch_size or size, size)
        steps = self.method.local_steps or self.method.local_epochs * -(-size // batch_size)
        while steps > 0:
            x, y = self._shuffled(client, steps * batch_size)
            yield from zip(x.split(batch_size), y.split(batch_size), strict=True)
            steps -= -(-len(x) // batch_size)

    def one_batch(self, client: int) -> Batch:
        return self._shuffled(client, self.method.batch_size or self.sizes[client])

    def _shuffled(self, client: int, most: int) -> Batch:
        device = self.job.device
        rows = torch.randperm(self.sizes[client], device=device if self.pooled else "cpu")[:most]
        if self.pooled:
            rows += self.starts[client]
            return [part.index_select(0, rows) for part in self.pooled]
        if self.lazy:
            return [
                part.to(device)
                for part in default_collate([self.current[client][row] for row in rows.tolist()])
            ]
        return [part.index_select(0, rows).to(device) for part in self.current[client]]


def run(job: Job, rounds: int) -> Outcome:
    network, clients, seconds = Network(job), Clients(job), []
    rule = local_rule(job.method, network)
    x, buffers = network.read(), [buffer.clone() for buffer in network.buffers]
    uplink, downlink = Link(job.uplink), Link(job.downlink, feedback=False)
    initial, held, models = x, {}, {}
    draws = cohorts(job.participation, len(clients.sizes))
    conditions = job.uplink or job.downlink or job.noise or isinstance(job.participation, fp.Buffered)
    adds_models = isinstance(job.method.aggregate, fp.Mean) and not conditions
    test = [part.to(job.device) for part in job.test]
    with tempfile.TemporaryDirectory() as folder:
        saved = time.monotonic()
        for round in timed_rounds(rounds, job.device, seconds):
            clients.begin(round)
            cohort = next(draws)
            total = sum(clients.sizes[client] for client in cohort)
            shares = {client: clients.sizes[client] / total for client in cohort}
            models[round] = x
            rule.begin(x, buffers, shares, clients.one_batch)
            average = Average(job.method.aggregate, x)
            summed = network.pieces(average.total)
            mean_buffers = [torch.zeros_like(buffer) for buffer in buffers]
            for client, staleness in cohort.items():
                start = models[round - staleness]
                if job.downlink:
                    earlier = held.get(client, initial)
                    start = held[client] = earlier + downlink.send(start - earlier)
                network.write(start, buffers)
                rule.train(client, shares[client], clients.batches(client))
                if buffers:
                    torch._foreach_add_(mean_buffers, network.buffers, alpha=shares[client])
                if adds_models:
                    torch._foreach_add_(summed, network.values, alpha=shares[client])
                    continue
                # With a downlink the clients' models are averaged, and not just their moves.
                update = network.read().sub_(models[round - staleness])
                if job.noise:
                    update += draw_noise(job.noise, update)
                average.add(uplink.send(update, client), shares[client] / (1 + staleness) ** 0.5)
            rule.end()
            x, buffers = average.total if adds_models and cohort else x + average.result(), mean_buffers
            if not isinstance(job.participation, fp.Buffered):
                models.clear()
            if job.eval_every and (round + 1) % job.eval_every == 0:
                network.write(x, buffers)
                score(network.model, *test)
            if job.checkpoint and (round + 1 == rounds or time.monotonic() > saved + 1):
                saved = _save(x, Path(folder))
    network.write(x, buffers)
    return Outcome(network.model, seconds)


def _save(x: Tensor, folder: Path) -> float:
    save_file({"x": x, "random": torch.get_rng_state()}, folder / "new")
    (folder / "new").replace(folder / "checkpoint")
    return time.monotonic()
