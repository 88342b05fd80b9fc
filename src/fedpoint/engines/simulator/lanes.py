"""Lanes, the (trial, client) pairs that a round works on, and the state that each keeps between rounds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from fedpoint.arrays import take_rows
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.operators.blocks import update_blocks
from fedpoint.streams import Indices

_MOST_OF_FREE_MEMORY = 0.8


class Lanes(NamedTuple):
    """In order of falling size; one client's lanes are neighbours."""

    trial: Indices
    stream: Indices
    """The trial's number in random streams. The variants of a sweep share theirs."""
    client: Indices
    sizes: Indices
    weights: NDArray[np.float64]
    staleness: Indices | None = None

    @property
    def width(self) -> int:
        return len(self.trial)

    def select(self, which: Any) -> Lanes:
        return Lanes._make(None if column is None else column[which] for column in self)

    def spread(self, by_trial: State) -> State:
        """Each lane's row of `[T, ...]` tensors, not to be written to."""
        return {
            name: entry.expand(self.width, *entry.shape[1:])
            if entry.shape[0] == 1
            else entry.narrow(0, self.trial[0], 1)
            if self.width == 1
            else take_rows(entry, self.trial)
            for name, entry in by_trial.items()
        }


class LaneStore:
    """Tensors `[T, clients, ...]`: a row for every client of every trial."""

    def __init__(self, start: State, population: int, what: str) -> None:
        self.population = population
        for entry in list(start.values())[:1]:
            _check_fits(population * sum(one.nbytes for one in start.values()), entry.device, what)
        self._overwritten: list[tuple[Lanes, State]] | None = None
        self.hold({name: entry[:, None].repeat_interleave(population, 1) for name, entry in start.items()})

    def hold(self, tensors: State) -> None:
        self.tensors, self._rows = tensors, {name: table.flatten(0, 1) for name, table in tensors.items()}

    @contextmanager
    def undoable(self) -> Iterator[Callable[[], None]]:
        """Gives a function that takes back the writes made in the block."""

        def undo() -> None:
            self._overwritten = None
            for lanes, rows in reversed(overwritten):
                self.write(lanes, rows)

        overwritten = self._overwritten = []
        try:
            yield undo
        finally:
            self._overwritten = None

    def read(self, lanes: Lanes, *names: str) -> State:
        """A copy of the lanes' rows in the named tensors, or in all."""
        if not self.tensors:
            return {}
        cells = lanes.trial * self.population + lanes.client
        return {name: take_rows(self._rows[name], cells) for name in names or self._rows}

    def write(self, lanes: Lanes, rows: State, keep: NDArray[np.bool_] | None = None) -> None:
        """Store the lanes' rows, or those that `keep` marks."""
        if keep is not None:
            lanes, rows = (
                lanes.select(keep),
                {name: take_rows(row, np.flatnonzero(keep)) for name, row in rows.items()},
            )
        if self._overwritten is not None and rows:
            self._overwritten.append((lanes, self.read(lanes, *rows)))
        for name, row in rows.items():
            update_blocks(self.tensors[name], lanes.trial, lanes.client, row)


def _check_fits(size: int, device: torch.device, what: str) -> None:
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    if size > _MOST_OF_FREE_MEMORY * free:
        raise InputError(
            f"Keeping {what} for every client and trial takes {size / 1e9:,.1f} GB, and {device} has "
            f"{free / 1e9:,.1f} GB of memory free. Use fewer clients or trials, or a method and "
            "conditions that keep no per-client state, such as FedAvg or SAVIC with a Cohort."
        )
