"""A run's settings as JSON values: for its folder, and to tell whether a checkpoint belongs to it."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpoint.engines.checkpoints import fingerprint
from fedpoint.models.references import PLAIN, Walk, is_library, is_users_function

_LONGEST_LIST = 32
_DEEPEST = 6
_MOST_ENTRIES = 2**26


def describe(value: Any, depth: int = 0) -> Any:
    inner = partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth > _DEEPEST:
        return type(value).__name__
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        tensor = torch.as_tensor(value).detach()
        return (
            tensor.tolist()
            if tensor.numel() <= _LONGEST_LIST
            else f"{list(tensor.shape)} values, {fingerprint([tensor])}"
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"name": type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {str(key): inner(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [inner(entry) for entry in value]
    if isinstance(value, partial):
        return {"function": inner(value.func), "arguments": inner(value.args), **inner(value.keywords)}
    if isinstance(value, nn.Module):
        plain = {key: entry for key, entry in vars(value).items() if _is_plain(entry) and key != "training"}
        code = {"code": digest} if (digest := digest_of_code(value)) else {}
        return {"name": type(value).__name__, **plain, **inner(dict(value.named_buffers())), **code}
    name, digest = _name(value), digest_of_code(value)
    return name if digest is None else f"{getattr(value, '__name__', name)}, {digest}"


def describe_architecture(model: nn.Module) -> str:
    """The modules, their plain arguments and their tensors' shapes, but nothing that varies by process."""
    parts = (
        f"{name} {type(part).__name__}({part.extra_repr()})".strip() for name, part in model.named_modules()
    )
    tensors = (
        f"{name} {list(p.shape)} {p.dtype}{' frozen' * (not p.requires_grad)}"
        for name, p in model.named_parameters()
    )
    return re.sub(r" at 0x[0-9a-fA-F]+", "", "; ".join([*parts, *tensors]))


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def _name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def digest_of_code(value: Any, own: nn.Module | None = None, whole: bool = True) -> str | None:
    """A digest of the user's code that this runs and of what that code reads. None if it runs none.

    What the code writes to, such as a log, does not count, nor do the weights of `own`.
    """
    found = Walk([value, *_methods(value)], own, watching=False, whole=whole).found
    if not any(is_users_function(one.value) for one in found):
        return None
    # Modes are switched back and forth between runs.
    text = repr([(_token(one.name), _token(one.value)) for one in found if one.name != "training"])
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _methods(value: Any) -> list[FunctionType]:
    """Those of a part that a user wrote, such as a compressor, which is not simply called."""
    kinds = (
        [] if callable(value) else [kind for kind in type(value).__mro__ if not is_library(kind.__module__)]
    )
    members = (member for kind in kinds for name, member in vars(kind).items() if not name.startswith("__"))
    return [member for member in members if isinstance(member, FunctionType)]


def _token(value: Any) -> Any:
    """The same for equal values in any process."""
    if isinstance(value, (*PLAIN, Enum)):
        return value
    if is_users_function(value):
        return _instructions(value.__code__)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        return fingerprint([value.detach()])
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # It may be a map of a huge file.
        entries = value if value.size <= _MOST_ENTRIES else value.flat[:: value.size // 4096]
        return value.shape, hashlib.sha256(entries.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(repr(one) for one in value if isinstance(one, PLAIN))
    return (
        value.__name__
        if isinstance(value, type | FunctionType | BuiltinFunctionType)
        else type(value).__name__
    )


def _instructions(code: CodeType) -> Any:
    constants = [
        _instructions(one)
        if isinstance(one, CodeType)
        else sorted(map(repr, one))
        if isinstance(one, frozenset)
        else one
        for one in code.co_consts
    ]
    return code.co_code, code.co_names, constants
