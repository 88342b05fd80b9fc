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
_ENTRIES_PER_PAGE = 2**17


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
        self._page_shape = max(1, _ENTRIES_PER_PAGE // (len(columns) * trials)), len(columns), trials
        self._pages: list[NDArray[np.float64]] = []
        self.drops: list[tuple[int, int, int]] = []

    def _table(self) -> NDArray[np.float64]:
        """A copy of all values, `[rounds + 1, columns, trials]`."""
        *full, last = self._pages
        return np.concatenate([*full, last[: self.rounds % len(last) + 1]])

    def values(self, round: int, columns: Sequence[str]) -> dict[str, NDArray[np.float64]]:
        page, line = divmod(round, self._page_shape[0])
        return {name: self._pages[page][line, self._place[name]] for name in columns}

    def _next_row(self) -> NDArray[np.float64]:
        self.rounds += 1
        if not (line := self.rounds % self._page_shape[0]):
            self._pages.append(np.full(self._page_shape, np.nan))
        self._latest = self._pages[-1][line]
        return self._latest

    def append(self, values: Mapping[str, Any]) -> None:
        self._fill(self._next_row(), values)

    def _fill(self, row: NDArray[np.float64], values: Mapping[str, Any]) -> NDArray[np.float64]:
        for name, value in values.items():
            row[self._place[name]] = value
        return row

    def note_drops(self, drops: Set[tuple[int, int]]) -> Indices:
        """Note the trial and client of the replies left out of the coming row, and count each trial's."""
        self.drops += [(trial, self.rounds + 1, client) for trial, client in sorted(drops)]
        return np.bincount([trial for trial, _ in drops], minlength=self._page_shape[2])

    def record(self, running: NDArray[np.bool_], late: Mapping[str, Any]) -> Record:
        """The latest round, with `late` values that are not stored."""
        row = self._latest
        return Record(self.rounds, self.columns, self._fill(row.copy(), late) if late else row, running)

    def frame(self, last_rounds: Indices, late: Mapping[str, Any]) -> pd.DataFrame:
        """A row per trial and round, up to each trial's last, which also gets the `late` values."""
        values = self._table().transpose(1, 2, 0)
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
        values = torch.from_numpy(self._table())
        return {"history.values": values, "history.drops": torch.from_numpy(self.drop_table())}

    def load_state_dict(self, state: State) -> None:
        self._pages, self.rounds = [], -1
        for row in state["history.values"].numpy():
            self._next_row()[:] = row
        self.drops = [tuple(drop) for drop in state["history.drops"].tolist()]
