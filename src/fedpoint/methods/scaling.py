"""The diagonal scaling D that local steps divide by."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.arrays import cast, fresh_copy, fresh_like
from fedpoint.methods.numbers import Number, as_number, is_used, square_root
from fedpoint.methods.part import Part, Step, Work
from fedpoint.methods.protocol import Batch, State, Summary
from fedpoint.methods.steps import counter

_EARLY_STEPS = 100
_EARLY_LIMIT = 10.0


class Kind(NamedTuple):
    """How a named scaling measures and smooths, with its defaults."""

    curvature: bool
    """Whether it measures `v * (Hessian v)` for random signs `v`, rather than the gradient."""
    squared: bool
    """The square rule smooths squares and takes a root; the linear rule smooths signed values."""
    memory: Literal["debiased", "constant", "sum"]
    beta_per_step: float
    floor: float
    lr: float


KINDS = {
    "adam": Kind(False, True, "debiased", 0.999, 1e-8, 1e-3),
    "rmsprop": Kind(False, True, "constant", 0.99, 1e-8, 1e-3),
    "adagrad": Kind(False, True, "sum", 0.0, 1e-8, 1e-2),
    "adahessian": Kind(True, True, "debiased", 0.999, 1e-8, 1e-2),
    "oasis": Kind(True, False, "debiased", 0.999, 0.01, 1e-2),
}


@dataclass(frozen=True)
class Rule:
    """From statistics `s` to their smoothed value `S`, and from that to `D`."""

    kind: Kind
    beta: Number | None = None
    floor: Number = 1e-8
    relative_floor: Number = 0.0
    additive_floor: bool = False
    ceiling: float | None = None
    l2: Number = 0.0

    @property
    def guards_small_entries(self) -> bool:
        """Whether this is the form for networks: a relative floor, and no ceiling for a proof to rest on."""
        return is_used(self.relative_floor) and not self.additive_floor and self.ceiling is None

    def curvature(self, batch: Batch, y: Tensor) -> Tensor:
        """Hutchinson's estimate of the Hessian's diagonal."""
        signs = streams.signs(batch.keys("hutchinson"), y.shape[1], y)
        diagonal = batch.hessian_product(y, signs).mul_(signs)
        return diagonal.add_(self.l2) if is_used(self.l2) else diagonal

    def decay(self, steps: Number) -> Number:
        """The beta of an update that stands for this many local steps."""
        return self.kind.beta_per_step**steps if self.beta is None else self.beta

    def share(self, decay: Number, mass: Number) -> Number:
        """The newest statistic's part in a mean. `mass` is `1 + beta + beta^2 + ...`, a term per update."""
        return 1 / mass if self.kind.memory == "debiased" else 1 - decay

    def smooth(self, smoothed: Tensor, statistic: Tensor, share: Number) -> Tensor:
        """Fold a statistic in, in place."""
        if self.ceiling is not None:
            limit = self.ceiling**2 if self.kind.squared else self.ceiling
            statistic = statistic.clamp(-limit, limit)
        if self.kind.memory == "sum":
            return smoothed.add_(statistic)
        return smoothed.lerp_(statistic, cast(share, smoothed))

    def scaling(self, smoothed: Tensor, out: Tensor | None = None) -> Tensor:
        raw = (square_root if self.kind.squared else torch.abs)(smoothed, out=out)
        if self.ceiling is not None:
            raw.clamp_(max=self.ceiling)  # AdaGrad's sum outgrows its clipped terms.
        if self.additive_floor:
            return raw.add_(self.floor)
        if not is_used(self.relative_floor):
            return raw.clamp_(min=self.floor)
        return torch.maximum(
            raw, raw.mean(1, keepdim=True).mul_(self.relative_floor).clamp_(min=self.floor), out=raw
        )


