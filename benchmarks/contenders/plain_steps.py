"""The plain loop's local training: `torch.optim` where it has the rule, else the same `foreach` kernels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import fedpoint as fp
from benchmarks.job import Job

Batch = Sequence[Tensor]
_CURVATURE = ("adahessian", "oasis")


class Network:
    """The one model that all clients reuse. Its trainable parameters travel as one vector."""

    def __init__(self, job: Job) -> None:
        self.model = job.model.to(job.device).train()
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        self.values = [parameter.detach() for parameter in self.parameters]
        self.sizes = [value.numel() for value in self.values]
        self.precision = torch.autocast(job.device, torch.bfloat16) if job.precision else nullcontext()
        self.criterion = getattr(self.model, "loss", nn.functional.cross_entropy)
        self._written: tuple[Tensor | None, list[Tensor]] = (None, [])

    def pieces(self, vector: Tensor) -> list[Tensor]:
        return [
            piece.view_as(value) for piece, value in zip(vector.split(self.sizes), self.values, strict=True)
        ]

    def read(self) -> Tensor:
        return join(self.values)

    def write(self, vector: Tensor, buffers: list[Tensor]) -> None:
        if vector is not self._written[0]:
            self._written = (vector, self.pieces(vector))
        torch._foreach_copy_(self.values + self.buffers, self._written[1] + buffers)

    def loss(self, batch: Batch) -> Tensor:
        with self.precision:
            return self.criterion(self.model(batch[0]), batch[1])

    def gradient(self, batch: Batch, **options: bool) -> Sequence[Tensor]:
        return torch.autograd.grad(self.loss(batch), self.parameters, **options)

    def signs(self) -> list[Tensor]:
        return self.pieces(self.values[0].new_empty(sum(self.sizes)).uniform_(-1, 1).sign_())

    def curvature(self, gradient: Sequence[Tensor]) -> Tensor:
        signs = self.signs()
        return join(torch._foreach_mul(torch.autograd.grad(gradient, self.parameters, signs), signs))


def join(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class SGD:
    def __init__(self, method: Any, network: Network) -> None:
        self.method, self.network = method, network
        self.optimizer = torch.optim.SGD(
            network.parameters, method.lr, weight_decay=getattr(network.model, "l2", 0)
        )

    def begin(self, x: Tensor, buffers: list[Tensor], shares: dict[int, float], one_batch: Callable) -> None:
        """Start a round."""

    def train(self, client: int, share: float, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.optimizer.zero_grad()
            self.network.loss(batch).backward()
            if self.method.clip:
                nn.utils.clip_grad_norm_(self.network.parameters, self.method.clip)
            self.optimizer.step()

    def end(self) -> None:
        """Finish a round."""


class ZerothOrderSGD(SGD):
    """One direction per step."""

    @torch.no_grad()
    def train(self, client: int, share: float, batches: Iterable[Batch]) -> None:
        network, radius = self.network, self.method.gradient.radius
        for batch in batches:
            signs = network.signs()
            torch._foreach_add_(network.values, signs, alpha=radius)
            above = network.loss(batch)
            torch._foreach_add_(network.values, signs, alpha=-2 * radius)
            slope = (above - network.loss(batch)) / (2 * radius)
            torch._foreach_mul_(signs, radius - self.method.lr * slope)
            torch._foreach_add_(network.values, signs)


class Scaled(SGD):
    """SAVIC with its default statistic, floors, early clamp and momentum, which the server averages."""

    def __init__(self, method: Any, network: Network, add_other_ranks: Callable | None = None) -> None:
        self.method, self.network, self.add_other_ranks = method, network, add_other_ranks
        self.momentum, self.smoothed = (torch.zeros_like(network.read()) for _ in range(2))
        self.own_momentum, self.squares = torch.zeros_like(self.momentum), torch.zeros_like(self.momentum)
        self.own_pieces, self.square_pieces = network.pieces(self.own_momentum), network.pieces(self.squares)
        self.elapsed, self.mass, self.steps = 0, 0.0, method.local_steps

    def begin(self, x: Tensor, buffers: list[Tensor], shares: dict[int, float], one_batch: Callable) -> None:
        self.next_momentum, self.statistic = torch.zeros_like(x), torch.zeros_like(x)
        if self.method.scope == "global" and (self.method.scaling in _CURVATURE or not self.mass):
            self.network.write(x, buffers)
            for client, share in shares.items():
                self.statistic.add_(self._measure(one_batch(client))[1], alpha=share)
            self._refresh()
        self.limits = None
        if self.method.scope == "global" and self.method.scaling not in _CURVATURE and self.elapsed < 100:
            self.limits = [torch._foreach_mul(self.scaling, factor) for factor in (-10, 10)]

    def train(self, client: int, share: float, batches: Iterable[Batch]) -> None:
        accumulates = self.method.scaling not in _CURVATURE
        self.own_momentum.copy_(self.momentum)
        self.squares.zero_()
        for step, batch in enumerate(batches, 1):
            gradient = self.network.gradient(batch)
            if accumulates:
                torch._foreach_addcmul_(self.square_pieces, gradient, gradient)
            if self.limits:
                gradient = torch._foreach_clamp_min(gradient, self.limits[0])
                torch._foreach_clamp_max_(gradient, self.limits[1])
            self._step(gradient, self.scaling, step)
        self.next_momentum.add_(self.own_momentum, alpha=share)
        self.statistic.add_(self.squares, alpha=share / self.steps)

    def end(self) -> None:
        self.momentum, self.elapsed = self.next_momentum, self.elapsed + self.steps
        if self.method.scope == "global" and self.method.scaling not in _CURVATURE:
            self._refresh()

    def _step(self, gradient: Sequence[Tensor], scaling: list[Tensor], step: int) -> None:
        torch._foreach_lerp_(self.own_pieces, gradient, 1 - self.method.momentum)
        rate = self.method.lr / (1 - self.method.momentum ** (self.elapsed + step))
        torch._foreach_addcdiv_(self.network.values, self.own_pieces, scaling, value=-rate)

    def _measure(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        """The gradient, and the statistic that the scaling smooths."""
        curved = self.method.scaling in _CURVATURE
        gradient = self.network.gradient(batch, create_graph=curved)
        measured = self.network.curvature(gradient) if curved else join(gradient)
        return [
            part.detach() for part in gradient
        ], measured if self.method.scaling == "oasis" else measured.square_()

    def _refresh(self) -> None:
        if self.add_other_ranks:
            self.add_other_ranks(self.statistic)
        self.mass, self.scaling = self._smooth(self.smoothed, self.statistic, self.mass, self.steps)
        self.statistic.zero_()

    def _smooth(
        self, smoothed: Tensor, statistic: Tensor, mass: float, steps: int
    ) -> tuple[float, list[Tensor]]:
        name = self.method.scaling
        mass = 0.999**steps * mass + 1
        if name == "adagrad":
            smoothed += statistic
        else:
            smoothed.lerp_(statistic, 1 - 0.99**steps if name == "rmsprop" else 1 / mass)
        raw, floor = (smoothed.abs(), 0.01) if name == "oasis" else (smoothed.sqrt(), 1e-8)
        return mass, self.network.pieces(
            raw.clamp_(min=(raw.mean() * self.method.relative_floor).clamp_(min=floor))
        )


class LocallyScaled(Scaled):
    """Each client keeps its own scaling, and updates it at every step."""

    def __init__(self, method: Any, network: Network) -> None:
        super().__init__(method, network)
        self.states: dict[int, tuple[Tensor, float]] = {}

    def train(self, client: int, share: float, batches: Iterable[Batch]) -> None:
        smoothed, mass = self.states.get(client) or (torch.zeros_like(self.momentum), 0.0)
        self.own_momentum.copy_(self.momentum)
        for step, batch in enumerate(batches, 1):
            gradient, statistic = self._measure(batch)
            mass, scaling = self._smooth(smoothed, statistic, mass, 1)
            self._step(gradient, scaling, step)
        self.states[client] = smoothed, mass
        self.next_momentum.add_(self.own_momentum, alpha=share)


def local_rule(method: Any, network: Network) -> SGD:
    if isinstance(method, fp.SAVIC):
        return (Scaled if method.scope == "global" else LocallyScaled)(method, network)
    return (ZerothOrderSGD if method.gradient else SGD)(method, network)
