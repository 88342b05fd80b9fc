"""The report's section on clients: their sizes, labels and metrics, with small groups hidden."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedpoint.report import charts, words
from fedpoint.report.curves import metric_columns
from fedpoint.report.notes import TableNotes
from fedpoint.report.plots import COLORS
from fedpoint.report.privacy import SMALLEST_GROUP, hidden

MOST_LISTED = 60
_PALETTE = (*COLORS[:7], "#1aa3b8", "#a3a525", "#8fb4e3", "#f0b97d", "#5f6b76")
_HIDDEN = "hidden"


@dataclass
class Segment:
    """Part of a client's bar of labels. Without a colour, it stands for the hidden counts together."""

    name: str
    color: str | None
    rows: int


def client_section(
    per_client: pd.DataFrame | None, label_counts: pd.DataFrame | None, table: TableNotes
) -> dict[str, Any] | None:
    if per_client is None:
        if label_counts is None:
            return None
        per_client = pd.DataFrame({"client": label_counts.index, "rows": label_counts.sum(axis=1).to_numpy()})
    clients = per_client.set_index("client")
    rows = clients["rows"].to_numpy()
    private = hidden(rows)
    untestable = hidden(clients["test_rows"], private) if "test_rows" in clients else private
    columns = metric_columns(clients.drop(columns="rows"))
    listed = np.arange(len(rows))
    if len(rows) > MOST_LISTED:
        # Hidden counts must not show in the order.
        listed = np.sort(np.argsort(np.where(private, 0, -rows), kind="stable")[:MOST_LISTED])
    legend, bars = _label_bars(label_counts, clients.index[listed], table)
    lines: list[dict[str, Any]] = []
    for position, bar in zip(listed, bars, strict=True):
        cells = [words.metric(column, clients[column].iloc[position]) for column in columns]
        lines.append(
            {
                "name": _named(clients.index[position], table.get("clients", [])),
                "rows": _HIDDEN if private[position] else words.number(rows[position]),
                "bar": [] if private[position] else bar,
                "cells": [_HIDDEN] * len(cells) if untestable[position] else cells,
            }
        )
    masked = any(segment.color is None for line in lines for segment in line["bar"])
    return {
        "count": len(rows),
        "rows": int(rows.sum()) if rows.sum() >= SMALLEST_GROUP else None,
        "skew": _skew(label_counts, clients.index[~private & (rows > 0)]),
        "columns": ["Test rows" if column == "test_rows" else words.title(column) for column in columns],
        "lines": lines,
        "legend": legend + [Segment(_HIDDEN, None, 0)] * masked,
        "hides": masked or private.any() or untestable.any(),
        "charts": _distributions(clients[columns][~untestable]) if len(rows) > MOST_LISTED else [],
    }


def _named(key: Any, names: list[str]) -> str:
    return str(names[key] if isinstance(key, int | np.integer) and 0 <= key < len(names) else key)


def _label_bars(
    label_counts: pd.DataFrame | None, clients: pd.Index, table: TableNotes
) -> tuple[list[Segment], list[list[Segment]]]:
    """The labels that some bar shows, and each client's bar."""
    if label_counts is None:
        return [], [[] for _ in clients]
    counts = label_counts.reindex(clients, fill_value=0).to_numpy()
    names = [_named(label, table.get("labels", [])) for label in label_counts.columns]
    if len(names) > len(_PALETTE):
        order = np.argsort(-np.where(counts < SMALLEST_GROUP, 0, counts).sum(axis=0), kind="stable")
        kept, others = np.sort(order[: len(_PALETTE) - 1]), order[len(_PALETTE) - 1 :]
        names = [*(names[label] for label in kept), words.counted(len(others), "other label")]
        counts = np.column_stack([counts[:, kept], counts[:, others].sum(axis=1)])
    bars = [_bar(row, names) for row in counts]
    used = {segment.color for bar in bars for segment in bar}
    legend = [Segment(name, color, 0) for name, color in zip(names, _PALETTE, strict=False) if color in used]
    return legend, bars


def _bar(counts: NDArray[np.int64], names: list[str]) -> list[Segment]:
    mask = hidden(counts)
    shown = np.flatnonzero(~mask & (counts > 0))
    bar = [Segment(names[label], _PALETTE[label], int(counts[label])) for label in shown]
    return bar + [Segment(_HIDDEN, None, int(counts[mask].sum()))] * bool(mask.any())


def _skew(label_counts: pd.DataFrame | None, clients: pd.Index) -> str | None:
    """The mean share of a client's commonest label. Over a few clients, it would give their counts away."""
    if label_counts is None or len(clients) < SMALLEST_GROUP or label_counts.shape[1] < 2:
        return None
    counts = label_counts.reindex(clients, fill_value=0).to_numpy()
    return f"{np.mean(counts.max(axis=1) / np.maximum(counts.sum(axis=1), 1)):.0%}"


def _distributions(metrics: pd.DataFrame) -> list[tuple[str, str]]:
    drawn: list[tuple[str, str]] = []
    for column in metrics.columns.drop("test_rows", errors="ignore")[:4]:
        values = metrics[column].to_numpy(float)
        values = values[np.abs(values) < 1e100]
        if len(values) >= SMALLEST_GROUP:
            drawn.append((f"{words.title(column)} by client", charts.histogram(values)))
    return drawn
