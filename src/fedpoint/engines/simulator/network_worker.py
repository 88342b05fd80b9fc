"""Any module, served by automatic differentiation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpoint.data.clients import ClientData, Pool
from fedpoint.engines.randomness import replayed_draws
from fedpoint.engines.simulator.execution import Plan
from fedpoint.engines.simulator.feeding import Rows
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.engines.simulator.stepping import Span, Stepper
from fedpoint.engines.simulator.worker import Chunk, ChunkBatch, Worker
from fedpoint.methods.numbers import Number
from fedpoint.methods.protocol import Batch, Method, State
from fedpoint.models import derivatives
from fedpoint.models.cpu_products import quicken_dense_layers
from fedpoint.models.footprint import Footprint
from fedpoint.models.objective import Objective
from fedpoint.models.survey import Survey

_BYTES_WORTH_A_TRACED_STEP = 2**20


class NetworkWorker(Worker):
    def __init__(
        self, objective: Objective, survey: Survey, data: ClientData, method: Method, plan: Plan, seed: int
    ) -> None:
        super().__init__(data, method, plan, seed, objective.layout.dtype)
        self.objective, self.survey = objective, survey
        if self.device.type == "cpu":
            quicken_dense_layers(objective.module.modules())
            if survey.paddable and plan.stacked and isinstance(data, Pool):
                self.free_padding = _BYTES_WORTH_A_TRACED_STEP // plan.row_bytes
        self.stepper = Stepper(objective, survey, plan)
        self.follow_buffers()

    def follow_buffers(self) -> None:
        moving = set(self.objective.carried_names).intersection(self.survey.moving)
        self.buffer_bytes = sum(self.objective.tensors[name].nbytes for name in moving)
        self.stepper.start_afresh()

    @property
    def compilation(self) -> str:
        return self.stepper.describe()

    def follow_tables(self) -> Footprint | None:
        if self.plan.follows_tables and not self.survey.writes_tables:
            self.stepper.footprint = Footprint(self.objective.layout, self.survey.tables)
        return self.stepper.footprint

    def clients(self, lanes: Lanes, round: int, message: State) -> Chunk:
        self.stepper.begin(lanes.width, round)
        start = [
            view for kind, layout in self.objective.carried.items() for view in layout.views(message[kind])
        ]
        if start:
            torch._foreach_copy_(self.stepper.space.buffers(0, lanes.width), start)
        return NetworkChunk(self, lanes, round)


class NetworkChunk(Chunk):
    worker: NetworkWorker

    def workspace(self, x: Tensor) -> Tensor:
        stepper = self.worker.stepper
        y = stepper.space.models[: x.shape[0]]
        return y.copy_(x) if stepper.footprint is None else stepper.footprint.start(y, x)

    def buffers(self) -> State:
        width = self.lanes.width
        buffers = iter(self.worker.stepper.space.buffers(0, width))
        layouts = self.worker.objective.carried.items()
        return {
            kind: layout.flatten([next(buffers) for _ in layout.names], width) for kind, layout in layouts
        }

    def batch(self, rows: Rows, name: str) -> Batch:
        return NetworkBatch(self, rows, name)


class NetworkBatch(ChunkBatch):
    def __init__(self, chunk: NetworkChunk, rows: Rows, name: str) -> None:
        super().__init__(chunk, len(rows.counts), name)
        self.worker, self.stepper = chunk.worker, chunk.worker.stepper
        self.spans = list(self._spans(rows))

    def _spans(self, rows: Rows) -> Iterator[Span]:
        """Runs of lanes that one call can serve."""
        if not rows.padded:
            yield Span(0, self.lanes, rows.leaves)
        elif self.worker.survey.paddable and self.worker.plan.stacked:
            yield Span(0, self.lanes, rows.leaves, rows.weights(self.worker.dtype))
        else:
            for first, last in pairwise(
                [0, *(np.flatnonzero(np.diff(rows.counts)) + 1).tolist(), self.lanes]
            ):
                yield Span(
                    first, last, [leaf[first:last, : rows.counts[first]].contiguous() for leaf in rows.leaves]
                )

    def _run(self, y: Tensor, rate: Number | None) -> None:
        losses = [self.stepper.run(span, y, rate) for span in self.spans]
        self.chunk.record(losses[0] if len(losses) == 1 else torch.cat(losses))

    def gradient(self, y: Tensor) -> Tensor:
        self._run(y, None)
        return self.stepper.space.gradients[: self.lanes]

    def descend(self, y: Tensor, rate: Number) -> None:
        self._run(y, rate)

    def _calls(self, y: Tensor) -> Iterator[tuple[derivatives.LossFunction, Any, list[Any]]]:
        """For each eager call: the function, which of the lanes it serves, and its arguments."""
        for span in self.spans:
            for function, lanes, batch in self.stepper.calls(span):
                buffers = [buffer[lanes] for buffer in self.stepper.space.buffers(0, self.lanes)]
                yield function, lanes, [self.worker.objective.layout.views(y[lanes]), buffers, *batch]

    @torch.no_grad()
    def losses(self, points: Sequence[Tensor]) -> list[Tensor]:
        values = []
        for point in replayed_draws(points, self.worker.device):
            values.append(
                torch.cat([function(*arguments).view(-1) for function, _, arguments in self._calls(point)])
            )
            self.chunk.record(values[-1])
        return values

    def hessian_product(self, y: Tensor, direction: Tensor) -> Tensor:
        objective, product = self.worker.objective, torch.empty_like(direction)
        for function, lanes, (parameters, buffers, *batch) in self._calls(y):
            inputs = [parameter.detach().requires_grad_() for parameter in parameters]
            with derivatives.twice_differentiable(objective.recurrent):
                loss = function(inputs, [buffer.clone() for buffer in buffers], *batch)
                pieces = derivatives.hessian_products(loss, inputs, objective.layout.views(direction[lanes]))
            torch._foreach_copy_(objective.layout.views(product[lanes]), pieces)
        return product
