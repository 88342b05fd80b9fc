"""What happens to a model on its way down to a client, and to an update on its way up, in every engine."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.conditions.compression import Compressor
from fedpoint.conditions.noise import Noise
from fedpoint.methods.protocol import Method, State, Summary
from fedpoint.models.layout import changed_buffers
from fedpoint.streams import Indices, Keys

Bytes = int | Tensor
"""Per lane: one number, or `[N]` where it depends on the values."""
Transmit = Callable[..., tuple[Tensor, Bytes]]
"""As `Compressor.transmit`. A real transport passes its own, which keeps the packed payload."""


def payload_bytes(entries: State) -> int:
    """Per lane, for entries that travel as they are. Header values, which have one axis, are free."""
    return sum(entry.shape[1] * entry.element_size() for entry in entries.values() if entry.ndim == 2)


def lag_of(method: Method, held: Tensor, x: Tensor) -> State:
    """What the server adds to a reply when a downlink left the client at `held` instead of `x`.

    A client's change applies to the model that it had. Added to `x` instead, the same correction to an
    unsent entry would come round after round, and diverge. The server knows `held`, so this costs no bytes.
    """
    return {} if method.replies_with_model else {"lag": held - x}


def server_step(method: Method, exchange: str, server: State, summary: Summary) -> State:
    """The entries of the server's state that an exchange changes, the lag and the buffers included."""
    mean, changed = summary.mean, method.update(exchange, server, summary)
    if "lag" in mean:
        changed["x"] = changed["x"] + mean["lag"]
    if "buffers" in mean:
        changed["buffers"] = changed_buffers(server["buffers"], mean["buffers"])
    if "counters" in mean:
        changed["counters"] = mean["counters"]
    return changed


@dataclass(frozen=True)
class Links:
    seed: int = 0
    uplink: Compressor | None = None
    downlink: Compressor | None = None
    noise: Noise | None = None
    mirror: str | None = None
    """The method's `mirror`."""

    def client_state(self, x: Tensor) -> State:
        """What each client keeps for the uplink's sake. A mirror carries errors over by itself."""
        feeds_back = self.uplink is not None and self.uplink.feeds_back and self.mirror is None
        return {"residual": torch.zeros_like(x)} if feeds_back else {}

    def keys(self, purpose: str, trial: Indices | int, round: int, client: Indices | int) -> Keys:
        return streams.keys(self.seed, purpose, trial, round, client)

    def download(
        self,
        x: Tensor,
        held: Tensor,
        trial: Indices,
        round: int,
        client: Indices,
        transmit: Transmit | None = None,
    ) -> Bytes:
        """Move the clients' `held` copies of the model towards `x`, in place."""
        assert self.downlink is not None
        keys = self.keys("downlink", trial, round, client)
        change, size = (transmit or self.downlink.transmit)(x - held, keys, contractive=True)
        held += change
        return size

    def upload(
        self,
        update: Tensor,
        state: State,
        trial: Indices,
        round: int,
        client: Indices,
        transmit: Transmit | None = None,
    ) -> tuple[Tensor, Bytes]:
        """What reaches the server of the clients' updates. It overwrites `update` and advances `state`."""
        if self.noise is not None:
            update += self.noise.sample(
                self.keys("noise", trial, round, client), update.shape[1], round, update
            )
        if self.mirror is not None:
            update -= state[self.mirror]
        size: Bytes = update.shape[1] * update.element_size()
        if self.uplink is not None:
            if "residual" in state:
                update += state["residual"]
            intended, carried_over = update, self.carries_errors_over
            update, size = (transmit or self.uplink.transmit)(
                intended, self.keys("uplink", trial, round, client), contractive=carried_over
            )
            if "residual" in state:
                torch.sub(intended, update, out=state["residual"])
        if self.mirror is not None:
            state[self.mirror].add_(update)
        return update, size

    @property
    def carries_errors_over(self) -> bool:
        return self.mirror is not None or (self.uplink is not None and self.uplink.feeds_back)
