"""Replaying a step's kernels as one CUDA graph, so that the GPU does not wait for Python."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fedpoint.models.first_call import first_line

Compute = Callable[[list[Tensor], Sequence[torch.cuda.Stream]], Tensor]
"""From input tensors to a result. It may spread work over the streams, and must then wait for them."""

_MOST_GRAPHS = 256
SIDE_STREAMS = 4


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Shared by all runs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(1 + SIDE_STREAMS)]


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self.device, self.used, self.failure = device, False, ""
        self.clear()

    def clear(self) -> None:
        self._captured: dict[Hashable, _Captured] = {}
        self._calls: Counter[Hashable] = Counter()
        # Graphs run one after another and their results are copied out at once, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, key: Hashable, compute: Compute, inputs: list[Tensor]) -> Tensor:
        """`compute(inputs)`. Calls with one key must differ only in the values of their inputs."""
        if key not in self._captured:
            if self.failure or len(self._captured) >= _MOST_GRAPHS:
                return compute(inputs, ())
            self._calls[key] += 1
            if self._calls[key] == 1:  # This call traces, compiles and picks kernels.
                return compute(inputs, ())
            if self._calls[key] == 2:
                return self._watch(compute, inputs)
            if not self._capture(key, compute, inputs):
                return compute(inputs, ())
        captured = self._captured[key]
        torch._foreach_copy_(captured.inputs, inputs)
        captured.graph.replay()
        return captured.output.clone()

    def _watch(self, compute: Compute, inputs: list[Tensor]) -> Tensor:
        """Run eagerly, and note whether the host waits for the GPU, which no graph can replay."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = compute(inputs, ())
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in seen):
            self.failure = "no CUDA graphs, since the model moves values between the GPU and Python"
        return result

    def _capture(self, key: Hashable, compute: Compute, inputs: list[Tensor]) -> bool:
        static = [tensor.clone() for tensor in inputs]
        try:
            graph, output = self._record(lambda streams: compute(static, streams), self._pool)
        except Exception as error:
            self.failure = f"no CUDA graphs, since capture failed ({first_line(error.__context__ or error)})"
            # A failed capture leaves the random generator in its capture state, and a sound one ends that.
            self._record(lambda _: static[0].clone(), torch.cuda.graph_pool_handle())
            return False
        self._captured[key], self.used = _Captured(graph, static, output), True
        return True

    def _record(
        self, work: Callable[[Sequence[torch.cuda.Stream]], Tensor], pool: tuple[int, int]
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, (main, *others) = torch.cuda.CUDAGraph(), _streams(self.device)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(main):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                for stream in others:
                    stream.wait_stream(main)
                output = work(others)
                for stream in others:
                    main.wait_stream(stream)
            finally:
                graph.capture_end()
        return graph, output
