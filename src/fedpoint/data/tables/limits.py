"""The stated limits on tables."""

from fedpoint.errors import InputError

BYTES = 20 * 10**9
ROWS = 20_000_000
COLUMNS = 5_000
CELLS = 500_000_000
CLIENTS = 10_000
CATEGORIES = 1_000
CLASSES = 200
FEATURES = 10_000
ENCODED_CELLS = 1_000_000_000

FEW_ROWS = 10
"""A site says nothing of a category or a column that fewer rows than this have."""


def check(count: int, limit: int, subject: str, unit: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{subject} has more than the limit of {limit:,} {unit}. {remedy}")
