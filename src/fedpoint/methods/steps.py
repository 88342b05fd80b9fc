"""Parts that change the direction of a local step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedpoint.arrays import cast, fresh_copy
from fedpoint.methods.numbers import Number, add_scaled, as_number, decay_and_add
from fedpoint.methods.part import Part, Step, Work
from fedpoint.methods.protocol import State, Summary


def counter(x: Tensor) -> Tensor:
    return x.new_zeros(len(x), dtype=torch.float64)


@dataclass(frozen=True)
class Momentum(Part):
    """`u = beta u + g` (heavy ball), or `u = beta u + (1 - beta) g` divided by `1 - beta^t` as in Adam.

    If `shared`, the clients' `u` are averaged with their models; otherwise each keeps its own.
    """

    beta: Number
    heavy_ball: bool = True
    shared: bool = True

    @property
    def sends(self) -> tuple[str, ...]:
        return ("momentum", "elapsed") if self.shared else ()

    def _start(self, x: Tensor) -> State:
        return {"momentum": torch.zeros_like(x), "elapsed": counter(x)}

    def server_state(self, x: Tensor) -> State:
        return self._start(x) if self.shared else {}

    def client_state(self, x: Tensor) -> State:
        return {} if self.shared else self._start(x)

    def begin(self, work: Work) -> None:
        if self.shared:
            work["momentum"] = fresh_copy(work["momentum"])
        work["earlier_steps"] = as_number(work["elapsed"])

    entrywise = True

    def correction(self, work: Work, step: Step) -> Number:
        return 1 - self.beta ** (work["earlier_steps"] + step.number)

    def overwrites_gradient(self, work: Work) -> bool:
        return False

    def step(self, work: Work, step: Step) -> None:
        if self.heavy_ball:
            step.direction = decay_and_add(work["momentum"], self.beta, step.direction)
        else:
            step.direction = work["momentum"].lerp_(step.direction, cast(1 - self.beta, step.direction))
            step.rate = step.rate / self.correction(work, step)

    def finish(self, work: Work, steps: Tensor) -> State:
        if self.shared:
            return {"momentum": work["momentum"], "steps": steps[:, 0]}
        work["elapsed"] = work["elapsed"] + steps[:, 0]
        return {}

    def update(self, server: State, summary: Summary) -> State:
        if not self.shared:
            return {}
        return {"momentum": summary.mean["momentum"], "elapsed": server["elapsed"] + summary.mean["steps"]}


@dataclass(frozen=True)
class Proximal(Part):
    """`g += mu (y - x)`, which holds a client near the server's model."""

    mu: Number

    entrywise = True

    def step(self, work: Work, step: Step) -> None:
        add_scaled(step.direction, work["y"] - work["x"], self.mu)


@dataclass(frozen=True)
class DecoupledDecay(Part):
    """`y *= 1 - lr * decay`, as in AdamW."""

    decay: Number

    entrywise = True

    def overwrites_gradient(self, work: Work) -> bool:
        return False

    def step(self, work: Work, step: Step) -> None:
        work["y"].mul_(1 - step.rate * self.decay)


@dataclass(frozen=True)
class DriftCorrection(Part):
    """`g += e - e_m`: `e_m` is a client's mean gradient in its last round, `e` the mean over all clients.

    They are kept in gradient units, so they stay right when the step or the scaling changes.
    """

    running_means: ClassVar[Mapping[str, str]] = {"mean_control": "control"}

    @property
    def sends(self) -> tuple[str, ...]:
        return ("mean_control",)

    def server_state(self, x: Tensor) -> State:
        return {"mean_control": torch.zeros_like(x)}

    def client_state(self, x: Tensor) -> State:
        return {"control": torch.zeros_like(x)}

    def begin(self, work: Work) -> None:
        work["correction"] = work["mean_control"] - work["control"]
        work["gradient_sum"] = torch.zeros_like(work["y"])

    entrywise = True

    def step(self, work: Work, step: Step) -> None:
        work["gradient_sum"].add_(step.direction)
        step.direction.add_(work["correction"])

    def finish(self, work: Work, steps: Tensor) -> State:
        previous, work["control"] = work["control"], work["gradient_sum"].div_(steps)
        return {"control_change": work["control"] - previous}

    def update(self, server: State, summary: Summary) -> State:
        return {"mean_control": server["mean_control"].addcmul(summary.mean["control_change"], summary.share)}


@dataclass(frozen=True)
class AverageIterate(Part):
    """The mean over clients and local steps of the points where gradients were taken, as "average".

    Each step weighs `decay` times as much as the next one.
    """

    decay: float

    def server_state(self, x: Tensor) -> State:
        return {"average": x, "average_mass": counter(x)}

    def begin(self, work: Work) -> None:
        work["iterate_sum"] = torch.zeros_like(work["y"])

    entrywise = True

    def step(self, work: Work, step: Step) -> None:
        decay_and_add(work["iterate_sum"], self.decay, work["y"])

    def _mass(self, steps: Tensor) -> Tensor:
        if self.decay == 1:
            return steps
        logarithm = steps.new_tensor(self.decay, dtype=torch.float64).log()
        return ((steps * logarithm).expm1() / logarithm.expm1()).to(steps.dtype)

    def finish(self, work: Work, steps: Tensor) -> State:
        return {"iterate_mean": work["iterate_sum"].div_(self._mass(steps)), "steps": steps[:, 0]}

    def update(self, server: State, summary: Summary) -> State:
        steps = summary.mean["steps"]
        added = self._mass(steps)
        mass = server["average_mass"] * self.decay**steps + added
        weight = (added / mass)[:, None].to(server["x"].dtype)
        return {"average": server["average"].lerp(summary.mean["iterate_mean"], weight), "average_mass": mass}
