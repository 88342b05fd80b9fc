"""A table whose columns have been read as numbers, dates or categories."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedpoint.data.tables.names import fold

type Kind = Literal["number", "date", "category", "empty"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    values: NDArray[Any]
    """Numbers, or days since 1970, with NaN where missing. For categories, indices of `keys`, with -1."""
    keys: list[str] = field(default_factory=list)
    """The categories, folded and sorted."""
    spellings: dict[str, str] = field(default_factory=dict)
    """How the file writes each category, or each label of a numeric target."""
    date_format: str | None = None
    mixed_case: bool = False

    def present(self, rows: Any = slice(None)) -> NDArray[np.bool_]:
        return self.values[rows] >= 0 if self.kind == "category" else ~np.isnan(self.values[rows])


@dataclass(frozen=True)
class Table:
    """Some of a file's rows. Tables of one file share its columns, so taking rows copies no cells."""

    source: str
    header: list[str]
    columns: dict[str, Column]
    """By folded name."""
    rows: NDArray[np.int64]
    """Counted from 0 below the header, leaving out empty rows."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a column of the file is no feature, by folded name."""

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Column:
        return self.columns[fold(name)]

    def values(self, name: str) -> NDArray[Any]:
        return self.column(name).values[self.rows]

    def take(self, which: NDArray[Any]) -> Self:
        return replace(self, rows=self.rows[which])

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """Tables of one file as one."""
        return replace(pieces[0], rows=np.concatenate([piece.rows for piece in pieces]))

    def by(self, name: str) -> dict[str, Self]:
        """The rows of each category of a column that has no gaps, by its spelling."""
        column, codes = self.column(name), self.values(name)
        order = codes.argsort(kind="stable")
        found, starts = np.unique(codes[order], return_index=True)
        pieces = np.split(order, starts[1:])
        return {
            column.spellings[column.keys[code]]: self.take(piece)
            for code, piece in zip(found, pieces, strict=True)
        }


def number_key(value: float) -> str:
    """A number as a label: 1.0 and 1 are both "1"."""
    return f"{value + 0.0:.15g}"
