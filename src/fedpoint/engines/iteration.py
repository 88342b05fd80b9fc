"""Run a stochastic operator: random block updates with additive errors, in all trials at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
lazy from matplotlib.figure import Figure

from fedpoint import streams
from fedpoint.arrays import keep_freed_memory
from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Buffered, Participation, Trace
from fedpoint.errors import InputError, NoGuarantee, check_count, check_number
from fedpoint.operators import Operator
from fedpoint.operators.operator import finite_floats, fitted
from fedpoint.theory.iteration import Setting, guarantee
lazy from fedpoint.report.plots import plot_curves

_ENTRIES_AT_ONCE = 2**16
_STEPS_AT_ONCE = 256
_ENTRIES_IN_A_PART = 2**18


@dataclass(frozen=True, eq=False)
class Iteration:
    """What `iterate` returns: the last states `x[trials, blocks, ...]`, and a row per trial and step."""

    x: Tensor
    history: pd.DataFrame = field(repr=False)
    _prove: Callable[[float], pd.DataFrame] = field(repr=False)

    @property
    def diverged(self) -> NDArray[np.bool_]:
        """For each trial, whether its state is no longer finite."""
        return ~self.x.flatten(1).isfinite().all(1).cpu().numpy()

    def guarantee(self, delta: float = 0.01) -> pd.DataFrame:
        """Proved bounds for each step. Raises `NoGuarantee`, naming the unmet assumption, if none applies."""
        return self._prove(delta)

    def plot(self, y: str | list[str] | None = None, **options: Any) -> Figure:
        """The median over trials, with a band. Pass `guarantee=result.guarantee()` to draw that too."""
        return plot_curves(self.history, y, **options)


def iterate(
    operator: Operator | Callable[[Any], Any],
    x0: Tensor | ArrayLike,
    *,
    steps: int,
    participation: Participation | None = None,
    noise: Noise | None = None,
    trials: int = 1,
    seed: int = 0,
    fixed_point: Tensor | ArrayLike | Callable[[int], Any] | None = None,
    drift: float | None = None,
) -> Iteration:
    """At each step, the blocks that take part become `T_i(x) + error`, and the others stay as they are.

    `x0` is `[blocks, ...]`. `operator` and `fixed_point` may be functions of the step, which get 0 for the
    first. `drift` bounds the fixed point's move per step, for the guarantee.

    History row l describes the state after l steps. `residual` is `|x - T x|` for the operator applied
    next (in the last row, the last one). `cumulative_residual` is the mean of its square over rows 0 to l.
    `distance` is from the fixed point of the operator just applied (in row 0, the first one).

    >>> iterate(Operator(lambda x: x / 2), [8.0], steps=3).x
    tensor([[1.]], dtype=torch.float64)
    """
    check_count("steps", steps, least=0)
    check_count("trials", trials)
    check_count("seed", seed, least=0)
    if drift is not None:
        check_number("drift", drift, least=0)
    start = finite_floats("x0", x0)
    if start.ndim == 0 or start.numel() == 0:
        raise InputError(f"x0 must have shape [blocks, ...] and hold something, not {list(start.shape)}.")
    participation = _checked_conditions(participation, noise, len(start), steps)
    operator_at, changing = _by_step(operator, start)
    fixed_point_at = _fixed_points(fixed_point, start)

    setting = Setting(operator_at, start, steps, participation, noise, fixed_point_at, drift, changing)
    x, lengths = _run(setting, trials, seed)
    return Iteration(x, _history(lengths), partial(_guarantee, setting, seed, lengths[..., 0].clone()))


def _run(setting: Setting, trials: int, seed: int) -> tuple[Tensor, Tensor]:
    """The last states, and as `[1 or 2, steps + 1, trials]` the residuals and any distances."""
    operator_at, start, steps, participation, noise, fixed_point_at, *_ = setting
    keep_freed_memory()
    x = start.expand(trials, *start.shape).clone(memory_format=torch.contiguous_format)
    blocks = x.flatten(0, 1)
    lengths = _Lengths(x, (steps + 1) * (1 + (fixed_point_at is not None)))
    draws, everyone = _draws(x, participation, noise, seed, steps), type(participation) is Participation
    current, target = operator_at(0), None if fixed_point_at is None else fixed_point_at(0)
    for step in range(steps + 1):
        image = current.batched(x)
        lengths.note(x, (image,) if target is None else (image, target))
        if step == steps:
            break
        if everyone and noise is None:
            x = image
        else:
            chosen, errors = next(draws)
            values = image.flatten(0, 1).index_select(0, chosen)
            blocks.index_copy_(0, chosen, values if errors is None else values.add_(errors))
        if step and fixed_point_at is not None:
            target = fixed_point_at(step)
        if step + 1 < steps:
            current = operator_at(step + 1)
    return x.clone(memory_format=torch.contiguous_format), lengths.values.view(
        steps + 1, -1, trials
    ).transpose(0, 1)


class _Lengths:
    """Each trial's length of `count` differences, measured in batches that fit the cache."""

    def __init__(self, x: Tensor, count: int) -> None:
        self.values = x.new_empty(count, len(x), dtype=torch.promote_types(x.dtype, torch.float32))
        trials = min(len(x), max(1, _ENTRIES_IN_A_PART * torch.get_num_threads() // x[0].numel()))
        self._gathered = x.new_empty(min(count, _span(x)), trials if x.is_cpu else len(x), *x.shape[1:])
        self._slots, self._noted = self._gathered.unbind(), 0

    def note(self, x: Tensor, others: Sequence[Tensor]) -> None:
        if self._gathered.shape[1] < x.shape[0]:
            return self._measure_in_parts(x, others)
        for other in others:
            slot, self._noted = self._noted % len(self._slots), self._noted + 1
            torch.sub(x, other, out=self._slots[slot])
            if slot + 1 == len(self._slots) or self._noted == self.values.shape[0]:
                _norms(
                    self._gathered[: slot + 1].flatten(2), self.values[self._noted - slot - 1 : self._noted]
                )

    def _measure_in_parts(self, x: Tensor, others: Sequence[Tensor]) -> None:
        width, room = self._gathered.shape[1], self._slots[0]
        rows = self.values[self._noted : self._noted + len(others)]
        self._noted += len(others)
        pairs = [
            (one.expand_as(x).split(width), row.split(width)) for one, row in zip(others, rows, strict=True)
        ]
        for number, part in enumerate(x.split(width)):
            room = room if part.shape == room.shape else room[: part.shape[0]]
            for parts, lengths in pairs:
                _norms(torch.sub(part, parts[number], out=room).flatten(1), lengths[number])


def _norms(rows: Tensor, out: Tensor) -> None:
    torch.linalg.vector_norm(rows, dim=-1, dtype=out.dtype, out=out)


def _span(x: Tensor) -> int:
    """How many steps' worth of states fit in the cache."""
    return min(max(1, _ENTRIES_AT_ONCE // x.numel()), _STEPS_AT_ONCE)


def _guarantee(setting: Setting, seed: int, recorded: Tensor, delta: float) -> pd.DataFrame:
    """The proof calls the user's functions again, so the first trial must repeat with them."""
    frame = guarantee(setting, delta)
    x, lengths = _run(setting, 1, seed)
    size = float(torch.cat([x.flatten(), setting.x0.flatten()]).double().norm() + recorded.max())
    same = lengths[..., 0].isclose(recorded, rtol=0, atol=size * torch.finfo(x.dtype).eps ** (2 / 3))
    if not same.all():
        raise NoGuarantee(
            "The proofs need the operator, fixed_point and noise to be fixed in advance, but running them "
            "again gave other results. They must not be random, nor read a variable that has changed since."
        )
    return frame


def _draws(
    x: Tensor, participation: Participation, noise: Noise | None, seed: int, steps: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each step, each update's place among the blocks of all trials, and its error.

    None of this depends on the state, so small problems draw many steps in one call.
    """
    trials, blocks, size = np.arange(len(x)), x.shape[1], x[0, 0].numel()
    for first in range(0, steps, _span(x)):
        ahead = range(first, min(first + _span(x), steps))
        cohorts = [participation.draw(seed, trials, step, blocks, {})[:2] for step in ahead]
        counts = [len(trial) for trial, _ in cohorts]
        trial, block = map(np.concatenate, zip(*cohorts, strict=True))
        row = trial * blocks + block
        errors: Sequence[Tensor | None] = [None] * len(ahead)
        if noise is not None:
            every = streams.keys(seed, "noise", trials[:, None], ahead, np.arange(blocks))
            keys = every.reshape(len(ahead), -1)[np.arange(len(ahead)).repeat(counts), row]
            scale = 1.0 if callable(noise.scale) else noise.scale
            errors = drawn = (
                noise.sample_at_scale(keys, size, scale, x).view(len(keys), *x.shape[2:]).split(counts)
            )
            if callable(noise.scale):
                torch._foreach_mul_(drawn, [noise.scale_at(step) for step in ahead])
        yield from zip(torch.from_numpy(row).to(x.device).split(counts), errors, strict=True)


def _history(lengths: Tensor) -> pd.DataFrame:
    residual, *distance = lengths.mT.double().cpu()
    trials, rows = residual.shape
    columns = {
        "trial": np.arange(trials).repeat(rows),
        "step": np.tile(np.arange(rows), trials),
        "residual": residual.flatten().numpy(),
        "cumulative_residual": (residual.square().cumsum(1) / torch.arange(1, rows + 1)).flatten().numpy(),
    }
    if distance:
        columns["distance"] = distance[0].flatten().numpy()
    return pd.DataFrame(columns, copy=False)


def _checked_conditions(participation: object, noise: object, blocks: int, steps: int) -> Participation:
    if not isinstance(noise, Noise | None):
        raise InputError(f"noise must be Gaussian, Weibull, Uniform or StudentT, not {noise!r}.")
    if participation is None:
        return Participation()
    if isinstance(participation, Buffered):
        raise InputError(
            "iterate has no clock and no stale states, so it cannot take Buffered. "
            "Use Bernoulli, Cohort or Trace, or run a federation with simulate."
        )
    if not isinstance(participation, Participation):
        raise InputError(
            f"participation must be Bernoulli(p), Cohort(k) or Trace(mask), not {participation!r}."
        )
    participation.check(blocks)
    if isinstance(participation, Trace):
        participation.check_rounds(steps)
    return participation


def _by_step(operator: Any, start: Tensor) -> tuple[Callable[[int], Operator], bool]:
    """The operator of each step, and whether it changes. A bare function of the state is wrapped."""
    if not isinstance(operator, Operator) and callable(operator) and _gives_operators(operator, start):
        return lambda step: _wrapped(operator(step)), True
    fixed = _wrapped(operator)
    return lambda step: fixed, False


def _gives_operators(function: Callable[[Any], Any], start: Tensor) -> bool:
    try:
        return callable(function(0))
    except InputError:
        raise
    except Exception:
        # If this fails too, the traceback shows both faults.
        return callable(function(start.clone()))


def _wrapped(operator: Any) -> Operator:
    return operator if isinstance(operator, Operator) else Operator(operator)


def _fixed_points(fixed_point: Any, start: Tensor) -> Callable[[int], Tensor] | None:
    def checked(point: Any) -> Tensor:
        return fitted("fixed_point", finite_floats("fixed_point", point), start[None]).expand_as(start)

    if fixed_point is None:
        return None
    if callable(fixed_point):
        return lambda step: checked(fixed_point(step))
    still = checked(fixed_point)
    return lambda step: still
