"""What travels: a JSON header and named tensors, as plain bytes. Neither side unpickles anything."""

import json
from dataclasses import dataclass, field
from typing import Any, NoReturn

import safetensors.torch
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from fedpoint.conditions.compression import Compressor
from fedpoint.flower.faults import Fault
from fedpoint.methods.protocol import State
from fedpoint.streams import Keys

_RECORD = "fedpoint"
_LARGEST_HEADER = 2**26


@dataclass
class Packet:
    header: dict[str, Any]
    tensors: State = field(default_factory=dict)
    """Named "group.name"."""


def grouped(group: str, entries: State) -> State:
    return {f"{group}.{name}": entry for name, entry in entries.items()}


def group_of(group: str, tensors: State) -> State:
    prefix = f"{group}."
    return {name.removeprefix(prefix): entry for name, entry in tensors.items() if name.startswith(prefix)}


def encode(packet: Packet) -> RecordDict:
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in packet.tensors.items()
    }
    parts = {"header": json.dumps(packet.header).encode(), "tensors": safetensors.torch.save(tensors)}
    arrays = {name: Array("uint8", (len(part),), "bytes", part) for name, part in parts.items()}
    return RecordDict({_RECORD: ArrayRecord(arrays)})


def decode(content: RecordDict) -> Packet:
    arrays = content.array_records[_RECORD]
    if len(arrays["header"].data) > _LARGEST_HEADER:
        raise Fault("wrong shape")
    header = json.loads(arrays["header"].data, parse_constant=_refuse_constant)
    return Packet(dict(header), safetensors.torch.load(bytes(arrays["tensors"].data)))


def _refuse_constant(name: str) -> NoReturn:
    raise Fault("malformed")


class Packer:
    """A `transmit` for `Links` and one lane, which keeps the bytes that are to be sent."""

    payload: Tensor

    def __init__(self, compressor: Compressor) -> None:
        self.compressor = compressor

    def __call__(self, v: Tensor, keys: Keys, *, contractive: bool) -> tuple[Tensor, int]:
        self.payload = self.compressor.pack(v[0], keys, contractive=contractive)
        return unpack(self.compressor, self.payload, keys, contractive, like=v), len(self.payload)


def unpack(compressor: Compressor, payload: Tensor, keys: Keys, contractive: bool, like: Tensor) -> Tensor:
    """The `[1, P]` vector that a `Packer`'s payload stands for."""
    return compressor.unpack(payload, like.shape[1], keys, contractive=contractive, like=like)[None]
