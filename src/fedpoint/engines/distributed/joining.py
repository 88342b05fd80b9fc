"""How the ranks of a `LocalOptimizer` find each other, check that they match, and start alike."""

import atexit
from datetime import timedelta
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fedpoint.engines.distributed.flat import persistent_buffers
from fedpoint.engines.distributed.team import CPU, Team, torchrun_launch, torchrun_store
from fedpoint.errors import InputError, check_number

_DEFAULT_TIMEOUT = timedelta(minutes=10)


def find_team(device: torch.device, group: Any, timeout: float | None) -> Team:
    """The given group, or else the default one, which is started here if torchrun is waiting for that."""
    limit = None
    if timeout is not None:
        check_number("timeout", timeout, above=0)
        if group is not None:
            raise InputError("A group brings its own timeout. Give it to torch.distributed.new_group.")
        limit = timedelta(seconds=timeout)
    if not dist.is_initialized():
        if (launch := torchrun_launch()) is None:
            return Team(None, device)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=torchrun_store("default group"),
            rank=launch.rank,
            world_size=launch.size,
            timeout=_DEFAULT_TIMEOUT,
        )
        if device.type != "cuda":  # Ending NCCL waits for the other ranks, which a failing one must not do.
            atexit.register(_leave)
    if group is None:
        group = dist.group.WORLD if limit is None else dist.new_group(timeout=limit)
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group must be a process group that this rank belongs to, not {group!r}.")
    backends = dist.get_backend_config(group)
    if "cuda:nccl" in backends and device.type == "cuda":
        return Team(group, device)
    return Team(group, CPU if "cpu:" in backends else torch.device("cuda", torch.cuda.current_device()))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | persistent_buffers(model)


def describe_tensors(model: nn.Module, trained: list[Tensor]) -> list[str]:
    training = {id(tensor) for tensor in trained if tensor.requires_grad}
    return [
        f"{name} {list(tensor.shape)} {tensor.dtype}{' not trained' * (id(tensor) not in training)}"
        for name, tensor in model_tensors(model).items()
    ]


def start_alike(team: Team, model: nn.Module, identity: dict[str, Any], weight: float) -> list[float]:
    """Refuse ranks whose `identity` differs, copy rank 0's weights to all, and give every rank's weight."""
    identities, weights = zip(*team.gather_json([identity, weight]), strict=True)
    for rank, other in enumerate(identities):
        for name, first in identities[0].items():
            if first != (own := other[name]):
                if isinstance(first, list):
                    first, own = next((a, b) for a, b in zip_longest(first, own) if a != b)
                raise InputError(
                    f"Ranks 0 and {rank} differ in their {name}: {first} against {own}. "
                    f"Give every rank the same {name}."
                )
    if not any(weights):
        raise InputError("Every rank has weight 0. Give at least one a weight above 0.")
    for tensor in model_tensors(model).values():
        tensor.copy_(team.broadcast(tensor.detach()))
    return list(weights)
