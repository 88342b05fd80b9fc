"""The numbers of every round and trial."""

from collections.abc import Mapping, Sequence, Set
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
_FIRST_ROUNDS = 64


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
        self.columns, self.rounds = list(columns), -1
        self._place = {name: place for place, name in enumerate(columns)}
        # Memory taken anew in each round would push the round's own arrays out of the cache.
        self._table = np.empty((_FIRST_ROUNDS, len(columns), trials))
        self.drops: list[tuple[int, int, int]] = []

    @property
    def _rows(self) -> NDArray[np.float64]:
        return self._table[: self.rounds + 1]

    def append(self, values: Mapping[str, Any]) -> None:
        if self.rounds + 1 == len(self._table):
            rows, self._table = self._table, np.empty((2 * len(self._table), *self._table.shape[1:]))
            self._table[: len(rows)] = rows
        row = self._table[self.rounds + 1]
        row.fill(np.nan)
        self._fill(row, values)
        self.rounds += 1

    def _fill(self, row: NDArray[np.float64], values: Mapping[str, Any]) -> NDArray[np.float64]:
        for name, value in values.items():
            row[self._place[name]] = value
        return row

    def note_drops(self, drops: Set[tuple[int, int]]) -> Indices:
        """Note the trial and client of the replies left out of the coming row, and count each trial's."""
        self.drops += [(trial, self.rounds + 1, client) for trial, client in sorted(drops)]
        return np.bincount([trial for trial, _ in drops], minlength=self._table.shape[2])

    def record(self, running: NDArray[np.bool_], late: Mapping[str, Any]) -> Record:
        """The latest round, with `late` values that are not stored."""
        row = self._table[self.rounds]
        return Record(self.rounds, self.columns, self._fill(row.copy(), late) if late else row, running)

    def frame(self, last_rounds: Indices, late: Mapping[str, Any]) -> pd.DataFrame:
        """A row per trial and round, up to each trial's last, which also gets the `late` values."""
        values = self._rows.copy().transpose(1, 2, 0)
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
        values = torch.from_numpy(self._rows)
        return {"history.values": values, "history.drops": torch.from_numpy(self.drop_table())}

    def load_state_dict(self, state: State) -> None:
        self._table = state["history.values"].numpy().copy()
        self.rounds = len(self._table) - 1
        self.drops = [tuple(drop) for drop in state["history.drops"].tolist()]
