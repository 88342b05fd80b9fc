"""The SAVIC experiment's folder: one small table of finished runs, from which the figure is drawn."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedpoint.errors import InputError
lazy from fedpoint.report.plots import panels, plot_curves

RUNS, SETTINGS, FIGURE = "runs.csv", "settings.json", "savic.png"


class Run(NamedTuple):
    level: int
    variant: str
    lr: float
    rounds: int

    @property
    def name(self) -> str:
        return f"{self.variant}_level{self.level}_lr{self.lr}_rounds{self.rounds}"


_COLUMNS = (*Run._fields, "trial", "round", "train_loss", "test_accuracy", "diverged", "chosen", "at_edge")


class Runs:
    """A row per run, trial and round. `chosen` marks each level's and variant's run for the figure."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.table = folder, pd.DataFrame(columns=_COLUMNS).astype({"chosen": bool})
        path = folder / RUNS
        if path.exists():
            try:
                self.table = pd.read_csv(path, converters={"lr": float})
                self.table[list(_COLUMNS)]
            except ValueError, KeyError:
                raise InputError(
                    f"{path} is not this experiment's table, or was edited. Restore it, or change --out."
                ) from None

    def claim(self, settings: dict[str, Any]) -> None:
        """Refuse to mix runs that cannot be compared, or to write over someone else's files."""
        path, text = self.folder / SETTINGS, json.dumps(settings, indent=1) + "\n"
        if not any((self.folder / name).exists() for name in (RUNS, SETTINGS, FIGURE)):
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        stored = path.read_text(errors="replace").splitlines() if path.exists() else []
        if changed := [line.strip(" ,") for line in text.splitlines() if line not in stored]:
            raise InputError(
                f"{self.folder} holds results not made with {', '.join(filter(str.strip, changed))}. "
                f"Restore the settings in its {SETTINGS}, or choose another folder."
            )

    def rows(self, run: Run) -> pd.DataFrame:
        return self.table[self._matching(run._asdict())]

    def add(self, run: Run, history: pd.DataFrame) -> None:
        rows = pd.DataFrame(run._asdict(), index=history.index).join(history)
        rows = rows.assign(chosen=False, at_edge=False)
        self.table = pd.concat([self.table, rows], ignore_index=True) if len(self.table) else rows
        self._save()

    def choose(self, run: Run, at_edge: bool) -> None:
        rivals, own = (
            self._matching({"level": run.level, "variant": run.variant}),
            self._matching(run._asdict()),
        )
        self.table.loc[rivals, "chosen"] = own[rivals]
        self.table.loc[rivals, "at_edge"] = own[rivals] & at_edge
        self._save()

    def _matching(self, values: dict[str, Any]) -> pd.Series[bool]:
        return (self.table[list(values)] == pd.Series(values)).all(axis=1)

    def _save(self) -> None:
        partial = self.folder / f".{RUNS}.partial"
        self.table.to_csv(partial, index=False)
        partial.replace(self.folder / RUNS)

    def chosen(self) -> pd.DataFrame:
        chosen = self.table[self.table["chosen"]]
        if chosen.empty:
            raise InputError(
                f"{self.folder} holds no finished variant in a {RUNS}. Run the experiment first."
            )
        return chosen

    def summary(self) -> pd.DataFrame:
        """The last round of each chosen run, over its trials."""
        last = self.chosen().drop_duplicates(["level", "variant", "trial"], keep="last")
        figures = last.groupby(list(Run._fields), sort=False).agg(
            test_accuracy=("test_accuracy", "mean"),
            lowest=("test_accuracy", "min"),
            highest=("test_accuracy", "max"),
            train_loss=("train_loss", "mean"),
            diverged=("diverged", "sum"),
            at_edge=("at_edge", "any"),
        )
        return figures.reset_index().sort_values("level", kind="stable")

    def draw(self) -> Path:
        """Accuracy above loss, with a column for each level."""
        levels = self.chosen().groupby("level")
        figure, _ = panels()
        figure.clear()
        figure.set_size_inches(4.4 * levels.ngroups, 6)
        columns = figure.subplots(2, levels.ngroups, squeeze=False, sharey="row").T
        order = list(dict.fromkeys(self.table["variant"]))
        for (level, rows), (top, bottom) in zip(levels, columns, strict=True):
            rows = rows.sort_values("variant", key=lambda names: names.map(order.index), kind="stable")
            named = {
                f"{name}, lr {lr:g}": run for (name, lr), run in rows.groupby(["variant", "lr"], sort=False)
            }
            plot_curves(named, "test_accuracy", ax=top)
            plot_curves(named, "train_loss", ax=bottom, log=True)
            top.set_title(f"{level}% of the main class")
        figure.savefig(self.folder / FIGURE, dpi=100)
        return self.folder / FIGURE
