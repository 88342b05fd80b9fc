"""A training loop's gradients and closure, as the batches that a method asks for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedpoint import streams
from fedpoint.data.batches import Sampling
from fedpoint.engines.distributed.flat import Buffers, FlatParameters
from fedpoint.engines.randomness import replayed_draws
from fedpoint.errors import InputError
from fedpoint.methods.numbers import Number, add_scaled
from fedpoint.methods.protocol import Batch
from fedpoint.models import derivatives
from fedpoint.streams import Keys

Closure = Callable[[], Any]


class Loop:
    """What one call of `step` offers: the gradients that are there already, and perhaps a closure."""

    def __init__(self, model: nn.Module, flat: FlatParameters, buffers: Buffers) -> None:
        self.flat, self.buffers = flat, buffers
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in model.modules())
        self._closure_does_backward = False
        self._leftovers = [(p, p.grad, p.grad._version) for p in flat.parameters if p.grad is not None]
        self.offer(None, None)

    def offer(self, closure: Closure | None, scale: Tensor | None) -> None:
        """`scale` is a GradScaler's factor on the gradients."""
        self.closure, self._scale, self.loss = closure, scale, None
        self._pieces: Sequence[Tensor | None] | None = None

    def _drop_leftovers(self) -> None:
        """Gradients from before construction would pass for a backward pass, and silence the closure."""
        if self.closure is not None:
            for parameter, grad, version in self._leftovers:
                if parameter.grad is grad and (grad._version == version or not grad.any()):
                    parameter.grad = None
        self._leftovers = []

    def _grads(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.flat.parameters]

    def _call(self, need: str) -> Any:
        if self.closure is None:
            raise InputError(
                f"This method needs {need}, so call step(closure), with a closure that returns the loss on "
                "a new batch. SAVIC's default scaling and statistic need none."
            )
        return self.closure()

    def _differentiate(self, loss: Any) -> Sequence[Tensor | None]:
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise InputError("The closure must return the loss as a tensor that still has its graph.")
        return torch.autograd.grad(loss, self.flat.parameters, allow_unused=True)

    @property
    def unscaled(self) -> bool:
        return self._scale is None

    def own_pieces(self) -> Sequence[Tensor | None]:
        """Each parameter's gradient. If no backward pass came before the step, the closure gives them."""
        if self._pieces is None:
            if self._leftovers:
                self._drop_leftovers()
            self._pieces = self._grads()
            if self.closure is not None and (self._closure_does_backward or _all_none(self._pieces)):
                with torch.enable_grad():
                    self.loss = self.closure()
                self._closure_does_backward = not _all_none(grads := self._grads())
                self._pieces = grads if self._closure_does_backward else self._differentiate(self.loss)
        return self._pieces

    def own_gradient(self) -> Tensor:
        gradient = self.flat.gradient(self.own_pieces())
        return gradient if self._scale is None else gradient.div_(self._scale.to(gradient.device))

    @contextmanager
    def _extra_pass(self) -> Iterator[None]:
        """Whatever the closure does, the gradients and buffers are as before."""
        grads = self._grads()
        for parameter in self.flat.parameters:
            parameter.grad = None
        try:
            with self.buffers.preserved(), torch.enable_grad():
                yield
        finally:
            for parameter, grad in zip(self.flat.parameters, grads, strict=True):
                parameter.grad = grad

    def fresh_gradient(self) -> Tensor:
        with self._extra_pass():
            loss = self._call("a fresh statistic")
            pieces = self._differentiate(loss) if _all_none(grads := self._grads()) else grads
        return self.flat.gradient(pieces)

    def hessian_product(self, direction: Tensor) -> Tensor:
        flat = self.flat
        with self._extra_pass(), derivatives.twice_differentiable(self._recurrent):
            loss = self._call("Hessian-vector products")
            spent = any(grad is not None and not grad.requires_grad for grad in self._grads())
            if spent or not isinstance(loss, Tensor) or not loss.requires_grad:
                raise InputError(
                    "For Hessian-vector products the closure must return the loss with its graph, "
                    "and not call backward()."
                )
            pieces = derivatives.hessian_products(loss, flat.parameters, flat.layout.views(direction[0]))
        return flat.layout.flatten(pieces, 1)

    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        y, values = self.flat.y.clone(), []
        try:
            for point in replayed_draws(points, y.device):
                self.flat.move_to(point)
                self.loss = self._call("losses at other points")
                values.append(torch.as_tensor(self.loss).to(y).reshape(1))
        finally:
            self.flat.move_to(y)
        return values


def _all_none(pieces: Sequence[Tensor | None]) -> bool:
    return all(piece is None for piece in pieces)


@dataclass(slots=True)
class LoopBatch:
    """One rank's batch. Its random streams are those of the simulator's client of the same number."""

    loop: Loop
    seed: int
    round: int
    rank: int
    purpose: str
    step: int
    fresh: bool = False
    lanes: int = 1

    def gradient(self, y: Tensor) -> Tensor:
        return self.loop.fresh_gradient() if self.fresh else self.loop.own_gradient()

    def descend(self, y: Tensor, rate: Number) -> None:
        add_scaled(y, self.gradient(y), -rate)

    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        return self.loop.losses(points)

    def hessian_product(self, y: Tensor, direction: Tensor) -> Tensor:
        return self.loop.hessian_product(direction)

    def keys(self, purpose: str) -> Keys:
        return streams.keys(self.seed, f"{purpose}/{self.purpose}/{self.step}", 0, self.round, self.rank)


@dataclass
class LoopClient:
    """This rank as the `Clients` of an exchange that comes before a round's steps."""

    loop: Loop
    seed: int
    round: int
    rank: int
    fresh: bool
    """Whether the closure gives the gradients, and not the round's first step."""

    def workspace(self, x: Tensor) -> Tensor:
        return x.clone()

    def batches(self, sampling: Sampling) -> Iterator[Batch]:
        for step in range(sampling.steps_for(1)):
            yield LoopBatch(self.loop, self.seed, self.round, self.rank, sampling.purpose, step, self.fresh)

    def steps(self, sampling: Sampling) -> Tensor:
        return self.loop.flat.y.new_full((1,), sampling.steps_for(1))
