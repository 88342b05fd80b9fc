"""FedGD as a random block update: its constants round by round, and the bounds that apply to them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedpoint.conditions.compression import Compressor
from fedpoint.conditions.moments import Moments
from fedpoint.conditions.participation import Participation
from fedpoint.errors import NoGuarantee
from fedpoint.theory import bounds
from fedpoint.theory.bounds.arguments import Array
from fedpoint.theory.certificate import EPSILON
from fedpoint.theory.constants import Constants
from fedpoint.theory.error_moments import noise_moments, sent_errors
from fedpoint.theory.frames import Conditions, Curve, check_variance, exact_probabilities, tightest

K = np.array(bounds.ORDERS)
# Clients that are alike share their worst constants, so that B3 costs the same for any population.
_MOST_GROUPS = 32


class Route(NamedTuple):
    """One way to bound the moments of the server's distance, `[rounds + 1, orders]`.

    If nothing changes with the round they are about `limit + start * rate^round`, which guides the planner.
    """

    name: str
    moments: Callable[[int], Array]
    start: float
    rate: Array
    limit: Array


class _Stage(NamedTuple):
    """The constants of one round, or of all rounds along a first axis."""

    gains: Array
    stacked_gain: Array
    server_gain: Array
    batch_spread: Array
    drifts: Array
    stacked_drift: Array
    server_drift: Array
    optimum_error: Array
    gradient_rounding: Array
    size: Array


class Analysis:
    """`stages` gives the problem and the step: for each round, or once if neither changes.

    `rounds` is needed only to follow a noise scale that changes.
    """

    def __init__(
        self,
        stages: Iterable[tuple[Constants, float]],
        batch_size: int | None,
        conditions: Conditions,
        start: Array,
        rounds: int = 1,
    ) -> None:
        self.batch_size, self.conditions = batch_size, conditions
        rest = iter(stages)
        self.first, self.lr = next(rest)
        self.p = exact_probabilities(conditions.participation, self.first.present.tolist(), "client")
        gains = self._gains(self.first, self.lr)
        self.order = np.lexsort((gains.clients, self.first.batch_spread(batch_size)[0], self.p))
        groups = min(len(self.p), _MOST_GROUPS)
        self.edges = np.arange(groups) * len(self.p) // groups
        self.server_start = self.first.distance(start)
        blocks = _fixed_blocks(self.first, self.lr)
        farthest = np.max([np.linalg.norm(one - blocks, axis=1) for one in np.unique(start, axis=0)], axis=0)
        self.starts = farthest + self.first.optimum_error

        previous = (self.first, self.lr)
        measured = [self._stage(previous, previous)]
        for stage in rest:
            measured.append(self._stage(stage, previous))
            previous = stage
        self.stages = _Stage(*map(np.array, zip(*measured, strict=True)))
        if max(self.stages.stacked_gain.max(), self.stages.server_gain.max()) >= 1:
            raise NoGuarantee(
                "The proofs need a contraction, but the step times l2 is too small for float64 to show one. "
                "Raise l2, or scale the features alike so that a larger step is allowed."
            )
        size = self.first.problem.size
        self.bias, self.spread = sent_errors(
            self.stages.batch_spread,
            noise_moments(conditions.noise, size, rounds),
            _link_moments(conditions.uplink, "uplink", size),
        )
        # A compressed broadcast is known before the client steps, so it counts as bias.
        received = _link_moments(conditions.downlink, "downlink", size).norm(K)
        self.bias = self.bias + self.stages.gains[:, None] * received[:, None]
        check_variance(self.spread[:, 0], self.bias[:, 0], conditions.noise)

    def frame(self, rounds: int, delta: float) -> pd.DataFrame:
        round = np.arange(rounds + 1.0)
        # The server's running sum never forgets its rounding, which is in proportion to the largest errors.
        kept = self._rounding(round) * self._memory(round) ** 2
        lasting = kept[:, None] * (self.bias + self.spread).max((0, 2))
        curves = []
        for route in self.routes():
            moments = route.moments(rounds).reshape(rounds + 1, -1)
            moments[1:] += lasting[1:, : moments.shape[1]]
            curves.append(Curve.from_moments(route.name, moments, delta))
        return tightest("round", curves, self.allowance(round))

    def routes(self) -> list[Route]:
        routes = [self._stacked(), self._server() if self.p.min() == 1 else self._blocks()]
        participation = self.conditions.participation or Participation()
        alike = self.first.equal_weights and np.ptp(self.p) == 0 and participation.independent
        if alike and self.p.min() < 1 and len(self.stages.gains) == 1 and not self.bias.any():
            with suppress(NoGuarantee):
                routes.append(self._averaging())
        return routes

    def message_lengths(self, rounds: int) -> Array:
        """For each client, a bound on the mean length of a difference that it is sent or sends.

        Such a difference joins two points, each within the stacked distance of where it should be.
        """
        return 2 * self._stacked().moments(rounds).max() / np.sqrt(self.first.weights * self.p)

    def allowance(self, round: Array) -> Array:
        """Room for float64: in each round's gradient and in the server's running sum, and in the optimum."""
        stages = self.stages
        size = stages.size.max() + self.starts.max()
        each = stages.gradient_rounding.max() + self._rounding(round) * size
        return each * self._memory(round) + stages.optimum_error.max()

    def _rounding(self, round: Array) -> Array:
        return EPSILON * (round + len(self.p) + 8)

    def _memory(self, round: Array) -> Array:
        """How far an error of length 1 in every round can have moved the model."""
        rounds = np.minimum(round + 1, 1 / (1 - self.stages.stacked_gain.max()))
        return rounds * np.sqrt(self.p.max() / self.p.min())

    def _stacked(self) -> Route:
        weights, zeta = self._sum(self.first.weights), self.stages.stacked_gain
        bias, spread = (np.sqrt(part[:, 0] ** 2 @ weights) for part in (self.bias, self.spread))
        start, drift = float(np.sqrt(self.first.weights @ self.starts**2)), self.stages.stacked_drift

        def moments(steps: int) -> Array:
            return bounds.contraction_rms(
                zeta=zeta, p=self.p, start=start, bias=bias, spread=spread, drift=drift, steps=steps
            )

        rate = np.array([bounds.mean_rate(zeta=zeta[0], p=self.p)])
        limit = bounds.contraction_rms_limit(zeta=zeta[0], p=self.p, bias=bias[:1], spread=spread[:1])
        return Route("B2", moments, start, rate, limit)

    def _blocks(self) -> Route:
        def moments(steps: int) -> Array:
            least, most = -self._worst(-self.p), self._worst(self.p)
            return bounds.block_moments(
                gain=self.stages.gains,
                weights=self._sum(self.first.weights),
                p=least,
                p_most=None if np.array_equal(least, most) else most,
                start=self._worst(self.starts),
                bias=self.bias,
                spread=self.spread,
                drift=self.stages.drifts,
                steps=steps,
            )

        zeta, p = self.stages.gains[0].max(), self.p.min()
        limit = bounds.moment_limit(zeta=zeta, bias=self.bias[0].max(1), spread=self.spread[0].max(1))
        rate = (1 - p + p * zeta**K) ** (1 / K)
        return Route("B3", moments, float(self.first.weights @ self.starts), rate, limit)

    def _server(self) -> Route:
        """If all take part, the server's model is one block, and its error a sum of independent ones."""
        weights, zeta = self._sum(self.first.weights), self.stages.server_gain
        bias, spread = self.bias @ weights, self.spread @ weights
        parts = np.hypot.reduce(self.spread * np.sqrt(self._sum(self.first.weights**2)), axis=2)

        def moments(steps: int) -> Array:
            return bounds.block_moments(
                gain=zeta[:, None],
                weights=1,
                start=self.server_start,
                bias=bias[..., None],
                spread=spread[..., None],
                spread_of_parts=parts[..., None],
                drift=self.stages.server_drift[:, None],
                steps=steps,
            )

        limit = np.fmin(
            bounds.moment_limit(zeta=zeta[0], bias=bias[0], spread=spread[0]),
            bounds.contraction_rms_limit(zeta=zeta[0], bias=bias[0], spread=np.sqrt(K - 1) * parts[0]),
        )
        return Route("B3", moments, self.server_start, np.full(len(K), zeta[0]), limit)

    def _averaging(self) -> Route:
        first = self.first
        scatter = self.lr * np.sqrt(np.mean(first.gradient_norms**2)) + 2 * first.optimum_error
        recursion = bounds.server_recursion(
            clients=len(self.p),
            p=self.p[0],
            lr=self.lr,
            mu=first.mu,
            smoothness=first.smoothness,
            largest_smoothness=first.client_smoothness.max(),
            start=self.server_start,
            disagreement=scatter,
            spread=np.sqrt(self.spread[:, 0] ** 2 @ self._sum(first.weights)).max(),
        )
        return Route(
            "B6", recursion.rms, recursion.start**0.5, *np.sqrt([[recursion.rate], [recursion.limit]])
        )

    def _stage(self, stage: tuple[Constants, float], previous: tuple[Constants, float]) -> tuple[object, ...]:
        (constants, lr), (before, earlier_lr) = stage, previous
        shares, first = constants.problem.weights, self.first.problem.weights
        if shares.shape != first.shape or not np.allclose(shares, first, rtol=4 * EPSILON, atol=0):
            raise NoGuarantee(
                "The proofs need each client to keep its weight, but their sizes change between rounds. "
                'Keep their sizes fixed, or give every client rows and use weights="equal".'
            )
        gains = self._gains(constants, lr)
        doubt = 0.0 if stage == previous else constants.optimum_error + before.optimum_error
        if constants is before:
            drifts = abs(lr - earlier_lr) * constants.gradient_norms + doubt
        else:
            drifts = np.linalg.norm(_fixed_blocks(*stage) - _fixed_blocks(*previous), axis=1) + doubt
        return (
            self._worst(gains.clients),
            gains.stacked,
            gains.server,
            self._worst(lr * constants.batch_spread(self.batch_size)),
            self._worst(drifts),
            np.sqrt(constants.weights @ drifts**2),
            np.linalg.norm(constants.optimum - before.optimum) + doubt,
            constants.optimum_error,
            lr * constants.gradient_rounding,
            np.linalg.norm(constants.optimum) + lr * constants.gradient_norms.max(),
        )

    @staticmethod
    def _gains(constants: Constants, lr: float) -> bounds.Gains:
        return bounds.federated_gains(
            lr=lr,
            mu=constants.mu,
            smoothness=constants.smoothness,
            client_mu=constants.client_mu,
            client_smoothness=constants.client_smoothness,
            weights=constants.weights,
        )

    def _worst(self, by_client: Array) -> Array:
        return np.maximum.reduceat(by_client[..., self.order], self.edges, axis=-1)

    def _sum(self, by_client: Array) -> Array:
        return np.add.reduceat(by_client[self.order], self.edges)


def _fixed_blocks(constants: Constants, lr: float) -> Array:
    return constants.optimum - lr * constants.gradients


def _link_moments(link: Compressor | None, name: str, size: int) -> Moments:
    moments = Moments() if link is None else link.moments(size, contractive=True)
    if moments is None:
        raise NoGuarantee(
            f"The proofs need a fixed bound on each error, but that of {name}={type(link).__name__} grows "
            "with the message. Use fp.Round, or rely on result.certificate."
        )
    return moments
