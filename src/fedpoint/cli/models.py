"""From --model to a model."""

import functools
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fedpoint as fp
from fedpoint.errors import InputError

LINEAR = ("linear", "logistic", "softmax", "ridge")
NETWORKS = ("mlp", "cnn", "resnet18")


def linear_model(name: str, features: int, classes: int | None, l2: float) -> nn.Module:
    """`classes` is None for a regression."""
    suitable = ["ridge"] if classes is None else ["logistic", "softmax"] if classes == 2 else ["softmax"]
    name = suitable[0] if name == "linear" else name
    if name not in suitable:
        target = "is a quantity" if classes is None else f"has {classes} classes"
        raise InputError(f"--model {name} does not suit a target that {target}. Use --model {suitable[0]}.")
    if name == "softmax":
        return fp.Softmax(features, classes or 0, l2=l2)
    return (fp.Logistic if name == "logistic" else fp.Ridge)(features, l2=l2)


def network(name: str, shape: tuple[int, ...], outputs: int) -> Callable[[], nn.Module]:
    """A function that makes the network, so that its starting weights follow the seed."""
    if name == "mlp":
        return functools.partial(fp.MLP, math.prod(shape), outputs)
    if name in NETWORKS and len(shape) != 3:
        raise InputError(f"--model {name} needs images, and these rows have shape {shape}. Use --model mlp.")
    if name == "cnn":
        return functools.partial(fp.CNN, shape, outputs)
    if name == "resnet18":
        return functools.partial(fp.ResNet18, outputs, shape[0])
    return _users_network(name, shape, outputs)


def check_name(name: str) -> None:
    if name not in (*LINEAR, *NETWORKS) and ".py:" not in name:
        raise InputError(
            f"--model must be one of {', '.join((*LINEAR, *NETWORKS))}, or FILE.py:FACTORY, not {name!r}."
        )


def _users_network(name: str, shape: tuple[int, ...], outputs: int) -> Callable[[], nn.Module]:
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    specification = importlib.util.spec_from_file_location("fedpoint_users_model", path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise InputError(f"--model {name}: there is no Python file {file}.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Its neighbours are importable, as for a script.
    with _blaming(name, path):
        specification.loader.exec_module(module)
    factory = getattr(module, attribute, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise InputError(f"--model {name}: {file} has no function or class named {attribute!r}.")
    offered = {"shape": shape, "features": math.prod(shape), "classes": outputs}
    taken = {key: value for key, value in offered.items() if key in inspect.signature(factory).parameters}
    make = functools.partial(factory, **taken)
    with _blaming(name, path), torch.random.fork_rng(devices=[]):
        _try_out(name, make(), shape, outputs)
    return make


def _try_out(name: str, model: Any, shape: tuple[int, ...], outputs: int) -> None:
    if not isinstance(model, nn.Module) or (weight := next(model.parameters(), None)) is None:
        raise InputError(f"--model {name} must return a torch.nn.Module that has parameters.")
    output = model.eval()(weight.new_zeros(2, *shape))
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if found != (2, outputs) and (found, outputs) != ((2,), 1):
        raise InputError(
            f"--model {name} must map inputs {(2, *shape)} to outputs {(2, outputs)}, not {found}."
        )


@contextmanager
def _blaming(name: str, path: Path) -> Iterator[None]:
    """An exception in the user's file as one line that says where."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"--model {name}{where}: {type(error).__name__}: {error}") from error
