"""The side of the simulator that touches data: it serves a method's requests for a chunk of lanes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.arrays import on_device, take_rows
from fedpoint.data.batches import Sampling, plan_batches
from fedpoint.data.clients import ClientData, Pool
from fedpoint.engines.simulator.execution import Plan, even_width
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.streams import Indices, Keys

_MOST_PLANNED_ROWS = 2**22
_PADDING_WORTH_A_CHUNK = 2**14
_WIDEST_TABLE = 256
_BYTES_TAKEN_TOGETHER = 2**18


class Worker(ABC):
    buffer_bytes = 0
    """What the buffers add to each model or update that travels."""
    free_padding = 0
    """So many rows of padding cost less than a step with batches of an unusual size."""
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
        return take_rows(_row_weights_by_count(width, dtype, device), self.counts)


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
        keys = self.keys(sampling.purpose, lanes.width)
        rows, counts = plan_batches(sampling, keys, lanes.sizes, data.offsets[lanes.client])
        active, widths, full = (counts > 0).sum(1), counts.max(1), rows.shape[1]
        widths[active * (full - widths) <= self.worker.free_padding] = full
        padded = (counts.sum(1) < active * widths).tolist()
        for step, leaves in enumerate(_take(data, data.index(rows), active.tolist(), widths.tolist())):
            taken = Rows(leaves, counts[step, : active[step]], padded[step])
            yield self.batch(taken, f"{sampling.purpose}/{step}")

    @abstractmethod
    def batch(self, rows: Rows, name: str) -> Batch:
        """`name` tells this batch's random streams from those of the round's other batches."""

    def record(self, loss: Tensor) -> None:
        """Note a loss met by the first `len(loss)` lanes."""
        self._losses.append(loss)

    def mean_loss(self) -> Tensor:
        losses, width, device = self._losses, self.lanes.width, self.worker.device
        if not losses:
            return torch.zeros(width, dtype=self.worker.dtype, device=device)
        if losses[-1].shape[0] == width:
            return losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
        lengths = np.array([loss.shape[0] for loss in losses])
        lane = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        sums = torch.zeros_like(losses[0]).index_add_(0, on_device(lane, device), torch.cat(losses))
        return sums.div_(on_device(np.bincount(lane), device))


def _take(data: ClientData, index: Tensor, active: list[int], widths: list[int]) -> Iterator[list[Tensor]]:
    """Each step's leaves. Small steps are taken from memory together, since the calls are all their cost."""
    most = 0
    if isinstance(data, Pool) and data.target.device.type == "cpu":
        row_bytes = sum(leaf.nbytes for leaf in data.leaves) // len(data.leaves[0])
        most = _BYTES_TAKEN_TOGETHER // max(1, row_bytes * index.shape[1])
    step = line = 0
    while step < len(active):
        end, lines = step + 1, active[step]
        while end < len(active) and widths[end] == widths[step] and lines + active[end] <= most:
            end, lines = end + 1, lines + active[end]
        own = index[line : line + lines]
        leaves = data.take(own if widths[step] == index.shape[1] else own[:, : widths[step]])
        if end == step + 1:
            yield leaves
        else:  # Ordinary views could not take a model's writes to its input.
            yield from map(
                list, zip(*(leaf.unsafe_split_with_sizes(active[step:end]) for leaf in leaves), strict=True)
            )
        step, line = end, line + lines


class ChunkBatch:
    """What the batches of all workers share."""

    def __init__(self, chunk: Chunk, lanes: int, name: str) -> None:
        self.chunk, self.lanes, self.name = chunk, lanes, name

    def keys(self, purpose: str) -> Keys:
        return self.chunk.keys(f"{purpose}/{self.name}", self.lanes)
