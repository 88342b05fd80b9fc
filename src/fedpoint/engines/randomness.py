"""Global state that a run sets for itself and then puts back: the generators, and PyTorch's modes."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps

import numpy as np
import torch


def in_plain_modes[**Arguments, Item](function: Callable[Arguments, Item]) -> Callable[Arguments, Item]:
    """Keep a caller's inference mode and autocast from reaching the function."""

    @wraps(function)
    def shielded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Item:
        casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        if not (casting or torch.is_inference_mode_enabled()):
            return function(*arguments, **options)
        with torch.inference_mode(False), ExitStack() as stack:
            for kind in casting:
                stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*arguments, **options)

    return shielded


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextmanager
def seeded(key: int, device: torch.device, python: bool = True) -> Iterator[None]:
    """Within the block the generators follow `key`. `python` adds Python's and NumPy's, at some cost."""
    generators = _generators(device)
    states = [generator.get_state() for generator in generators]
    python_states = (random.getstate(), np.random.get_state()) if python else None
    for generator in generators:
        generator.manual_seed(key % 2**63)
    if python:
        random.seed(key)
        np.random.seed(key % 2**32)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if python_states is not None:
            random.setstate(python_states[0])
            np.random.set_state(python_states[1])


def replayed_draws[Item](items: Sequence[Item], device: torch.device) -> Iterator[Item]:
    """Yield each item with PyTorch's generators back where they were for the first."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    for item in items:
        for generator, state in states:
            generator.set_state(state)
        yield item
