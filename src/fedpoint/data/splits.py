"""Raw arrays into standardized training and test tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import InputError, check_count
from fedpoint.streams import Indices, round_key

MOST_VALUES = 2**30
TEST_FRACTION = 0.2
_VALUES_IN_CACHE = 2**17


class _Parts(NamedTuple):
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: list[str]


class Splits(_Parts):
    """`train` and `test` as (float32 inputs, int64 labels), and the name of each label in `classes`.

    Inputs are `(raw - mean) / std`. Put new data through the same attributes before a trained model sees it.
    """

    mean: Tensor = torch.tensor(0.0)
    std: Tensor = torch.tensor(1.0)


def check_values(what: str, count: int, remedy: str = "Pass larger data to fedpoint as a Dataset.") -> None:
    if count > MOST_VALUES:
        raise InputError(f"{what} would load {count:,} values, and the limit is {MOST_VALUES:,}. {remedy}")


def hold_out(labels: Indices, seed: int) -> np.ndarray:
    """Which rows to test on: a random fifth of each class."""
    check_count("seed", seed, least=0)
    random = np.random.default_rng(round_key(seed, "test split", 0) % 2**64)
    order = np.lexsort((random.permutation(len(labels)), labels))
    sizes = np.bincount(labels)
    ends = sizes.cumsum() - sizes + np.rint(TEST_FRACTION * sizes)
    is_test = np.empty(len(labels), bool)
    is_test[order] = np.arange(len(labels)) < ends.repeat(sizes)
    if not is_test.any():
        raise InputError("No class has the three rows that it takes to hold one out for testing. Add data.")
    return is_test


def standardize(x: np.ndarray, y: Indices, is_test: np.ndarray, classes: list[str], axis: int = 1) -> Splits:
    """Give each feature or channel along `axis` mean 0 and deviation 1 over the training rows."""
    if len(classes) < 2:
        raise InputError(f"Classification needs two classes or more, but the data has only {classes}.")
    train, test = x[~is_test], x[is_test]
    others = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    # Float64 keeps a small spread around a large mean, and chunks keep it from doubling the memory.
    rows = max(1, _VALUES_IN_CACHE // x[0].size)
    chunks = [train[first : first + rows] for first in range(0, len(train), rows)]
    count = train.size // x.shape[axis]
    mean = sum(chunk.sum(others, np.float64, keepdims=True) for chunk in chunks) / count
    std = np.sqrt(sum(np.square(chunk - mean).sum(others, keepdims=True) for chunk in chunks) / count)
    std[train.min(others, keepdims=True) == train.max(others, keepdims=True)] = 1

    def scaled(part: np.ndarray) -> Tensor:
        out = np.empty(part.shape, np.float32)
        for first in range(0, len(part), rows):
            np.multiply(part[first : first + rows] - mean, 1 / std, out=out[first : first + rows])
        return torch.from_numpy(out)

    labels = torch.tensor(y, dtype=torch.int64)
    splits = Splits((scaled(train), labels[~is_test]), (scaled(test), labels[is_test]), classes)
    splits.mean, splits.std = torch.tensor(mean)[0], torch.tensor(std)[0]
    return splits
