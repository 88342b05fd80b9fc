"""A DataFrame as tensors and a JSON layout, so that it comes back with the same dtypes and bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def pack(name: str, frame: pd.DataFrame) -> tuple[dict[str, Any], dict[str, Tensor]]:
    parts = [frame.columns, frame.index, *(column for _, column in frame.items())]
    layouts, tensors = [], {}
    for position, part in enumerate(parts):
        layout: dict[str, Any] = {"dtype": str(part.dtype)}
        if isinstance(part, pd.RangeIndex):
            layout["range"] = [part.start, part.stop, part.step]
        elif isinstance(part.dtype, np.dtype) and part.dtype.kind in "biuf":
            tensors[f"{name}/{position}"] = torch.from_numpy(part.to_numpy().copy())
        else:
            codes, distinct = pd.factorize(part, use_na_sentinel=False)
            layout["values"] = [None if pd.isna(value) else value for value in distinct.tolist()]
            tensors[f"{name}/{position}"] = torch.from_numpy(codes)
        layouts.append(layout)
    return {"parts": layouts, "axes": [frame.columns.name, frame.index.name], "attrs": frame.attrs}, tensors


def unpack(name: str, layout: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> pd.DataFrame:
    parts = []
    for position, part in enumerate(layout["parts"]):
        if "range" in part:
            parts.append(pd.RangeIndex(*part["range"]))
            continue
        values = tensors[f"{name}/{position}"].numpy()
        parts.append(pd.Index(part["values"], dtype=part["dtype"])[values] if "values" in part else values)
    columns, index, *data = parts
    frame = pd.DataFrame(dict(enumerate(data)), index=pd.Index(index, name=layout["axes"][1]))
    frame.columns = pd.Index(columns, name=layout["axes"][0])
    frame.attrs = layout["attrs"]
    return frame
