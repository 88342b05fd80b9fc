"""More than one process: a local step beside Adam's, two workers beside one, and a slow link."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

import fedpoint as fp
from benchmarks import reporting, slow_link
from benchmarks.data import clusters
from benchmarks.isolation import fresh_process
from benchmarks.measurement import steady_ms
from benchmarks.workloads import one_epoch
from examples.transformer import LanguageModel

Row = dict[str, Any]
_MEGABITS = 100
_MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "linear": (partial(nn.Linear, 20, 2), 60),
    "transformer": (LanguageModel, 12),
    "resnet": (fp.ResNet18, 3),
}
"""Each with the rounds to time."""
_METHODS = {"SAVIC": fp.SAVIC(), "SAVIC, local": fp.SAVIC(scope="local"), "DiLoCo": fp.DiLoCo()}


def _step_ms(name: str, method: Any, device: str) -> tuple[float, float]:
    """A step's median time within a round, and its mean with the round's own work. No method means Adam."""
    build, rounds = _MODELS[name]
    model = build().to(device)
    opt = fp.LocalOptimizer(model, method) if method else torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    times = torch.empty(rounds + 1, _METHODS["SAVIC"].local_steps, dtype=torch.float64)
    for slot in times.view(-1):
        began = time.perf_counter()
        opt.step()
        if device == "cuda":
            torch.cuda.synchronize()
        slot.fill_(1000 * (time.perf_counter() - began))
    return times[1:].median().item(), statistics.median(times[1:].mean(1).tolist())


def steps(options: argparse.Namespace) -> Iterator[Row]:
    widths = (26, 8, 8, 6, 10)
    reporting.print_row(("optimizer step", "ms", "Adam", "cost", "with round"), widths)
    with fresh_process(options.device, options.core) as worker:
        for name in _MODELS:
            adam, _ = worker.submit(_step_ms, name, None, options.device).result()
            for label, method in _METHODS.items():
                own, mean = worker.submit(_step_ms, name, method, options.device).result()
                reporting.print_row((f"{name}, {label}", own, adam, own / adam, mean / adam), widths)
                yield {"model": name, "method": label, "ms": own, "adam_ms": adam, "mean_ms": mean}
    print("cost: time over torch.optim.Adam's; with round: the synchronization's arithmetic included")


def workers(options: argparse.Namespace) -> Iterator[Row]:
    """The cnn workload, on made-up images of the same shape. Each process has one thread."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    clients, model = fp.partition(clusters(60_000, (1, 28, 28))[0], 1000), fp.CNN((1, 28, 28))
    settings = {"rounds": options.rounds.get("fedpoint", 12), "participation": fp.Cohort(50), "device": "cpu"}
    widths, rows = (26, 8, 8, 6, 10), []
    reporting.print_row(("cnn", "ms/round", "job s", "ratio", "train loss"), widths)
    for count in (1, 2):
        began = time.perf_counter()
        result = fp.simulate(
            model, clients, one_epoch(10, lr=0.02), workers=count, progress=False, **settings
        )
        job, last = time.perf_counter() - began, float(result.history["train_loss"].iloc[-1])
        round_ms = steady_ms(result.history["seconds"][1:].tolist())
        rows.append({"workers": count, "round_ms": round_ms, "job_seconds": job, "train_loss": last})
        reporting.print_row((f"workers={count}", round_ms, job, rows[0]["round_ms"] / round_ms, last), widths)
    yield from rows


def link(options: argparse.Namespace) -> Iterator[Row]:
    with ExitStack() as stack:
        try:
            hosts, limited = stack.enter_context(slow_link.limited_hosts(_MEGABITS)), True
        except OSError, subprocess.CalledProcessError:
            hosts, limited = [slow_link.Host([], "lo")] * 2, False
            print("The link could not be limited (that takes root, ip and tc), so the ratio is of bytes.")
        rows = slow_link.race(hosts, list(slow_link.CONTENDERS))
    widths, measure = (26, 8, 8, 6, 10, 6), "seconds" if limited else "megabytes"
    title = f"loss {slow_link.TARGET_LOSS} at {_MEGABITS} Mbit/s" if limited else "on loopback"
    reporting.print_row((title, "seconds", "MB sent", "steps", "over DDP", "loss"), widths)
    for row in rows:
        cells = row["seconds"], row["megabytes"], row["steps"], rows[-1][measure] / row[measure], row["loss"]
        remark = "STOPPED ABOVE THE TARGET" * (row["loss"] > slow_link.TARGET_LOSS)
        reporting.print_row((row["contender"], *cells, remark), widths)
        yield row | {"limited": limited}


PARTS = {"step": steps, "workers": workers, "link": link}


def main(arguments: list[str]) -> int:
    parser = reporting.parser("distributed", __doc__, PARTS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the optimizer's step")
    options = parser.parse_intermixed_args(arguments)
    reporting.print_machine()
    rows: list[Row] = []
    for name in reporting.chosen(options.names, PARTS):
        print()
        rows += [{"part": name} | row for row in PARTS[name](options)]
        reporting.write_json(options.json, rows)
    return 0
