"""The processes that work together, and the few collectives that they need."""

import atexit
import json
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from fedpoint.methods.protocol import State

CPU = torch.device("cpu")
_LENGTH_BYTES = 8
_SPARE_ROOM = 256
_REMEMBERED_LENGTHS = 4


class LostRank(RuntimeError):
    """Another process ended, or did not answer in time."""


class Launch(NamedTuple):
    """This process's place in a torchrun job."""

    rank: int
    size: int
    local_rank: int


def torchrun_launch() -> Launch | None:
    """None unless torchrun started this process along with others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    launch = Launch(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    return launch if launch.size > 1 else None


def torchrun_store(name: str) -> dist.Store:
    """The job's store. It outlives a restart, so each attempt gets keys of its own."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"fedpoint/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}", store)


class Team:
    """A process group, or with None this process alone. `device` is where the group wants its tensors."""

    def __init__(self, group: Any, device: torch.device = CPU) -> None:
        self._group, self.device, self._closed = group, device, False
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._lengths = deque([0], _REMEMBERED_LENGTHS)
        if group is not None:
            _teams.add(self)
            atexit.unregister(close_teams)
            atexit.register(close_teams)

    def close(self) -> None:
        """Let go of the group. If nothing else holds it, ranks that wait for this one get an error."""
        self._group, self._closed = None, True

    def _run(self, start: Callable[[Any], Any]) -> None:
        if self._closed:
            raise LostRank("The ranks are no longer connected. Start again from the last checkpoint.")
        if self._group is None:
            return
        try:
            start(self._group).wait()
        except RuntimeError as error:
            self.close()
            raise LostRank(
                f"Rank {self.rank} lost another rank, which ended or did not answer in time: {error}"
            ) from None

    def reduce(self, tensor: Tensor, maximum: bool = False) -> Tensor:
        """The sum or maximum over ranks, with the same bits on each. It may overwrite the tensor."""
        options, own = dist.AllreduceOptions(), tensor.to(self.device).contiguous()
        options.reduceOp = dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM
        self._run(lambda group: group.allreduce([own], options))
        return own.to(tensor.device)

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """The root's tensor, whatever its dtype. It may overwrite this rank's."""
        options, own = dist.BroadcastOptions(), tensor.to(self.device).contiguous()
        options.rootRank = root
        if own.numel():
            self._run(lambda group: group.broadcast([own.view(-1).view(torch.uint8)], options))
        return own.to(tensor.device)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor of one shape, `[size, ...]`."""
        own = tensor.to(self.device).contiguous()
        everyone = own.expand(self.size, *own.shape).clone(memory_format=torch.contiguous_format)
        self._run(lambda group: group.allgather([list(everyone.unbind())], [own]))
        return everyone.to(tensor.device)

    def gather_bytes(self, payload: Tensor) -> list[Tensor]:
        """Every rank's row of bytes. Their lengths may differ."""
        lengths = self.stack(torch.tensor([len(payload)]))[:, 0].tolist()
        return self._gather_rows(payload, lengths)

    def _gather_rows(self, payload: Tensor, lengths: list[int]) -> list[Tensor]:
        padded = torch.nn.functional.pad(payload, (0, max(*lengths, 1) - len(payload)))
        return [row[:length] for row, length in zip(self.stack(padded), lengths, strict=True)]

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message. It takes one collective, or two if it is far longer than the last few."""
        room = max(self._lengths) + _SPARE_ROOM
        first = len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room)
        rows = self.stack(_as_tensor(first)).numpy()
        lengths = [int.from_bytes(row[:_LENGTH_BYTES].tobytes()) for row in rows]
        self._lengths.append(max(lengths))
        messages = [row[_LENGTH_BYTES:][:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
        if max(lengths) <= room:
            return messages
        rests = self._gather_rows(_as_tensor(message)[room:], [max(0, length - room) for length in lengths])
        return [start + rest.numpy().tobytes() for start, rest in zip(messages, rests, strict=True)]

    def gather_json(self, value: Any) -> list[Any]:
        return [json.loads(text) for text in self.gather(json.dumps(value).encode())]

    def broadcast_state(self, state: State) -> State:
        """Rank 0's tensors, on the CPU. The other ranks need not know their names or shapes."""
        own = {name: entry.cpu().contiguous().clone() for name, entry in state.items() if self.rank == 0}
        payload = _as_tensor(safetensors.torch.save(own))
        length = int(self.broadcast(torch.tensor([len(payload)])))
        payload = self.broadcast(payload if self.rank == 0 else payload.new_empty(length))
        return safetensors.torch.load(payload.numpy().tobytes())


_teams: WeakSet[Team] = WeakSet()


def close_teams() -> None:
    """A gloo group that outlives the interpreter can abort the process as its threads free their tensors."""
    for team in list(_teams):
        team.close()
    time.sleep(0.05)  # Lets those threads finish, for a group that the user never destroys.


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def gloo_team(store: dist.Store, rank: int, size: int, timeout: Any, loopback: bool = False) -> Team:
    """A team with connections of its own, which leaves the default process group to the user."""
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:
        return Team(gloo(store, rank, size, timeout))
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return Team(gloo(store, rank, size, options))
