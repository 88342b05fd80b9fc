"""The rows of large embedding tables that a client has changed, so that the others cost it nothing."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.arrays import same_bits
from fedpoint.models.layout import Layout

_NOT_WORTH_SORTING = 2**11


class Stretch(NamedTuple):
    """A range of a flat vector, as a table of `width` columns, and which of its rows count."""

    start: int
    end: int
    width: int
    rows: NDArray[np.int64] = np.zeros(1, np.int64)

    def table(self, vector: NDArray[Any]) -> NDArray[Any]:
        return vector[self.start : self.end].reshape(-1, self.width)


class Support(NamedTuple):
    """Where the entries of a shortened vector belong in one of `size` entries that is zero elsewhere."""

    size: int
    stretches: list[Stretch]

    @np.errstate(over="ignore")
    def add(self, target: Tensor, shortened: Tensor, weight: float) -> None:
        vector, values, first = target.numpy().reshape(-1), shortened.numpy().reshape(-1) * weight, 0
        for stretch in self.stretches:
            table, last = stretch.table(vector), first + len(stretch.rows) * stretch.width
            table[stretch.rows] = table.take(stretch.rows, 0) + values[first:last].reshape(-1, stretch.width)
            first = last


def _joined(pieces: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """A repeated row is read and written twice with the same values, which does no harm."""
    rows = np.concatenate(pieces)
    if len(rows) <= _NOT_WORTH_SORTING:
        return rows
    rows.sort()  # Several times faster than the hashing of `unique`.
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])


class Footprint:
    """Follows one lane's model `y`. After any write but a plain step's, the whole of it counts as changed."""

    def __init__(self, layout: Layout, tables: Sequence[int]) -> None:
        self._size, self.trusted = layout.size, True
        ends = list(pairwise(accumulate(layout.sizes, initial=0)))
        self._tables = {table: Stretch(*ends[table], layout.shapes[table][1]) for table in sorted(tables)}
        edges = [0, *(edge for table in self._tables.values() for edge in table[:2]), layout.size]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        self._others = [Stretch(start, end, end - start) for start, end in gaps if start < end]
        self._y = self._x = torch.empty(0)
        self._versions: tuple[int, int] | None = None
        """Those of `y` and `x`, while they differ only in the other parameters and in the noted rows."""
        self._steps: dict[int, list[tuple[NDArray[np.int64], NDArray[Any]]]] = {}
        """For each table, the rows that each step changed and what they held before."""
        self._own: dict[int, NDArray[Any]] = {}
        self._restored = self._unverified = False

    @property
    def _known(self) -> bool:
        return self.trusted and self._versions == (self._y._version, self._x._version)

    def _follows(self, y: Tensor, x: Tensor) -> bool:
        same = y.data_ptr() == self._y.data_ptr() and x.data_ptr() == self._x.data_ptr()
        return same and y.shape[0] == self._y.shape[0] == 1 and self._known

    def vouch(self) -> None:
        """Say that the latest writes to `y` were the noted ones."""
        self._versions = self._y._version, self._x._version

    def start(self, y: Tensor, x: Tensor) -> Tensor:
        """`y`, made equal to `x`."""
        if not (self._restored and self._follows(y, x)):
            self.verify()
            vector = y.copy_(x).numpy()[0]
            self._own = {number: table.table(vector) for number, table in self._tables.items()}
        self._y, self._x, self._steps, self._restored = y, x, {}, False
        self.vouch()
        return y

    def verify(self) -> bool:
        """Whether no short update so far missed a write. Those through `.data` leave no other sign.

        Taking back the steps leaves such a write in `y`. If `y` has been overwritten, there is no telling.
        """
        if self._unverified:
            self.trusted = self._restored and self._known and same_bits(self._y, self._x)
        self._restored = self._unverified = False
        return self.trusted

    def note(self, gradients: Sequence[Tensor | None]) -> bool:
        """Note the rows that a step along these gradients will change. Says whether all is still known."""
        if not self._known:
            return False
        for number, table in self._own.items():
            if (gradient := gradients[number]) is not None:
                if not gradient.is_sparse:
                    return False
                # A copy, since a model may refill the tensor that it looked up.
                rows = gradient._indices().numpy()[0].copy()
                self._steps.setdefault(number, []).append((rows, table.take(rows, 0)))
        return True

    @np.errstate(all="ignore")
    def change(self, y: Tensor, x: Tensor) -> tuple[Tensor, Support | None]:
        """`y - x`, shortened to its support if that is known. It overwrites `y`."""
        if not self._follows(y, x):
            return y.sub_(x), None
        own, given = y.numpy()[0], x.numpy()[0]
        stretches = self._others + [
            self._tables[number]._replace(rows=_joined([rows for rows, _ in steps]))
            for number, steps in self._steps.items()
        ]
        pieces = [one.table(own).take(one.rows, 0) - one.table(given).take(one.rows, 0) for one in stretches]
        for start, end, *_ in self._others:
            own[start:end] = given[start:end]
        for number, steps in self._steps.items():
            for rows, before in reversed(steps):
                self._own[number][rows] = before
        self._restored = self._unverified = True
        return torch.from_numpy(np.concatenate(pieces, None)[None]), Support(self._size, stretches)
