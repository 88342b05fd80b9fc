"""What a sound reply looks like. The server finds out by running the method on a client without data."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.data.batches import Sampling
from fedpoint.flower.faults import Fault
from fedpoint.methods.numbers import Number
from fedpoint.methods.protocol import Method, State
from fedpoint.streams import Keys


class _Blank:
    """A client, and its one batch, whose loss is zero everywhere."""

    lanes = 1

    def __init__(self, x: Tensor, round: int) -> None:
        self.x, self.round = x, round

    def workspace(self, x: Tensor) -> Tensor:
        return x.clone()

    def batches(self, sampling: Sampling) -> Iterator[_Blank]:
        yield self

    def steps(self, sampling: Sampling) -> Tensor:
        return self.x.new_ones(1)

    def gradient(self, y: Tensor) -> Tensor:
        return torch.zeros_like(y)

    hessian_diagonal = gradient

    def descend(self, y: Tensor, rate: Number) -> None:
        pass

    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        return [self.x.new_zeros(1) for _ in points]

    def hessian_product(self, y: Tensor, direction: Tensor) -> Tensor:
        return torch.zeros_like(y)

    def keys(self, purpose: str) -> Keys:
        return streams.keys(0, purpose, 0, 0, 0)


def blank_reply(method: Method, exchange: str, message: State, x: Tensor, round: int) -> State:
    state = {name: entry.clone() for name, entry in method.client_state(x).items()}
    reply = method.reply(exchange, message, state, _Blank(x, round)) | {"loss": x.new_zeros(1)}
    if "update" in reply and "buffers" in message:
        reply["buffers"] = message["buffers"].double()
    if "update" in reply and "counters" in message:
        reply["counters"] = message["counters"]
    return reply


def require_shapes(tensors: State, like: State) -> None:
    found, wanted = ({name: (v.dtype, v.shape) for name, v in one.items()} for one in (tensors, like))
    if found != wanted:
        raise Fault("wrong shape")


def require_finite(tensors: State) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Fault("not finite")
