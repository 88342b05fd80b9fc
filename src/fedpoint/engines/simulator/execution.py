"""How to run the clients. Every choice is a rule on sizes, never on a clock, so one seed has one result."""

import math
from dataclasses import dataclass, replace

import torch

from fedpoint.engines.simulator.cuda_graphs import SIDE_STREAMS
from fedpoint.errors import InputError
from fedpoint.models.survey import Survey

_CACHE_BYTES = 2**23
"""What a chunk may touch in a step on a CPU."""
_SHARE_OF_GPU = 1 / 8
_STEP_THAT_FILLS_A_GPU = 2**26
"""Bytes of activations."""
_CONVOLUTION_THAT_FILLS_A_CORE = 2**18
_FEWEST_WORTH_STACKING = 4
_MOST_TABLES_FOR_ONE = 4
_BYTES_FOR_AN_OPERATION = 2**15
"""A dense gradient of this size takes as long as one lane's call."""
_MOST_SEQUENTIAL_LANES = {"cpu": 64, "cuda": 16}
_MOST_STACKED_LANES = 2**16 - 1
"""The longest that a CUDA grid can be on its last axes."""

# A rough model of a round's time. It only decides when a job has run long enough to pay for a compiler.
_SECONDS_PER_CALL = 2e-4
_BYTES_PER_SECOND = {"cpu": 4e9, "cuda": 2e11}
_SECONDS_BEFORE_TRACING = 0.5
_SECONDS_BEFORE_KERNELS = 2.0
_OPERATIONS_OF_A_SHORT_TRACE = 50
_SECONDS_BEFORE_COMPILING = 60.0
NEVER = 2**62


@dataclass(frozen=True)
class Sizes:
    """What the choices rest on."""

    model_bytes: int
    state_vectors: int
    """How many model-sized vectors a lane works on."""
    batch: int
    """The largest batch of any client."""
    steps: float
    """Local steps per client and round."""
    lanes: int
    """Lanes per round, on average."""
    only_descends: bool = False


@dataclass(frozen=True)
class Plan:
    stacked: bool
    reason: str
    budget: float
    lane_bytes: int
    row_bytes: int
    most_lanes: int
    batch: int
    usual_lanes: int
    streams: int = 1
    """How many lanes a GPU runs side by side in sequential mode."""
    trace_from: int = NEVER
    compile_from: int = NEVER
    cuda_graphs: bool = False
    compile_note: str = ""
    sparse: bool = False
    """Whether a step touches so little of large tables that eager ones are best taken a lane at a time."""
    follows_tables: bool = False
    """Whether they are so large that a client had better skip the other rows altogether."""

    @property
    def mode(self) -> str:
        return "stacked" if self.stacked else "sequential"

    @property
    def usual_chunk(self) -> int:
        return even_width(self.usual_lanes, self.lanes(self.batch))

    def compiles(self, lanes: int) -> bool:
        """Each number of lanes is a compilation of its own, so only the usual one is worth it."""
        return lanes == (self.usual_chunk if self.stacked else 1)

    def lanes(self, batch: int) -> int:
        """Lanes per chunk, at this batch size."""
        return max(1, int(min(self.most_lanes, self.budget / (self.lane_bytes + self.row_bytes * batch))))


def even_width(lanes: int, most: int) -> int:
    """The width of the first chunk, if the lanes are cut as evenly as can be. That makes for few shapes."""
    return math.ceil(lanes / math.ceil(lanes / most))


def choose_plan(
    survey: Survey,
    sizes: Sizes,
    device: torch.device,
    uniform: bool,
    mode: str | None,
    chunk: int | None,
    compile: bool | None,
) -> Plan:
    """`uniform` says that the clients' rows have one shape; the last three are the user's overrides."""
    on_gpu = device.type == "cuda"
    budget = torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_GPU if on_gpu else _CACHE_BYTES
    lane_bytes, activations = sizes.model_bytes * sizes.state_vectors, survey.row_bytes * sizes.batch
    tables = survey.table_bytes * (not on_gpu and survey.table_bytes > activations)
    if sizes.only_descends:  # Such steps leave most of a table out of the cache.
        lane_bytes -= int(tables - tables / min(max(1, sizes.steps / 4), _MOST_TABLES_FOR_ONE))
    obstacle = survey.obstacle if uniform else "the clients' rows differ in shape"
    if obstacle is not None and mode == "stacked":
        raise InputError(f"mode='stacked' cannot work, since {obstacle}. Leave mode out.")
    too_large = (
        _FEWEST_WORTH_STACKING * (lane_bytes + activations) > budget
        or (on_gpu and activations > _STEP_THAT_FILLS_A_GPU)
        or (not on_gpu and survey.convolutions and activations > _CONVOLUTION_THAT_FILLS_A_CORE)
    )
    if mode is not None:
        stacked, reason = mode == "stacked", "the mode was given"
    elif obstacle is not None:
        stacked, reason = False, obstacle
    else:
        stacked = not too_large
        size = f"one client's step works on {(lane_bytes + activations) / 1e6:.2g} MB"
        reason = f"{size}, {'too little' if stacked else 'enough'} to keep the device busy"

    # Sequential lanes are computed one at a time, and share only the bookkeeping and the update rule.
    row_bytes = survey.row_bytes * (3 if on_gpu else 1) if stacked else 0
    followed = not stacked and tables > _CACHE_BYTES / 4
    usual = _MOST_STACKED_LANES if stacked else 1 if followed else _MOST_SEQUENTIAL_LANES[device.type]
    most = chunk or usual if uniform else 1
    calls = sizes.steps * (
        math.ceil(sizes.lanes * (lane_bytes + activations) / budget) if stacked else sizes.lanes
    )
    traffic = sizes.steps * sizes.lanes * (lane_bytes + activations)
    seconds = calls * _SECONDS_PER_CALL + traffic / _BYTES_PER_SECOND[device.type]
    kernels = on_gpu and stacked and survey.convolutions
    wait = _SECONDS_BEFORE_KERNELS if kernels else _SECONDS_BEFORE_TRACING
    trace_from = int(wait * max(1, survey.operations / _OPERATIONS_OF_A_SHORT_TRACE) / seconds)
    # A chunk that fits a CPU's cache gains nothing from fused kernels.
    compile_from = NEVER if stacked and not on_gpu else int(_SECONDS_BEFORE_COMPILING / seconds)
    if followed:
        trace_from = compile_from = NEVER  # Only plain steps say which rows they touch.
    if compile:
        trace_from = compile_from = 0
    traceable = survey.traceable and uniform
    if compile is False or not traceable:
        trace_from = compile_from = NEVER
    return Plan(
        stacked,
        reason,
        math.inf if chunk else budget,
        lane_bytes,
        row_bytes,
        most,
        sizes.batch,
        sizes.lanes,
        streams=max(1, min(SIDE_STREAMS, int(budget // (activations + 1)))),
        trace_from=trace_from,
        compile_from=compile_from,
        cuda_graphs=on_gpu and compile is not False and not survey.python_state and uniform,
        compile_note=f"not compiled, since {obstacle}" if compile and not traceable else "",
        sparse=tables > survey.operations * _BYTES_FOR_AN_OPERATION,
        follows_tables=followed and trace_from == NEVER,
    )


def closed_form_plan(
    survey: Survey, sizes: Sizes, device: torch.device, mode: str | None, chunk: int | None
) -> Plan:
    plan = choose_plan(survey, sizes, device, True, "stacked", 1 if mode == "sequential" else chunk, False)
    reason = "the mode was given" if mode else "closed forms serve any number of clients in one call"
    return replace(plan, stacked=mode != "sequential", reason=reason)
