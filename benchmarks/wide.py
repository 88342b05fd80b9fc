"""Each feature of fedpoint beside a plain loop that does the same."""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from benchmarks import reporting
from benchmarks.cases import CASES, Case, job_of
from benchmarks.isolation import fresh_process
from benchmarks.measurement import Measurement, measure

SIDES = ("fedpoint", "plain")
_COLUMNS = ("case", "ms/round", "plain", "ratio", "job s", "plain", "loss", "plain")
_WIDTHS = (28, 8, 7, 6, 6, 6, 6, 6)
_SLOWEST = 1 / 1.1


def main(arguments: list[str]) -> int:
    parser = reporting.parser("wide", __doc__, CASES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--repeats", type=int, default=1, help="run the sides in turn, and keep the median pair"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        print("not measured: no GPU")
        return 0
    chosen = reporting.chosen(options.names, CASES)
    bases = {CASES[name].against for name in chosen}

    reporting.print_machine()
    reporting.print_row(_COLUMNS, _WIDTHS)
    rows: dict[str, dict[str, Any]] = {}
    for name, outcome in _measure_all([name for name in CASES if name in chosen or name in bases], options):
        if isinstance(outcome, Exception):
            rows[name] = {"case": name, "error": reporting.failure(outcome)}
            print(f"{name:{_WIDTHS[0]}}  {rows[name]['error']}", flush=True)
            print(outcome.__cause__ or "", file=sys.stderr)
        else:
            rows[name] = _report(name, *outcome, base=rows.get(CASES[name].against, {}))
        reporting.write_json(options.json, list(rows.values()))
    print("\nratio: the plain loop's time over fedpoint's, per round unless it says 'whole job'")
    return int(not all(row.get("agrees") for row in rows.values()))


def _measure_all(
    names: list[str], options: argparse.Namespace
) -> Iterator[tuple[str, list[Measurement] | Exception]]:
    """Cases share a process, which is replaced after a failure."""
    with ExitStack() as stack:

        def restart() -> Executor:
            stack.close()
            return stack.enter_context(fresh_process(options.device, options.core))

        worker = restart()
        for name in names:
            case = CASES[name]
            counts = {"fedpoint": case.longer * case.rounds, "plain": case.rounds} | options.rounds
            rounds = [counts[side if callable(case.build) else "plain"] for side in SIDES]
            pairs: list[list[Measurement]] = []
            try:
                for _ in range(options.repeats):
                    pairs.append([])
                    for side, count in zip(SIDES, rounds, strict=True):
                        worker = restart() if case.cold else worker
                        pairs[-1].append(worker.submit(_work, name, side, count, rounds[1], options).result())
                pairs.sort(key=lambda pair: _ratio(case, *pair))
                outcome: list[Measurement] | Exception = pairs[(len(pairs) - 1) // 2]
            except Exception as error:
                outcome, worker = error, restart()
            yield name, outcome


def _work(name: str, side: str, rounds: int, plain_rounds: int, options: argparse.Namespace) -> Measurement:
    if not callable(interface := CASES[name].build):
        return interface.measure(side, rounds, options.device)
    job = job_of(CASES[name], device=options.device, compile=options.compile)
    return measure(job, side, rounds, [plain_rounds])


def _ratio(case: Case, own: Measurement, plain: Measurement) -> float:
    return plain.job_seconds_at(own.rounds) / own.job_seconds if case.whole else plain.round_ms / own.round_ms


def _report(name: str, own: Measurement, plain: Measurement, base: dict[str, Any]) -> dict[str, Any]:
    case = CASES[name]
    scores = own.scores[plain.rounds], plain.scores[plain.rounds]
    ratio = _ratio(case, own, plain)
    row = {"case": name, "ratio": ratio, "agrees": case.band.holds(*scores)}
    remarks = ["SLOWER"] * (ratio < _SLOWEST) + ["DISAGREES"] * (not row["agrees"])
    remarks += ["whole job"] * case.whole
    if "fedpoint" in base:
        row["over_base"] = own.round_ms / base["fedpoint"]["round_ms"]
        remarks.append(f"{row['over_base']:.2f}x {case.against}")
    times = (own.round_ms, plain.round_ms, ratio, own.job_seconds, plain.job_seconds)
    reporting.print_row(
        (name, *times, scores[0][0], scores[1][0], "; ".join(filter(None, [*remarks, own.remark]))), _WIDTHS
    )
    return row | {"fedpoint": asdict(own), "plain": asdict(plain)}
