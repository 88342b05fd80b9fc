"""Gradients of a span of lanes, by the fastest means that the plan allows in this round."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedpoint.engines.simulator.cuda_graphs import CudaGraphs
from fedpoint.engines.simulator.execution import NEVER, Plan
from fedpoint.engines.simulator.workspace import Which, Workspace, as_index
from fedpoint.methods.numbers import Number
from fedpoint.models import derivatives
from fedpoint.models.first_call import first_line
from fedpoint.models.footprint import Footprint
from fedpoint.models.objective import Objective
from fedpoint.models.plain_step import Call, PlainSteps
from fedpoint.models.survey import Survey
from fedpoint.models.tracing import Piece, TracedGradient, deposit


class Span(NamedTuple):
    """Lanes `first` to `last` of a chunk, with a batch of one shape."""

    first: int
    last: int
    leaves: list[Tensor]
    row_weights: Tensor | None = None

    @property
    def batch(self) -> list[Any]:
        return [self.leaves] if self.row_weights is None else [self.leaves, self.row_weights]


def _split(span: Span, stacked: bool) -> list[tuple[Which, list[Any]]]:
    """The lanes and batch of each call."""
    if stacked:
        return [((span.first, span.last), span.batch)]
    # Ordinary views could not take a model's writes to its input.
    pieces = (leaf.flatten(0, 1).unsafe_split(leaf.shape[1]) for leaf in span.leaves)
    weights = [] if span.row_weights is None else [span.row_weights.unbind()]
    batches = zip(map(list, zip(*pieces, strict=True)), *weights, strict=True)
    return list(enumerate(map(list, batches), span.first))


class Stepper:
    def __init__(self, objective: Objective, survey: Survey, plan: Plan) -> None:
        self.objective, self.survey, self.plan = objective, survey, plan
        self.stacked = derivatives.stacked(objective)
        self.graphs = CudaGraphs(objective.device) if plan.cuda_graphs else None
        self._plain_steps = PlainSteps(objective)
        self.footprint: Footprint | None = None
        self._tracing = self._compiling = False
        self._notes = {plan.compile_note} - {""}
        self._round = -1
        self._surroundings: Hashable = None
        self.start_afresh()

    def start_afresh(self) -> None:
        """Let go of all that rests on the objective's arguments. Graphs end as the space grows again."""
        self.space = Workspace(self.objective, 0)
        self._traces: dict[Any, TracedGradient | None] = {}

    def begin(self, lanes: int, round: int) -> None:
        """Make room for a chunk, and move on to the means that start in this round."""
        if round != self._round:
            self._round = round
            self._watch_surroundings()
        stage = round >= self.plan.trace_from, round >= self.plan.compile_from
        if lanes > self.space.capacity or stage != (self._tracing, self._compiling):
            self._tracing, self._compiling = stage
            if self.graphs is not None:
                self.graphs.clear()
        if lanes > self.space.capacity:
            # Cohorts of random size would otherwise outgrow the space again and again.
            self.space = Workspace(self.objective, lanes + lanes // 4 * bool(self.space.capacity))

    def _watch_surroundings(self) -> None:
        """Traces and graphs hold Python values as constants, so they end when user code changes one."""
        if self.plan.trace_from == NEVER and self.graphs is None:
            return
        surroundings = self.objective.surroundings()
        replaying = self._traces or self.graphs is not None
        if self._surroundings not in (None, surroundings) and replaying:
            self.plan = replace(self.plan, trace_from=NEVER, compile_from=NEVER)
            self._traces, self.graphs = {}, None
            self._notes.add("a value that the model or loss refers to changed, so steps are not replayed")
        self._surroundings = surroundings

    def describe(self) -> str:
        traces = [trace for trace in self._traces.values() if trace is not None]
        means = [f"traced from round {self.plan.trace_from + 1}"] if traces else []
        means += ["Triton kernels"] * any(trace.kernels for trace in traces)
        if any(trace.compiled for trace in traces):
            means.append(f"compiled from round {self.plan.compile_from + 1}")
        notes = self._notes | {trace.failure for trace in traces if trace.failure}
        if self.graphs is not None:
            means += ["CUDA graphs"] * self.graphs.used
            notes |= {self.graphs.failure} - {""}
        if self.objective.device.type == "cuda" and self.survey.python_state:
            notes.add("no CUDA graphs, since they would not replay the model's Python code")
        return "; ".join([", ".join(means) or "eager", *sorted(notes)])

    def calls(self, span: Span) -> Iterator[tuple[derivatives.LossFunction, Any, list[Any]]]:
        """The function, lanes and batch of each call that a span takes."""
        for which, batch in _split(span, self._stacks(span)):
            yield self.objective if isinstance(which, int) else self.stacked, as_index(which), batch

    def _stacks(self, span: Span) -> bool:
        return self.plan.stacked and (span.last - span.first > 1 or span.row_weights is not None)

    def run(self, span: Span, y: Tensor, rate: Number | None) -> Tensor:
        """The span's losses. Its gradients go to the workspace or, given a rate, descend `y` in place."""
        self.space.set_seeds(1.0 if rate is None else -rate)
        descend = rate is not None
        if not self.space.holds(y):
            return self._compute(span, descend, y)
        if self.graphs is None:
            return self._compute(span, descend)
        tensors = [*span.leaves, *span.batch[1:]]

        def compute(tensors: list[Tensor], streams: Sequence[torch.cuda.Stream]) -> Tensor:
            count = len(span.leaves)
            static = Span(span.first, span.last, tensors[:count], *tensors[count:])
            return self._compute(static, descend, None, streams[: self.plan.streams])

        return self.graphs.run((span.first, descend, *(tensor.shape for tensor in tensors)), compute, tensors)

    def _compute(
        self, span: Span, descend: bool, y: Tensor | None = None, streams: Sequence[torch.cuda.Stream] = ()
    ) -> Tensor:
        stacked = self._stacks(span)
        calls = self._calls(span, stacked, descend, y)
        program, kernels = self._program(calls[0][1], y is None)
        if stacked and program is None:
            calls = self._calls(span, False, descend, y)
        if program is None:
            losses = self._plain_steps(calls, descend, self.footprint if y is None else None)
        else:
            losses, spare = [], self.space.spare if self.plan.stacked else None
            for turn, (targets, arguments) in enumerate(calls):
                with torch.cuda.stream(streams[turn % len(streams)]) if streams else nullcontext():
                    loss, *pieces = program(*arguments)
                    deposit(targets, pieces, descend, kernels, spare)
                losses.append(loss)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        if len(losses) > 1:
            return torch.stack(losses)
        return losses[0] if losses[0].ndim else losses[0].unsqueeze(0)

    def _calls(self, span: Span, stacked: bool, descend: bool, y: Tensor | None) -> list[Call]:
        space = self.space
        calls: list[Call] = []
        for which, batch in _split(span, stacked):
            seed, parameters, buffers = space.lanes(which)
            parameters = parameters if y is None else space.layout.views(y[as_index(which)])
            targets = parameters if descend else space.gradient_views(which)
            calls.append((targets, (seed, parameters, buffers, *batch)))
        return calls

    def _program(
        self, arguments: tuple[Any, ...], in_workspace: bool
    ) -> tuple[Callable[..., Sequence[Piece]] | None, bool]:
        """What gives such lanes' loss and gradients, or None for a plain step, and whether Triton runs."""
        single = not arguments[0].ndim
        function = self.objective if single else self.stacked
        leaves = arguments[3]
        # Only full batches are traced: they are nearly all the work, and each size needs its own trace.
        if self._tracing and in_workspace and leaves[0].shape[not single] == self.plan.batch:
            key = single, len(arguments), *[leaf.shape[not single :] for leaf in leaves]
            if key not in self._traces:
                self._traces[key] = self._trace(function, arguments)
            if (trace := self._traces[key]) is not None:
                lanes = 1 if single else leaves[0].shape[0]
                compiled = self._compiling and self.plan.compiles(lanes)
                return (trace.compiled_call if compiled else trace), trace.kernels
        if (single or self.plan.sparse) and arguments[0].is_cpu:
            return None, False
        return partial(derivatives.loss_and_gradients, function), False

    def _trace(self, function: derivatives.LossFunction, arguments: tuple[Any, ...]) -> TracedGradient | None:
        try:
            return TracedGradient(function, self.objective, arguments)
        except Exception as error:
            self._notes.add(f"tracing failed ({first_line(error)})")
            return None
