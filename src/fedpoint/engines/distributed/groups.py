"""Parameter groups as the numbers of a method."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedpoint.engines.distributed.flat import FlatParameters
from fedpoint.errors import InputError, check_number
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.numbers import Number

Group = dict[str, Any]
_PER_GROUP = ("lr", "weight_decay")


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


class GroupNumber:
    """One setting of the groups: a float if they all agree, and else a value for each parameter."""

    def __init__(self, name: str, flat: FlatParameters, groups: Sequence[Group]) -> None:
        self._name, self._flat = name, flat
        places = {id(p): place for place, group in enumerate(groups) for p in group["params"]}
        self._places = [places[id(parameter)] for parameter in flat.parameters]
        self._values: list[float] = []
        self.number: Number = 0.0

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Whether the groups have changed it."""
        values = [group[self._name] for group in groups]
        values = [float(value) if isinstance(value, Tensor) else value for value in values]
        if values == self._values:
            return False
        for value in values:
            check_number(f"A parameter group's {self._name}", value, least=0)
        self._values, own = values, [float(values[place]) for place in self._places]
        if len(set(own)) == 1:
            self.number = own[0]
            return True
        if not isinstance(self.number, Tensor):
            self.number = torch.empty_like(self._flat.y)
        for view, value in zip(self._flat.layout.views(self.number), own, strict=True):
            view.fill_(value)
        return True
