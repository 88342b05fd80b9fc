"""Users' objects as bytes for a worker that this process started. Nothing else may read them back."""

import io
import sys
from contextlib import ExitStack
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from fedpoint.errors import InputError


@cache
def _findable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def pack(work: Any) -> io.BytesIO:
    """Code that a new interpreter could not import, from a notebook or a file loaded by path, goes too."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | FunctionType) and value.__module__ != "__main__":
                module = sys.modules.get(value.__module__)
                if (
                    module is not None
                    and str(getattr(module, "__file__", "")).endswith(".py")
                    and not _findable(module.__name__.partition(".")[0])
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
