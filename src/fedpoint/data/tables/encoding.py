"""The encoding that all sites share: how each column becomes features, and the target labels or a number."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.data.tables import limits
from fedpoint.data.tables.names import fold, listed, no_such_column, quoted
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.pooling import pool, spread
from fedpoint.data.tables.summary import ColumnSummary, Summary
from fedpoint.data.tables.table import Column, Kind, Table, number_key
from fedpoint.data.tables.target import Target, Task, describe_target, refuse_other_spellings
from fedpoint.errors import InputError

_BLOCK_ROWS = 4096
_PADDED = re.compile(r"0+[1-9]\d*")


class EncodedColumn(TypedDict):
    """Its features come in this order: the scaled value or one per category, then "other", then "missing"."""

    name: str
    kind: Kind
    mean: NotRequired[float]
    scale: NotRequired[float]
    keys: NotRequired[list[str]]
    categories: NotRequired[list[str]]
    other: bool
    """Whether a feature marks rare and unseen categories."""
    missing: bool
    """Whether a feature marks a missing value."""
    rows: list[int]
    """Training rows of each category, of "other" and of "missing", as the sites counted them.

    They are rounded down to tens, so that neither one of them nor their sum gives a small count away.
    """
    date_format: NotRequired[str]


class Encoding(TypedDict):
    task: Task
    target: Target
    columns: list[EncodedColumn]
    """In the order of their folded names."""
    features: int
    rows: int
    """Training rows at all sites."""
    l2: float
    keep_case: bool
    rules: list[str]
    """A sentence for each choice made on the user's behalf."""


def merge(summaries: Mapping[str, Summary], options: TableOptions) -> Encoding:
    """The encoding for the sites whose summaries these are, by site name."""
    sites = {site: summaries[site] for site in sorted(summaries, key=fold)}
    rows = sum(summary["rows"] for summary in sites.values())
    if rows < limits.FEW_ROWS:
        raise InputError(
            f"Training needs {limits.FEW_ROWS} rows with a target or more, and there are {rows}."
        )
    targets = {site: summary["target"] for site, summary in sites.items()}
    pooled_target = pool(targets)
    task, target = describe_target(pooled_target, options)
    if task == "multiclass" and options.task is None:
        refuse_other_spellings(targets)
    columns, left_out = [], dict[str, list[str]]()
    mixed_case = [target["name"]] if pooled_target["mixed_case"] else []
    for parts in _by_column(sites):
        reason = next((part["left_out"] for part in parts.values() if "left_out" in part), None)
        pooled = next(iter(parts.values())) if reason else pool(parts)
        if reason := reason or _why_useless(pooled, rows):
            left_out.setdefault(reason, []).append(pooled["name"])
            continue
        columns.append(_encode_column(pooled, rows))
        mixed_case += [pooled["name"]] * pooled["mixed_case"]
    rules = [f"Left out, since {reason}: {listed(names, 20)}." for reason, names in left_out.items()]
    if options.group and any(reason.startswith("no site") for reason in left_out):
        rules.append(f"Towards {limits.FEW_ROWS} rows, all the rows of one group count once.")
    if not columns:
        raise InputError(" ".join(["No column is left to learn from.", *rules]))
    features = sum(map(width, columns))
    widest = f"The widest column is {quoted(max(columns, key=width)['name'])}: --drop it or others."
    limits.check(features, limits.FEATURES, "The encoded table", "features", widest)
    limits.check(features * rows, limits.ENCODED_CELLS, "The encoded table", "rows times features", widest)
    for kind, words, remedy in (
        ("category", "categories", ""),
        ("number", "quantities", " (see --categorical)"),
    ):
        if names := [column["name"] for column in columns if column["kind"] == kind]:
            rules.append(f"Read as {words}{remedy}: {listed(names, 12)}.")
    if mixed_case:
        rules.append(
            f"Texts that differ only in letter case count as one in {listed(mixed_case)} (see --keep-case)."
        )
    if dates := [column["name"] for column in columns if column["kind"] == "date"]:
        rules.append(f"Dates count as days since 1970-01-01: {listed(dates)}.")
    if merged := [column["name"] for column in columns if column["other"]]:
        rules.append(
            f'Any category with under {limits.FEW_ROWS} rows at every site counts as "(other)" '
            f"in {listed(merged)}."
        )
    return Encoding(
        task=task,
        target=target,
        columns=columns,
        features=features,
        rows=rows,
        l2=options.l2 or default_l2(rows),
        keep_case=options.keep_case,
        rules=rules,
    )


def default_l2(rows: int) -> float:
    """scikit-learn's C = 1, with a floor that keeps large problems well conditioned."""
    return max(1 / rows, 1e-4)


def _by_column(sites: Mapping[str, Summary]) -> Iterator[dict[str, ColumnSummary]]:
    names = {key: part["name"] for summary in sites.values() for key, part in summary["columns"].items()}
    for key in sorted(names):
        parts = {
            site: summary["columns"][key] for site, summary in sites.items() if key in summary["columns"]
        }
        if len(parts) < len(sites) and not any("left_out" in part for part in parts.values()):
            site = next(site for site in sites if site not in parts)
            header = [part["name"] for part in sites[site]["columns"].values()]
            remedy = "Another site has it: rename it or --drop it."
            raise no_such_column(f"Site {quoted(site)}", names[key], header, remedy)
        yield parts


