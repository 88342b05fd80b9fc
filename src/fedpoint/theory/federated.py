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


class Schedules:
    """What FedGD's step and the noise's scale were in each round that ran.

    A guarantee calls these functions again, and a variable that they read may have changed since.
    """

    def __init__(self, method: Method, noise: Noise | None) -> None:
        named = {"lr": method.lr, "scale": noise and noise.scale} if isinstance(method, FedGD) else {}
        self._functions = {name: value for name, value in named.items() if callable(value)}
        self._used: dict[tuple[str, int], float] = {}

    def note(self, round: int) -> None:
        for name, function in self._functions.items():
            self._used[name, round] = float(function(round))

    def check(self) -> None:
        for (name, round), used in self._used.items():
            if (now := float(self._functions[name](round))) != used:
                raise NoGuarantee(
                    f"The proofs need schedules that are fixed in advance, but {name}({round}) was {used:g} "
                    f"in the run and is {now:g} now. Make it a function of the round alone."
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
    tolerance: float | None = None
    schedules: Schedules | None = None


def guarantee(setup: Setup, delta: float) -> pd.DataFrame:
    """Bounds on the history's `distance`: `rms` on its root mean square, and `quantile` with probability
    `1 - delta` in any one round. `bound` and `rms_bound` name the bounds that gave them."""
    check_delta(delta)
    if setup.schedules is not None:
        setup.schedules.check()
    frame = _without_stopping(setup, delta)
    if setup.tolerance is None:
        return frame
    # A trial that has converged stays within the tolerance, but comes no closer, and its average stops too.
    later = frame["round"] > 0
    averages = {name: frame[name].mask(later, np.inf) for name in frame.filter(like="average_")}
    lasts = {name: frame[name] + setup.tolerance * later for name in ("rms", "quantile")}
    return frame.assign(**lasts, **averages)


def _without_stopping(setup: Setup, delta: float) -> pd.DataFrame:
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
