"""What `compare` returns: tables, plots and a folder with a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from scipy.special import stdtrit

from fedpoint.engines.settings import describe
from fedpoint.errors import InputError, check_choice, check_number
from fedpoint.report.curves import final_values, metric_columns
from fedpoint.results import storage
from fedpoint.results.result import Result
from fedpoint.results.spreadsheets import write_csv
lazy from fedpoint.report.pages import comparison_page
lazy from fedpoint.report.plots import panels, plot_curves

_HEADLINES = (
    "test_accuracy",
    "validation_accuracy",
    "test_loss",
    "validation_loss",
    "distance",
    "train_loss",
)
_FILES = ("table.csv", "history.csv", "tuning.csv", "comparison.json", "report.html")


def higher_is_better(metric: str) -> bool:
    return metric.endswith("accuracy")


def check_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a comparison needs a folder. Choose another name.")
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise InputError(f"{folder} holds {', '.join(taken)}, which would be lost. Choose another folder.")


@dataclass(repr=False, eq=False)
class Comparison:
    results: dict[str, Result]
    """Each method's run at its chosen setting."""
    chosen: dict[str, dict[str, Any]]
    edges: dict[str, dict[str, str]]
    """Each method's chosen numbers that are the "lowest" or "highest" of their grid."""
    tuning: pd.DataFrame
    """A row for each setting that was tried, with its `criterion`."""
    criterion: str
    tested: bool
    """Whether there was test data. If not, the history reports on the validation data."""
    directions: dict[str, bool] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """The report's `title`, `command` and further `remarks`."""
    _saved: set[Path] = field(default_factory=set, init=False)

    @cached_property
    def history(self) -> pd.DataFrame:
        """The chosen runs' histories, with a `method` column."""
        histories = {name: result.history for name, result in self.results.items()}
        history = pd.concat(histories, names=["method"]).reset_index(level=0).reset_index(drop=True)
        renamed = {f"test_{name}": f"validation_{name}" for name in ("loss", "accuracy") if not self.tested}
        return history.rename(columns=renamed)

    @property
    def metric(self) -> str:
        """What the table and the plot show by default."""
        measured = metric_columns(self.history)
        return next((name for name in _HEADLINES if name in measured), "train_loss")

    @property
    def warnings(self) -> list[str]:
        return [
            f"{name}'s best {key}, {self.chosen[name][key]:g}, is the {end} tried. Widen the grid."
            for name, edges in self.edges.items()
            for key, end in edges.items()
        ]

    @property
    def remarks(self) -> list[str]:
        """How the settings were chosen, and what to beware of."""
        how = f"Each setting was chosen by its {self.criterion.replace('_', ' ', 1)} after the last round."
        diverged = [
            f"{name} diverged in {count} of {len(result.stops)} trials, which keep their last good model."
            for name, result in self.results.items()
            if (count := list(result.stops).count("diverged"))
        ]
        dropped = [
            f"{name} left out {len(result.drops):,} of its clients' updates, which were not finite."
            for name, result in self.results.items()
            if len(result.drops) and "diverged" not in result.stops
        ]
        return [*[how] * bool(len(self.tuning)), *self.warnings, *diverged, *dropped]

    def table(
        self,
        target: float | None = None,
        *,
        metric: str | None = None,
        maximize: bool | None = None,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """A row per method: its setting, and the final metric's mean over trials with Student's interval.

        With a `target`: how many trials reached it, and the median rounds and bytes (both ways) until they
        first did. A trial that never did counts as infinite.
        """
        metric = metric or self.metric
        check_choice("metric", metric, [*dict.fromkeys([*metric_columns(self.history), "train_loss"])])
        check_number("confidence", confidence, above=0, below=1)
        if target is not None:
            check_number("target", target)
            maximize = self._direction(metric) if maximize is None else maximize
            if metric in _HEADLINES and higher_is_better(metric):
                check_number("A target accuracy", target, least=0, most=1)
        keys, rows = dict.fromkeys(key for setting in self.chosen.values() for key in setting), {}
        for name, result in self.results.items():
            history = self.history[self.history["method"] == name]
            finals = final_values(history).reindex(columns=[metric])[metric].to_numpy()
            row = {key: self.chosen[name].get(key) for key in keys} | _interval(metric, finals, confidence)
            if target is not None:
                row |= _cost(history, history[metric] >= target if maximize else history[metric] <= target)
            row["diverged"] = list(result.stops).count("diverged")
            rows[name] = row | ({"at_edge": bool(self.edges[name])} if len(self.tuning) else {})
        return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="method"))

    def _direction(self, metric: str) -> bool:
        if metric not in (*_HEADLINES, *self.directions):
            raise InputError(f"Say whether more {metric} is better: maximize=True or maximize=False.")
        return self.directions.get(metric, higher_is_better(metric))

    def plot(
        self, y: str | None = None, *, x: str | Sequence[str] = ("round", "bytes"), log: bool | None = None
    ) -> Figure:
        """Each method's median and band over trials, in a panel for each of "round", "bytes" or "seconds"."""
        alongs = [x] if isinstance(x, str) else list(x)
        figure, axes = panels(len(alongs))
        for along, ax in zip(alongs, axes, strict=True):
            plot_curves(self.history, y or self.metric, x=along, log=log, ax=ax)
        return figure

    def save(self, folder: storage.StrPath, target: float | None = None, **table_options: Any) -> Path:
        """Write the table, the history, the tuning scores and report.html. It replaces no other files."""
        folder, table = Path(folder).expanduser(), self.table(target, **table_options)
        if folder.resolve() not in self._saved:
            check_free(folder)
        remarks = [*self.remarks, *[f"The target is {target}."] * (target is not None)]
        notes: Any = self.notes | {"remarks": [*self.notes.get("remarks", ()), *remarks]}
        page = comparison_page(self.history, table, notes)
        description = {
            "chosen": describe(self.chosen),
            "settings": {name: result.settings for name, result in self.results.items()},
            "notes": notes,
            "versions": next(iter(self.results.values())).versions,
        }
        texts = storage.to_json(description, indent=2) + "\n", page
        folder.mkdir(parents=True, exist_ok=True)
        self._saved.add(folder.resolve())
        for name, content in zip(
            _FILES, (table.reset_index(), self.history, self.tuning, *texts), strict=True
        ):
            if isinstance(content, str):
                (folder / name).write_text(content, encoding="utf-8", errors="replace")
            elif len(content):
                write_csv(content, folder / name)
        return folder

    def __repr__(self) -> str:
        return "\n".join([self.table().to_string(float_format="{:.4g}".format), *self.remarks])


def _interval(metric: str, values: np.ndarray, confidence: float) -> dict[str, float]:
    count = len(values)
    with np.errstate(invalid="ignore", over="ignore"):
        error = values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
        low, high = values.mean() + np.array([-1, 1]) * stdtrit(count - 1, (1 + confidence) / 2) * error
    if metric in _HEADLINES and higher_is_better(metric):
        low, high = np.clip([low, high], 0, 1)
    return {metric: values.mean(), f"{metric}_low": low, f"{metric}_high": high}


def _cost(history: pd.DataFrame, met: pd.Series[bool]) -> dict[str, float]:
    trial = history["trial"]
    spent = (history["bytes_up"] + history["bytes_down"]).groupby(trial).cumsum()
    costs = pd.DataFrame({"rounds_to_target": history["round"], "bytes_to_target": spent}, dtype=float)
    first = costs.where(met, np.inf, axis=0).groupby(trial).min()
    return {"reached": trial[met].nunique()} | {str(name): np.median(first[name]) for name in first}
