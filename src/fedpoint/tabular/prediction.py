"""Applying a fitted model, with its saved encoding, to new rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedpoint.data import tables
from fedpoint.data.tables import Encoding, TableOptions
from fedpoint.data.tables.reading import StrPath
from fedpoint.errors import InputError
from fedpoint.results.folder import load
from fedpoint.results.result import Result
from fedpoint.tabular.evaluation import assess, outputs_of

_BATCH_ROWS = 2**16


def predict(
    run: Result | StrPath, data: StrPath, *, keep: Sequence[str] = (), **options: Any
) -> pd.DataFrame:
    """A row for each row of `data`, in order: `prediction` and, for labels, each `probability_LABEL`.

    The columns in `keep` are copied in front, and for a folder so is the file's name. `options` say how to
    read the file: `encoding`, `decimal`, `date_format`, `sheet` and `missing`.
    """
    result, encoding, reading = _open(run, options)
    keep = [keep] if isinstance(keep, str) else keep
    frames = []
    for table, kept in tables.read_features(data, encoding, reading, keep=keep):
        batches = np.split(np.arange(len(table)), range(_BATCH_ROWS, len(table), _BATCH_ROWS))
        features = (tables.encode_features(table.take(rows), encoding) for rows in batches)
        outputs = torch.cat([outputs_of(result.model, x, encoding) for x in features]).numpy()
        front = [pd.DataFrame(kept)] if kept else []
        if Path(data).expanduser().is_dir():
            front.insert(0, pd.DataFrame({"file": [Path(table.source).name] * len(table)}))
        frames.append(pd.concat([*front, _predictions(outputs, encoding)], axis=1))
    return pd.concat(frames, ignore_index=True)


def _predictions(outputs: Any, encoding: Encoding) -> pd.DataFrame:
    target = encoding["target"]
    if encoding["task"] == "regression":
        return pd.DataFrame({"prediction": outputs * target["scale"] + target["mean"]})
    frame = pd.DataFrame(np.exp(outputs), columns=[f"probability_{label}" for label in target["labels"]])
    frame.insert(0, "prediction", np.array(target["labels"], object)[outputs.argmax(1)])
    return frame


def evaluate(run: Result | StrPath, data: StrPath, **options: Any) -> dict[str, float]:
    """Accuracy and AUC, or R squared, RMSE and MAE, on the rows of `data` that have a known target."""
    result, encoding, reading = _open(run, options)
    files = tables.read_features(data, encoding, reading, target=True)
    sets = [tables.encode(table, encoding) for table, _ in files]
    if not any(len(y) for _, y in sets):
        raise InputError(f"No row of {data} has a target that training knows.")
    return assess(result.model, sets, encoding)[1]


def _open(run: Result | StrPath, options: dict[str, Any]) -> tuple[Result, Encoding, TableOptions]:
    result = run if isinstance(run, Result) else load(run)
    if "encoding" not in result.notes:
        raise InputError(
            "This run was not trained on a table. In Python, call its model: fp.load(RUN).model."
        )
    encoding: Encoding = result.notes["encoding"]
    # How the training files were saved says nothing of this one, but their codes for a gap carry over.
    missing = [*result.notes.get("options", {}).get("missing", ()), *options.pop("missing", ())]
    reading = TableOptions(
        target=encoding["target"]["name"], keep_case=encoding["keep_case"], missing=missing, **options
    )
    return result, encoding, reading
