"""Local steps for convex models that set their own size."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.errors import check_count
from fedpoint.methods.exact import ExactMethod, accept, choose, dot, loss_change
from fedpoint.methods.protocol import Batch, State

_OUTER_LR, _OUTER_MOMENTUM = 0.7, 0.9
_POWER_STEPS = 2
_GROWTH = 1.1
"""The factor by which a step size may rise in a round."""
_MOST_FAILURES = 8


@dataclass(frozen=True, kw_only=True)
class Auto(ExactMethod):
    """Scaled, drift-corrected local steps for the built-in convex models, with no step size to tune.

    A client takes `local_steps` steps `y -= (gradient(y) - e_m + e) / (L_m D)` on all its rows. `D` is the
    diagonal of the pooled Hessian, `L_m` the client's largest curvature under that scaling, `e_m` its mean
    gradient in the last round and `e` the mean of those. The server applies Nesterov momentum, which it
    restarts whenever that points uphill. If the loss stops falling, it returns to the best model so far
    and halves the steps.

    >>> simulate(Logistic(30), clients, Auto(), rounds=500, tolerance=1e-6)
    """

    local_steps: int = 16

    sends: ClassVar[tuple[str, ...]] = ("scaling", "mean_control", "pace")

    def __post_init__(self) -> None:
        check_count("local_steps", self.local_steps)

    def typical_steps(self, rows: int) -> int:
        return self.local_steps

    def blank_answer(self, x: Tensor) -> State:
        return super().blank_answer(x) | {"control": torch.zeros_like(x), "curvature": x.new_zeros(len(x))}

    def server_state(self, x: Tensor) -> State:
        # The pace multiplies all steps. At 0 a round only sets the controls to the gradients at the probe.
        return super().server_state(x) | {
            "mean_control": torch.zeros_like(x),
            "momentum": torch.zeros_like(x),
            "pace": x.new_zeros(len(x)),
            "next_pace": x.new_ones(len(x)),
        }

    def client_state(self, x: Tensor) -> State:
        return super().client_state(x) | {
            "control": torch.zeros_like(x),
            "steepest": torch.zeros_like(x),
            "curvature": x.new_zeros(len(x)),
        }

    def answer(self, message: State, state: State, batch: Batch) -> State:
        x, moving = message["x"], message["pace"] > 0
        value, gradient = batch.losses([x])[0], batch.gradient(x).clone()
        control = gradient
        if moving.any():
            state |= choose(moving, _curvature(message, state, batch), state)
            rate = (message["pace"] / state["curvature"].clamp(min=1))[:, None] / message["scaling"]
            correction, y, latest = message["mean_control"] - state["control"], x, gradient
            for _ in range(self.local_steps - 1):
                y = y.addcmul(latest + correction, rate, value=-1)
                latest = batch.gradient(y)
                control = control + latest
            control = control / self.local_steps
        state["control"] = control
        return {"value": value, "gradient": gradient, "control": control, "curvature": state["curvature"]}

    def advance(self, server: State, mean: State) -> State:
        changed = accept(loss_change(server, mean) <= 0, server, mean)
        # The corrections cancel, so this is the mean of the clients' moves, each weighted by its curvature.
        rate = self.local_steps * server["pace"] / mean["curvature"].clamp(min=1)
        update = -rate[:, None] * mean["control"] / server["scaling"]
        downhill = dot(server["momentum"], mean["control"]) <= 0
        momentum = update + _OUTER_MOMENTUM * server["momentum"] * downhill[:, None]
        changed |= {
            "probe": server["probe"] + _OUTER_LR * (update + _OUTER_MOMENTUM * momentum),
            "momentum": momentum,
            "mean_control": mean["control"],
            "pace": server["next_pace"],
            "next_pace": (server["next_pace"] * _GROWTH**0.25).clamp(max=1),
        }
        stuck = changed["failures"] >= _MOST_FAILURES
        anew = {
            "probe": changed["x"],
            "value": torch.full_like(rate, torch.inf),
            "momentum": torch.zeros_like(momentum),
            "pace": torch.zeros_like(rate),
            "next_pace": (server["pace"] / 2).clamp(min=2**-20),
        }
        return changed | choose(stuck, anew, changed)


def _curvature(message: State, state: State, batch: Batch) -> State:
    """The top eigenvalue of the scaled Hessian, by a power iteration that carries on from round to round."""
    x, root, steepest = message["x"], message["scaling"].rsqrt(), state["steepest"]
    lost = ~steepest.any(1, keepdim=True)
    if lost.any():
        steepest = steepest.where(~lost, streams.signs(batch.keys("steepest"), x.shape[1], x))
    for _ in range(_POWER_STEPS):
        unit = torch.nn.functional.normalize(steepest, dim=1)
        steepest = batch.hessian_product(x, unit * root) * root
    largest = torch.linalg.vector_norm(steepest, dim=1).maximum(state["curvature"] / _GROWTH)
    return {"steepest": steepest, "curvature": largest.clamp(min=1)}
