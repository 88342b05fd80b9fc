"""Numbers and names as a reader wants them."""

import math
from collections.abc import Iterator, Mapping
from decimal import ROUND_CEILING, Context
from numbers import Integral, Real
from typing import Any

import pandas as pd

MISSING = "\N{EN DASH}"
_TITLES = {
    "train_loss": "Training loss",
    "test_loss": "Test loss",
    "test_accuracy": "Test accuracy",
    "distance": "Distance to the optimum",
}


def title(column: str) -> str:
    return _TITLES.get(column, column)


def number(value: Any) -> str:
    """Four significant digits, or every digit of a count. Text passes through."""
    if value is None or pd.isna(value) is True:
        return MISSING
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral) or 1e4 <= abs(float(value)) < 1e12:
        return f"{round(float(value)):,}"
    return f"{value:.4g}"


def metric(column: str, value: Any) -> str:
    share = "accuracy" in column and isinstance(value, Real) and 0 <= float(value) <= 1
    return f"{value:.1%}" if share else number(value)


def upper_bound(value: float) -> str:
    """Three digits, rounded up so that a bound stays true."""
    rounded = Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(float(value)))
    return f"{float(rounded):.3g}"


def size(count: float) -> str:
    if not math.isfinite(count):
        return MISSING
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def settings_rows(settings: Mapping[str, Any], width: int = 600) -> Iterator[tuple[str, str]]:
    """Each setting that has a value, with long ones cut."""
    for name, value in settings.items():
        if value is not None:
            text = value if isinstance(value, str) else _as_call(value)
            yield name, text if len(text) <= width else text[:width] + "\N{HORIZONTAL ELLIPSIS}"


def _as_call(value: Any) -> str:
    """`{"name": "TopK", "fraction": 0.1}` as `TopK(fraction=0.1)`."""
    if not isinstance(value, Mapping) or "name" not in value:
        return repr(value)
    given = (f"{key}={_as_call(each)}" for key, each in value.items() if key != "name" and each is not None)
    return f"{value['name']}({', '.join(given)})"
