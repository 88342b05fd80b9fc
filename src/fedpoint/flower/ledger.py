"""All that the server must remember between rounds."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from fedpoint.flower.job import Json
from fedpoint.flower.membership import Membership
from fedpoint.flower.wire import group_of, grouped
from fedpoint.methods.protocol import State

_TENSORS = ("start", "server", "held")


@dataclass
class Ledger:
    terms: Json
    rows: list[int]
    """Each site's training rows."""
    start: Tensor
    server: State
    bases: list[str | None]
    """For each site that keeps state, the ticket of its last reply that was used."""
    history: list[dict[str, float]]
    membership: Membership
    held: State = field(default_factory=dict)
    """With a downlink, each site's copy of the model after that reply, by its number as text."""
    drops: list[tuple[int, int, str]] = field(default_factory=list)
    """The round, the site and the reason."""

    @property
    def round(self) -> int:
        """The next round, counted from 0."""
        return len(self.history) - 1

    def state_dict(self) -> State:
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in _TENSORS}
        text = torch.frombuffer(bytearray(json.dumps(plain, default=asdict).encode()), dtype=torch.uint8)
        return (
            {"json": text, "start": self.start} | grouped("server", self.server) | grouped("held", self.held)
        )

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        plain: dict[str, Any] = json.loads(state["json"].numpy().tobytes())
        plain["membership"] = Membership(**plain["membership"])
        return cls(
            start=state["start"], server=group_of("server", state), held=group_of("held", state), **plain
        )
