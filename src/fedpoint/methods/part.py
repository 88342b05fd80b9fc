"""The pieces that a local method is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fedpoint.methods.numbers import Number
from fedpoint.methods.protocol import Batch, State, Summary

type Work = dict[str, Any]
"""A round's working state: the message, the client's own state, the local model "y", and what parts add.
Its tensors have a first axis of lanes, and local steps must change them in place."""


@dataclass(slots=True)
class Step:
    """A local step in the making. It ends as `y -= rate * direction / divisor`."""

    number: int
    """Counts from 1 in each round."""
    batch: Batch
    direction: Tensor
    """Starts as the gradient, which parts may overwrite."""
    rate: Number
    divisor: Tensor | None = None


class Part:
    """One concern of a local method. Parts run in order; each overrides only what it needs."""

    local: ClassVar[bool] = True
    """Whether it changes the local steps. Plain steps can be fused with the backward pass."""

    running_means: ClassVar[Mapping[str, str]] = {}
    """As `Method.running_means`."""

    @property
    def entrywise(self) -> bool:
        """Whether its `step` treats each entry on its own, and so may be given a slice at a time."""
        return False

    @property
    def sends(self) -> tuple[str, ...]:
        """The entries of the server's state that clients need."""
        return ()

    def server_state(self, x: Tensor) -> State:
        return {}

    def client_state(self, x: Tensor) -> State:
        return {}

    def begin(self, work: Work) -> None:
        """Prepare a round on the clients."""

    def overwrites_gradient(self, work: Work) -> bool:
        """Whether its steps in this round may write to `step.direction`. If none do, a copy is spared."""
        return True

    def step(self, work: Work, step: Step) -> None:
        """Shape one local step."""

    def finish(self, work: Work, steps: Tensor) -> State:
        """Entries for the reply, after each lane has taken its `[N, 1]` number of steps."""
        return {}

    def update(self, server: State, summary: Summary) -> State:
        """Changes to the server's state. It may replace `summary.mean["update"]`, the model's move."""
        return {}
