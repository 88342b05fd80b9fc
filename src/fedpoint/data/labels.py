"""Find the labels of a data set, and number labels or ids of any type."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset
lazy import pandas as pd

from fedpoint.errors import InputError
from fedpoint.streams import Indices

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


def find_labels(data: Any) -> Any:
    """The second part of a tuple, the usual key of a dict, or the same of a Dataset's rows."""
    if isinstance(data, TensorDataset):
        return find_labels(data.tensors)
    if isinstance(data, Subset):
        return _to_array(find_labels(data.dataset))[_to_array(data.indices)]
    if isinstance(data, Dataset):
        return _dataset_labels(data)
    if isinstance(data, tuple | list) and len(data) == 2:
        return data[1]
    if isinstance(data, Mapping):
        for key in _LABEL_KEYS:
            if key in data:
                return data[key]
    raise InputError(
        "This scheme splits by class, but the data is neither (x, y) nor a dict with one of the keys "
        f"{', '.join(_LABEL_KEYS)}. Pass each row's class as labels=."
    )


def _dataset_labels(dataset: Any) -> Any:
    # torchvision's data sets list their labels, which saves decoding every image.
    listed = getattr(dataset, "targets", None)
    if listed is not None and len(listed) == len(dataset):
        return listed
    with torch.random.fork_rng(devices=[]):  # Reading a row may draw an augmentation.
        return [_to_array(find_labels(dataset[row])) for row in range(len(dataset))]


def encode(name: str, values: Any, rows: int, *, whole: bool = False) -> Indices:
    """Number the distinct `values` 0, 1, 2, ... in sorted order. `whole` refuses fractional numbers."""
    array = _to_array(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{name} must hold one value for each of the {rows:,} rows, but has shape {array.shape}. "
            f"Pass such a column as {name}=."
        )
    codes, distinct = pd.factorize(array.ravel(), sort=True)
    if codes.min() < 0:
        raise InputError(f"{name} has no value in row {codes.argmin()}. Fill it in, or leave that row out.")
    if whole and distinct.dtype.kind == "f" and (distinct != distinct.round()).any():
        raise InputError(
            "This scheme splits by class, but the labels are not whole numbers. "
            "Pass binned values as labels=, or use IID()."
        )
    return codes.astype(np.int64, copy=False)


def _to_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    # NumPy would turn a missing value among strings into the text "nan".
    return np.asarray(values, object) if array.dtype.kind == "U" else array
