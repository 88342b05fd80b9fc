"""Plots as SVG for a page. Users' names go in the page around a chart, never into it."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

from fedpoint.report.notes import CalibrationBin
from fedpoint.report.plots import COLORS, draw_curves, panels

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedpoint",
    "font.size": 9.5,
    "axes.edgecolor": "#9aa4af",
    "axes.labelcolor": "#55606c",
    "xtick.color": "#55606c",
    "ytick.color": "#55606c",
}
_POINTS_PER_CHART = 2000


@contextmanager
def _axes() -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]):
        figure, (ax,) = panels(size=(4.6, 2.9))
        # Fixed margins line the charts up, and fitting them would draw each one twice.
        figure.set_layout_engine(None)
        figure.subplots_adjust(left=0.18, right=0.95, bottom=0.16, top=0.94)
        yield ax


def _svg(ax: Axes) -> Markup:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    ax.figure.figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    return Markup("<svg" + text.getvalue().partition("<svg")[2])


def curves(
    runs: Mapping[str, pd.DataFrame], y: str, x: str = "round", guarantee: pd.DataFrame | None = None
) -> Markup:
    with _axes() as ax:
        points = int(np.clip(_POINTS_PER_CHART // len(runs), 50, 250))
        draw_curves(ax, runs, y, x=x, guarantee=guarantee, points=points, legend=guarantee is not None)
        ax.set_ylabel("")
        if ax.get_yscale() == "log":
            ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            ax.yaxis.set_minor_locator(NullLocator())
        elif y == "test_accuracy":
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(ax)


def calibration(bins: Sequence[CalibrationBin]) -> Markup:
    with _axes() as ax:
        ax.plot([0, 1], [0, 1], color="#9aa4af", linestyle="--", linewidth=1)
        predicted, observed = [each["predicted"] for each in bins], [each["observed"] for each in bins]
        ax.plot(predicted, observed, color=COLORS[0], marker="o", markersize=4)
        ax.set(xlabel="predicted", ylabel="observed")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        return _svg(ax)


def histogram(values: np.ndarray) -> Markup:
    """How many clients have each value. The outer percent on each side joins the nearest bar."""
    with _axes() as ax:
        low, high = np.quantile(values, [0.01, 0.99])
        margin = 0 if high - low > 1e-6 * abs(high) else 0.05 * abs(high) or 0.5
        ax.hist(
            values.clip(low, high), bins=20, range=(low - margin, high + margin), color=COLORS[0], rwidth=0.9
        )
        ax.set_ylabel("clients")
        return _svg(ax)
