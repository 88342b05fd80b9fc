"""From a history to the numbers behind its curves: medians and quantile bands over trials."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from fedpoint.errors import InputError, check_number

BAND = (0.1, 0.9)
_COSTS = {
    "bytes": ["bytes_up", "bytes_down"],
    "bytes_up": ["bytes_up"],
    "bytes_down": ["bytes_down"],
    "seconds": ["seconds"],
}
_BOOKKEEPING = {"trial", "variant", "method", "round", "step", "clock", "clients", "dropped", *_COSTS}


def counter(history: pd.DataFrame) -> str:
    """The column that counts a history's rows."""
    return "round" if "round" in history else "step"


def metric_columns(history: pd.DataFrame) -> list[str]:
    """The columns that measure a model and have a value somewhere."""
    return [
        name
        for name, column in history.items()
        if name not in _BOOKKEEPING and is_numeric_dtype(column) and column.notna().any()
    ]


def final_values(history: pd.DataFrame) -> pd.DataFrame:
    """The metrics of each trial's last round, in a row per trial."""
    last = history.drop_duplicates("trial", keep="last").set_index("trial")
    return last[metric_columns(history)]


def band(
    history: pd.DataFrame, y: str, x: str | None = None, quantiles: Sequence[float] = BAND, points: int = 1000
) -> pd.DataFrame:
    """`x`, `low`, `median` and `high` of a column over trials, indexed by round, for at most `points` rounds.

    Bytes and seconds are summed up to each round. A trial that ended early keeps its last value, so that
    the later rounds do not describe the remaining trials only.
    """
    x = x or counter(history)
    _check_columns(history, y, x)
    for level in quantiles:
        check_number("Each quantile", level, least=0, most=1)
    values = _by_trial(history, history[y]).dropna(how="all").ffill()
    values = values.iloc[spread(len(values), points)]
    low, median, high = quantiles_of(values.to_numpy(), [quantiles[0], 0.5, quantiles[1]])
    position = values.index.to_numpy()
    if x in _COSTS:
        spent = _by_trial(history, sum(history[name].fillna(0) for name in _COSTS[x])).cumsum()
        position = spent.loc[values.index].median(axis=1).cummax().to_numpy()
    elif x == "clock":
        position = _by_trial(history, history[x]).loc[values.index].median(axis=1).cummax().to_numpy()
    return pd.DataFrame({"x": position, "low": low, "median": median, "high": high}, index=values.index)


def _check_columns(history: pd.DataFrame, y: str, x: str) -> None:
    numeric = [name for name, column in history.items() if is_numeric_dtype(column)]
    if y not in numeric:
        raise InputError(f"The history has no column of numbers named {y!r}. It has {', '.join(numeric)}.")
    axes = [counter(history), *(name for name, columns in _COSTS.items() if set(columns) <= set(numeric))]
    axes += ["clock"] * ("clock" in numeric)
    if x not in axes:
        raise InputError(f"x must be one of {', '.join(map(repr, axes))}, not {x!r}.")


def _by_trial(history: pd.DataFrame, column: pd.Series) -> pd.DataFrame:
    """A row per round and a column per trial."""
    rows, rounds = pd.factorize(history[counter(history)], sort=True)
    columns, trials = pd.factorize(history.get("trial", np.zeros(len(history), int)))
    cells = np.bincount(rows * len(trials) + columns)
    if cells.max(initial=0) > 1:
        raise InputError(
            "The history has several rows for one trial and round. Name its runs in a `method` column."
        )
    table = np.full((len(rounds), len(trials)), np.nan)
    table[rows, columns] = column.to_numpy(float, na_value=np.nan)
    return pd.DataFrame(table, index=rounds)


def quantiles_of(values: NDArray[np.float64], levels: Sequence[float]) -> NDArray[np.float64]:
    """Each row's quantiles, `[levels, rows]`, skipping NaN. Unlike NumPy's, they allow infinite values."""
    ordered = np.sort(values, axis=1)
    rank = np.multiply.outer(levels, np.maximum((~np.isnan(values)).sum(axis=1) - 1, 0))
    rows = np.arange(len(values))
    below, above = ordered[rows, np.floor(rank).astype(int)], ordered[rows, np.ceil(rank).astype(int)]
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(below == above, below, (1 - rank % 1) * below + rank % 1 * above)


def spread(count: int, points: int) -> NDArray[np.int64]:
    """At most `points` positions in `range(count)`, with the first and last, denser at the start."""
    if count <= points:
        return np.arange(count)
    early = np.geomspace(1, count, points // 5) - 1
    even = np.linspace(0, count - 1, points - len(early))
    return np.unique(np.concatenate([early, even]).round().astype(np.int64))
