"""What a method and an engine promise each other.

A method is tensor code over explicit state. The trainable parameters are one flat vector of P values. The
server's tensors have a first axis of T trials; the clients' have a first axis of N lanes, a lane being one
client of one trial. Tensors with no second axis are header values, such as step counts, and cost no bytes.
"""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from torch import Tensor

from fedpoint.data.batches import Sampling
from fedpoint.errors import InputError
from fedpoint.methods.aggregators import Aggregator, Mean
from fedpoint.methods.numbers import Number
from fedpoint.streams import Keys

type State = dict[str, Tensor]


def choose(mask: Tensor, chosen: State, other: State) -> State:
    """The entries of `chosen`, but with the rows of `other` outside the mask."""
    if mask.all():
        return chosen
    return {
        name: entry.where(mask.view(-1, *[1] * (entry.ndim - 1)), other[name])
        for name, entry in chosen.items()
    }


class Batch(Protocol):
    """One batch for each of the first `lanes` lanes. Points and directions are `[lanes, P]`."""

    lanes: int

    def gradient(self, y: Tensor) -> Tensor:
        """The caller may overwrite the result, which lasts until the next gradient."""

    def descend(self, y: Tensor, rate: Number) -> None:
        """`y -= rate * gradient(y)`, which an engine can often do without storing the gradient."""

    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        """The `[lanes]` loss at each point, all under the same dropout masks."""

    def hessian_product(self, y: Tensor, direction: Tensor) -> Tensor: ...

    def keys(self, purpose: str) -> Keys:
        """A random stream for each lane, new for each batch."""


class Clients(Protocol):
    """The data of N lanes in one round."""

    round: int

    def workspace(self, x: Tensor) -> Tensor:
        """A copy of the `[N, P]` model to take local steps on, where the engine is fastest.

        There may be gaps between its rows, which the fused kernels of `torch.optim` do not allow for.
        """

    def batches(self, sampling: Sampling) -> Iterable[Batch]:
        """A batch per local step. Lanes that have fewer steps come last, and drop out."""

    def steps(self, sampling: Sampling) -> Tensor:
        """The `[N]` numbers of batches that `batches` gives."""


class Exchange(NamedTuple):
    """One message to the cohort, and its replies."""

    name: str
    maxima: tuple[str, ...] = ()
    """The entries of the reply that the server gets as a maximum rather than a mean."""
    trials: Tensor | None = None
    """Which trials hold this exchange, if not all."""
    setup: bool = False
    """Whether it comes before training starts, so that even asynchronous clients all answer it."""


@dataclass
class Summary:
    """What the server learns from an exchange."""

    mean: State
    """Each entry's weighted mean over the clients that replied, and their mean batch loss as "loss"."""
    share: Tensor
    """Those clients' part of the population's weight, `[T, 1]`."""
    round: int


class Constants(NamedTuple):
    """Sure constants of a convex problem."""

    smoothness: float
    """The largest of the clients'."""
    strong_convexity: float


class Setting(NamedTuple):
    """What a method may refuse to run under."""

    convex: bool
    """Whether the model is a built-in convex one with its own loss."""
    partial: bool = False
    asynchronous: bool = False
    compressed: bool = False
    noisy: bool = False


@dataclass(frozen=True, kw_only=True)
class Method:
    """A round is a few exchanges: the server `send`s, clients `reply`, and the server does its `update`.

    Two names are special. A message's "x" is the model, which the downlink compresses. A reply's "update"
    meets the noise, the uplink and the aggregator.
    """

    mirror: ClassVar[str | None] = None
    """The entry of a client's state that holds the sum of its delivered updates, if the server remembers
    each client. The client then replies with the value that it wants remembered, and the link sends the
    difference."""

    replies_with_model: ClassVar[bool] = False
    """Whether an "update" is a whole model, rather than a change to the one that the client received."""

    stackable: ClassVar[tuple[str, ...]] = ()
    """The arguments that may be a column tensor, with a value for each trial or lane."""

    @property
    def aggregator(self) -> Aggregator:
        return Mean()

    @property
    def running_means(self) -> Mapping[str, str]:
        """The server's entries that are the population's weighted mean of an entry of the clients' state."""
        return {}

    @property
    def needs_constants(self) -> bool:
        return False

    def with_constants(self, constants: Constants) -> Self:
        """The method with what it leaves to the data filled in. Called if it `needs_constants`."""
        return self

    def check(self, setting: Setting) -> None:
        """Raise InputError for a setting that makes no sense for this method."""

    def largest_batch(self, rows: int) -> int:
        """The most rows that a client of `rows` rows works on at once."""
        return rows

    def typical_steps(self, rows: int) -> int:
        """About how many batches such a client works through in a round."""
        return 1

    def server_state(self, x: Tensor) -> State:
        """The server's first state, from the `[T, P]` start. Its "x" is the model."""
        return {"x": x}

    def client_state(self, x: Tensor) -> State:
        """What each client keeps between rounds, from the `[T, P]` start."""
        return {}

    def exchanges(self, server: State, round: int) -> Sequence[Exchange]:
        return (Exchange("train"),)

    def send(self, exchange: str, server: State) -> State:
        return {"x": server["x"]}

    def reply(self, exchange: str, message: State, state: State, clients: Clients) -> State:
        """The clients' work. `message` is read-only; `state` is a copy, kept only if the reply is used."""
        raise NotImplementedError

    @property
    def only_descends(self) -> bool:
        """Whether a reply is just what `take_local_steps` adds to the model, all by `Batch.descend`.

        An engine may then work out that change itself, for only the rows of an embedding that moved.
        """
        return False

    def take_local_steps(self, message: State, state: State, clients: Clients) -> Mapping[str, Any]:
        """The clients' working state after a round's steps. Its "y" is their models."""
        raise NotImplementedError

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        """The entries of the server's state that change, as new tensors."""
        raise NotImplementedError

    def sweep_table(self, sweep: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
        """A sweep's lists, checked to be variants of this method that can share one stacked run."""
        if len(set(map(len, sweep.values()))) > 1 or not all(map(len, sweep.values())):
            raise InputError("The lists of a sweep must have one length, a value for each variant.")
        for name, values in sweep.items():
            for value in values:
                if not self.stacks_with(name, value):
                    raise InputError(
                        f"{type(self).__name__} cannot sweep {name} over {value!r} in one run. It can vary "
                        f"{', '.join(self.stackable) or 'nothing'}, over numbers above 0."
                    )
                dataclasses.replace(self, **{name: value})  # Refuses a value out of range.
        return {name: [float(value) for value in values] for name, values in sweep.items()}

    def stacks_with(self, name: str, value: object) -> bool:
        """Whether a run with this argument differs in numbers only. A zero may leave a whole part out."""
        return name in self.stackable and isinstance(value, Real) and float(value) > 0

    def with_numbers(self, numbers: State) -> Self:
        """The method with some `stackable` arguments replaced by columns."""
        if not numbers:
            return self
        varied = copy.copy(self)
        vars(varied).update(numbers)
        return varied

    def first_lanes(self, lanes: int) -> Self:
        """The method with its columns cut to the first lanes."""
        return self.with_numbers({name: v[:lanes] for name, v in vars(self).items() if isinstance(v, Tensor)})
