"""What a user's code refers to beside its arguments, found by a bounded walk that runs none of that code."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from operator import getitem
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    LazyImportType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedpoint.models import bytecode

PLAIN = (bool, int, float, str, bytes, type(None), np.generic, Number, range, torch.dtype)
_LIBRARIES = {"fedpoint", "torch", "numpy", "scipy", "sklearn", "pandas", *sys.stdlib_module_names}
_IMPLIED_NAMES = ("__call__", "__getitem__", "__wrapped__", "forward")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_WRAPPERS = (MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod, property)
_DATA = (*PLAIN, Tensor, np.ndarray, list, tuple, dict, nn.Module)
_READERS_OF_ANY_ATTRIBUTE = ("getattr", "vars", "__dict__", "asdict", "attrgetter")
_MOST_VALUES = 20_000
_MOST_VALUES_OF_WHOLE_PACKAGES = 4_000
_MOST_UNNAMED = 500
_MOST_ITEMS = 2_000
_SAMPLED_ENTRIES = 4096


class Found(NamedTuple):
    name: Any
    value: Any
    read: Callable[[], Any] | None
    """Gives what is in the same place now. None if the place cannot change."""


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _is_installed(namespace: dict[str, Any]) -> bool:
    """Such a module's globals are mostly caches and registries, which say nothing of a run."""
    return is_library(namespace.get("__name__")) or "-packages" in str(namespace.get("__file__"))


def is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__"))


class Walk:
    """Closures, globals and items, and those attributes and keys that the code met on the way names.

    The tensors of `own` are left out. Unless `whole`, so is the code that an installed module imports.
    A walk is for a digest or for a watch. A digest leaves out what the code itself writes to, as a log, and
    what an installed module could fill, as a registry.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        own: nn.Module | None = None,
        watching: bool = True,
        whole: bool = True,
        most: int = _MOST_VALUES,
    ) -> None:
        self.found = [Found("", root, None) for root in roots]
        self._own = set() if own is None else set(map(id, own.modules()))
        self._names, self._written = set(_IMPLIED_NAMES), set[str]()
        self._watching, self._whole = watching, whole
        self._holders: list[tuple[Any, set[str]]] = []
        self._code: list[CodeType] = []
        self._done = 0
        self._opened = {
            id(table)
            for part in (own.modules() if own is not None else ())
            for table in (part._parameters, part._buffers)
        }
        self._spread(most)

    def _spread(self, most: int) -> None:
        while self._done < min(len(self.found), most):
            value, self._done = self.found[self._done].value, self._done + 1
            if not isinstance(value, (*PLAIN, Tensor, np.ndarray)) and id(value) not in self._opened:
                self._opened.add(id(value))
                self._open(value)
            if self._done == len(self.found):  # Code found later may name more of what was found earlier.
                for holder, taken in self._holders:
                    if named := (_plain_kind(holder).keys(holder) & self._names) - taken:
                        self._take(holder, sorted(named))
                        taken |= named

    def with_unnamed_data(self) -> list[Found]:
        """Also the nearest data that the code may read by a name that it builds, or through PyTorch."""
        most, found = len(self.found) + _MOST_UNNAMED, list(self.found)
        partly_read = {id(holder) for holder, _ in self._holders if isinstance(holder, dict)}
        if tables := [one for one in found if id(one.value) in partly_read]:
            uses = frozenset().union(*map(bytecode.uses, self._code))
            for name, table, _ in tables:
                if (name, True) not in uses or (name, False) in uses:
                    self._take_data(table, _DATA)
        outsiders = [one.value for one in found if _has_vars(one.value) and id(one.value) not in self._own]
        reads_any = not self._names.isdisjoint(_READERS_OF_ANY_ATTRIBUTE)
        for value in outsiders:
            if (
                len(self.found) < most
                and not isinstance(value, type | FunctionType | Tensor)
                and (reads_any or _is_layer(value))
            ):
                self._take_data(vars(value), PLAIN)
        self._spread(most)
        return self.found[:most]

    def _take_data(self, holder: dict[Any, Any], kinds: tuple[type, ...]) -> None:
        entries = islice(dict.items(holder), _MOST_ITEMS)
        self._take(holder, [key for key, one in entries if isinstance(one, kinds) and str(key)[:1] != "_"])

    def _take(self, holder: Any, keys: Iterable[Any]) -> None:
        for key in islice(keys, _MOST_ITEMS):
            read = partial(_plain_kind(holder).get, holder, key)
            value = read()
            if self._whole and not self._watching:
                with suppress(Exception):  # A mapping that imports on demand may lack the package.
                    value = holder[key]
            if isinstance(value, LazyImportType):
                # Otherwise its first use would look like a change, to a watch and to a digest.
                with suppress(Exception):
                    value = holder[key] = value.resolve()
            self._add([Found(key, value, read)])

    def _add(self, found: Iterable[Found]) -> None:
        self.found += (one for one in found if self._watching or one.name not in self._written)

    def _follow(self, *values: Any) -> None:
        self.found += (Found("", value, None) for value in values)

    def _open(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._open_function(value)
        elif isinstance(value, _WRAPPERS):
            self._follow(*(getattr(value, part, None) for part in ("__func__", "__self__", "fget")))
        elif isinstance(value, partial):
            self._follow(value.func, value.args, *value.keywords.values())
            if self._watching:
                self._follow(value.keywords)
        elif isinstance(value, list | tuple | deque):
            places = range(min(len(value), _MOST_ITEMS))
            self._add(Found(place, value[place], partial(getitem, value, place)) for place in places)
        elif isinstance(value, dict | frozendict) and self._names.isdisjoint(islice(value, _MOST_ITEMS)):
            self._take(value, list(islice(value, _MOST_ITEMS)))
        elif isinstance(value, dict | frozendict):
            self._holders.append((value, set()))
        elif isinstance(value, type):
            self._holders += [
                (vars(kind), set()) for kind in value.__mro__ if not is_library(kind.__module__)
            ]
        elif not (isinstance(value, ModuleType) and _is_installed(vars(value))):
            self._open_object(value)

    def _open_function(self, function: FunctionType) -> None:
        code = function.__code__
        if is_users_function(function):
            self._names |= bytecode.words(code) | {"training"}
            if not self._watching:
                self._written |= bytecode.written_names(code)
            namespace = function.__globals__
            if _is_installed(namespace) and not self._whole:
                # Its words hold its globals' names, and need no disassembly.
                names = {
                    name for name in namespace.keys() & bytecode.words(code) if self._follows(name, namespace)
                }
            else:
                names = namespace.keys() & bytecode.global_names(code)
                self._code.append(code)
            self._take(namespace, sorted(names))
            self._follow(*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                self._add([Found(name, cell.cell_contents, partial(getattr, cell, "cell_contents"))])

    def _follows(self, name: str, namespace: dict[str, Any]) -> bool:
        """Whether a global of an installed module counts."""
        value = namespace[name]
        if name.startswith("__"):  # Such as the module's path, which differs between machines.
            return False
        if isinstance(value, FunctionType):
            return value.__globals__ is namespace
        return isinstance(value, PLAIN) or (self._watching and not isinstance(value, type | ModuleType))

    def _open_object(self, value: Any) -> None:
        kind = type(value)
        if _has_vars(value):
            self._holders.append((vars(value), set()))
        if not is_library(kind.__module__):
            self._follow(kind)
            reads = {name: partial(getattr, value, name, None) for name in getattr(kind, "__slots__", ())}
            self._add(Found(name, read(), read) for name, read in reads.items())
        if isinstance(value, nn.Module):
            self._open_module(value)

    def _open_module(self, module: nn.Module) -> None:
        hooks = [hook for kind in _HOOKS for hook in getattr(module, kind).values()]
        if id(module) in self._own:
            self._follow(*module.children(), *hooks)
        elif self._watching:  # Each with its place, where another may be put.
            self._follow(*hooks)
            for table in (module._modules, module._parameters, module._buffers):
                self._take(table, list(table))
        else:
            self._follow(*module.children(), *hooks, *module.parameters(False), *module.buffers(False))


def _is_layer(value: Any) -> bool:
    """Whether it is, or extends, a module of PyTorch's that reads settings of its own."""
    kinds = type(value).__mro__
    return any(
        kind is not nn.Module and issubclass(kind, nn.Module) and is_library(kind.__module__)
        for kind in kinds
    )


