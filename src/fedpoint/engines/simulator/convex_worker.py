"""Built-in convex models, served from their closed forms."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpoint.arrays import on_device
from fedpoint.data.batches import Sampling
from fedpoint.data.clients import ClientData, Pool
from fedpoint.engines.simulator.execution import Plan
from fedpoint.engines.simulator.feeding import Rows
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.engines.simulator.worker import Chunk, ChunkBatch, Worker
from fedpoint.methods.numbers import Number, add_scaled
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.models.block import Block
from fedpoint.models.convex import ConvexModel
from fedpoint.streams import Indices


class Grid:
    """Lanes arranged as `[clients, trials, ...]`, so that the trials of one client share its rows.

    A client's lanes are those from one of `edges` to the next.
    """

    def __init__(self, edges: Sequence[int], device: torch.device) -> None:
        self.edges, self.device = edges, device

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor] | None:
        """The lane of each slot and the slot of each lane, unless they are the same."""
        groups, lanes = len(self.edges) - 1, self.edges[-1]
        if groups in (1, lanes):
            return None
        edges = np.array(self.edges)
        counts = np.diff(edges)
        if (depth := counts.max()) * groups == lanes:
            return None
        place = np.arange(depth)
        lane_of_slot = np.minimum(edges[:-1, None] + place, lanes - 1)  # A spare slot repeats another lane.
        slot_of_lane = np.flatnonzero(place < counts[:, None])
        return on_device(lane_of_slot.ravel(), self.device), on_device(slot_of_lane, self.device)

    def arrange(self, by_lane: Tensor) -> Tensor:
        slots = by_lane if self._slots is None else by_lane.index_select(0, self._slots[0])
        return slots.reshape(len(self.edges) - 1, -1, by_lane.shape[1])

    def restore(self, by_slot: Tensor) -> Tensor:
        slots = by_slot.flatten(0, 1)
        return slots if self._slots is None else slots.index_select(0, self._slots[1])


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
        grid = Grid(range(len(rows.counts) + 1), self.worker.device)
        return ConvexBatch(self, len(rows.counts), name, self.worker.block(rows), grid)

    def batches(self, sampling: Sampling) -> Iterator[Batch]:
        largest = int(self.lanes.sizes[0])
        if not sampling.takes_all(largest):
            yield from super().batches(sampling)
            return
        client = self.lanes.client
        starts = np.empty(len(client) + 1, bool)
        starts[0] = starts[-1] = True
        np.not_equal(client[1:], client[:-1], out=starts[1:-1])
        edges = starts.nonzero()[0]
        block, grid = self.worker.whole_clients(client[edges[:-1]]), Grid(edges.tolist(), self.worker.device)
        for step in range(sampling.steps_for(largest)):
            yield ConvexBatch(self, self.lanes.width, f"{sampling.purpose}/{step}", block, grid)


class ConvexBatch(ChunkBatch):
    """Beside the usual, it offers the Hessian and its diagonal in closed form."""

    def __init__(self, chunk: ConvexChunk, lanes: int, name: str, block: Block, grid: Grid) -> None:
        super().__init__(chunk, lanes, name)
        self.model, self.block, self.grid = chunk.worker.model, block, grid

    def _evaluate(self, y: Tensor) -> tuple[Tensor, Tensor]:
        model, grid = self.model, self.grid
        if (quick := model.in_runs(y, grid.edges, self.block)) is not None:
            loss, gradient = quick
        else:
            loss, gradient = map(grid.restore, model.value_and_gradient(grid.arrange(y), self.block))
        self.chunk.record(loss)
        return loss, gradient

    def gradient(self, y: Tensor) -> Tensor:
        return self._evaluate(y)[1]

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
