"""The guarantee of a federated run: it checks the assumptions, and hands over to the method's analysis."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from fedpoint.conditions.compression import Compressor
from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Participation
from fedpoint.errors import NoGuarantee
from fedpoint.methods.fedgd import FedGD
from fedpoint.methods.numbers import rate_at
from fedpoint.methods.protocol import Method
from fedpoint.methods.savic import SAVIC
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.bounds.arguments import Array, check_delta
from fedpoint.theory.constants import Constants
from fedpoint.theory.fedgd import Analysis
from fedpoint.theory.frames import Conditions
from fedpoint.theory.savic import SavicAnalysis, check_certified

NOT_CONVEX = (
    "The proofs need a convex loss with known constants. Use fp.Logistic, fp.Softmax or fp.Ridge with its "
    "own loss and every parameter trainable."
)


@dataclass(frozen=True)
class Setup:
    """All that is known before a run."""

    problem_at: Callable[[int], ConvexProblem] | None
    """The problem of a round, counted from 0. None unless the model is an unmodified built-in convex one."""
    drifting: bool
    method: Method
    """With what it leaves to the data filled in."""
    participation: Participation | None
    uplink: Compressor | None
    downlink: Compressor | None
    noise: Noise | None
    start: Tensor
    """Each trial's first model, `[T, P]`."""
    rounds: int
    identical: bool
    """Whether all clients hold the same rows."""
    exact_arithmetic: bool
    """Whether the run is in float64."""


def guarantee(setup: Setup, delta: float) -> pd.DataFrame:
    """Bounds on the history's `distance`: `rms` on its root mean square, and `quantile` with probability
    `1 - delta` in any one round. `bound` and `rms_bound` name the bounds that gave them."""
    check_delta(delta)
    method = setup.method
    if setup.problem_at is None:
        raise NoGuarantee(NOT_CONVEX)
    # A subclass may have changed the rule.
    if not isinstance(method, FedGD | SAVIC) or type(method) not in (FedGD, SAVIC):
        raise NoGuarantee(
            f"No bound is proved for {type(method).__name__}. Use fp.FedGD or fp.SAVIC.certified, or read "
            "result.certificate, which holds for any method."
        )
    for name, value in {"clip": method.clip, "gradient": method.gradient}.items():
        if value is not None:
            raise NoGuarantee(
                f"The proofs need unbiased gradients, which {name}= does not give. Leave it out."
            )
    start = checked_start(setup.start, setup.exact_arithmetic)
    conditions = Conditions(setup.participation, setup.uplink, setup.downlink, setup.noise)
    if isinstance(method, FedGD):
        stages = _stages(setup, setup.problem_at, method)
        analysis = Analysis(stages, method.batch_size, conditions, start, max(setup.rounds, 1))
        return analysis.frame(max(setup.rounds, 1), delta).iloc[: setup.rounds + 1]
    check_certified(method, conditions)
    if setup.drifting:
        raise NoGuarantee("SAVIC's proofs need data that does not change. For drifting data, use fp.FedGD.")
    constants = Constants(setup.problem_at(0))
    return SavicAnalysis(method, constants, conditions, start, setup.identical).frame(setup.rounds, delta)


def checked_start(models: Tensor, exact_arithmetic: bool) -> Array:
    if not exact_arithmetic:
        raise NoGuarantee("The bounds allow for float64's rounding only. Keep the model in float64.")
    start = models.detach().double().cpu().numpy()
    if not np.isfinite(start).all():
        raise NoGuarantee("The proofs need a finite start, but the model holds NaN or infinity.")
    return start


def _stages(
    setup: Setup, problem_at: Callable[[int], ConvexProblem], method: FedGD
) -> Iterator[tuple[Constants, float]]:
    assert method.lr is not None
    constants = Constants(problem_at(0))
    for round in range(max(setup.rounds, 1) if setup.drifting or callable(method.lr) else 1):
        if setup.drifting and round:
            constants = Constants(problem_at(round), near=constants.optimum)
        lr = float(rate_at("lr", method.lr, round))
        if lr == 0:
            raise NoGuarantee(f"The proofs need a step above 0, but lr is 0 in round {round}.")
        yield constants, lr
