"""The standard workloads beside the plain loop and the peers. Other suites: python -m benchmarks SUITE."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import reporting
from benchmarks.contenders import CONTENDERS
from benchmarks.data import Images
from benchmarks.isolation import fresh_process
from benchmarks.job import Job
from benchmarks.measurement import EXACT, Measurement, exact_change, measure
from benchmarks.workloads import WORKLOADS

_COLUMNS = ("contender", "rounds", "ms/round", "ratio", "to bf16", "job s", "job ratio", "loss", "accuracy")
_WIDTHS = (13, 6, 8, 6, 7, 7, 9, 6, 8)
_LEGEND = f"""
ms/round   steady state: the median over five stretches of the later half of the rounds
ratio      ms/round over fedpoint's; "to bf16": over fedpoint's in bf16
job s      the whole job with start-up and compilation, from empty caches
job ratio  for a job of fedpoint's length; ~ extends a shorter run at its steady rate
agrees     test loss and accuracy are within the band of fedpoint's after as many rounds
exact      distance from fedpoint's weights over the distance moved, without randomness (limit {EXACT:g})"""


def main(arguments: list[str]) -> int:
    parser = reporting.parser("", __doc__, WORKLOADS)
    parser.add_argument("--contenders", type=_contenders, default=list(CONTENDERS), metavar="NAME,...")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="instead of each workload's own")
    for name in ("fashion", "cifar"):
        variable = f"FEDPOINT_{name.upper()}"
        help = f"a local copy of the data (default: ${variable}, else as fp.datasets finds it)"
        parser.add_argument(
            f"--{name}", type=Path, default=os.environ.get(variable), metavar="PATH", help=help
        )
    options = parser.parse_intermixed_args(arguments)

    reporting.print_machine()
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        images = Images(options.fashion, options.cifar, Path(scratch))
        for name in reporting.chosen(options.names, WORKLOADS):
            for row in _compare(name, images, options):
                rows.append({"workload": name} | row)
                reporting.write_json(options.json, rows)
    print(_LEGEND)
    return int(not all(row.get("agrees", True) and "error" not in row for row in rows))


def _contenders(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in CONTENDERS]:
        raise argparse.ArgumentTypeError(
            f"nothing is called {unknown[0]!r}. Choose from {', '.join(CONTENDERS)}"
        )
    return text.split(",")


def _compare(name: str, images: Images, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Measure the contenders of one workload in turn, fedpoint first."""
    workload = WORKLOADS[name]
    device = options.device or workload.device
    print(
        f"\n{name} ({'one CPU thread' if device == 'cpu' else 'GPU'}). {workload.build.__doc__}", flush=True
    )
    if device == "cuda" and not torch.cuda.is_available():
        print("not measured: no GPU")
        yield {"skipped": "no GPU"}
        return
    print(f"Band: {workload.band.loss:.0%} of the loss, {100 * workload.band.accuracy:g} points of accuracy.")
    reporting.print_row(_COLUMNS, _WIDTHS)
    rounds = {one: options.rounds.get(one, count) for one, count in workload.rounds.items()}
    rounds = {one: count for one, count in rounds.items() if one in options.contenders}
    build = partial(workload.job, images, device=device, compile=options.compile)
    measured: dict[str, Measurement] = {}
    own_change = None
    for contender, count in rounds.items():
        if not find_spec(package := CONTENDERS[contender].package):
            print(f"{contender:{_WIDTHS[0]}}  skipped: {package} is not installed")
            yield {"contender": contender, "skipped": "not installed"}
            continue
        also_score = list(rounds.values()) if contender == _own(rounds) else []
        try:
            with fresh_process(device, options.core) as worker:
                work = (build, contender, count, also_score, len(rounds) > 1)
                measured[contender], change = worker.submit(_work, *work).result()
        except Exception as error:
            print(f"{contender:{_WIDTHS[0]}}  {reporting.failure(error)}", flush=True)
            print(error.__cause__ or "", file=sys.stderr)
            yield {"contender": contender, "error": reporting.failure(error)}
            continue
        row = {"contender": contender, "device": device} | asdict(measured[contender])
        if contender == _own(rounds):
            own_change = change
        elif own := measured.get(_own(rounds)):
            row["agrees"] = workload.band.holds(measured[contender].scores[count], own.scores[count])
            row["fedpoint_scores"] = own.scores[count]
            if change is not None and own_change is not None:
                row["exact"] = float(np.linalg.norm(change - own_change) / np.linalg.norm(own_change))
                row["agrees"] &= row["exact"] <= EXACT
        row |= _ratios(contender, measured)
        _print(row)
        yield row


def _own(rounds: dict[str, int]) -> str:
    """The run of fedpoint that the others must agree with."""
    return "fedpoint" if "fedpoint" in rounds else "fedpoint-bf16"


def _work(
    build: Callable[[], Job], contender: str, rounds: int, also_score: list[int], check: bool
) -> tuple[Measurement, np.ndarray | None]:
    job = build()
    measurement = measure(job, contender, rounds, also_score)
    return measurement, exact_change(job, contender) if check and not CONTENDERS[
        contender
    ].precision else None


def _ratios(contender: str, measured: dict[str, Measurement]) -> dict[str, Any]:
    """A peer in bf16 is held only against fedpoint in bf16."""
    if contender.startswith("fedpoint"):
        return {}
    peer, in_bf16 = measured[contender], measured.get("fedpoint-bf16")
    ratios: dict[str, Any] = {"ratio_to_bf16": peer.round_ms / in_bf16.round_ms} if in_bf16 else {}
    if own := in_bf16 if CONTENDERS[contender].precision else measured.get("fedpoint"):
        ratios["ratio"] = peer.round_ms / own.round_ms
        ratios["job_ratio"] = peer.job_seconds_at(own.rounds) / own.job_seconds
        ratios["extended"] = peer.rounds != own.rounds
    return ratios


def _print(row: dict[str, Any]) -> None:
    loss, accuracy = row["scores"][row["rounds"]]
    remarks = [row["remark"]] if row["remark"] else []
    if "exact" in row:
        remarks.insert(0, f"exact {row['exact']:.0e}")
    if "agrees" in row:
        verdict = "agrees" if row["agrees"] else "DISAGREES"
        remarks.insert(0, "{} with {:.3f}, {:.1%}".format(verdict, *row["fedpoint_scores"]))
    job_ratio = f"{'~' * row['extended']}{row['job_ratio']:.2f}" if "job_ratio" in row else ""
    speed = (
        row["round_ms"],
        row.get("ratio", ""),
        row.get("ratio_to_bf16", ""),
        row["job_seconds"],
        job_ratio,
    )
    cells = (row["contender"], row["rounds"], *speed, loss, f"{accuracy:.1%}", "; ".join(remarks))
    reporting.print_row(cells, _WIDTHS)
