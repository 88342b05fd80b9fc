"""The side of the simulator that touches data: it serves a method's requests for a chunk of lanes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.arrays import on_device
from fedpoint.data.batches import Sampling, plan_batches
from fedpoint.data.clients import ClientData
from fedpoint.engines.simulator.execution import Plan, even_width
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.streams import Indices, Keys

_MOST_PLANNED_ROWS = 2**22
_PADDING_WORTH_A_CHUNK = 2**14
_WIDEST_TABLE = 256


class Worker(ABC):
    buffer_bytes = 0
    """What the buffers add to each model or update that travels."""
    first_client = 0
    """The number of the data's first client in random streams: a site that holds only itself sets its own."""

    def __init__(self, data: ClientData, method: Method, plan: Plan, seed: int, dtype: torch.dtype) -> None:
        self.data, self.method, self.plan, self.seed = data, method, plan, seed
        self.device, self.dtype = data.target.device, dtype
        self._known_limits: dict[int, tuple[int, int]] = {}

    def use(self, data: ClientData) -> None:
        self.data = data

    @property
    @abstractmethod
    def compilation(self) -> str:
        """How steps have run so far, for the result."""

    @abstractmethod
    def clients(self, lanes: Lanes, round: int, message: State) -> "Chunk":
        """A chunk of lanes, which start from the buffers in `message`."""

    def _limits(self, size: int) -> tuple[int, int]:
        """The largest batch and the most lanes of a chunk whose first client has this many rows."""
        if size not in self._known_limits:
            batch = self.method.largest_batch(size)
            planned = batch * self.method.typical_steps(size)
            self._known_limits[size] = (
                batch,
                min(self.plan.lanes(batch), max(1, _MOST_PLANNED_ROWS // planned)),
            )
        return self._known_limits[size]

    def chunks(self, lanes: Lanes) -> Iterator[Lanes]:
        first = 0
        while first < lanes.width:
            batch, most = self._limits(int(lanes.sizes[first]))
            width = even_width(lanes.width - first, most)
            if 2 * lanes.sizes[first + width - 1] <= batch:
                alike = int(np.count_nonzero(2 * lanes.sizes[first : first + width] > batch))
                width = alike if (width - alike) * batch > _PADDING_WORTH_A_CHUNK else width
            yield lanes if width == lanes.width else lanes.select(slice(first, first + width))
            first += width


@dataclass(slots=True)
class Rows:
    """One local step's rows for the first `len(counts)` lanes of a chunk."""

    leaves: list[Tensor]
    counts: Indices
    """Each lane's real rows; the rest are padding."""
    padded: bool

    def weights(self, dtype: torch.dtype) -> Tensor:
        """Row weights that give each lane the mean over its real rows."""
        width, device = self.leaves[0].shape[1], self.leaves[0].device
        if width > _WIDEST_TABLE:
            return _row_weights(self.counts, width, dtype, device)
        return _row_weights_by_count(width, dtype, device).index_select(0, on_device(self.counts, device))


def _row_weights(counts: Indices, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return on_device((np.arange(width) < counts[:, None]) / counts[:, None].clip(min=1), device).to(dtype)


@lru_cache(maxsize=32)
def _row_weights_by_count(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _row_weights(np.arange(width + 1), width, dtype, device)


class Chunk(ABC):
    """The `Clients` that a method sees, with what the engine wants back: buffers and the losses met."""

    def __init__(self, worker: Worker, lanes: Lanes, round: int) -> None:
        self.worker, self.lanes, self.round = worker, lanes, round
        self._losses: list[Tensor] = []

    def workspace(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def buffers(self) -> State:
        return {}

    def steps(self, sampling: Sampling) -> Tensor:
        return on_device(sampling.steps_for(self.lanes.sizes), self.worker.device).to(self.worker.dtype)

    def keys(self, purpose: str, lanes: int) -> Keys:
        client = self.lanes.client[:lanes] + self.worker.first_client
        return streams.keys(self.worker.seed, purpose, self.lanes.stream[:lanes], self.round, client)

    def batches(self, sampling: Sampling) -> Iterator[Batch]:
        lanes, data = self.lanes, self.worker.data
        rows, counts = plan_batches(sampling, self.keys(sampling.purpose, lanes.width), lanes.sizes)
        rows += data.offsets[lanes.client, None]
        active = np.count_nonzero(counts, axis=1).tolist()
        widths = counts.max(1).tolist()
        padded = (counts.sum(1) < np.multiply(active, widths)).tolist()
        for step, index in enumerate(data.index(rows).unbind()):
            if index.shape != (active[step], widths[step]):
                index = index[: active[step], : widths[step]]
            taken = Rows(data.take(index), counts[step, : active[step]], padded[step])
            yield self.batch(taken, f"{sampling.purpose}/{step}")

    @abstractmethod
    def batch(self, rows: Rows, name: str) -> Batch:
        """`name` tells this batch's random streams from those of the round's other batches."""

    def record(self, loss: Tensor) -> None:
        """Note a loss met by the first `len(loss)` lanes."""
        self._losses.append(loss)

    def mean_loss(self) -> Tensor:
        losses, width = self._losses, self.lanes.width
        if not losses:
            return torch.zeros(width, dtype=self.worker.dtype, device=self.worker.device)
        if losses[-1].shape[0] == width:
            return losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
        met = (np.arange(width)[:, None] < [loss.shape[0] for loss in losses]).sum(1)
        return torch.nn.utils.rnn.pad_sequence(losses).sum(1).div_(on_device(met, self.worker.device))


class ChunkBatch:
    """What the batches of all workers share."""

    def __init__(self, chunk: Chunk, lanes: int, name: str) -> None:
        self.chunk, self.lanes, self.name = chunk, lanes, name

    def keys(self, purpose: str) -> Keys:
        return self.chunk.keys(f"{purpose}/{self.name}", self.lanes)
