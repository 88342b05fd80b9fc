"""Checks of the array arguments that the bounds share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpoint.errors import InputError, NoGuarantee, check_count, check_number

type Array = NDArray[np.float64]


def sizes(name: str, values: ArrayLike) -> Array:
    """Norms and constants. Infinity is allowed, and says that nothing is known."""
    array = np.asarray(values, float)
    if not (array >= 0).all():
        raise InputError(f"{name} must be at least 0, not {array.min():g}.")
    return array


def shaped(name: str, values: ArrayLike, shape: tuple[int, ...], axes: str) -> Array:
    array = sizes(name, values)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(f"{name} has shape {array.shape}, which does not fit {axes} = {shape}.") from None


def per_step(name: str, values: ArrayLike, steps: int) -> Array:
    check_count("steps", steps, least=0)
    return shaped(name, values, (steps,), "(steps,)")


def probabilities(p: ArrayLike) -> Array:
    array = np.atleast_1d(np.asarray(p, float))
    if array.ndim > 1 or not array.size or not ((array > 0) & (array <= 1)).all():
        raise InputError(f"p must be a probability above 0 and at most 1, or one per block, not {p!r}.")
    return array


def contractions(zeta: ArrayLike) -> Array:
    array = sizes("zeta", zeta)
    if (array >= 1).any():
        raise NoGuarantee(f"This bound needs a contraction, but zeta is {array.max():g}, not below 1.")
    return array


def check_delta(delta: float) -> None:
    check_number("delta", delta, above=0, below=1)
