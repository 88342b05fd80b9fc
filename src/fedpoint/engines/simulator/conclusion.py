"""From the state of a simulation to its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fedpoint.data.clients import Pool
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.federation import Federation
from fedpoint.engines.simulator.optimum import Reference
from fedpoint.engines.simulator.trial_models import TrainedModels
from fedpoint.errors import NoGuarantee
from fedpoint.methods.protocol import Method
from fedpoint.results.result import Execution, Result
from fedpoint.theory import federated


def conclude(assembly: Assembly, federation: Federation, tested: pd.DataFrame | None, **rest: Any) -> Result:
    """`tested` holds the metrics on each client's own test set, and `rest` the result's other fields."""
    server, worker, sizes = federation.server, federation.worker, federation.sizes
    per_client = pd.DataFrame({"client": range(len(sizes)), "rows": sizes})
    counts, plan = assembly.label_counts(), worker.plan
    models = partial(TrainedModels, assembly.models[0], assembly.layouts)
    chunk = assembly.options.chunk or plan.usual_chunk
    return Result(
        models=models(server),
        execution=Execution(plan.mode, chunk, worker.compilation, str(assembly.device), plan.reason),
        per_client=per_client if tested is None else per_client.join(tested),
        label_counts=None if counts is None else pd.DataFrame(counts),
        average_models=models(server | {"x": server["average"]}) if "average" in server else None,
        **rest,
    )


def proof(
    assembly: Assembly, reference: Reference | None, method: Method, start: Tensor, rounds: int
) -> Callable[[float], pd.DataFrame]:
    """The run's guarantee, as a function of delta."""
    options, data, drifting = assembly.options, assembly.data, assembly.drift is not None
    if options.sweep and reference is not None:
        return _refuse_a_sweep
    setup = federated.Setup(
        problem_at=reference.problem_at if reference else None,
        drifting=drifting,
        method=method,
        participation=options.participation,
        uplink=options.uplink,
        downlink=options.downlink,
        noise=options.noise,
        start=start,
        rounds=rounds,
        identical=reference is not None and not drifting and isinstance(data, Pool) and data.identical,
        exact_arithmetic=start.dtype == torch.float64,
        tolerance=options.tolerance,
        schedules=reference.schedules if reference else None,
    )
    return partial(federated.guarantee, setup)


def _refuse_a_sweep(delta: float) -> pd.DataFrame:
    raise NoGuarantee(
        "A guarantee is for one setting of the method, but this run has sweep=. Run the variant that you "
        "want on its own."
    )
