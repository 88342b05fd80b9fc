"""A command beside the plain script for its job, each from a cold start to its exit.

The scripts trust their input and write no HTML report and no checkpoint, all of which the commands do.
"""

import compileall
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedpoint as fp
from benchmarks.data import clusters
from benchmarks.measurement import Measurement

_SCRIPTS = Path(__file__).parents[1] / "scripts"
_NUMBERS, _TEXTS, _SITES = 16, 4, 8
TRAIN_TABLE = "train sites --target outcome --out run", "train_table.py sites"


class Command(NamedTuple):
    words: tuple[str, str]
    """The arguments of `fedpoint`, and those of the script."""
    rows: int = 0
    """Of the tables in the folder `sites`."""
    before: tuple[str, str] | None = None
    """What runs first, off the clock."""

    def measure(self, side: str, rounds: int, device: str) -> Measurement:
        compileall.compile_dir(Path(fp.__file__).parent, quiet=2)  # As pip does, except for an editable copy.
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            positive = _write_sites(folder / "sites", self.rows) if self.rows else None
            (folder / "run").mkdir()
            if self.before:
                _run(self.before, side, folder)
            start = time.perf_counter()
            _run(self.words, side, folder)
            seconds = time.perf_counter() - start
            if (predictions := folder / "predictions.csv").exists():
                chance = pd.read_csv(predictions)["probability_yes"].to_numpy()
                right = np.where(positive, chance, 1 - chance)
                scores = -np.log(right).mean(), (right > 0.5).mean()
            else:
                last = pd.read_csv(folder / "run" / "history.csv").iloc[-1]
                scores = last["test_loss"], last["test_accuracy"]
        return Measurement(
            rounds, 1000 * seconds / rounds, seconds, scores={rounds: tuple(map(float, scores))}
        )


def _run(words: tuple[str, str], side: str, folder: Path) -> None:
    script, *arguments = words[1].split()
    own, plain = ["-m", "fedpoint", *words[0].split()], [_SCRIPTS / script, *arguments]
    command = [sys.executable, *(own if side == "fedpoint" else plain)]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)


def _write_sites(folder: Path, rows: int) -> np.ndarray:
    """A CSV file per site. Says for each row whether its outcome is "yes"."""
    x, y = (part.numpy() for part in clusters(rows, (_NUMBERS + _TEXTS,), classes=2)[0])
    table = pd.DataFrame(x[:, :_NUMBERS]).add_prefix("number")
    for number, values in enumerate(x[:, _NUMBERS:].T):
        table[f"text{number}"] = np.array(["low", "fair", "good", "high"])[np.digitize(values, [-1, 0, 1])]
    table["outcome"] = np.array(["no", "yes"])[y]
    folder.mkdir()
    for site, own in enumerate(np.array_split(np.arange(rows), _SITES)):
        table.iloc[own].to_csv(folder / f"site{site}.csv", index=False, float_format="%.4f")
    return y == 1