def _has_vars(value: Any) -> bool:
    """A type variable has room for attributes, and still no `__dict__`."""
    return bool(type(value).__dictoffset__) and hasattr(value, "__dict__")


def _plain_kind(holder: Any) -> Any:
    """The type to read a mapping through. A subclass of dict may build or import its values when asked."""
    return dict if isinstance(holder, dict) else type(holder)


def _mark(value: Any) -> Any:
    """Something cheap to compare that changes when the value is replaced or changed in place."""
    if isinstance(value, PLAIN):
        return value if value == value else "NaN"
    state: Any = None
    if isinstance(value, Tensor):
        # Assigning to `.data` leaves the version as it is.
        place = value.data_ptr() if torch._C._has_storage(value) else None
        state = None if value.is_inference() else value._version, place
    elif isinstance(value, set) and len(value) <= _MOST_ITEMS:
        state = frozenset(value)
    elif isinstance(value, list | dict | set | deque):
        state = len(value)
    elif isinstance(value, np.ndarray):
        state = value.flat[:: value.size // _SAMPLED_ENTRIES + 1].tobytes()
    elif isinstance(value, torch.Generator):
        state = value.get_state().numpy().tobytes()
    elif isinstance(value, np.random.Generator):
        state = str(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        state = [np.asarray(part).tobytes() for part in value.get_state()]
    elif isinstance(value, random.SystemRandom | Iterator):
        state = object()  # It may have moved, and there is no telling.
    elif isinstance(value, random.Random):
        state = value.getstate()
    elif _has_vars(value) and not isinstance(value, type | ModuleType):
        state = len(vars(value))
    return id(value), state


class Watch:
    """Notices changes to what some code refers to. It costs nothing where all the code is a library's."""

    def __init__(self, roots: Iterable[Any], own: nn.Module | None = None) -> None:
        self._roots, self._own, self._changes, self._whole = list(roots), own, 0, True
        self._look()

    def _look(self) -> None:
        # Holding the values keeps their ids from being used again.
        if self._whole:
            walk = Walk(self._roots, self._own, most=_MOST_VALUES_OF_WHOLE_PACKAGES)
            # A framework's imports have no end.
            self._whole = len(walk.found) <= _MOST_VALUES_OF_WHOLE_PACKAGES
        if not self._whole:
            walk = Walk(self._roots, self._own, whole=False)
        tunable = any(is_users_function(one.value) or isinstance(one.value, partial) for one in walk.found)
        self.found = walk.with_unnamed_data() if tunable else []
        watched = (
            one for one in self.found if one.read or not isinstance(one.value, (*PLAIN, FunctionType, type))
        )
        self._marks = [(read, value, _mark(value)) for _, value, read in watched]

    def changes(self) -> int:
        """How many calls so far found something changed."""
        # A list comes before its items, so none is read from a list that has shrunk.
        for read, value, mark in self._marks:
            if _mark(read() if read else value) != mark:
                self._changes += 1
                self._look()
                break
        return self._changes
