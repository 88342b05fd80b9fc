"""Methods whose clients take local steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from fedpoint.arrays import fresh_like
from fedpoint.data.batches import Sampling
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.methods.aggregators import Aggregator, Mean
from fedpoint.methods.fused import FusedAdam
from fedpoint.methods.numbers import Number, Schedule, add_scaled, check_rate, clip_rows, is_used, rate_at
from fedpoint.methods.part import Part, Step, Work
from fedpoint.methods.protocol import Batch, Clients, Method, State, Summary
from fedpoint.methods.zeroth_order import ZerothOrder

DEFAULT_LOCAL_STEPS = 18


@dataclass(frozen=True, kw_only=True)
class GradientMethod(Method):
    """A method that estimates gradients on batches."""

    batch_size: int | None = 32
    clip: float | None = None
    gradient: ZerothOrder | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.clip is not None:
            check_number("clip", self.clip, above=0)
        if not isinstance(self.gradient, ZerothOrder | None):
            raise InputError(f"gradient must be fp.ZerothOrder(...) or None, not {self.gradient!r}.")

    def largest_batch(self, rows: int) -> int:
        return min(rows, self.batch_size or rows)

    def estimate(self, batch: Batch, y: Tensor) -> Tensor:
        gradient = batch.gradient(y) if self.gradient is None else self.gradient.estimate(batch, y)
        return gradient if self.clip is None else clip_rows(gradient, self.clip)


@dataclass(frozen=True, kw_only=True)
class LocalMethod(GradientMethod):
    """Each client takes steps from the server's model, and the server moves by their aggregated change.

    A named method lists its `parts`. `lr` and `local_steps` may be functions of the round, counted from 0.
    """

    lr: Schedule = 0.1
    local_steps: int | Callable[[int], int] | None = None
    local_epochs: int | None = None
    weight_decay: float = 0.0
    outer: Part | None = None
    aggregate: Aggregator = field(default_factory=Mean)

    stackable: ClassVar[tuple[str, ...]] = ("lr", "weight_decay", "clip")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("lr", self.lr)
        check_number("weight_decay", self.weight_decay, least=0)
        if self.local_epochs is not None:
            check_count("local_epochs", self.local_epochs)
            if self.local_steps is not None:
                raise InputError("Give local_steps or local_epochs, not both.")
        elif self.local_steps is None:
            object.__setattr__(self, "local_steps", DEFAULT_LOCAL_STEPS)
        elif not callable(self.local_steps):
            check_count("local_steps", self.local_steps)
        if not isinstance(self.outer, Part | None):
            raise InputError(f"outer must be a server step such as fp.Nesterov(), not {self.outer!r}.")
        if not isinstance(self.aggregate, Aggregator):
            raise InputError(f"aggregate must be an aggregator such as fp.Median(), not {self.aggregate!r}.")

    def parts(self) -> Sequence[Part]:
        return ()

    def all_parts(self) -> Sequence[Part]:
        return self._all_parts

    @cached_property
    def _all_parts(self) -> Sequence[Part]:
        return self.parts() if self.outer is None else (*self.parts(), self.outer)

    def with_numbers(self, numbers: State) -> Self:
        if (varied := super().with_numbers(numbers)) is not self:
            vars(varied).pop("_all_parts", None)  # They hold the old numbers.
        return varied

    @property
    def aggregator(self) -> Aggregator:
        return self.aggregate

    @property
    def running_means(self) -> Mapping[str, str]:
        return {mean: own for part in self.all_parts() for mean, own in part.running_means.items()}

    @property
    def l2(self) -> Number:
        """The weight decay that is added to the gradient."""
        return self.weight_decay

    @property
    def entrywise(self) -> bool:
        """Whether a local step may be taken a slice at a time. Subclasses are not taken on trust."""
        kind, parts = type(self), [part for part in self.all_parts() if part.local]
        plain = kind.stepper is LocalMethod.stepper and kind.estimate is LocalMethod.estimate
        declared = all("entrywise" in vars(type(part)) and part.entrywise for part in parts)
        return plain and declared and self.clip is None and self.gradient is None

    def overwrites_gradient(self, work: Work) -> bool:
        """For an `entrywise` method, whether this round's steps may write to a batch's gradient."""
        parts = (part for part in self.all_parts() if part.local)
        return is_used(self.l2) or not all(
            "overwrites_gradient" in vars(type(part)) and not part.overwrites_gradient(work) for part in parts
        )

    @property
    def _takes_plain_steps(self) -> bool:
        changed = self.clip is not None or self.gradient is not None or is_used(self.l2)
        return not changed and not any(part.local for part in self.all_parts())

    @property
    def only_descends(self) -> bool:
        own = ("reply", "take_local_steps", "begin", "stepper", "finish")
        inherited = [getattr(type(self), name) is getattr(LocalMethod, name) for name in own]
        for part in self.all_parts():
            inherited += [type(part).begin is Part.begin, type(part).finish is Part.finish]
        return self._takes_plain_steps and all(inherited)

    def sampling(self, round: int) -> Sampling:
        steps = self.local_steps
        if callable(steps):
            steps = steps(round)
            check_count(f"local_steps({round})", steps)
        return Sampling(self.batch_size, steps=steps, epochs=self.local_epochs)

    def typical_steps(self, rows: int) -> int:
        return self.sampling(0).steps_for(rows)

    def estimate(self, batch: Batch, y: Tensor) -> Tensor:
        gradient = super().estimate(batch, y)
        return add_scaled(gradient, y, self.l2) if is_used(self.l2) else gradient

    def server_state(self, x: Tensor) -> State:
        return {"x": x} | {k: v for part in self.all_parts() for k, v in part.server_state(x).items()}

    def client_state(self, x: Tensor) -> State:
        return {k: v for part in self.all_parts() for k, v in part.client_state(x).items()}

    def send(self, exchange: str, server: State) -> State:
        return {"x": server["x"]} | {name: server[name] for part in self.all_parts() for name in part.sends}

    def reply(self, exchange: str, message: State, state: State, clients: Clients) -> State:
        sampling = self.sampling(clients.round)
        return self.finish(
            self._work_through(sampling, message, state, clients), state, clients.steps(sampling)
        )

    def take_local_steps(self, message: State, state: State, clients: Clients) -> Work:
        return self._work_through(self.sampling(clients.round), message, state, clients)

    def _work_through(self, sampling: Sampling, message: State, state: State, clients: Clients) -> Work:
        work = self.begin(message, state, clients.workspace(message["x"]))
        # Each entry costs a slice whenever a client finishes, and plain steps need only one.
        plain = self._takes_plain_steps and type(self).stepper is LocalMethod.stepper
        active = needed = {"y": work["y"]} if plain else work
        lanes = work["y"].shape[0]
        take_step, has_columns = self.stepper(), self.first_lanes(lanes) is not self
        rate = rate_at("lr", self.lr, clients.round)
        for number, batch in enumerate(clients.batches(sampling), 1):
            if batch.lanes < lanes:
                lanes = batch.lanes
                active = {name: v[:lanes] if isinstance(v, Tensor) else v for name, v in needed.items()}
                take_step = self.first_lanes(lanes).stepper() if has_columns else take_step
                rate = rate[:lanes] if isinstance(rate, Tensor) else rate
            take_step(active, batch, number, rate)
        return work

    def begin(self, message: State, state: State, y: Tensor) -> Work:
        """A round's working state, for the local model `y`."""
        work: Work = {**message, **state, "y": y}
        for part in self.all_parts():
            part.begin(work)
        return work

    def stepper(self) -> Callable[[Work, Batch, int, Number], None]:
        """The function `(work, batch, number, rate)` that takes one local step."""
        if self._takes_plain_steps:
            return lambda work, batch, number, rate: batch.descend(work["y"], rate)
        parts = [part for part in self.all_parts() if part.local]
        fused = FusedAdam.of(parts)

        def take_step(work: Work, batch: Batch, number: int, rate: Number) -> None:
            step = Step(number, batch, self.estimate(batch, work["y"]), rate)
            if fused is not None and fused.take(work, step):
                return
            for part in parts:
                part.step(work, step)
            add_scaled(work["y"], step.direction, -step.rate, step.divisor)

        return take_step

    def finish(self, work: Work, state: State, steps: Tensor) -> State:
        """The reply after each lane's `[N]` steps. It updates `state`, and turns "y" into the update."""
        reply: State = {}
        for part in self.all_parts():
            reply |= part.finish(work, steps[:, None])
        state.update({name: work[name] for name in state})
        return reply | {"update": work["y"].sub_(work["x"])}

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        changed: State = {}
        for part in self.all_parts():
            changed |= part.update(server, summary)
        return changed | {"x": torch.add(server["x"], summary.mean["update"], out=fresh_like(server["x"]))}
