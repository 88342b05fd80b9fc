"""Local steps for convex models that set their own size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.errors import check_count
from fedpoint.methods.exact import MOST_FAILURES, ExactMethod, accept, dot, loss_change, shortening
from fedpoint.methods.protocol import Batch, State, choose

_POWER_STEPS = 2
_SLACK = 1.3
"""A client keeps its step size until it is off by this factor, since momentum works best on a steady rule."""
_LONGEST_STRETCH = 16


@dataclass(frozen=True, kw_only=True)
class Auto(ExactMethod):
    """Scaled, drift-corrected local steps for the built-in convex models, with no step size to tune.

    Rounds alternate. In one, a client takes `local_steps` steps on all its rows,
    `y -= (gradient_m(y) - gradient_m(x) + g) / (L_m D)`, where `g` is the pooled gradient, `D` the pooled
    Hessian's diagonal and `L_m` the client's largest curvature under that scaling. The server adds momentum
    to the mean move, as much as makes it conjugate to the last one, and restarts when that would not help.
    In the other round clients give their gradients along that direction, which tells how far to go.

    >>> simulate(Logistic(30), clients, Auto(), rounds=500, tolerance=1e-6)
    """

    local_steps: int = 16

    def __post_init__(self) -> None:
        check_count("local_steps", self.local_steps)

    def typical_steps(self, rows: int) -> int:
        return self.local_steps

    def blank_answer(self, x: Tensor) -> State:
        return super().blank_answer(x) | {"move": torch.zeros_like(x), "curvature": x.new_zeros(len(x))}

    def server_state(self, x: Tensor) -> State:
        vectors = {
            name: torch.zeros_like(x) for name in ("expected_gradient", "earlier_gradient", "momentum")
        }
        headers = {name: x.new_zeros(len(x)) for name in ("stepping", "least_curvature")}
        # The first probe goes only as far as one local step, which is safe however the clients differ.
        return (
            super().server_state(x)
            | vectors
            | headers
            | {"length": x.new_full((len(x),), 1 / self.local_steps)}
        )

    def client_state(self, x: Tensor) -> State:
        return super().client_state(x) | {"steepest": torch.zeros_like(x), "curvature": x.new_zeros(len(x))}

    def questions(self, server: State) -> State:
        stepping = server["stepping"] > 0
        return {name: asks & ~stepping for name, asks in super().questions(server).items()} | {
            "step": stepping
        }

    def send(self, exchange: str, server: State) -> State:
        names = ("scaling", "expected_gradient", "least_curvature") if exchange == "step" else ()
        return super().send(exchange, server) | {name: server[name] for name in names}

    def answer(self, message: State, state: State, batch: Batch) -> State:
        x = message["x"]
        exact = {"value": batch.losses([x])[0], "gradient": batch.gradient(x).clone()}
        if "scaling" not in message:
            return exact
        state |= _curvature(message, state, batch)
        rate = 1 / (state["curvature"].maximum(message["least_curvature"])[:, None] * message["scaling"])
        move, correction = (
            -rate * message["expected_gradient"],
            message["expected_gradient"] - exact["gradient"],
        )
        for _ in range(self.local_steps - 1):
            move.addcmul_(batch.gradient(x + move).add_(correction), rate, value=-1)
        return exact | {"move": move, "curvature": state["curvature"]}

    def advance(self, server: State, mean: State) -> State:
        change = loss_change(server, mean)
        judged = accept(change <= 0, server, mean) | {"stepping": 1 - server["stepping"]}
        return judged | (
            _direct(server | judged, mean) if "move" in mean else _go_along(server, mean, change)
        )


def _go_along(server: State, mean: State, change: Tensor) -> State:
    """Move the probe to where the slope along its direction should be zero."""
    move = server["probe"] - server["x"]
    first_slope, last_slope = dot(server["gradient"], move), dot(mean["gradient"], move)
    curved = (first_slope < 0) & (last_slope > first_slope)
    stretch = (first_slope / (first_slope - last_slope)).clamp(max=_LONGEST_STRETCH).where(curved, 1)
    stretch = stretch.where(change <= 0, stretch.minimum(shortening(first_slope, change)))
    return {
        "probe": server["x"] + stretch[:, None] * move,
        "expected_gradient": server["gradient"].lerp(mean["gradient"], stretch[:, None]),
        "length": (server["length"] * stretch).clamp(1e-4, 1e4),
    }


def _direct(server: State, mean: State) -> State:
    """From the clients' mean move to the next probe."""
    gradient, momentum, move = server["gradient"], server["momentum"], mean["move"]
    plain = -gradient / (mean["curvature"][:, None] * server["scaling"])
    move = move.where(dot(move, gradient)[:, None] < 0, plain)
    # Hestenes and Stiefel's rule.
    gradient_change = gradient - server["earlier_gradient"]
    carried = (-dot(move, gradient_change) / dot(momentum, gradient_change)).nan_to_num(0, 0, 0).clamp(min=0)
    momentum = move + carried[:, None] * momentum
    momentum = momentum.where((dot(momentum, gradient) < dot(move, gradient) / 2)[:, None], move)
    changed = {
        "probe": server["x"] + server["length"][:, None] * momentum,
        "momentum": momentum,
        "earlier_gradient": gradient,
        "least_curvature": mean["curvature"] / 2,
        "value": server["value"],
    }
    anew = {
        "probe": server["x"],
        "momentum": torch.zeros_like(momentum),
        "value": torch.full_like(carried, torch.inf),
    }
    return changed | choose(server["failures"] >= MOST_FAILURES, anew, changed)


def _curvature(message: State, state: State, batch: Batch) -> State:
    """The top eigenvalue of the scaled Hessian, by a power iteration that carries on from round to round."""
    x, root, steepest = message["x"], message["scaling"].rsqrt(), state["steepest"]
    lost = ~steepest.any(1, keepdim=True)
    if lost.any():
        # One start for all rounds, so that it does not matter in which of them a client answers.
        steepest = steepest.where(~lost, streams.signs(streams.keys(0, "steepest", 0, 0, 0), x.shape[1], x))
    for _ in range(_POWER_STEPS):
        unit = torch.nn.functional.normalize(steepest, dim=1)
        steepest = batch.hessian_product(x, unit * root) * root
    largest, kept = torch.linalg.vector_norm(steepest, dim=1), state["curvature"]
    largest = torch.where(
        (largest < kept * _SLACK) & (kept < largest * _SLACK), kept, largest.maximum(kept / 2)
    )
    # Under this scaling the pooled curvature at the origin is at least 1.
    least = torch.where(message["least_curvature"] > 0, torch.finfo(x.dtype).eps, 1)
    return {"steepest": steepest, "curvature": largest.maximum(least)}
