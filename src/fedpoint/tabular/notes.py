"""What the report shows for a table."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from fedpoint.data.tables import Encoding
from fedpoint.data.tables.names import listed, quoted
from fedpoint.models.convex import ConvexModel
from fedpoint.report.notes import Coefficient, TableNotes
from fedpoint.report.privacy import merged_bins
from fedpoint.tabular.evaluation import Tally, calibration, scores


def task_sentence(encoding: Encoding) -> str:
    target = encoding["target"]
    name = quoted(target["name"])
    if encoding["task"] == "regression":
        return f"Regression on {name}, standardized for training."
    if encoding["task"] == "binary":
        negative, positive = map(quoted, target["labels"])
        return f"Binary classification of {name}: {positive} (positive) against {negative}."
    return f"Classification of {name} into {len(target['labels'])} classes: {listed(target['labels'])}."


def table_notes(
    model: nn.Module,
    encoding: Encoding,
    clients: Sequence[str],
    total: Tally | None = None,
    rules: Sequence[str] = (),
    figures: Mapping[str, float] | None = None,
) -> TableNotes:
    """For `result.notes["table"]`. `total` is the sum of the sites' tallies; `figures` are its scores."""
    target = encoding["target"]
    notes = TableNotes(task=encoding["task"], target=target["name"], clients=list(clients))
    notes["rules"] = [*rules, *encoding["rules"]]
    if "labels" in target:
        notes["labels"] = target["labels"]
    if encoding["task"] == "binary":
        notes["positive"] = target["labels"][1]
    if total:
        figures = figures or scores(total, encoding)
        notes["test_rows"] = int(total["rows"])
        notes["metrics"] = {name: value for name, value in figures.items() if name != "Accuracy"}
        notes["calibration"] = merged_bins(calibration(total))
    if isinstance(model, ConvexModel):
        notes["l2"] = model.l2
        notes["coefficients"], notes["intercepts"] = _original_units(model, encoding)
    return notes


def _features(encoding: Encoding) -> Iterator[tuple[Coefficient, float, float, float]]:
    """Each feature's description, the mean and scale that made it, and its own standard deviation."""
    for column in encoding["columns"]:
        name = column["name"] + " (days)" * (column["kind"] == "date")
        if "mean" in column:
            yield Coefficient(column=name, value=0), column["mean"], column["scale"], 1.0
        marks = [
            *column.get("categories", []),
            *["(other)"] * column["other"],
            *["(missing)"] * column["missing"],
        ]
        for category, rows in zip(marks, column["rows"], strict=True):
            share = rows / encoding["rows"]
            described = Coefficient(column=column["name"], value=0, category=category, rows=rows)
            yield described, 0.0, 1.0, (share * (1 - share)) ** 0.5


def _original_units(model: ConvexModel, encoding: Encoding) -> tuple[list[Coefficient], list[float]]:
    target = encoding["target"]
    features, means, scales, deviations = zip(*_features(encoding), strict=True)
    weight = model.weight.detach().cpu().numpy() * target.get("scale", 1.0)
    bias = 0.0 if model.bias is None else model.bias.detach().cpu().numpy() * target.get("scale", 1.0)
    per_unit, standardized = weight / np.array(scales), weight * np.array(deviations)
    coefficients = []
    for output in range(len(weight)):
        for feature, value, size in zip(
            features, per_unit[output].tolist(), standardized[output].tolist(), strict=True
        ):
            coefficients.append(feature | {"value": value, "standardized": size})
            if len(weight) > 1:
                coefficients[-1]["label"] = target["labels"][output]
    return coefficients, (bias + target.get("mean", 0.0) - per_unit @ np.array(means)).tolist()
