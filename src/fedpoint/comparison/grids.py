"""From a grid to each method's settings, and from those to as few runs as can be."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

from fedpoint.errors import InputError
from fedpoint.methods.protocol import Method

type Grid = dict[str, list[Any]]
type Setting = dict[str, Any]


def named_methods(methods: Mapping[str, Method] | Sequence[Method]) -> dict[str, Method]:
    if isinstance(methods, list | tuple):
        named = {type(method).__name__: method for method in methods}
        if len(named) < len(methods):
            raise InputError("Two methods are of one kind. Name them in a dict: {'name': method, ...}.")
        methods = named
    if not isinstance(methods, Mapping) or not methods:
        raise InputError(f"methods must be like {{'FedAvg': fp.FedAvg(), ...}}, not {methods!r}.")
    for name, method in methods.items():
        if not isinstance(name, str) or not isinstance(method, Method):
            raise InputError(
                f"methods must map text to a method object such as fp.FedAvg(), not {name!r} to {method!r}."
            )
    return dict(methods)


def arguments(method: Method) -> list[str]:
    return [field.name for field in fields(method) if field.init]


def grids_by_method(methods: Mapping[str, Method], grid: Mapping[str, Any] | None) -> dict[str, Grid]:
    """A list applies to every method that has that argument. A dict under a method's name overrides it."""
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be like {{'lr': [0.01, 0.1]}}, not {grid!r}.")
    grids: dict[str, Grid] = {name: {} for name in methods}

    def assign(key: str, values: Any, names: Iterable[str], nobody: str) -> None:
        if not (takers := [name for name in names if key in arguments(methods[name])]):
            known = sorted({argument for name in names for argument in arguments(methods[name])})
            raise InputError(f"{nobody} argument {key!r}. The grid can vary {', '.join(known) or 'nothing'}.")
        listed = _listed(key, values)
        for name in takers:
            grids[name][key] = listed

    for key, values in sorted((grid or {}).items(), key=lambda entry: isinstance(entry[1], Mapping)):
        if not isinstance(values, Mapping):
            assign(key, values, methods, "None of the methods has an")
        elif key not in methods:
            raise InputError(f"The grid names {key!r}, which is none of the methods: {', '.join(methods)}.")
        else:
            for argument, own in values.items():
                assign(argument, own, [key], f"{key} has no")
    return grids


def _listed(key: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise InputError(f"The grid's {key} must be a list of values to try, not {values!r}.")
    return [value for place, value in enumerate(values) if value not in values[:place]]


def settings_of(grid: Grid) -> list[Setting]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def with_setting(method: Method, setting: Setting) -> Method:
    rivals = {"local_steps": "local_epochs", "local_epochs": "local_steps"}
    cleared = {rivals[key]: None for key in setting if rivals.get(key) in arguments(method)}
    return replace(method, **cleared | setting)


class Stack(NamedTuple):
    """Settings that differ in numbers only, and so share a run."""

    places: list[int]
    method: Method
    sweep: dict[str, list[float]]


def stacks(method: Method, settings: Sequence[Setting], most: int) -> Iterator[Stack]:
    groups: dict[tuple[int | None, ...], list[int]] = {}
    for place, setting in enumerate(settings):
        varied = with_setting(method, setting)
        # Values need not be hashable, but all settings hold the grid's own objects.
        shape = tuple(None if varied.stacks_with(key, value) else id(value) for key, value in setting.items())
        groups.setdefault(shape, []).append(place)
    for shape, group in groups.items():
        swept = [key for key, fixed in zip(settings[0], shape, strict=True) if fixed is None]
        for first in range(0, len(group), most):
            places = group[first : first + most]
            sweep = {key: [settings[place][key] for place in places] for key in swept if len(places) > 1}
            yield Stack(places, with_setting(method, settings[places[0]]), sweep)


def edges(grid: Grid, setting: Setting) -> dict[str, str]:
    """The numbers that were chosen as the "lowest" or "highest" tried. Nothing lies beyond 0."""
    found = {}
    for key, values in grid.items():
        numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
        if numeric and len(values) > 1 and setting[key] != 0 and setting[key] in (min(values), max(values)):
            found[key] = "lowest" if setting[key] == min(values) else "highest"
    return found
