"""What is known of a run on a built-in convex model: constants, distance to the optimum, certificate."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpoint.data.clients import ClientData, NoRows, Pool, client_weights
from fedpoint.engines.checkpoints import fingerprint
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.errors import NoGuarantee
from fedpoint.methods.protocol import Constants, State
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.certificate import certificate
from fedpoint.theory.federated import Schedules

_solved: ContextVar[dict[tuple[object, ...], Tensor] | None] = ContextVar("solved", default=None)


@contextmanager
def sharing_optima() -> Iterator[None]:
    """Within this, runs on one problem solve for its optimum once."""
    token = _solved.set({})
    try:
        yield
    finally:
        _solved.reset(token)


class Reference:
    def __init__(self, assembly: Assembly, schedules: Schedules) -> None:
        assert assembly.objective.convex is not None and isinstance(assembly.data, Pool)
        self.assembly, self.drift, self.model = assembly, assembly.drift, assembly.objective.convex
        self.strongly_convex, self.schedules = self.model.l2 > 0, schedules
        self.first = self.problem = self._problem_of(assembly.data)
        self.optimum = self._first_optimum() if self.strongly_convex else None
        self.trained_on: dict[int, int] = {}
        """A digest of each round's drifting data."""
        self._note(0, assembly.data)

    def _first_optimum(self) -> Tensor:
        if (solved := _solved.get()) is None:
            return self.first.optimum()
        problem = repr(self.model), self.model.l2, self.assembly.options.weights, _digest(self.assembly.data)
        if problem not in solved:
            solved[problem] = self.first.optimum()
        return solved[problem]

    def _problem_of(self, data: ClientData) -> ConvexProblem:
        assert isinstance(data, Pool)
        weights = client_weights(data.sizes, self.assembly.options.weights)
        x, target = data.leaves
        return ConvexProblem(self.model, x, target, data.sizes, weights / weights.sum())

    def _note(self, round: int, data: ClientData) -> None:
        if self.drift is not None:
            self.trained_on[round] = _digest(data)

    def move_to(self, round: int, data: ClientData) -> None:
        self.problem = self._problem_of(data)
        self._note(round, data)
        if self.optimum is not None:
            self.optimum = self.problem.optimum(self.optimum)

    def problem_at(self, round: int) -> ConvexProblem:
        if self.drift is None:
            return self.first
        try:
            data = self.assembly.read_round(round)
        except NoRows:
            raise NoGuarantee(f"The proofs need data in every round, but round {round} has none.") from None
        if self.trained_on.setdefault(round, digest := _digest(data)) != digest:
            raise NoGuarantee(
                f"The proofs need the data of each round to be fixed in advance, but clients({round}) gave "
                "other rows when called again. Make it a function of the round alone."
            )
        return self._problem_of(data)

    def constants(self) -> Constants:
        return Constants(float(self.first.client_smoothness.max()), self.first.strong_convexity)

    def distance(self, x: Tensor) -> NDArray[np.float64]:
        assert self.optimum is not None
        return torch.linalg.vector_norm(x - self.optimum.to(x.device), dim=1).cpu().numpy()

    def certificates(self, x: Tensor) -> NDArray[np.float64]:
        return certificate(self.problem, x)

    def certified(self, x: Tensor, tolerance: float) -> NDArray[np.bool_]:
        """Whether each certificate is within the tolerance. A certificate is at least the true distance, so
        while every model is far off, none needs its pass over the data."""
        if self.drift is None and (self.distance(x) > 2 * (tolerance + self._optimum_error)).all():
            return np.zeros(len(x), bool)
        return self.certificates(x) <= tolerance

    @cached_property
    def _optimum_error(self) -> float:
        assert self.optimum is not None
        return float(self.certificates(self.optimum[None])[0])

    def state_dict(self) -> State:
        state = {} if self.optimum is None else {"optimum": self.optimum}
        if self.trained_on:
            state["trained_on"] = torch.from_numpy(np.array(list(self.trained_on.items()), np.int64))
        return state

    def load_state_dict(self, state: State) -> None:
        if self.optimum is not None:
            self.optimum = state["optimum"].to(self.optimum.device, copy=True)
        if "trained_on" in state:
            self.trained_on = dict(state["trained_on"].tolist())


def _digest(data: ClientData) -> int:
    assert isinstance(data, Pool)
    return int(fingerprint([torch.from_numpy(data.sizes), *data.leaves]), 16) >> 1
