"""The errors that fedpoint raises on purpose, and the checks of plain arguments that raise them."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """An argument, a file or a combination that cannot work. The message names the cause and a remedy."""


class NoGuarantee(Exception):
    """No proved bound applies. The message names the unmet assumption and what to change."""


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> None:
    """Refuse anything but a finite number within the given limits."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(number := float(value)):
        high_enough = (above is None or number > above) and (least is None or number >= least)
        low_enough = (below is None or number < below) and (most is None or number <= most)
        if high_enough and low_enough:
            return
    limits = {"above": above, "of at least": least, "below": below, "of at most": most}
    wanted = " and".join(f" {word} {limit:g}" for word, limit in limits.items() if limit is not None)
    raise InputError(f"{name} must be a finite number{wanted}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