@dataclass(frozen=True)
class SharedScaling(Part):
    """One `D` for all clients, fixed before a round's batches are drawn.

    If `accumulated`, the squared gradients of a round's own steps update it for the next round.
    `growth` caps the factor by which an entry can rise in one update.
    """

    rule: Rule
    accumulated: bool
    growth: float | None = None
    entrywise = True

    @property
    def sends(self) -> tuple[str, ...]:
        return ("scaling",)

    def server_state(self, x: Tensor) -> State:
        return {"scaling": torch.ones_like(x), "smoothed": torch.zeros_like(x), "scaling_mass": counter(x)}

    def begin(self, work: Work) -> None:
        if self.accumulated:
            work["squares"] = fresh_like(work["y"]).zero_()

    def overwrites_gradient(self, work: Work) -> bool:
        return False

    def step(self, work: Work, step: Step) -> None:
        if self.accumulated:
            work["squares"].addcmul_(step.direction, step.direction)
        step.divisor = work["scaling"]

    def finish(self, work: Work, steps: Tensor) -> State:
        return {"statistic": work["squares"].div_(steps), "steps": steps[:, 0]} if self.accumulated else {}

    def update(self, server: State, summary: Summary) -> State:
        return (
            self.refresh(server, summary.mean["statistic"], summary.mean["steps"]) if self.accumulated else {}
        )

    def refresh(self, server: State, statistic: Tensor, steps: Tensor) -> State:
        earlier, decay = server["scaling_mass"], self.rule.decay(as_number(steps.double()))
        mass = decay * as_number(earlier) + 1
        smoothed = self.rule.smooth(fresh_copy(server["smoothed"]), statistic, self.rule.share(decay, mass))
        scaling = self._scaling(smoothed, server["scaling"])
        if self.growth is not None:
            capped = scaling.minimum(self.growth * server["scaling"])
            scaling = capped.where(earlier[:, None] > 0, scaling)
        masses = mass[:, 0].to(earlier) if isinstance(mass, Tensor) else torch.full_like(earlier, mass)
        return {"scaling": scaling, "smoothed": smoothed, "scaling_mass": masses}

    def _scaling(self, smoothed: Tensor, previous: Tensor) -> Tensor:
        """Entries that no batch has reached, as in an embedding, must not drag the relative floor to 0."""
        rule = self.rule
        if not rule.guards_small_entries:
            return rule.scaling(smoothed)
        # Marks as floats: on a CPU, `count_nonzero` along an axis takes thirty times as long.
        marks = torch.ne(smoothed, 0, out=fresh_like(smoothed))
        reached = marks.sum(1, keepdim=True)
        if smoothed.is_cpu and 2 * min(reached.tolist())[0] >= smoothed.shape[1]:
            return rule.scaling(smoothed, out=marks)
        dilution = (smoothed.shape[1] / (2 * reached)).clamp_(min=1)
        scaling = replace(rule, relative_floor=rule.relative_floor * dilution).scaling(smoothed, out=marks)
        return scaling if smoothed.is_cpu and reached.all() else scaling.where(reached > 0, previous)


class EarlyLimit(Part):
    """`g = clamp(g, -10 D, 10 D)` in rounds that start within a run's first 100 local steps.

    A network's first gradients say little of the next: they grow, and dead units wake. Divided by a `D` that
    stands still, they would wreck it in one round. It needs a shared scaling, and the momentum's step count.
    """

    entrywise = True

    def begin(self, work: Work) -> None:
        work["limit"] = None
        if min(work["elapsed"].tolist()) < _EARLY_STEPS:
            work["limit"] = as_number(torch.where(work["elapsed"] < _EARLY_STEPS, _EARLY_LIMIT, math.inf))

    def overwrites_gradient(self, work: Work) -> bool:
        return work["limit"] is not None

    def step(self, work: Work, step: Step) -> None:
        if work["limit"] is not None:
            limit = cast(work["limit"], step.direction)
            step.direction.div_(work["scaling"]).clamp_(-limit, limit).mul_(work["scaling"])


@dataclass(frozen=True)
class LocalScaling(Part):
    """Each client keeps a `D` of its own, and updates it from each step's own batch."""

    rule: Rule

    @property
    def entrywise(self) -> bool:
        return not self.rule.kind.curvature and (
            self.rule.additive_floor or not is_used(self.rule.relative_floor)
        )

    def client_state(self, x: Tensor) -> State:
        return {"smoothed": torch.zeros_like(x), "updates": counter(x)}

    def begin(self, work: Work) -> None:
        work["earlier_updates"] = as_number(work["updates"])
        work["spare"] = torch.zeros_like(work["smoothed"])  # New memory at each step would cost page faults.

    def share(self, work: Work, step: Step) -> Number:
        decay = self.rule.decay(1)
        return self.rule.share(decay, (1 - decay ** (work["earlier_updates"] + step.number)) / (1 - decay))

    def overwrites_gradient(self, work: Work) -> bool:
        return False

    def step(self, work: Work, step: Step) -> None:
        rule = self.rule
        measured = rule.curvature(step.batch, work["y"]) if rule.kind.curvature else step.direction
        if rule.kind.squared:
            measured = torch.mul(measured, measured, out=work["spare"])
        smoothed = rule.smooth(work["smoothed"], measured, self.share(work, step))
        step.divisor = rule.scaling(smoothed, out=work["spare"])

    def finish(self, work: Work, steps: Tensor) -> State:
        work["updates"] = work["updates"] + steps[:, 0]
        return {}
