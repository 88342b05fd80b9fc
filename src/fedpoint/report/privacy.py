"""Hiding small groups of rows, so that a report that is passed on describes no single person."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpoint.report.notes import CalibrationBin

SMALLEST_GROUP = 10


def hidden(counts: ArrayLike, already: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
    """Which counts to hide, given that their total is known.

    Those from 1 to 9 are hidden. The total less the shown counts would give away a lone one, or a small
    sum, so then the next smallest is hidden too. A zero describes nobody.
    """
    counts = np.asarray(counts)
    mask = (counts > 0) & ((counts < SMALLEST_GROUP) | (already if already is not None else False))
    shown = np.flatnonzero(~mask & (counts > 0))
    if mask.any() and len(shown) and (mask.sum() < 2 or counts[mask].sum() < SMALLEST_GROUP):
        mask[shown[counts[shown].argmin()]] = True
    return mask


def merged_bins(bins: Iterable[CalibrationBin]) -> list[CalibrationBin]:
    """Join neighbouring bins until none is small."""
    merged: list[CalibrationBin] = []
    for each in bins:
        if each["rows"]:
            small = merged and merged[-1]["rows"] < SMALLEST_GROUP
            merged.append(_joined(merged.pop(), each) if small else each)
    if merged and merged[-1]["rows"] < SMALLEST_GROUP:
        last = merged.pop()
        if merged:
            merged.append(_joined(merged.pop(), last))
    return merged


def _joined(a: CalibrationBin, b: CalibrationBin) -> CalibrationBin:
    rows = a["rows"] + b["rows"]
    return {
        "rows": rows,
        "predicted": (a["predicted"] * a["rows"] + b["predicted"] * b["rows"]) / rows,
        "observed": (a["observed"] * a["rows"] + b["observed"] * b["rows"]) / rows,
    }
