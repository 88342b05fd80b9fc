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

    def __init__(self, round: int, columns: Sequence[str], values: NDArray[np.float64]) -> None:
        self.round, self._columns, self._values = round, columns, values

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The history's columns, averaged over the trials that have a value. NaN where none has."""
        known = ~np.isnan(self._values)
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.where(known, self._values, 0).sum(1) / known.sum(1)
        return dict(zip(self._columns, means.tolist(), strict=True))

    def __repr__(self) -> str:
        known = (f", {name}={value:.4g}" for name, value in self.metrics.items() if not np.isnan(value))
        return f"Record(round={self.round}{''.join(known)})"


class History:
    def __init__(self, columns: Sequence[str], trials: int) -> None:
        self.columns, self.rounds = list(columns), -1
        self._place = {name: place for place, name in enumerate(columns)}
        self._values = np.full((16, len(columns), trials), np.nan)
        self.drops: list[tuple[int, int, int]] = []

    def append(self, values: Mapping[str, Any]) -> None:
        self.rounds += 1
        if self.rounds == len(self._values):
            self._values = np.concatenate([self._values, np.full_like(self._values, np.nan)])
        self._fill(self._values[self.rounds], values)

    def _fill(self, row: NDArray[np.float64], values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            row[self._place[name]] = value

    def record(self, running: NDArray[np.bool_], late: Mapping[str, Any]) -> Record:
        """The latest round, with `late` values that are not stored."""
        row = self._values[self.rounds].copy()
        self._fill(row, late)
        return Record(self.rounds, self.columns, row if running.all() else row[:, running])

    def frame(self, last_rounds: Indices, late: Mapping[str, Any]) -> pd.DataFrame:
        """A row per trial and round, up to each trial's last, which also gets the `late` values."""
        values = self._values[: self.rounds + 1].transpose(1, 2, 0).copy()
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
        values = torch.from_numpy(self._values[: self.rounds + 1])
        return {"history.values": values, "history.drops": torch.from_numpy(self.drop_table())}

    def load_state_dict(self, state: State) -> None:
        self._values = state["history.values"].numpy().copy()
        self.rounds = len(self._values) - 1
        self.drops = [tuple(drop) for drop in state["history.drops"].tolist()]
