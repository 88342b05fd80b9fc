"""The numbers of every round and trial."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedpoint.methods.protocol import State
from fedpoint.streams import Indices

COUNTS = ("clients", "dropped", "bytes_up", "bytes_down")
ROUND_COLUMNS = ("train_loss", *COUNTS, "seconds")


class Record:
    """One round of a simulation, counted from 1."""

    def __init__(
        self, round: int, columns: Sequence[str], values: NDArray[np.float64], running: NDArray[np.bool_]
    ) -> None:
        self.round, self._columns, self._values, self._running = round, columns, values, running

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The history's columns, averaged over the trials that have a value. NaN where none has."""
        known = ~np.isnan(self._values) & self._running
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.where(known, self._values, 0).sum(1) / known.sum(1)
        return dict(zip(self._columns, means.tolist(), strict=True))

    def __repr__(self) -> str:
        known = (f", {name}={value:.4g}" for name, value in self.metrics.items() if not np.isnan(value))
        return f"Record(round={self.round}{''.join(known)})"


class History:
    def __init__(self, columns: Sequence[str], trials: int) -> None:
        self.columns, self.rounds, self._blank = list(columns), -1, np.full((len(columns), trials), np.nan)
        self._place = {name: place for place, name in enumerate(columns)}
        self._rows: list[NDArray[np.float64]] = []
        self.drops: list[tuple[int, int, int]] = []

    def append(self, values: Mapping[str, Any]) -> None:
        self.rounds += 1
        self._rows.append(self._filled(self._blank, values))

    def _filled(self, row: NDArray[np.float64], values: Mapping[str, Any]) -> NDArray[np.float64]:
        row = row.copy()
        for name, value in values.items():
            row[self._place[name]] = value
        return row

    def record(self, running: NDArray[np.bool_], late: Mapping[str, Any]) -> Record:
        """The latest round, with `late` values that are not stored."""
        row = self._filled(self._rows[-1], late) if late else self._rows[-1]
        return Record(self.rounds, self.columns, row, running)

    def frame(self, last_rounds: Indices, late: Mapping[str, Any]) -> pd.DataFrame:
        """A row per trial and round, up to each trial's last, which also gets the `late` values."""
        values = np.array(self._rows).transpose(1, 2, 0)
        for name, value in late.items():
            values[self._place[name], np.arange(len(last_rounds)), last_rounds] = value
        kept = np.arange(self.rounds + 1) <= last_rounds[:, None]
        trial, round = kept.nonzero()
        columns = {name: column[kept] for name, column in zip(self.columns, values, strict=True)}
        counts = {name: columns[name].astype(np.int64) for name in COUNTS}
        return pd.DataFrame({"trial": trial, "round": round} | columns | counts)

    def drop_table(self) -> Indices:
        return np.array(self.drops, np.int64).reshape(-1, 3)

    def state_dict(self) -> State:
        values = torch.from_numpy(np.array(self._rows))
        return {"history.values": values, "history.drops": torch.from_numpy(self.drop_table())}

    def load_state_dict(self, state: State) -> None:
        self._rows = list(state["history.values"].numpy().copy())
        self.rounds = len(self._rows) - 1
        self.drops = [tuple(drop) for drop in state["history.drops"].tolist()]
