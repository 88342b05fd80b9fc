"""A run's settings as JSON values: for its folder, and to tell whether a checkpoint belongs to it."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpoint.engines.checkpoints import fingerprint

_LONGEST_LIST = 32
_DEEPEST = 6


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
        return {"name": type(value).__name__, **plain, **inner(dict(value.named_buffers()))}
    return _describe_function(value)


def describe_architecture(model: nn.Module) -> str:
    """The modules, their plain arguments and their tensors' shapes, but nothing that changes between processes."""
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


def _describe_function(function: Any) -> str:
    """Its name and, for a user's own, a digest of its code and of the plain values that it refers to."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    if code is None or function.__module__.partition(".")[0] in ("torch", "sklearn", "numpy"):
        return str(name)
    referred = [cell.cell_contents for cell in function.__closure__ or ()]
    referred += [*(function.__defaults__ or ()), *map(function.__globals__.get, code.co_names)]
    text = repr([_instructions(code), [value for value in referred if _is_plain(value)]])
    return f"{function.__name__}, {hashlib.sha256(text.encode()).hexdigest()[:8]}"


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
