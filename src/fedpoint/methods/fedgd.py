"""Federated gradient descent as a stochastic operator."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from fedpoint.data.batches import Sampling
from fedpoint.errors import InputError
from fedpoint.methods.local import GradientMethod
from fedpoint.methods.numbers import Schedule, add_scaled, check_rate, rate_at
from fedpoint.methods.protocol import Clients, Constants, Setting, State, Summary


@dataclass(frozen=True, kw_only=True)
class FedGD(GradientMethod):
    """An active client sets its block to `x - lr * gradient(x)`; `x` is the mean of all blocks, stale or not.

    `lr=None` takes 1 / (the largest smoothness constant among the clients), for a built-in convex model.
    Each batch is drawn afresh.
    """

    lr: Schedule | None = None
    batch_size: int | None = None

    mirror: ClassVar[str] = "latest"
    replies_with_model: ClassVar[bool] = True
    stackable: ClassVar[tuple[str, ...]] = ("lr", "clip")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is not None:
            check_rate("lr", self.lr)

    @property
    def running_means(self) -> Mapping[str, str]:
        return {"x": "latest"}

    @property
    def needs_constants(self) -> bool:
        return self.lr is None

    def with_constants(self, constants: Constants) -> Self:
        return replace(self, lr=1 / constants.smoothness if constants.smoothness else 1.0)

    def check(self, setting: Setting) -> None:
        if self.lr is None and not setting.convex:
            raise InputError(
                "FedGD can choose its step only for fp.Logistic, fp.Softmax or fp.Ridge with their own loss. "
                "Give lr=."
            )

    def client_state(self, x: Tensor) -> State:
        return {"latest": x}

    def reply(self, exchange: str, message: State, state: State, clients: Clients) -> State:
        assert self.lr is not None
        y, rate = clients.workspace(message["x"]), rate_at("lr", self.lr, clients.round)
        (batch,) = clients.batches(Sampling(self.batch_size, steps=1, fresh=True))
        return {"update": add_scaled(y, self.estimate(batch, y), -rate)}

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        return {"x": torch.addcmul(server["x"], summary.mean["update"], summary.share)}
