"""CSV that a spreadsheet opens without running any of it."""

import re
from typing import TextIO

import pandas as pd
from pandas.api.types import is_numeric_dtype

from fedpoint.results.storage import StrPath

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_text(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula. "-1" is none."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value


def write_csv(table: pd.DataFrame, target: StrPath | TextIO) -> None:
    """Write the table, without its index, to a path (as UTF-8) or an open file. Numbers keep every digit."""
    safe = table.copy(deep=False)
    for position, dtype in enumerate(table.dtypes):
        if not is_numeric_dtype(dtype):
            safe.isetitem(
                position, table.iloc[:, position].astype("category").map(as_text, na_action="ignore")
            )
    safe.to_csv(target, header=[as_text(str(name)) for name in table.columns], index=False)
