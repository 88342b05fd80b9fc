"""What the suites share on the command line: options, rows of text and the JSON file."""

import argparse
import json
import platform
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import CONTENDERS

_PACKAGES = ("fedpoint", "torch", "numpy", "pfl", "fedjax", "jax", "tvopt")


def parser(suite: str, description: str, names: Collection[str]) -> argparse.ArgumentParser:
    def matching(pattern: str) -> list[str]:
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            raise argparse.ArgumentTypeError(f"nothing is called {pattern!r}. Choose from {', '.join(names)}")
        return found

    options = argparse.ArgumentParser(f"python -m benchmarks {suite}".strip(), description=description)
    options.add_argument("names", nargs="*", type=matching, help=f"names or patterns: {', '.join(names)}")
    options.add_argument(
        "--rounds",
        type=_rounds,
        default={},
        metavar="N|NAME=N,...",
        help="rounds for all contenders or for some, as in 200 or fedpoint=500,pfl=6",
    )
    options.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="make fedpoint compile at once, or never"
    )
    options.add_argument("--core", type=int, help="the core for CPU runs (default: the last)")
    options.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return options


def chosen(matches: list[list[str]], names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name for found in matches or [names] for name in found))


def _rounds(text: str) -> dict[str, int]:
    rounds = {}
    for part in text.split(","):
        name, _, count = part.rpartition("=")
        if (name and name not in CONTENDERS) or not count.isdigit() or int(count) < 2:
            raise argparse.ArgumentTypeError(f"{part!r} is not N or CONTENDER=N with N at least 2")
        rounds |= dict.fromkeys([name] if name else CONTENDERS, int(count))
    return rounds


def print_row(cells: Sequence[Any], widths: Sequence[int]) -> None:
    """Rows print as they are measured. The first cell aligns left, and so does a last one without a width."""
    texts = [_number(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    aligned = [text.rjust(width) for text, width in zip(texts[1:], widths[1:], strict=False)]
    print("  ".join([texts[0].ljust(widths[0]), *aligned, *texts[len(widths) :]]).rstrip(), flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def failure(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def machine() -> dict[str, str]:
    described = {"cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}
    if torch.cuda.is_available():
        described["gpu"] = torch.cuda.get_device_name()
    described["python"] = platform.python_version()
    return described | {
        name: found.version for name in _PACKAGES for found in islice(distributions(name=name), 1)
    }


def print_machine() -> None:
    print(", ".join(f"{name} {value}" for name, value in machine().items()), flush=True)


def write_json(path: Path | None, rows: list[dict[str, Any]]) -> None:
    if path is not None:
        path.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")
