"""Adding up the sites' summaries of one column."""

import math
from collections.abc import Mapping

from fedpoint.data.tables.names import quoted
from fedpoint.data.tables.summary import Category, ColumnSummary
from fedpoint.errors import InputError

_PLURALS = {"number": "numbers", "date": "dates", "category": "text"}


def pool(parts: Mapping[str, ColumnSummary]) -> ColumnSummary:
    """The column over all sites, which `parts` names. Its `squares` are per row: the variance."""
    name = next(iter(parts.values()))["name"]
    sites = {part["kind"]: site for site, part in parts.items() if part["kind"] != "empty"}
    if len(sites) > 1:
        found = " but ".join(f"{_PLURALS[kind]} at {quoted(site)}" for kind, site in sites.items())
        raise InputError(
            f"Column {quoted(name)} holds {found}. Correct it, or name it in --categorical or --drop."
        )
    pooled = ColumnSummary(
        name=name,
        kind=next(iter(sites), "empty"),
        present=sum(part["present"] for part in parts.values()),
        mixed_case=any(part.get("mixed_case") for part in parts.values()),
    )
    measured = [part for part in parts.values() if "mean" in part]
    if count := sum(part["present"] for part in measured):
        mean = pooled["mean"] = math.fsum(part["present"] * part["mean"] for part in measured) / count
        squares = (part["squares"] + part["present"] * (part["mean"] - mean) ** 2 for part in measured)
        pooled["squares"] = math.fsum(squares) / count
    spellings: dict[str, dict[str, int]] = {}
    for part in parts.values():
        for key, category in part.get("categories", {}).items():
            rows = spellings.setdefault(key, {})
            rows[category["spelling"]] = rows.get(category["spelling"], 0) + category["rows"]
    pooled["categories"] = {
        key: Category(spelling=max(rows, key=rows.__getitem__), rows=sum(rows.values()))
        for key, rows in sorted(spellings.items())
    }
    formats = {part["date_format"] for part in parts.values() if "date_format" in part}
    if len(formats) == 1:
        pooled["date_format"] = formats.pop()
    return pooled


def spread(pooled: ColumnSummary) -> float:
    """The standard deviation, or 0 where it is unknown or no more than rounding."""
    deviation = math.sqrt(pooled.get("squares", 0.0))
    return deviation if deviation > 1e-13 * abs(pooled.get("mean", 0.0)) else 0.0
