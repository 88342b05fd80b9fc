"""The side of the simulator that touches data: it serves a method's requests for a chunk of lanes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.arrays import keep_freed_memory, on_device
from fedpoint.data.batches import Sampling, Timetable
from fedpoint.data.clients import ClientData, Target
from fedpoint.engines.simulator.execution import Plan, even_width
from fedpoint.engines.simulator.feeding import Feeds, Queue, Rows
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.models.footprint import Footprint
from fedpoint.streams import Indices, Keys

_MOST_PLANNED_ROWS = 2**22
_PADDING_WORTH_A_CHUNK = 2**14
_LONGEST_QUEUE = 64


class Place(NamedTuple):
    """One lane of a queue."""

    queue: Queue
    number: int
    lanes: Lanes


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
        self._known_limits: dict[int, tuple[int, int, int]] = {}
        self._queued: Place | None = None
        self._feeds = Feeds(Target(dtype, self.device))
        keep_freed_memory()

    def use(self, data: ClientData) -> None:
        self.data = data

    def follow_tables(self) -> Footprint | None:
        """Start to note which rows of large tables the plain steps touch, where that pays."""
        return None

    def follow_buffers(self) -> None:  # noqa: B027
        """Take up a change in which buffers the objective carries."""

    @property
    @abstractmethod
    def compilation(self) -> str:
        """How steps have run so far, for the result."""

    @abstractmethod
    def clients(self, lanes: Lanes, round: int, message: State) -> Chunk:
        """A chunk of lanes, which start from the buffers in `message`."""

    def _limits(self, size: int) -> tuple[int, int, int]:
        """For clients of up to this many rows: the largest batch, and the most lanes to run and to plan."""
        if size not in self._known_limits:
            batch = self.method.largest_batch(size)
            plannable = max(1, _MOST_PLANNED_ROWS // (batch * self.method.typical_steps(size)))
            self._known_limits[size] = batch, min(self.plan.lanes(batch), plannable), plannable
        return self._known_limits[size]

    def chunks(self, lanes: Lanes) -> Iterator[Lanes]:
        first = 0
        while first < lanes.width:
            batch, most, plannable = self._limits(int(lanes.sizes[first]))
            if most == 1 and not self.plan.stacked:
                queue = Queue(lanes.select(slice(first, first + min(plannable, _LONGEST_QUEUE))))
                for place in range(width := queue.lanes.width):
                    self._queued = Place(queue, place, queue.lanes.select(slice(place, place + 1)))
                    yield self._queued.lanes
            else:
                width = even_width(lanes.width - first, most)
                if 2 * lanes.sizes[first + width - 1] <= batch:
                    alike = int(np.count_nonzero(2 * lanes.sizes[first : first + width] > batch))
                    width = alike if (width - alike) * batch > _PADDING_WORTH_A_CHUNK else width
                yield lanes if width == lanes.width else lanes.select(slice(first, first + width))
            first += width

    def keys(self, purpose: str, lanes: Lanes, round: int, count: int | None = None) -> Keys:
        """The random streams of the lanes, or of the first few."""
        return streams.keys(
            self.seed, purpose, lanes.stream[:count], round, lanes.client[:count] + self.first_client
        )

    def feed(self, sampling: Sampling, lanes: Lanes, round: int) -> Iterator[Rows]:
        def draw(timetable: Timetable, lanes: Lanes) -> Indices:
            return timetable.draw(self.keys(sampling.purpose, lanes, round), self.data.offsets[lanes.client])

        data, queued = self.data, self._queued
        feed = self._feeds.get(data, sampling, lanes.sizes, self.free_padding)
        if queued is not None and queued.lanes is lanes:
            return feed.rows(data, queued.queue.index(data, queued.number, sampling, draw))
        return feed.rows(data, data.index(draw(feed.timetable, lanes)))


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

    def batches(self, sampling: Sampling) -> Iterator[Batch]:
        for step, rows in enumerate(self.worker.feed(sampling, self.lanes, self.round)):
            yield self.batch(rows, f"{sampling.purpose}/{step}")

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


class ChunkBatch:
    """What the batches of all workers share."""

    def __init__(self, chunk: Chunk, lanes: int, name: str) -> None:
        self.chunk, self.lanes, self.name = chunk, lanes, name

    def keys(self, purpose: str) -> Keys:
        chunk = self.chunk
        return chunk.worker.keys(f"{purpose}/{self.name}", chunk.lanes, chunk.round, self.lanes)
