"""From a target distance and a confidence to a run that provably reaches it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedpoint.conditions.compression import Compressor, Round
from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Participation
from fedpoint.data.clients import Pool, Streamed, Target, client_weights, numbers_only, read_clients
from fedpoint.errors import InputError, NoGuarantee, check_choice, check_count, check_number
from fedpoint.methods.fedgd import FedGD
from fedpoint.models.convex import ConvexModel, has_closed_form
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.bounds.arguments import Array, check_delta
from fedpoint.theory.constants import Constants
from fedpoint.theory.federated import NOT_CONVEX, checked_start
from fedpoint.theory.fedgd import Analysis
from fedpoint.theory.frames import Conditions
from fedpoint.theory.step_search import Search


@dataclass(frozen=True)
class Plan:
    """Run it as `fp.simulate(model, clients, plan.method, rounds=plan.rounds)`, under the same conditions."""

    lr: float
    batch_size: int | None
    rounds: int
    quantile: float
    """The distance that is proved after those rounds. It is at most the target."""
    bound: str
    bytes_up: int
    """The mean total over all rounds. With `Round`, an upper bound on it."""
    bytes_down: int
    guarantee: pd.DataFrame = field(repr=False, compare=False)

    @property
    def method(self) -> FedGD:
        return FedGD(lr=self.lr, batch_size=self.batch_size)


def plan(
    model: nn.Module,
    clients: Any,
    *,
    distance: float,
    delta: float = 0.01,
    participation: Participation | None = None,
    uplink: Compressor | None = None,
    downlink: Compressor | None = None,
    noise: Noise | None = None,
    weights: str = "samples",
    batch_size: int | Literal["auto"] | None = "auto",
    max_rounds: int = 100_000,
) -> Plan:
    """Settings of FedGD that end within `distance` of the optimum with probability at least `1 - delta`.

    It seeks the fewest rounds. `batch_size="auto"` then takes the smallest power of two that costs at most
    about a quarter more. If no setting will do, it raises `Unreachable` with the floor and its main cause.

    >>> found = plan(Logistic(10, l2=0.1), clients, distance=0.05, participation=Cohort(5))
    >>> simulate(Logistic(10, l2=0.1), clients, found.method, rounds=found.rounds, participation=Cohort(5))
    """
    check_number("distance", distance, above=0)
    check_delta(delta)
    check_choice("weights", weights, ("samples", "equal"))
    check_count("max_rounds", max_rounds)
    size = None if batch_size == "auto" else batch_size
    if size is not None:
        check_count("batch_size", size)
    conditions = _checked(Conditions(participation, uplink, downlink, noise))
    if not isinstance(model, ConvexModel) or not has_closed_form(model):
        raise NoGuarantee(NOT_CONVEX)
    flat = nn.utils.parameters_to_vector(model.parameters())
    start = checked_start(flat[None], flat.dtype == torch.float64)
    problem = _problem(model, clients, weights)
    (participation or Participation()).check(len(problem.sizes))
    search = Search(Constants(problem), conditions, start, distance, delta, max_rounds)
    analysis, frame = search.solve(size, smaller_batches=batch_size == "auto")
    last = frame.iloc[-1]
    rounds = int(last["round"])
    return Plan(
        lr=analysis.lr,
        batch_size=analysis.batch_size,
        rounds=rounds,
        quantile=float(last["quantile"]),
        bound=str(last["bound"]),
        bytes_up=_traffic(uplink, analysis, rounds),
        bytes_down=_traffic(downlink, analysis, rounds),
        guarantee=frame,
    )


def _checked(conditions: Conditions) -> Conditions:
    examples = {
        "participation": (Participation, "fp.Cohort(10)"),
        "uplink": (Compressor, "fp.Round(0.001)"),
        "downlink": (Compressor, "fp.Round(0.001)"),
        "noise": (Noise, "fp.Gaussian(0.01)"),
    }
    for name, (kind, example) in examples.items():
        if (value := getattr(conditions, name)) is not None and not isinstance(value, kind):
            raise InputError(f"{name} must be None or like {example}, not {value!r}.")
    if conditions.noise is not None and callable(conditions.noise.scale):
        raise InputError("A plan needs noise of one scale. Give the largest that the schedule takes.")
    return conditions


def _problem(model: ConvexModel, clients: Any, weights: str) -> ConvexProblem:
    if callable(clients):
        raise InputError(
            "A plan needs data that does not change. For drifting data, build the fp.Simulation and read "
            ".result().guarantee() before running it."
        )
    data = read_clients(clients, Target(torch.float64, model.weight.device))
    if not (isinstance(data.structure, tuple) and len(data.structure) == 2 and data.uniform):
        raise InputError("A plan needs a pair (x, y) from each client, all with the same features.")
    data = data.pooled() if isinstance(data, Streamed) else data
    assert isinstance(data, Pool)
    data.require(numbers_only(data.structure, allow_infinity=False))
    x, target = data.leaves
    shares = client_weights(data.sizes, weights)
    return ConvexProblem(model, x, target, data.sizes, shares / shares.sum())


def _traffic(link: Compressor | None, analysis: Analysis, rounds: int) -> int:
    size = analysis.first.problem.size
    each: Array | float = 8.0 * size
    if isinstance(link, Round):
        each = link.mean_bytes(size, analysis.message_lengths(rounds) + link.step * size**0.5)
    elif link is not None:
        each = float(link.transmit(torch.ones(1, size).double(), np.zeros(1, np.int64), contractive=True)[1])
    return round(rounds * np.sum(analysis.p * each))
