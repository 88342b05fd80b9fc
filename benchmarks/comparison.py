"""`fp.compare` beside a call of `fp.simulate` for each step size and seed: 64-64-10 on digits."""

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.isolation import fresh_process

STEPS, SEEDS, CLIENTS = [0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 3.0], 5, 10
_WIDTHS = (6, 12, 14, 8, 18)


def measure(together: bool, rounds: int, device: str) -> tuple[float, float]:
    """Seconds, and the test accuracy at the step with the best validation loss, after a round to warm up."""
    import fedpoint as fp
    from benchmarks.job import now

    (x, y), test, _ = fp.datasets.digits()
    clients, validation = fp.partition((x[200:], y[200:]), CLIENTS, fp.Dirichlet(0.3)), (x[:200], y[:200])
    model = partial(fp.MLP, 64, 10, 64)
    warnings.filterwarnings("ignore", ".*Widen the grid")

    def run_once(source: Any, lr: float, rounds: int, **options: Any) -> Any:
        return fp.simulate(source, clients, fp.FedAvg(lr=lr), rounds=rounds, device=device, **options)

    run_once(model, 0.1, 1, test=test)
    start = now(device)
    if together:
        options = {"grid": {"lr": STEPS}, "validation": validation, "test": test, "device": device}
        comparison = fp.compare(model, clients, [fp.FedAvg()], rounds=rounds, trials=SEEDS, **options)
        accuracy = comparison.table()["test_accuracy"].item()
    else:
        runs = [
            [
                run_once(model, lr, rounds, seed=seed, test=validation, eval_every=rounds)
                for seed in range(SEEDS)
            ]
            for lr in STEPS
        ]
        losses = [sum(run.history["test_loss"].fillna(1e9).iloc[-1] for run in seeds) for seeds in runs]
        tested = [run_once(run.model, 0, 0, test=test) for run in runs[losses.index(min(losses))]]
        accuracy = sum(run.history["test_accuracy"].item() for run in tested) / SEEDS
    return now(device) - start, accuracy


def main(arguments: list[str]) -> int:
    import torch

    from benchmarks.reporting import print_machine, print_row, write_json

    parser = argparse.ArgumentParser("python -m benchmarks comparison", description=__doc__)
    parser.add_argument("--device", action="append", choices=["cpu", "cuda"], help="default: all there are")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--core", type=int, help="the core for CPU runs (default: the last)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options, rows = parser.parse_args(arguments), []
    print_machine()
    print_row(["device", "compare, s", "40 calls, s", "ratio", "test accuracies"], _WIDTHS)
    for device in options.device or ["cpu", *["cuda"] * torch.cuda.is_available()]:
        row: dict[str, Any] = {"device": device, "rounds": options.rounds}
        for name in ("compare", "separate"):
            with fresh_process(device, options.core) as worker:
                figures = worker.submit(measure, name == "compare", options.rounds, device).result()
            row[f"{name}_seconds"], row[f"{name}_accuracy"] = figures
        row["ratio"] = row["separate_seconds"] / row["compare_seconds"]
        accuracies = f"{row['compare_accuracy']:.1%}, {row['separate_accuracy']:.1%}"
        print_row(
            [device, row["compare_seconds"], row["separate_seconds"], row["ratio"], accuracies], _WIDTHS
        )
        rows.append(row)
    write_json(options.json, rows)
    return 0
