"""What kind of task a target sets, and its labels or its scale."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

from fedpoint.data.tables import limits
from fedpoint.data.tables.names import fold, listed, quoted
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.pooling import spread
from fedpoint.data.tables.summary import MOST_NUMERIC_CLASSES, ColumnSummary
from fedpoint.data.tables.table import Kind
from fedpoint.errors import InputError

type Task = Literal["binary", "multiclass", "regression"]


class Target(TypedDict):
    name: str
    kind: Kind
    keys: NotRequired[list[str]]
    """The folded label of each class. For a binary task, the positive one is second."""
    labels: NotRequired[list[str]]
    """The same as the files write them."""
    mean: NotRequired[float]
    scale: NotRequired[float]


def describe_target(pooled: ColumnSummary, options: TableOptions) -> tuple[Task, Target]:
    target = Target(name=pooled["name"], kind=pooled["kind"])
    subject = f"The target {quoted(pooled['name'])}"
    if _has_classes(pooled, options, subject):
        keys = _ordered_labels(pooled, options, subject)
        target["keys"], target["labels"] = keys, [pooled["categories"][key]["spelling"] for key in keys]
        return ("binary" if len(keys) == 2 else "multiclass"), target
    if options.positive is not None:
        raise InputError(f"{subject} is a quantity, and --positive is for a target with two labels.")
    if not spread(pooled):
        raise InputError(f"{subject} does not vary, or no site has {limits.FEW_ROWS} training rows of it.")
    target["mean"], target["scale"] = pooled["mean"], spread(pooled)
    return "regression", target


def refuse_other_spellings(parts: Mapping[str, ColumnSummary]) -> None:
    """Y and N at one site, with yes and no at the others, would pass for four classes."""
    labels = {site: part.get("categories", {}) for site, part in parts.items()}
    holders = Counter(key for own in labels.values() for key in own)
    if len(holders) < 4 or any(len(own) > 2 for own in labels.values()):
        return
    for site, own in labels.items():
        if [holders[key] for key in own] == [1, 1]:
            raise InputError(
                f"At {quoted(site)} the target is {listed(label['spelling'] for label in own.values())}, "
                "which no other site has. Spell the labels alike, or keep them with --task classification."
            )


def _has_classes(pooled: ColumnSummary, options: TableOptions, subject: str) -> bool:
    counts = {key: category["rows"] for key, category in pooled["categories"].items()}
    numeric = pooled["kind"] == "number"
    if options.task == "regression" and not numeric:
        raise InputError(f"{subject} holds text, and regression needs numbers.")
    if options.task:
        return options.task == "classification"
    most = max(counts.values(), default=0)
    rare = [key for key, rows in counts.items() if rows < limits.FEW_ROWS and 10 * rows < most]
    if numeric:
        unlisted = pooled["present"] - sum(counts.values())
        whole = len(counts) <= 2 or all(float(key).is_integer() for key in counts)
        few = len(counts) <= MOST_NUMERIC_CLASSES // (2 if rare else 1)
        if not (whole and few) or unlisted > pooled["present"] / 5:
            return False
        if unlisted:
            raise InputError(
                f"{subject} is mostly {listed(counts)}, with a few other values. Correct those, or give "
                "--task classification or --task regression."
            )
    if rare and len(counts) > 2:
        raise InputError(
            f"{subject} has labels that under {limits.FEW_ROWS} training rows have: "
            f"{listed(pooled['categories'][key]['spelling'] for key in rare)}. Correct them, "
            f"count them as --missing, or keep them with "
            f"--task classification{' or --task regression' * numeric}."
        )
    return True


def _ordered_labels(pooled: ColumnSummary, options: TableOptions, subject: str) -> list[str]:
    categories = pooled["categories"]
    keys = sorted(categories, key=float) if pooled["kind"] == "number" else sorted(categories)
    spelled = listed(categories[key]["spelling"] for key in keys)
    limits.check(len(keys), limits.CLASSES, subject, "classes", "Is it the right column?")
    if len(keys) < 2:
        raise InputError(f"{subject} is {spelled} in every training row, so there is nothing to learn.")
    if options.positive is None:
        return keys
    wanted = fold(options.positive, options.keep_case)
    chosen = [key for key in keys if wanted in (key, fold(categories[key]["spelling"], options.keep_case))]
    if len(keys) != 2 or not chosen:
        raise InputError(
            f"--positive {quoted(options.positive)} must be one of two labels. {subject} has {spelled}."
        )
    return sorted(keys, key=chosen.__contains__)
