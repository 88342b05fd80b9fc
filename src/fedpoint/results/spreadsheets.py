"""CSV that a spreadsheet opens without running any of it."""

import re
from typing import TextIO

import pandas as pd
from pandas.api.types import is_numeric_dtype

from fedpoint.results.storage import StrPath

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_MOST_BOXED_CELLS = 2**23


def as_text(value: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula. "-1" is none."""
    # The CSV writer leaves a lone carriage return unquoted, and what follows it would start a row.
    text = value.replace("\r\n", "\n").replace("\r", "\n")
    return "'" + text if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else text


def write_csv(table: pd.DataFrame, target: StrPath | TextIO) -> None:
    """Write the table, without its index, to a path (as UTF-8) or an open file. Numbers keep every digit."""
    safe = table.copy(deep=False)
    for position, dtype in enumerate(table.dtypes):
        if not is_numeric_dtype(dtype):
            values = table.iloc[:, position].tolist()
            texts = {text: as_text(text) for text in {value for value in values if isinstance(value, str)}}
            cells = [texts[value] if isinstance(value, str) else value for value in values]
            safe.isetitem(position, pd.array(cells, dtype=object))
        elif dtype == "float64" and table.size <= _MOST_BOXED_CELLS:
            # Python spells a float twice as fast as NumPy, with the same digits.
            safe.isetitem(position, table.iloc[:, position].astype(object))
    safe.to_csv(target, header=[as_text(str(name)) for name in table.columns], index=False)
