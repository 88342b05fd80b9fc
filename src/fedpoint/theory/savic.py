"""Certified SAVIC: the constants of a run, and the bounds A, B and C as distances."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from fedpoint.errors import NoGuarantee
from fedpoint.methods.aggregators import Mean
from fedpoint.methods.savic import SAVIC
from fedpoint.theory import bounds
from fedpoint.theory.bounds.arguments import Array
from fedpoint.theory.certificate import EPSILON
from fedpoint.theory.constants import Constants
from fedpoint.theory.frames import MARGIN, Conditions, Curve, exact_probabilities, tightest


def check_certified(method: SAVIC, conditions: Conditions) -> None:
    if method.ceiling is None:
        raise NoGuarantee(
            "SAVIC's proofs need a ceiling on the scaling, fresh batches and no momentum. "
            "Use fp.SAVIC.certified(lr=, floor=, ceiling=)."
        )
    uncovered = {
        "momentum": method.momentum,
        "relative_floor": method.relative_floor,
        "correct_drift": method.correct_drift,
        "weight_decay": method.weight_decay,
        "local_epochs": method.local_epochs,
        "a schedule for local_steps": callable(method.local_steps),
        "outer": method.outer is not None,
        "aggregate": type(method.aggregate) is not Mean,
        "noise": conditions.noise is not None,
        "uplink": conditions.uplink is not None,
        "downlink": conditions.downlink is not None,
    }
    if names := [name for name, used in uncovered.items() if used]:
        raise NoGuarantee(f"SAVIC's proofs do not cover {' or '.join(names)}. Run without, or use fp.FedGD.")


class SavicAnalysis:
    def __init__(
        self, method: SAVIC, constants: Constants, conditions: Conditions, start: Array, identical: bool
    ) -> None:
        if exact_probabilities(conditions.participation, constants.present.tolist(), "client").min() < 1:
            raise NoGuarantee(
                "SAVIC's proofs need every client in every round. Leave out participation=, or use fp.FedGD."
            )
        if not constants.equal_weights:
            raise NoGuarantee(
                'SAVIC\'s proofs need equal weights, but the clients differ in size. Use weights="equal".'
            )
        assert method.ceiling is not None and isinstance(method.lr, float | int | np.number)
        self.constants, self.start, self.batch_size = constants, start, method.batch_size
        self.identical = identical or len(constants.sizes) == 1
        self.lr, self.local_steps = float(method.lr), method.typical_steps(1)
        self.floor = float(method.rule.floor)
        self.ceiling = method.ceiling + self.floor * method.additive_floor
        self.capped_mu = method.strong_convexity or 0.0

    def frame(self, rounds: int, delta: float) -> pd.DataFrame:
        """`rms` and `quantile` are for the last iterate. The `average_` columns are from B."""
        steps, mu = np.arange(rounds + 1.0) * self.local_steps, self.constants.mu
        proofs: dict[str, Callable[[Array], Array]] = {"A": self._a, "B": self._b, "C": self._c}
        rms, refusals = {name: np.full(rounds + 1, np.inf) for name in proofs}, []
        for name, squared_distance in proofs.items():
            try:
                rms[name] = np.sqrt(squared_distance(steps))
            except NoGuarantee as refusal:
                refusals.append(f"{name}: {refusal}")
        if len(refusals) == len(proofs):
            raise NoGuarantee("\n".join(["None of SAVIC's bounds applies.", *refusals]))
        radius = self.constants.distance(self.start)
        size = float(np.linalg.norm(self.constants.optimum)) + radius
        each = self.lr / self.floor * self.constants.gradient_rounding
        each += EPSILON * (len(self.constants.sizes) + 8) * size
        memory = np.minimum(steps + 1, self.ceiling / max(self.lr * mu, 1e-300))
        allowance = each * memory * np.sqrt(self.ceiling / self.floor) + self.constants.optimum_error
        first = np.where(steps == 0, radius, np.inf)
        curves = [
            Curve("start", first, first),
            *(Curve.from_moments(name, rms[name], delta) for name in "AC"),
        ]
        average = np.minimum(rms["B"], first) * MARGIN + allowance
        return tightest("round", curves, allowance).assign(
            average_rms=average, average_quantile=average / np.sqrt(delta)
        )

    def _a(self, steps: Array) -> Array:
        if not self.identical:
            raise NoGuarantee("It needs every client to hold the same rows.")
        setting = self._setting(self.constants.client_smoothness.max(), self._checked_mu(self.constants.mu))
        start = self.constants.distance(self.start)
        return bounds.savic_identical(setting, lr=self.lr, steps=steps, start=start, sigma=self._sigma())

    def _b(self, steps: Array) -> Array:
        constants, problem = self.constants, self.constants.problem
        smoothness, mu = float(constants.client_smoothness.max()), float(constants.client_mu.min())
        squares = constants.gradient_norms**2
        if self.batch_size is not None and constants.samples(self.batch_size):
            smoothness, mu = float(problem.model.row_smoothness(problem.pooled).max()), problem.model.l2
            sizes = constants.sizes
            share = np.maximum(sizes - self.batch_size, 0) / (self.batch_size * np.maximum(sizes - 1, 1))
            # Sampling without replacement adds this share of the variance among a client's rows.
            squares = (1 - share) * squares + share * self._row_gradient_squares()
        gap = bounds.savic_heterogeneous(
            self._setting(smoothness, self._checked_mu(mu)),
            lr=self.lr,
            steps=steps,
            start=constants.distance(self.start),
            sigma=np.sqrt(squares.mean()) + smoothness * constants.optimum_error,
        )
        return 2 * gap / constants.mu

    def _c(self, steps: Array) -> Array:
        constants, heterogeneity = self.constants, None
        if not self.identical:
            if (rows := constants.row_gradient_bounds()) is None:
                raise NoGuarantee(
                    "It needs the clients' gradients to differ by a bounded amount, which least squares "
                    "rules out unless they hold the same rows."
                )
            heterogeneity = float(np.sqrt(np.mean([client.mean() ** 2 for client in rows])))
        gap = bounds.savic_any_beta(
            self._setting(constants.client_smoothness.max(), constants.mu),
            lr=self.lr,
            steps=steps,
            gap=self._first_gap(),
            sigma=self._sigma(),
            heterogeneity=heterogeneity,
        )
        return 2 * gap / constants.mu

    def _setting(self, smoothness: float, mu: float) -> bounds.SavicConstants:
        return bounds.SavicConstants(
            smoothness=smoothness,
            mu=mu,
            floor=self.floor,
            ceiling=self.ceiling,
            clients=len(self.constants.sizes),
            local_steps=self.local_steps,
        )

    def _checked_mu(self, true_mu: float) -> float:
        """The growth cap and the average's weights use the method's mu, so the proofs must use it too."""
        if self.capped_mu > true_mu:
            raise NoGuarantee(
                f"It needs strong_convexity of at most {true_mu:g}, not {self.capped_mu:g}. Leave it out."
            )
        return self.capped_mu

    def _sigma(self) -> float:
        return float(self.constants.batch_spread(self.batch_size)[0].max())

    def _first_gap(self) -> float:
        constants = self.constants
        points = torch.from_numpy(np.vstack([constants.optimum, self.start]))
        values = constants.problem.value_and_gradient(points)[0].cpu().numpy()
        rounding = 4 * EPSILON * (constants.sizes.sum() + constants.problem.size) * values.max()
        measured = np.ptp(values) + rounding + constants.smoothness * constants.optimum_error**2
        return float(min(measured, constants.smoothness / 2 * constants.distance(self.start) ** 2))

    def _row_gradient_squares(self) -> Array:
        """Each client's mean over its rows of the squared length of a row's gradient at the optimum."""
        problem = self.constants.problem
        optimum, squares = torch.from_numpy(self.constants.optimum).to(problem.pooled.x), []
        for part in problem.pooled.parts(problem.size):
            rows = problem.model.block(part.x.transpose(0, 1), part.encoded.transpose(0, 1))
            gradients = problem.model.value_and_gradient(optimum.expand(len(rows.x), 1, -1), rows)[1]
            squares.append(gradients.square().sum((1, 2)))
        return np.array([client.mean() for client in self.constants.by_client(torch.cat(squares))])
