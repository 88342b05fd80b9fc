"""Test figures from sums that each site can compute alone, so that no row has to travel."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpoint.data.tables import Encoding
from fedpoint.report.notes import CalibrationBin

type Tally = dict[str, NDArray[np.float64]]
"""Arrays whose shapes depend on the encoding alone. Tallies add up entry by entry."""

_CALIBRATION_BINS = 10
_SCORE_BINS = 4_000
_SCORE_LIMIT = 20.0
_BATCH_ROWS = 2**14


def outputs_of(model: nn.Module, x: Tensor, encoding: Encoding) -> Tensor:
    """In float64: standardized predictions `[rows]`, or log-probabilities `[rows, classes]`."""
    like = next(model.parameters())
    was_training = model.training
    model.eval()
    with torch.no_grad():
        output = torch.cat([model(batch.to(like)).cpu().double() for batch in x.split(_BATCH_ROWS)])
    model.train(was_training)
    if encoding["task"] == "regression":
        return output.reshape(len(x))
    if output.ndim == 1:
        output = torch.stack([torch.zeros_like(output), output], 1)
    return output.log_softmax(1)


def tally(outputs: Tensor, y: Tensor, encoding: Encoding) -> Tally:
    """One site's sums, from `outputs_of` its test rows."""
    predicted, truth = outputs.numpy(), y.numpy()
    if encoding["task"] == "regression":
        error = predicted - truth
        sums = {"target": truth, "squares": truth**2, "error_squares": error**2, "errors": abs(error)}
        return {"rows": np.array(float(len(y)))} | {
            name: np.array(terms.sum()) for name, terms in sums.items()
        }
    right = predicted.argmax(1) == truth
    binary = encoding["task"] == "binary"
    chance, happened = (np.exp(predicted[:, 1]), truth) if binary else (np.exp(predicted.max(1)), right)
    bins = _bin(chance, _CALIBRATION_BINS)
    total = {
        "rows": np.array(float(len(y))),
        "right": np.array(float(right.sum())),
        "calibration": np.stack(
            [np.bincount(bins, terms, _CALIBRATION_BINS) for terms in (None, chance, happened)]
        ).astype(float),
    }
    if binary:
        bins = _bin((predicted[:, 1] - predicted[:, 0]) / (2 * _SCORE_LIMIT) + 0.5, _SCORE_BINS)
        total["scores"] = (
            np.bincount(truth * _SCORE_BINS + bins, minlength=2 * _SCORE_BINS).reshape(2, -1).astype(float)
        )
    return total


def _bin(fractions: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    return (np.nan_to_num(fractions) * count).clip(0, count - 1).astype(np.int64)


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    for one in tallies:
        total = {name: total.get(name, 0) + sums for name, sums in one.items()}
    return total


def scores(total: Tally, encoding: Encoding) -> dict[str, float]:
    """Accuracy and AUC, or R squared, RMSE and MAE in the target's units. Log-odds within 0.01 may tie."""
    rows = float(total["rows"])
    if not rows:
        return {}
    if encoding["task"] == "regression":
        scale, variation = encoding["target"]["scale"], float(total["squares"] - total["target"] ** 2 / rows)
        explained = (
            {"R squared": 1 - float(total["error_squares"]) / variation} if variation > 1e-12 * rows else {}
        )
        return explained | {
            "RMSE": scale * float(total["error_squares"] / rows) ** 0.5,
            "MAE": scale * float(total["errors"]) / rows,
        }
    figures = {"Accuracy": float(total["right"]) / rows}
    if "scores" in total and total["scores"].sum(1).all():
        negatives, positives = total["scores"]
        outranked = negatives.cumsum() - negatives / 2
        figures["AUC"] = float(positives @ outranked / (positives.sum() * negatives.sum()))
    return figures


def calibration(total: Tally) -> list[CalibrationBin]:
    return [
        {"rows": int(rows), "predicted": predicted / rows, "observed": observed / rows}
        for rows, predicted, observed in total.get("calibration", np.zeros((3, 0))).T.tolist()
        if rows
    ]


def assess(
    model: nn.Module, sets: Iterable[tuple[Tensor, Tensor]], encoding: Encoding
) -> tuple[Tally, dict[str, float]]:
    """The tally and the scores of test sets that are all at hand, which makes the AUC exact."""
    pairs: list[Any] = [(outputs_of(model, x, encoding), y) for x, y in sets if len(y)]
    outputs, y = (torch.cat(part) for part in zip(*pairs, strict=True))
    total = tally(outputs, y, encoding)
    figures = scores(total, encoding)
    if encoding["task"] != "regression" and len(present := y.unique()) > 1:
        classes = present[1:] if encoding["task"] == "binary" else present
        figures["AUC"] = float(
            np.mean([_exact_auc(outputs[:, label].numpy(), (y == label).numpy()) for label in classes])
        )
    return total, figures


def _exact_auc(score: NDArray[np.float64], positive: NDArray[np.bool_]) -> float:
    negatives = np.sort(score[~positive])
    below = negatives.searchsorted(score[positive], "left") + negatives.searchsorted(score[positive], "right")
    return float(below.mean() / (2 * len(negatives)))
