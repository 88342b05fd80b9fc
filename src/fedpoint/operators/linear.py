"""Affine operators, whose constants are computed from their matrices."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fedpoint.errors import InputError, check_number
from fedpoint.operators.operator import ROUNDING, Constants, Gains, Operator, finite_floats, fitted


def affine(matrix: float | ArrayLike, offset: float | ArrayLike = 0.0) -> Operator:
    """`matrix @ x + offset`. The matrix is square and acts on the flattened state, or it is a number."""
    linear, shift = finite_floats("matrix", matrix), finite_floats("offset", offset)
    if linear.ndim == 0:
        factor = float(linear)
        return Operator.derived(
            lambda x: torch.add(_shaped_offset(shift, x), x, alpha=factor),
            lambda: Constants(abs(factor), (1 - factor) / 2 if factor < 1 else math.inf),
            lambda blocks: abs(factor) * np.eye(blocks),
        )
    _check_square(linear)
    size = len(linear)

    def apply(x: Tensor) -> Tensor:
        if x.numel() != size * len(x):
            raise InputError(f"The matrix is {size} x {size}, but a state has {x[0].numel()} entries.")
        return (x.flatten(1) @ linear.to(x).mT).view(x.shape).add_(_shaped_offset(shift, x))

    def gains(blocks: int) -> Gains:
        if size % blocks:
            raise InputError(f"A {size} x {size} matrix does not split into {blocks} blocks.")
        tiles = linear.double().reshape(blocks, size // blocks, blocks, size // blocks).transpose(1, 2)
        norms = tiles[..., 0, 0].abs() if size == blocks else torch.linalg.matrix_norm(tiles, 2)
        return norms.cpu().numpy() * (1 + ROUNDING)

    return Operator.derived(apply, lambda: _constants(linear.double().cpu().numpy()), gains)


def prox_quadratic(matrix: ArrayLike, vector: ArrayLike, step: float) -> Operator:
    """The proximal map of `step * (x^T matrix x / 2 - vector^T x)`, for a positive semidefinite matrix."""
    check_number("step", step, above=0)
    given, pull = finite_floats("matrix", matrix), finite_floats("vector", vector).double().flatten()
    _check_square(given)
    if len(pull) != len(given):
        raise InputError(
            f"The matrix is {len(given)} x {len(given)}, but the vector has {len(pull)} entries."
        )
    curvatures, axes = torch.linalg.eigh((given.double() + given.mT) / 2)
    if curvatures[0] < -len(given) * torch.finfo(given.dtype).eps * curvatures[-1]:
        raise InputError(f"The matrix must be positive semidefinite, but has eigenvalue {curvatures[0]:.3g}.")
    inverse = axes / (1 + step * curvatures.clamp(min=0)) @ axes.mT
    solve = affine(inverse, step * inverse @ pull.to(inverse))
    return Operator.derived(
        solve.batched,
        lambda: Constants(solve.constants.lipschitz, min(solve.constants.alpha, 0.5)),
        solve.gain_matrix,
    )


def _check_square(matrix: Tensor) -> None:
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise InputError(f"The matrix must be square, not of shape {list(matrix.shape)}.")


def _shaped_offset(offset: Tensor, x: Tensor) -> Tensor:
    flat = offset.ndim == 1 and len(offset) * len(x) == x.numel()
    return fitted("offset", offset.view(x.shape[1:]) if flat else offset, x)


def _constants(matrix: NDArray[np.float64]) -> Constants:
    norm = float(np.linalg.norm(matrix, 2))
    if norm > 1 + ROUNDING:  # Any nearer to 1, it is taken to be 1.
        return Constants(norm * (1 + ROUNDING))
    # With D = I - A, the map is alpha-averaged exactly when D^T D <= alpha (D + D^T).
    identity = np.eye(len(matrix))
    move = identity - matrix
    values, axes = np.linalg.eigh(move + move.T)
    kept = values > ROUNDING
    alpha = (
        0.0 if not kept.any() else float(np.linalg.norm(move @ axes[:, kept] / np.sqrt(values[kept]), 2)) ** 2
    )
    alpha = max(alpha * (1 + ROUNDING), ROUNDING)
    confirmed = np.linalg.norm(alpha * identity - move, 2) <= alpha + ROUNDING
    return Constants(min(norm * (1 + ROUNDING), 1.0), alpha if confirmed else 1.0)
