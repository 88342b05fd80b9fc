"""Arithmetic with a number that is either shared by all lanes or a column with a value for each.

A plain float lets PyTorch do each of these in one pass over memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedpoint.errors import check_number

type Number = float | Tensor
type Schedule = float | Callable[[int], float]


def check_rate(name: str, rate: Schedule) -> None:
    if not callable(rate):
        check_number(name, rate, least=0)


def rate_at(name: str, rate: Schedule | Tensor, round: int) -> Number:
    if not callable(rate):
        return rate
    value = rate(round)
    check_number(f"{name}({round})", value, least=0)
    return value


def is_used(number: Number | None) -> bool:
    return isinstance(number, Tensor) or bool(number)


def as_number(values: Tensor) -> Number:
    """`[N]` values as a float if they are all the same, else as a column."""
    distinct = set(values.tolist())
    return distinct.pop() if len(distinct) == 1 else values[:, None]


def add_scaled(target: Tensor, vector: Tensor, scale: Number, divisor: Tensor | None = None) -> Tensor:
    """`target += scale * vector / divisor`."""
    if isinstance(scale, Tensor):
        scale = scale.to(target.dtype)
        return target.addcmul_(vector, scale) if divisor is None else target.addcdiv_(vector * scale, divisor)
    return (
        target.add_(vector, alpha=scale) if divisor is None else target.addcdiv_(vector, divisor, value=scale)
    )


def decay_and_add(target: Tensor, decay: Number, vector: Tensor) -> Tensor:
    """`target = decay * target + vector`."""
    if isinstance(decay, Tensor):
        return torch.addcmul(vector, target, decay.to(target.dtype), out=target)
    return torch.add(vector, target, alpha=decay, out=target)


def square_root(values: Tensor, out: Tensor | None = None) -> Tensor:
    if values.is_cpu and values.dtype == torch.float32:
        # `torch.sqrt` goes to MKL, which takes ten times as long where many values are 0.
        return torch.rsqrt(values, out=out).reciprocal_()
    return torch.sqrt(values, out=out)


def clip_rows(rows: Tensor, radius: Number) -> Tensor:
    """Shrink each row in place to a norm of at most `radius`."""
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    if rows.dtype != torch.float64 and rows.is_cpu and norms.isinf().any():
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64)
    return rows.mul_((radius / norms).clamp_(max=1).to(rows.dtype))