def _why_useless(pooled: ColumnSummary, rows: int) -> str | None:
    if pooled["kind"] == "empty":
        return "it is empty"
    if pooled["kind"] == "category":
        counts = [category["rows"] for category in pooled["categories"].values()]
        if not counts:
            return f"no site has more than a few values that {limits.FEW_ROWS} rows share, as with an id"
        return "it is constant" if counts == [rows] else None
    if "mean" not in pooled:
        return f"no site has {limits.FEW_ROWS} values of it"
    return "it is constant" if not spread(pooled) and pooled["present"] == rows else None


def _encode_column(pooled: ColumnSummary, rows: int) -> EncodedColumn:
    gaps = rows - pooled["present"]
    column = EncodedColumn(name=pooled["name"], kind=pooled["kind"], other=False, missing=gaps > 0, rows=[])
    if pooled["kind"] == "category":
        categories = pooled["categories"]
        subject = f"Column {quoted(pooled['name'])}"
        limits.check(
            len(categories), limits.CATEGORIES, subject, "categories", "Name it in --drop or --group."
        )
        column["keys"] = list(categories)
        column["categories"] = [category["spelling"] for category in categories.values()]
        column["rows"] = [category["rows"] for category in categories.values()]
        if rare := pooled["present"] - sum(column["rows"]):
            column["other"] = True
            column["rows"].append(rare)
    else:
        column["mean"], column["scale"] = pooled["mean"], spread(pooled) or 1.0
    if gaps:
        column["rows"].append(gaps)
    column["rows"] = [count - count % limits.FEW_ROWS for count in column["rows"]]
    if "date_format" in pooled:
        column["date_format"] = pooled["date_format"]
    return column


def width(column: EncodedColumn) -> int:
    return (len(column["keys"]) if "keys" in column else 1) + column["other"] + column["missing"]


def encode_features(table: Table, encoding: Encoding) -> Tensor:
    """`[rows, features]` in float64. A missing number is the mean. A category with no feature is zeros."""
    x = np.zeros((len(table), encoding["features"]))
    columns = [(encoded, table.column(encoded["name"])) for encoded in encoding["columns"]]
    # Filling a block of rows at a time keeps the writes in cache.
    for first in range(0, len(table), _BLOCK_ROWS):
        rows, block, start = table.rows[first : first + _BLOCK_ROWS], x[first : first + _BLOCK_ROWS], 0
        for encoded, column in columns:
            features = block[:, start : start + width(encoded)]
            start += width(encoded)
            present = column.present(rows)
            if encoded["missing"]:
                features[:, -1] = ~present
            if not present.any():
                continue
            if (column.kind == "category") != ("keys" in encoded):
                raise InputError(f"Column {quoted(column.name)} of {table.source} mixes text and numbers.")
            if "keys" in encoded:
                places = _find(column, column.values[rows], encoded["keys"])
                if encoded["other"]:
                    places[present & (places < 0)] = len(encoded["keys"])
                features[places >= 0, places[places >= 0]] = 1
            else:
                features[:, 0] = np.where(
                    present, (column.values[rows] - encoded["mean"]) / encoded["scale"], 0
                )
    return torch.from_numpy(x)


def _find(column: Column, values: NDArray[Any], keys: list[str]) -> NDArray[np.int64]:
    """Each value's place among `keys`, or -1."""
    distinct, inverse = np.unique(values, return_inverse=True)
    places = {key: place for place, key in enumerate(keys)}
    if column.kind == "category":
        # A spreadsheet saves the postcode 02139 as 2139.
        padded = {key.lstrip("0"): place for key, place in places.items() if _PADDED.fullmatch(key)}
        if padded and not any(map(_PADDED.fullmatch, column.keys)):
            places = padded | places
        found = [places.get(column.keys[code], -1) if code >= 0 else -1 for code in distinct.tolist()]
    else:
        found = [places.get(number_key(value), -1) for value in distinct.tolist()]
    return np.array(found, np.int64)[inverse]


def labelled(table: Table, encoding: Encoding) -> Table:
    """The rows whose target is there and, if it is a label, known from training."""
    target = encoding["target"]
    column = table.column(target["name"])
    if "keys" in target:
        return table.take(_find(column, column.values[table.rows], target["keys"]) >= 0)
    return table.take(column.present(table.rows))


def encode_target(table: Table, encoding: Encoding) -> Tensor:
    """Class indices or standardized numbers, for rows that are all `labelled`."""
    target = encoding["target"]
    values = table.values(target["name"])
    if "keys" in target:
        return torch.from_numpy(_find(table.column(target["name"]), values, target["keys"]))
    return torch.from_numpy((values - target["mean"]) / target["scale"])


def encode(table: Table, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """Features and targets of the `labelled` rows."""
    table = labelled(table, encoding)
    return encode_features(table, encoding), encode_target(table, encoding)
