"""Built-in convex models, served from their closed forms."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint.arrays import on_device
from fedpoint.data.batches import Sampling
from fedpoint.data.clients import ClientData, Pool
from fedpoint.engines.simulator.execution import Plan
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.engines.simulator.worker import Chunk, ChunkBatch, Rows, Worker
from fedpoint.methods.numbers import Number, add_scaled
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel
from fedpoint.streams import Indices


class Grid(NamedTuple):
    """Lanes arranged as `[clients, trials, ...]`, so that the trials of one client share its rows."""

    groups: int
    lane_of_slot: Tensor | None = None
    slot_of_lane: Tensor | None = None

    def arrange(self, by_lane: Tensor) -> Tensor:
        slots = by_lane if self.lane_of_slot is None else by_lane.index_select(0, self.lane_of_slot)
        return slots.reshape(self.groups, -1, by_lane.shape[1])

    def restore(self, by_slot: Tensor) -> Tensor:
        slots = by_slot.flatten(0, 1)
        return slots if self.slot_of_lane is None else slots.index_select(0, self.slot_of_lane)


class ConvexWorker(Worker):
    data: Pool

    def __init__(self, model: ConvexModel, data: ClientData, method: Method, plan: Plan, seed: int) -> None:
        super().__init__(data, method, plan, seed, model.weight.dtype)
        self.model = model
        self.use(data)

    def use(self, data: ClientData) -> None:
        assert isinstance(data, Pool)
        x, target = data.leaves
        leaves = [x.to(self.dtype), self.model.encode(target)]
        self.data = Pool(leaves, data.sizes, data.structure, data.target, data.label)
        self._blocks: dict[bytes, Block] = {}
        self._block_rows = 0

    @property
    def compilation(self) -> str:
        return "closed-form gradients"

    def clients(self, lanes: Lanes, round: int, message: State) -> Chunk:
        return ConvexChunk(self, lanes, round)

    def block(self, rows: Rows) -> Block:
        x, encoded = rows.leaves
        return self.model.block(x, encoded, rows.weights(self.dtype) if rows.padded else None)

    def whole_clients(self, clients: Indices) -> Block:
        """All rows of these clients. They tend to return, so blocks are kept up to twice the data's size."""
        key = clients.tobytes()
        if key not in self._blocks:
            sizes, offsets = self.data.sizes[clients], self.data.offsets[clients]
            width, padded = int(sizes[0]), bool(sizes[-1] < sizes[0])
            if not padded and (np.diff(offsets) == width).all():
                span = slice(offsets[0], offsets[-1] + width)
                leaves = [leaf[span].unflatten(0, (-1, width)).to(self.device) for leaf in self.data.leaves]
            else:
                leaves = self.data.take(self.data.index(offsets[:, None] + np.arange(width) % sizes[:, None]))
            if self._block_rows > 2 * self.data.offsets[-1] + 2**16:
                self._blocks, self._block_rows = {}, 0
            self._blocks[key] = self.block(Rows(leaves, sizes, padded))
            self._block_rows += len(clients) * width + 2**8
        return self._blocks[key]


class ConvexChunk(Chunk):
    worker: ConvexWorker

    def batch(self, rows: Rows, name: str) -> Batch:
        return ConvexBatch(self, len(rows.counts), name, self.worker.block(rows), Grid(len(rows.counts)))

    def batches(self, sampling: Sampling) -> Iterator[Batch]:
        largest = int(self.lanes.sizes[0])
        if not sampling.takes_all(largest):
            yield from super().batches(sampling)
            return
        clients, grid = _grid(self.lanes.client, self.worker.device)
        block = self.worker.whole_clients(clients)
        for step in range(sampling.steps_for(largest)):
            yield ConvexBatch(self, self.lanes.width, f"{sampling.purpose}/{step}", block, grid)


def _grid(client: Indices, device: torch.device) -> tuple[Indices, Grid]:
    """The distinct clients of the lanes, and the grid that has a line for each."""
    starts = np.ones(len(client) + 1, bool)
    np.not_equal(client[1:], client[:-1], out=starts[1:-1])
    edges = starts.nonzero()[0]
    first, counts = edges[:-1], edges[1:] - edges[:-1]
    depth = counts.max()
    if depth * len(first) == len(client):
        return client[first], Grid(len(first))
    place = np.arange(depth)
    lane_of_slot = first[:, None] + place  # A spare slot repeats some other lane.
    np.minimum(lane_of_slot, len(client) - 1, out=lane_of_slot)
    slot_of_lane = (place < counts[:, None]).ravel().nonzero()[0]
    return client[first], Grid(
        len(first), on_device(lane_of_slot.ravel(), device), on_device(slot_of_lane, device)
    )


class ConvexBatch(ChunkBatch):
    """Beside the usual, it offers the Hessian and its diagonal in closed form."""

    def __init__(self, chunk: ConvexChunk, lanes: int, name: str, block: Block, grid: Grid) -> None:
        super().__init__(chunk, lanes, name)
        self.model, self.block, self.grid = chunk.worker.model, block, grid

    def _evaluate(self, y: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.model.value_and_gradient(self.grid.arrange(y), self.block)
        loss = self.grid.restore(value)
        self.chunk.record(loss)
        return loss, gradient

    def gradient(self, y: Tensor) -> Tensor:
        return self.grid.restore(self._evaluate(y)[1])

    def descend(self, y: Tensor, rate: Number) -> None:
        add_scaled(y, self.gradient(y), -rate)

    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        return [self._evaluate(point)[0] for point in points]

    def _closed_form(self, function: Any, *vectors: Tensor) -> Tensor:
        return self.grid.restore(function(*map(self.grid.arrange, vectors), self.block))

    def hessian_product(self, y: Tensor, direction: Tensor) -> Tensor:
        return self._closed_form(self.model.hessian_product, y, direction)

    def hessian_diagonal(self, y: Tensor) -> Tensor:
        return self._closed_form(self.model.hessian_diagonal, y)

    def hessian(self, y: Tensor) -> Tensor:
        return self._closed_form(self.model.hessian, y)
