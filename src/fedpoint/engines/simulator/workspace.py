"""The memory that a chunk's local models, gradients and buffers live in.

Its addresses stay the same from round to round, so views of it and CUDA graphs over it can be kept.
"""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fedpoint.methods.numbers import Number
from fedpoint.models.objective import Objective

Which = int | tuple[int, int]
"""One lane, or the first and one past the last of several."""
_MOST_KEPT_VIEWS = 2048


def as_index(which: Which) -> int | slice:
    return which if isinstance(which, int) else slice(*which)


class LaneViews(NamedTuple):
    """Some lanes' part of the workspace, with a tensor for each that the module has."""

    seeds: Tensor
    parameters: list[Tensor]
    buffers: list[Tensor]


class Workspace:
    def __init__(self, objective: Objective, capacity: int) -> None:
        self.layout, self.capacity = objective.layout, capacity
        self.models = self.layout.new_rows(capacity, objective.device)
        self._place = self.models.data_ptr(), self.models.stride()
        self._buffers = [
            self.models.new_empty(capacity, *shape, dtype=layout.dtype)
            for layout in objective.carried.values()
            for shape in layout.shapes
        ]
        self._seeds = self.models.new_empty(capacity)
        self._seed_value: float | None = None
        self._lanes: dict[Which, LaneViews] = {}
        self._gradient_views: dict[Which, list[Tensor]] = {}

    @cached_property
    def gradients(self) -> Tensor:
        return self.layout.new_rows(self.capacity, self.models.device)

    @cached_property
    def spare(self) -> Tensor | None:
        """On a CPU, room for the largest parameter of every lane."""
        return self.models.new_empty(self.capacity * max(self.layout.sizes)) if self.models.is_cpu else None

    def holds(self, y: Tensor) -> bool:
        """Whether `y` is the first lanes of `models`."""
        return (y.data_ptr(), y.stride()) == self._place

    def set_seeds(self, value: Number) -> None:
        """The backward pass starts from these, so that its result is already scaled by the step."""
        if isinstance(value, Tensor):
            self._seeds[: len(value)], self._seed_value = value[:, 0], None
        elif value != self._seed_value:
            self._seeds.fill_(value)
            self._seed_value = value

    def lanes(self, which: Which) -> LaneViews:
        if (views := self._lanes.get(which)) is None:
            if len(self._lanes) > _MOST_KEPT_VIEWS:
                self._lanes, self._gradient_views = {}, {}
            index = as_index(which)
            buffers = [buffer[index] for buffer in self._buffers]
            views = self._lanes[which] = LaneViews(
                self._seeds[index], self.layout.views(self.models[index]), buffers
            )
        return views

    def gradient_views(self, which: Which) -> list[Tensor]:
        if which not in self._gradient_views:
            self._gradient_views[which] = self.layout.views(self.gradients[as_index(which)])
        return self._gradient_views[which]

    def buffers(self, first: int, last: int) -> list[Tensor]:
        return self.lanes((first, last)).buffers
