"""Matplotlib figures. They use no pyplot, so they open no window and change no global state."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedpoint.errors import InputError
from fedpoint.report.curves import BAND, band, counter, metric_columns, spread

type Histories = pd.DataFrame | Mapping[str, pd.DataFrame]

COLORS = ("#2563a8", "#d9730d", "#2a9468", "#c23b4b", "#7c56b3", "#8a6246", "#d065a8", "#5f6b76", "#1aa3b8")
_DASHES = ("-", "--", ":", "-.")
_X_LABELS = {"bytes": "bytes sent, both ways", "bytes_up": "bytes sent up", "bytes_down": "bytes sent down"}
_LARGEST = 1e100
"""Larger values are left out: near the float limit, Matplotlib's ticks overflow."""


class Plot(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int = 1, size: tuple[float, float] = (4.8, 3.3)) -> tuple[Figure, list[Axes]]:
    """A new figure with `count` axes in a grid."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Plot(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, position + 1) for position in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#8884", linewidth=0.5)
        ax.set_axisbelow(True)
    return figure, axes


def plot_curves(
    histories: Histories,
    y: str | Sequence[str] | None = None,
    *,
    x: str | None = None,
    guarantee: pd.DataFrame | None = None,
    quantiles: tuple[float, float] = BAND,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The median over trials with a band between two quantiles, in a panel for each column of `y`.

    `histories` is one history, one with a `method` column, or a dict of named ones. `y` defaults to every
    metric. `x` is "round" ("step" for an iteration), "bytes" or "seconds". A guarantee's `rms` and `quantile`
    are drawn over `distance`. `log=None` picks a log scale for positive values that span a wide range.
    With `ax`, one column is drawn on your own axes.
    """
    runs = named_runs(histories)
    columns = shared_metrics(runs) if y is None else [y] if isinstance(y, str) else list(y)
    if not columns or not runs:
        raise InputError("There is nothing to plot: the history has no value of any metric yet.")
    if ax is not None and len(columns) > 1:
        raise InputError(f"One axes takes one column. Choose y from {', '.join(columns)}.")
    figure, axes = panels(len(columns)) if ax is None else (ax.figure.figure, [ax])
    for column, each in zip(columns, axes, strict=True):
        draw_curves(each, runs, column, x=x, guarantee=guarantee, quantiles=quantiles, log=log)
    return figure


def named_runs(histories: Histories) -> dict[str, pd.DataFrame]:
    if not isinstance(histories, pd.DataFrame):
        return {str(name): history for name, history in histories.items()}
    if "method" in histories:
        return {
            str(name): history for name, history in histories.groupby("method", sort=False, observed=True)
        }
    if "variant" in histories:
        return {f"variant {variant}": history for variant, history in histories.groupby("variant")}
    return {"": histories}


def shared_metrics(runs: Mapping[str, pd.DataFrame]) -> list[str]:
    return list(dict.fromkeys(name for history in runs.values() for name in metric_columns(history)))


def draw_curves(
    ax: Axes,
    runs: Mapping[str, pd.DataFrame],
    y: str,
    *,
    x: str | None = None,
    guarantee: pd.DataFrame | None = None,
    quantiles: tuple[float, float] = BAND,
    log: bool | None = None,
    points: int = 1000,
    legend: bool = True,
) -> None:
    first = next(iter(runs.values()))
    x = x or counter(first)
    known = any(y in history for history in runs.values())
    entries: list[tuple[Artist, str]] = []
    drawn, medians = [], []
    for position, (name, history) in enumerate(runs.items()):
        if known and y not in history:
            continue
        curve = band(history, y, x, quantiles, points)
        curve = curve.where(curve.abs() <= _LARGEST)
        color, dashes = line_style(position)
        marker = "o" if curve["median"].count() <= 12 else ""
        (line,) = ax.plot(curve["x"], curve["median"], color=color, linestyle=dashes, marker=marker, ms=3.5)
        ax.update_datalim(curve[["x", "x"]].dropna().to_numpy(), updatey=False)  # Also rounds left out.
        banded = (curve["low"] < curve["high"]).any()
        if banded:
            ax.fill_between(curve["x"], curve["low"], curve["high"], color=color, alpha=0.18, linewidth=0)
        if name or banded:
            entries.append((line, name or f"median, {quantiles[0]:.0%} to {quantiles[1]:.0%} of trials"))
        drawn.append(curve[["low", "median", "high"]].to_numpy().ravel())
        medians.append(curve["median"].dropna().to_numpy())
    if guarantee is not None and y == "distance":
        bounds = guarantee.set_index(counter(guarantee))[["rms", "quantile"]].loc[
            : first[counter(first)].max()
        ]
        # A cost is known only for the rounds that were measured.
        bounds = (
            bounds.iloc[spread(len(bounds), points)] if x == counter(first) else bounds.reindex(curve.index)
        )
        bounds = bounds.where(bounds <= _LARGEST)
        along = bounds.index if x == counter(first) else curve["x"]
        for column, dashes in (("quantile", "--"), ("rms", ":")):
            (line,) = ax.plot(along, bounds[column], color="#333", linestyle=dashes, linewidth=1.2)
            entries.append((line, f"bound on the {column}"))
        drawn.append(bounds.to_numpy().ravel())
    _scale(
        ax, np.concatenate(drawn), log=False if log is None and "accuracy" in y else log, top=_top(y, medians)
    )
    _label(ax, x, y)
    if legend and entries:
        add_legend(ax, entries)


def line_style(position: int) -> tuple[str, str]:
    """The colour and dashes of the run at this position."""
    return COLORS[position % len(COLORS)], _DASHES[position // len(COLORS) % len(_DASHES)]


def _top(y: str, medians: list[np.ndarray]) -> float | None:
    """Where to cut the axis if some runs blow up, since they would flatten the others."""
    medians = [median for median in medians if len(median)]
    if not medians or not y.endswith(("loss", "distance", "residual")):
        return None
    sound = [median.max() for median in medians if median.max() <= 100 * min(each[0] for each in medians)]
    start = max(sound, default=0)
    return 3 * start if start > 0 and any(median[-1] > 100 * start for median in medians) else None


def _scale(ax: Axes, values: np.ndarray, log: bool | None, top: float | None) -> None:
    values = values[values <= (top or _LARGEST)]
    positive = values[values > 0]
    if log is None:
        log = len(positive) > 0 and values.min() >= 0 and positive.max() > 100 * positive.min()
    if log:
        ax.set_yscale("log")
    if top is not None:
        ax.set_ylim(positive.min() / 2 if log else min(values.min(), 0), top)


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel("simulated seconds" if x == "clock" else _X_LABELS.get(x, x))
    ax.set_ylabel(y, parse_math=False, usetex=False)
    if x not in ("seconds", "clock"):
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if x in _X_LABELS:
        ax.xaxis.set_major_formatter(EngFormatter("B"))


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """A legend that shows names as they are: `$` starts no formula, and a leading `_` hides nothing."""
    legend = ax.legend(
        [line for line, _ in entries], ["name"] * len(entries), frameon=False, fontsize="small"
    )
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
