"""Parameter groups as the numbers of a method, and the local step that takes them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from fedpoint.engines.distributed.batches import LoopBatch
from fedpoint.engines.distributed.flat import FlatParameters
from fedpoint.engines.distributed.slices import Slices
from fedpoint.errors import InputError, check_number
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.numbers import Number
from fedpoint.methods.part import Work
from fedpoint.methods.protocol import Batch

Group = dict[str, Any]
_PER_GROUP = ("lr", "weight_decay")
_settings_of = itemgetter(*_PER_GROUP)


def read_groups(model: nn.Module, params: Iterable[Any] | None, method: LocalMethod) -> list[Group]:
    """Groups for `torch.optim`. One that is "scheduled" takes its lr from the method's function."""
    given: list[Any] = list(model.parameters() if params is None else params)
    groups: list[Group] = (
        [dict(one) for one in given] if given and isinstance(given[0], dict) else [{"params": given}]
    )
    shared = {field.name for field in dataclasses.fields(method)} | {"betas", "eps", "momentum"}
    for group in groups:
        if wrong := sorted((shared - set(_PER_GROUP)) & set(group)):
            raise InputError(
                f"A parameter group can set lr and weight_decay, not {wrong[0]}. Use the method's."
            )
        group["scheduled"] = callable(method.lr) and "lr" not in group
    return groups


class GroupSteps:
    """The method's local step, with the lr and weight decay that the groups have at the time."""

    def __init__(self, method: LocalMethod, flat: FlatParameters, groups: Sequence[Group]) -> None:
        numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        places = [numbers[id(parameter)] for parameter in flat.parameters]
        self.method = self._given = method
        self._rate, self._decay = (_GroupNumber(name, flat, places) for name in _PER_GROUP)
        self._slices = Slices(flat, places)
        self._sliced = self._slices.worthwhile and method.entrywise
        self._steppers: list[Callable[[Work, Batch, int, Number], None]] = []
        self._settings: list[tuple[float, float]] | None = None

    def refresh(self, groups: Sequence[Group]) -> None:
        if (settings := list(map(_settings_of, groups))) == self._settings:
            return
        self._settings = None
        self._rate.refresh(groups)
        if self._decay.refresh(groups):
            self.method = self._with_decay(self._decay.number)
            self._stepper = self.method.stepper()
            self._steppers = [self._with_decay(one).stepper() for one in self._decay.values if self._sliced]
        if all(isinstance(one, float | int) for pair in settings for one in pair):  # Tensors change in place.
            self._settings = settings

    def _with_decay(self, decay: Number) -> LocalMethod:
        return self._given.with_numbers({"weight_decay": decay})  # type: ignore[dict-item]

    def take(self, work: Work, batch: LoopBatch, number: int) -> None:
        if self._sliced and batch.loop.unscaled and Slices.can_cut(gradients := batch.loop.own_pieces()):
            overwritten = self.method.overwrites_gradient(work)
            for group, own_work, own_batch in self._slices.cut(work, gradients, overwritten):
                self._steppers[group](own_work, own_batch, number, self._rate.values[group])
        else:
            self._stepper(work, batch, number, self._rate.number)

    def end_round(self) -> None:
        self._slices.forget()


class _GroupNumber:
    """One setting of the groups. `places` holds the group of each parameter."""

    def __init__(self, name: str, flat: FlatParameters, places: Sequence[int]) -> None:
        self._name, self._flat, self._places = name, flat, places
        self.values: list[float] = []
        self._number: Number = 0.0
        self._stale = False

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Whether the groups have changed it."""
        values = [float(value) if isinstance(value := one[self._name], Tensor) else value for one in groups]
        if values == self.values:
            return False
        for value in values:
            check_number(f"A parameter group's {self._name}", value, least=0)
        self.values, self._stale = list(map(float, values)), True
        return True

    @property
    def number(self) -> Number:
        """A float if the groups all agree, and else a value for each entry."""
        if self._stale:
            self._stale, own = False, [self.values[place] for place in self._places]
            if len(set(own)) == 1:
                self._number = own[0]
            else:
                if not isinstance(self._number, Tensor):
                    self._number = torch.empty_like(self._flat.y)
                for view, value in zip(self._flat.layout.views(self._number), own, strict=True):
                    view.fill_(value)
        return self._number
