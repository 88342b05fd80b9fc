"""Parts that turn the clients' mean update into the server's step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fedpoint.arrays import fresh_like
from fedpoint.errors import check_number
from fedpoint.methods.numbers import Number, Schedule, check_rate, rate_at
from fedpoint.methods.part import Part
from fedpoint.methods.protocol import State, Summary


class ServerPart(Part):
    local: ClassVar[bool] = False


@dataclass(frozen=True)
class Nesterov(ServerPart):
    """`m = momentum m + update`, then `x += lr (update + momentum m)`."""

    lr: Schedule = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        check_rate("Nesterov's lr", self.lr)
        check_number("Nesterov's momentum", self.momentum, least=0, below=1)

    def server_state(self, x: Tensor) -> State:
        return {"outer_momentum": torch.zeros_like(x)}

    def update(self, server: State, summary: Summary) -> State:
        update = summary.mean["update"]
        momentum = torch.add(update, server["outer_momentum"], alpha=self.momentum, out=fresh_like(update))
        move = torch.add(update, momentum, alpha=self.momentum, out=fresh_like(update))
        summary.mean["update"] = move.mul_(rate_at("Nesterov's lr", self.lr, summary.round))
        return {"outer_momentum": momentum}


@dataclass(frozen=True)
class AdaptiveServer(ServerPart):
    """`m = beta1 m + (1 - beta1) update`, then `x += lr m / (sqrt(v) + tau)`; `v` starts at `tau^2`."""

    rule: Literal["adagrad", "adam", "yogi"]
    lr: Schedule | Tensor
    beta1: Number
    beta2: Number
    tau: float

    def server_state(self, x: Tensor) -> State:
        return {"server_momentum": torch.zeros_like(x), "server_squares": torch.full_like(x, self.tau**2)}

    def update(self, server: State, summary: Summary) -> State:
        update, squares = summary.mean["update"], server["server_squares"]
        momentum = server["server_momentum"].lerp(update, 1 - self.beta1)
        new = update.square()
        if self.rule == "adagrad":
            squares = squares + new
        elif self.rule == "adam":
            squares = squares.lerp(new, 1 - self.beta2)
        else:
            squares = squares - (1 - self.beta2) * new * (squares - new).sign()
        rate = rate_at("server_lr", self.lr, summary.round)
        summary.mean["update"] = rate * momentum / squares.sqrt().add_(self.tau)
        return {"server_momentum": momentum, "server_squares": squares}


@dataclass(frozen=True)
class RememberedUpdates(ServerPart):
    """Absent clients count with their latest update `h_m`: `x += mean_all h + mean_cohort (update - h)`.

    For a method whose `mirror` is "latest", so that what arrives is already `update - h`.
    """

    running_means: ClassVar[Mapping[str, str]] = {"mean_latest": "latest"}

    def server_state(self, x: Tensor) -> State:
        return {"mean_latest": torch.zeros_like(x)}

    def client_state(self, x: Tensor) -> State:
        return {"latest": torch.zeros_like(x)}

    def update(self, server: State, summary: Summary) -> State:
        change = summary.mean["update"]
        summary.mean["update"] = server["mean_latest"] + change
        return {"mean_latest": server["mean_latest"].addcmul(change, summary.share)}
