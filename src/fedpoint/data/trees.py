"""Batches of any shape: tuples, lists and dicts of tensors, nested to any depth."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import InputError

type Structure = Any
"""A tree with None in place of each tensor."""

PAIR: Structure = (None, None)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Append the tree's leaves to `leaves`, those of a dict in the order of their keys."""
    if not isinstance(tree, Tensor):
        if isinstance(tree, Mapping):
            return {key: flatten(tree[key], leaves) for key in sorted(tree, key=str)}
        if isinstance(tree, tuple | list) and not _holds_numbers(tree):
            return _same_kind(tree, [flatten(branch, leaves) for branch in tree])
    leaves.append(tree)
    return None


def _holds_numbers(branch: Sequence[Any]) -> bool:
    if not branch or isinstance(branch[0], int | float | str | np.generic):
        return True
    return isinstance(branch, list) and isinstance(branch[0], list) and _holds_numbers(branch[0])


def _same_kind(sequence: Sequence[Any], branches: list[Any]) -> tuple[Any, ...]:
    return type(sequence)(*branches) if hasattr(sequence, "_fields") else tuple(branches)  # type: ignore[return-value]


def rebuild(structure: Structure, leaves: Iterator[Tensor]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, dict):
        return {key: rebuild(branch, leaves) for key, branch in structure.items()}
    return _same_kind(structure, [rebuild(branch, leaves) for branch in structure])


def leaf_names(structure: Structure, path: str = "") -> list[str]:
    """What to call each leaf in a message."""
    if structure is None:
        return [path or "data"]
    if structure == PAIR and not path:
        return ["x", "y"]
    branches = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return [name for key, branch in branches for name in leaf_names(branch, f"{path or 'data'}[{key!r}]")]


def as_tensor(leaf: Any, name: str) -> Tensor:
    """A leaf as a tensor with a first axis of rows. It may share the leaf's memory."""
    if not isinstance(leaf, Tensor):
        try:
            array = np.asarray(leaf)
        except ValueError:
            raise InputError(
                f"{name} has rows of different lengths. Pad them, or write a pair as a tuple, (x, y)."
            ) from None
        if array.dtype.kind not in "biufc":
            raise InputError(
                f"{name} holds {array.dtype} values, not numbers. Encode them as a numeric array."
            )
        with warnings.catch_warnings(action="ignore"):  # The array may be read-only; nothing writes to it.
            leaf = torch.from_numpy(np.asarray(array, order="C"))
    if leaf.ndim == 0 or leaf.layout != torch.strided:
        raise InputError(f"{name} must be a dense tensor or array with a first axis of rows.")
    return leaf.detach() if leaf.requires_grad else leaf
