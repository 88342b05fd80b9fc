"""The memory that a chunk's local models, gradients and buffers live in.

Its addresses stay the same from round to round, so views of it and CUDA graphs over it can be kept.
"""

from functools import cached_property

from torch import Tensor

from fedpoint.models.objective import Objective

Which = int | tuple[int, int]
"""One lane, or the first and one past the last of several."""


def as_index(which: Which) -> int | slice:
    return which if isinstance(which, int) else slice(*which)


class Workspace:
    def __init__(self, objective: Objective, capacity: int) -> None:
        self.layout, self.capacity = objective.layout, capacity
        self.models = self.layout.new_rows(capacity, objective.device)
        self._buffers = [
            self.models.new_empty(capacity, *shape, dtype=layout.dtype)
            for layout in objective.carried.values()
            for shape in layout.shapes
        ]
        self._views: dict[tuple[str, Which], list[Tensor]] = {}

    @cached_property
    def gradients(self) -> Tensor:
        return self.layout.new_rows(self.capacity, self.models.device)

    @cached_property
    def spare(self) -> Tensor | None:
        """On a CPU, room for the largest parameter of every lane."""
        return self.models.new_empty(self.capacity * max(self.layout.sizes)) if self.models.is_cpu else None

    def holds(self, y: Tensor) -> bool:
        """Whether `y` is the first lanes of `models`."""
        return y.data_ptr() == self.models.data_ptr() and y.stride() == self.models.stride()

    def views(self, kind: str, which: Which) -> list[Tensor]:
        """Some lanes' "models", "gradients" or "buffers", a tensor for each that the module has."""
        if (kind, which) not in self._views:
            if len(self._views) > 4096:
                self._views.clear()
            index = as_index(which)
            own = (
                [buffer[index] for buffer in self._buffers]
                if kind == "buffers"
                else self.layout.views(getattr(self, kind)[index])
            )
            self._views[kind, which] = own
        return self._views[kind, which]

    def buffers(self, first: int, last: int) -> list[Tensor]:
        return self.views("buffers", (first, last))
