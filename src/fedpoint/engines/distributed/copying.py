"""Users' objects as bytes for a worker that this process started. Nothing else may read them back."""

import io
import sys
from annotationlib import ForwardRef
from contextlib import ExitStack, suppress
from functools import cache
from types import FunctionType, LazyImportType, ModuleType
from typing import Any, TypeAliasType

import cloudpickle
import torch

from fedpoint.errors import InputError


@cache
def _findable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _importable(module_name: str | None) -> bool:
    return module_name not in (None, "__main__") and _findable(str(module_name).partition(".")[0])


def _has_usable_annotations(function: FunctionType) -> bool:
    """cloudpickle evaluates them, though they may name what only a type checker sees."""
    try:
        return function.__annotations__ is not None
    except Exception:
        return False


def _imported(name: LazyImportType) -> Any:
    """None if its package is missing, since only a branch that never runs may need it."""
    with suppress(ImportError):
        return name.resolve()


def _itself(value: Any) -> Any:
    return value


def pack(work: Any) -> io.BytesIO:
    """Code that a new interpreter could not import, from a notebook or a file loaded by path, goes too."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, LazyImportType):
                return _itself, (_imported(value),)
            if isinstance(value, ForwardRef):  # It may hold all of a script's globals.
                return ForwardRef, (value.__forward_arg__,)
            if isinstance(value, TypeAliasType) and not _importable(value.__module__):
                return str, (value.__name__,)
            if isinstance(value, FunctionType) and not _has_usable_annotations(value):
                stack.callback(setattr, value, "__annotate__", value.__annotate__)
                value.__annotations__ = {}
            if isinstance(value, type | FunctionType) and value.__module__ != "__main__":
                module = sys.modules.get(value.__module__)
                if (
                    module is not None
                    and str(getattr(module, "__file__", "")).endswith(".py")
                    and not _importable(module.__name__)
                    and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
                ):
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return super().reducer_override(value)

    pickler: Any = ModuleType("pickler")
    pickler.Pickler, pickler.dump, payload = Pickler, cloudpickle.dump, io.BytesIO()
    try:
        with ExitStack() as stack:
            # Unlike plain pickling, this stores the memory that many clients' views share only once.
            torch.save(work, payload, pickle_module=pickler, pickle_protocol=5)
    except Exception as error:
        raise InputError(
            f"The model, data, loss and method must be copied to the workers, and that failed: {error}. "
            "Open files and locks where they are used, or leave workers out."
        ) from error
    return payload


def unpack(payload: io.BytesIO) -> Any:
    with payload:
        return torch.load(payload, weights_only=False)
