"""When two texts name the same column, category or label."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from fedpoint.errors import InputError

_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0")


def tidy(text: str) -> str:
    """`text` with composed accents and single spaces, and none at its ends."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())


def fold(text: str, keep_case: bool = False) -> str:
    """The key under which "Yes", " yes" and "YES." are one text, and so are "12" and "12.0"."""
    key = tidy(unicodedata.normalize("NFKC", text))
    if whole := _WHOLE_WITH_POINT.fullmatch(key):
        return whole[1]
    key = key.rstrip(".") or key
    return key if keep_case else key.casefold()


def quoted(text: str) -> str:
    return f"'{text}'" if len(text) <= 60 else f"'{text[:57]}...'"


def listed(texts: Iterable[str], most: int = 8) -> str:
    every = list(texts)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(map(quoted, every[:most])) + more


def no_such_column(source: str, name: str, header: Iterable[str], remedy: str = "") -> InputError:
    names = {fold(known): known for known in header if known}
    near = [names[key] for key in difflib.get_close_matches(fold(name), names, n=3, cutoff=0.5)]
    hint = f"The nearest names are {listed(near)}." if near else f"It has {listed(names.values())}."
    return InputError(f"{source} has no column {quoted(name)}. {hint} {remedy}".strip())
