"""The global generators, which dropout and users' transforms draw from: seeded for a run, then put back."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

Item = TypeVar("Item")


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@contextmanager
def seeded(key: int, device: torch.device, python: bool = True) -> Iterator[None]:
    """Within the block the generators follow `key`. `python` includes Python's and NumPy's, which costs more."""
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


def replayed_draws(items: Sequence[Item], device: torch.device) -> Iterator[Item]:
    """Yield each item with PyTorch's generators back where they were for the first."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    for item in items:
        for generator, state in states:
            generator.set_state(state)
        yield item
