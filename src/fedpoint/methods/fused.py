"""PyTorch's fused AdamW kernel in place of the seven passes of the parts that add up to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fedpoint.methods.numbers import Number
from fedpoint.methods.part import Part, Step, Work
from fedpoint.methods.scaling import LocalScaling
from fedpoint.methods.steps import DecoupledDecay, Momentum

_ENDLESS_STEPS = torch.tensor(math.inf, dtype=torch.float32, device="cpu")
"""At this count the kernel corrects no bias, so every coefficient is the one that the parts give."""


@dataclass(frozen=True)
class FusedAdam:
    scaling: LocalScaling
    decay: Number
    momentum: Momentum

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Self | None:
        if [type(part) for part in parts] not in (
            [LocalScaling, Momentum],
            [LocalScaling, DecoupledDecay, Momentum],
        ):
            return None
        scaling, momentum = parts[0], parts[-1]
        assert isinstance(scaling, LocalScaling) and isinstance(momentum, Momentum)
        rule, kind = scaling.rule, scaling.rule.kind
        averages_squares = kind.squared and not kind.curvature and kind.memory != "sum"
        if momentum.heavy_ball or not (averages_squares and rule.additive_floor and rule.ceiling is None):
            return None
        return cls(scaling, parts[1].decay if isinstance(parts[1], DecoupledDecay) else 0.0, momentum)

    def take(self, work: Work, step: Step) -> bool:
        """Whether it took the step. The kernel needs plain rows, and the same numbers in all lanes."""
        y, gradient = work["y"], step.direction
        if not y.is_cpu or (gradient.shape, gradient.dtype, gradient.stride(1)) != (y.shape, y.dtype, 1):
            return False
        share, correction = self.scaling.share(work, step), self.momentum.correction(work, step)
        numbers: dict[str, Any] = {
            "lr": step.rate / correction,
            "beta1": self.momentum.beta,
            "beta2": 1 - share,
            "weight_decay": self.decay * correction,
            "eps": self.scaling.rule.floor,
        }
        if any(isinstance(number, Tensor) for number in numbers.values()):
            return False
        vectors = y, gradient, work["momentum"], work["smoothed"]
        whole = all(vector.is_contiguous() for vector in vectors)
        ys, gradients, means, squares = [(vector,) if whole else vector.unbind() for vector in vectors]
        counts = (_ENDLESS_STEPS,) * len(ys)
        torch._fused_adamw_(
            ys, gradients, means, squares, (), counts, amsgrad=False, maximize=False, **numbers
        )
        return True
