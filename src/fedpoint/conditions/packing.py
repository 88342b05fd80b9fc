"""Numbers as the bytes that travel: whole numbers of any width in bits, and floats as they are."""

import numpy as np
import torch
from torch import Tensor

from fedpoint.errors import InputError


def packed_bytes(count: int, width: int) -> int:
    return (count * width + 7) // 8


def _container(width: int) -> np.dtype:
    return np.dtype(f"<u{next(size for size in (1, 2, 4, 8) if 8 * size >= width)}")


def pack_integers(values: Tensor, width: int) -> Tensor:
    """Whole numbers from 0 to `2^width - 1`, lowest bit first, padded to a whole byte at the end."""
    container = _container(width)
    octets = values.cpu().numpy().astype(container).view(np.uint8)
    if width != 8 * container.itemsize:
        bits = np.unpackbits(octets, bitorder="little").reshape(len(values), -1)
        octets = np.packbits(bits[:, :width], bitorder="little")
    return torch.from_numpy(octets).to(values.device)


def unpack_integers(payload: Tensor, count: int, width: int) -> Tensor:
    container = _container(width)
    octets = payload.cpu().contiguous().numpy()
    if width != 8 * container.itemsize:
        bits = np.zeros((count, 8 * container.itemsize), np.uint8)
        bits[:, :width] = np.unpackbits(octets, bitorder="little")[: count * width].reshape(count, width)
        octets = np.packbits(bits, bitorder="little")
    return torch.from_numpy(octets.view(container).astype(np.int64)).to(payload.device)


def pack_floats(values: Tensor) -> Tensor:
    return values.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack_floats(payload: Tensor, dtype: torch.dtype) -> Tensor:
    return payload.clone(memory_format=torch.contiguous_format).view(dtype)


def split_payload(payload: Tensor, *lengths: int) -> tuple[Tensor, ...]:
    check_payload(len(payload) == sum(lengths), f"it has {len(payload)} bytes, not {sum(lengths)}")
    return payload.split(list(lengths))


def check_payload(sound: object, fault: str) -> None:
    if not sound:
        raise InputError(
            f"A compressed message is malformed: {fault}. Both sides need the same compressor and model."
        )
