"""The work that every contender is given, and what it hands back."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Job:
    """The arguments of `fp.simulate`. The peers read their settings from the same objects."""

    model: nn.Module
    clients: Any
    method: Any
    test: tuple[Tensor, Tensor]
    """Scores the final model, off the clock. Only `eval_every` makes evaluation part of the timed work."""
    eval_every: int | None = None
    participation: Any = None
    uplink: Any = None
    downlink: Any = None
    noise: Any = None
    trials: int = 1
    checkpoint: bool = False
    device: str = "cpu"
    precision: str | None = None
    compile: bool | None = None


class Outcome(NamedTuple):
    model: nn.Module
    seconds: list[float]
    """One entry per round."""
    remark: str = ""


def now(device: str) -> float:
    """The time once the device has finished its queued work."""
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed_rounds(rounds: int, device: str, seconds: list[float]) -> Iterator[int]:
    """`range(rounds)`, which appends the time of each pass to `seconds`."""
    for round in range(rounds):
        start = now(device)
        yield round
        seconds.append(now(device) - start)


@torch.no_grad()
def score(model: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
    """Loss and accuracy. A model with one output is a binary classifier."""
    model.eval()
    logits = torch.cat([model(part) for part in x.split(1000)]).reshape(len(x), -1)
    model.train()
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    return nn.functional.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()
