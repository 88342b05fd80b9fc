"""A large model's local step, taken a slice of the flat vector at a time.

Each part of a step makes a pass over its tensors. A slice stays in the cache from one pass to the next, and
lies within one parameter group, so its numbers are plain floats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fedpoint.engines.distributed.flat import FlatParameters
from fedpoint.methods.numbers import Number, add_scaled
from fedpoint.methods.part import Work
from fedpoint.methods.protocol import Batch

_ENTRIES_PER_THREAD = 2**18
_FEWEST_SLICES = 2


@dataclass
class _Slice:
    start: int
    group: int
    size: int = 0
    pieces: list[tuple[int, int, int]] = field(default_factory=list)
    """Each parameter's number, its first entry here, and how many there are."""


@dataclass(slots=True)
class _Gradient:
    """All that an entrywise step asks of its batch."""

    pieces: list[Tensor]
    scratch: Tensor
    overwritten: bool

    def _joined(self, y: Tensor, copy: bool) -> Tensor:
        if len(self.pieces) == 1 and not copy:
            return self.pieces[0]
        return torch.cat(self.pieces, 1, out=self.scratch[:, : y.shape[1]])

    def gradient(self, y: Tensor) -> Tensor:
        return self._joined(y, self.overwritten)

    def descend(self, y: Tensor, rate: Number) -> None:
        add_scaled(y, self._joined(y, False), -rate)


class Slices:
    """`groups` holds the group of each of `flat`'s parameters."""

    def __init__(self, flat: FlatParameters, groups: Sequence[int]) -> None:
        most = _ENTRIES_PER_THREAD * torch.get_num_threads()
        self.worthwhile = flat.y.is_cpu and flat.y.numel() >= _FEWEST_SLICES * most
        self._slices: list[_Slice] = [_Slice(0, groups[0])]
        for number, (parameter, group) in enumerate(zip(flat.parameters, groups, strict=True)):
            for first in range(0, parameter.numel(), most):
                size, last = min(most, parameter.numel() - first), self._slices[-1]
                if last.group != group or last.size + size > most:
                    self._slices.append(last := _Slice(last.start + last.size, group))
                last.pieces.append((number, first, size))
                last.size += size
        self._shape, self._scratch = flat.y.shape, flat.y.new_empty(1, most * self.worthwhile)
        self._work: Work | None = None
        self._works: list[Work] = []

    @staticmethod
    def can_cut(gradients: Sequence[Tensor | None]) -> bool:
        return all(one is not None and not one.is_sparse and one.is_contiguous() for one in gradients)

    def cut(
        self, work: Work, gradients: Sequence[Tensor | None], overwritten: bool
    ) -> Iterator[tuple[int, Work, Batch]]:
        """Each slice's group, its part of the working state, and its batch.

        Unless the step would leave them `overwritten`, it reads the gradients where they are.
        """
        if work is not self._work:
            long = {name: one for name, one in work.items() if getattr(one, "shape", None) == self._shape}
            self._work = work
            self._works = [
                work | {name: one.narrow(1, each.start, each.size) for name, one in long.items()}
                for each in self._slices
            ]
        rows = [cast(Tensor, one).view(1, -1) for one in gradients]
        for each, own in zip(self._slices, self._works, strict=True):
            pieces = [rows[number].narrow(1, first, size) for number, first, size in each.pieces]
            yield each.group, own, cast(Batch, _Gradient(pieces, self._scratch, overwritten))

    def forget(self) -> None:
        """Let go of a round's state, so that the next one can take its memory."""
        self._work, self._works = None, []
