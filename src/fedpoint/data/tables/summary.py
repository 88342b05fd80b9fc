"""What a site tells the others about its training rows.

A summary has counts, means, sums of squares and the names of common categories and of the target's labels.
It has no minimum or maximum, no rare category, and no mean of fewer than ten rows.
"""

from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from fedpoint.data.tables import limits
from fedpoint.data.tables.names import fold, quoted
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.table import Column, Kind, Table, number_key
from fedpoint.errors import InputError

MOST_NUMERIC_CLASSES = 20
_LEAST_COMMON_SHARE = 0.1


class Category(TypedDict):
    spelling: str
    rows: int


class ColumnSummary(TypedDict):
    name: str
    kind: Kind
    present: int
    """Rows that have a value."""
    mean: NotRequired[float]
    squares: NotRequired[float]
    """The sum of squared distances from the mean."""
    categories: NotRequired[dict[str, Category]]
    """By folded text. For a numeric target, those of its values that may be labels."""
    date_format: NotRequired[str]
    mixed_case: NotRequired[bool]
    left_out: NotRequired[str]


class Summary(TypedDict):
    rows: int
    target: ColumnSummary
    columns: dict[str, ColumnSummary]
    """By folded name."""


def summarize(train: Table, options: TableOptions) -> Summary:
    # One patient's ten visits are one person, so with groups it is the groups that must be many.
    people = train.values(options.group) if options.group else None
    roles = {fold(name) for name in (options.target, *options.identifiers)}
    columns = {}
    for name in train.header:
        if (key := fold(name)) in roles:
            continue
        if key in train.left_out:
            columns[key] = ColumnSummary(
                name=name or "(no name)", kind="empty", present=0, left_out=train.left_out[key]
            )
        elif key in train.columns:
            columns[key] = _summarize_column(train, train.columns[key], people)
    return {"rows": len(train), "target": _summarize_target(train, options, people), "columns": columns}


def _summarize_column(train: Table, column: Column, people: NDArray[Any] | None) -> ColumnSummary:
    present = column.present(train.rows)
    values = column.values[train.rows[present]]
    people = None if people is None else people[present]
    summary = ColumnSummary(
        name=column.name, kind=column.kind if len(values) else "empty", present=len(values)
    )
    if column.kind == "category":
        codes, rows = np.unique(values, return_counts=True)
        holders = rows
        if people is not None:
            pairs = np.unique(values.astype(np.int64) << 32 | people)
            holders = np.unique(pairs >> 32, return_counts=True)[1]
        common = holders >= limits.FEW_ROWS
        # Where nearly all values are rare, a common one is more likely a frequent visitor than a category.
        common &= rows[common].sum() >= _LEAST_COMMON_SHARE * len(values)
        subject = f"Column {quoted(column.name)} of {train.source}"
        limits.check(
            int(common.sum()), limits.CATEGORIES, subject, "categories", "Name it in --drop or --group."
        )
        summary["categories"] = _categories(
            column, [column.keys[code] for code in codes[common]], rows[common]
        )
        summary["mixed_case"] = column.mixed_case
    elif len(values if people is None else np.unique(people)) >= limits.FEW_ROWS:
        summary["mean"] = float(values.mean())
        summary["squares"] = float(np.square(values - summary["mean"]).sum())
    if column.date_format:
        summary["date_format"] = column.date_format
    return summary


def _categories(column: Column, keys: list[str], rows: NDArray[np.int64]) -> dict[str, Category]:
    return {
        key: {"spelling": column.spellings.get(key, key), "rows": count}
        for key, count in zip(keys, rows.tolist(), strict=True)
    }


def _summarize_target(train: Table, options: TableOptions, people: NDArray[Any] | None) -> ColumnSummary:
    """Labels are listed however rare, since a rare outcome is often the one to predict."""
    column = train.column(options.target)
    subject = f"The target {quoted(column.name)} of {train.source}"
    if column.kind == "date":
        raise InputError(f"{subject} holds dates. Predict a number or a label instead.")
    values, rows = np.unique(train.values(options.target), return_counts=True)
    if column.kind == "category" or options.task == "classification":
        limits.check(len(values), limits.CLASSES, subject, "classes", "Is it the right column?")
        if len(values) > max(MOST_NUMERIC_CLASSES, len(train) / 2):
            raise InputError(f"{subject} is different in most rows, like an id. Is it the right column?")
    summary = _summarize_column(train, column, people)
    if column.kind == "category":
        summary["categories"] = _categories(column, [column.keys[code] for code in values], rows)
        return summary
    if options.task == "classification":
        shared = np.ones(len(values), bool)
    else:
        # A measurement that few rows have is a row's own value. A small whole number is a code.
        shared = (rows >= limits.FEW_ROWS) | ((values % 1 == 0) & (abs(values) <= MOST_NUMERIC_CLASSES))
        shared &= options.task is None and len(values) <= MOST_NUMERIC_CLASSES
    summary["categories"] = _categories(column, [number_key(value) for value in values[shared]], rows[shared])
    return summary
