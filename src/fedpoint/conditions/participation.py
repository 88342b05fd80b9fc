"""Who takes part in a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpoint import streams
from fedpoint.errors import InputError, check_count
from fedpoint.streams import Indices

_DRAWS_AT_ONCE = 2**14
_ROUNDS_AT_ONCE = 16

Queue = dict[str, NDArray[Any]]


class Arrivals(NamedTuple):
    """The (trial, client) pairs of one round, in order of client and then trial."""

    trial: Indices
    client: Indices
    staleness: Indices | None = None


@dataclass(frozen=True, eq=False)
class Participation:
    """Everyone, in every round. The other kinds of participation override `draw`."""

    independent: ClassVar[bool] = True
    """Whether clients are drawn independently of each other."""

    def check(self, population: int) -> None:
        """Refuse a population that this participation does not fit."""

    def probabilities(self, population: int) -> NDArray[np.float64] | None:
        """Each client's exact chance per round, or None if rounds depend on each other."""
        return np.ones(population)

    def mean_size(self, population: int) -> float:
        """How many clients take part in a round, on average."""
        chances = self.probabilities(population)
        return population if chances is None else float(chances.sum())

    def start(self, seed: int, trials: Indices, population: int) -> Queue:
        """The state that `draw` advances, if rounds depend on each other."""
        return {}

    def draw(self, seed: int, trials: Indices, round: int, population: int, queue: Queue) -> Arrivals:
        """The cohort of each trial. `trials` holds the trials' stream numbers; the result indexes it."""
        return _from_mask(np.ones((population, len(trials)), bool))


def _from_mask(mask: NDArray[np.bool_]) -> Arrivals:
    cells = mask.ravel().nonzero()[0]
    client = cells // mask.shape[1]
    return Arrivals(cells - client * mask.shape[1], client)


def _from_table(clients: Indices) -> Arrivals:
    """From `[trials, size]` client numbers."""
    trials = len(clients)
    client, trial = np.divmod(np.sort(clients * trials + np.arange(trials)[:, None], axis=None), trials)
    return Arrivals(trial, client)


def _check_fits(name: str, size: int, population: int) -> None:
    if size > population:
        raise InputError(
            f"participation={name}({size}) needs {size} clients, but the population has {population}. "
            f"Choose a size of at most {population}."
        )


def _check_one_each(name: str, values: object, population: int) -> None:
    if np.ndim(values) and (count := len(np.asarray(values))) != population:  # type: ignore[arg-type]
        raise InputError(f"{name} has {count} entries for {population} clients. Give one, or one per client.")


@dataclass(frozen=True, eq=False)
class Cohort(Participation):
    """`size` clients a round, drawn uniformly without replacement."""

    size: int
    independent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_count("Cohort's size", self.size)

    def check(self, population: int) -> None:
        _check_fits("Cohort", self.size, population)

    def probabilities(self, population: int) -> NDArray[np.float64]:
        return np.full(population, self.size / population)

    def draw(self, seed: int, trials: Indices, round: int, population: int, queue: Queue) -> Arrivals:
        rounds = _rounds_around(round, self.size * len(trials))
        return _cohorts(self.size, seed, trials.tobytes(), rounds, population)[round - rounds.start]


def _rounds_around(round: int, draws: int) -> range:
    """The rounds to draw together. Drawing a small round on its own would be nearly all overhead."""
    count = min(max(1, _DRAWS_AT_ONCE // draws), _ROUNDS_AT_ONCE)
    return range(first := round - round % count, first + count)


@lru_cache(maxsize=1)
def _cohorts(size: int, seed: int, trials: bytes, rounds: range, population: int) -> list[Arrivals]:
    keys = streams.keys(seed, "cohort", np.frombuffer(trials, np.int64), rounds, 0)
    chosen = streams.choose(keys.ravel(), np.full(keys.size, population), size)
    return [_from_table(clients) for clients in chosen.reshape(*keys.shape, size)]


@dataclass(frozen=True, eq=False)
class Bernoulli(Participation):
    """Each client takes part independently with probability `p`: one number, or one per client."""

    p: float | Sequence[float] | NDArray[np.float64]

    def __post_init__(self) -> None:
        p = np.array(np.asarray(self.p), float)
        if p.ndim > 1 or not ((p >= 0) & (p <= 1)).all() or not p.any():
            raise InputError(
                f"Bernoulli's p must be a probability above 0 and at most 1, or one per client, not {self.p}."
            )
        object.__setattr__(self, "p", p if p.ndim else float(p))

    def check(self, population: int) -> None:
        _check_one_each("Bernoulli's p", self.p, population)

    def probabilities(self, population: int) -> NDArray[np.float64]:
        return np.full(population, self.p)

    def draw(self, seed: int, trials: Indices, round: int, population: int, queue: Queue) -> Arrivals:
        rounds = _rounds_around(round, population * len(trials))
        return _attendance(self, seed, trials.tobytes(), rounds, population)[round - rounds.start]


@lru_cache(maxsize=1)
def _attendance(rule: Bernoulli, seed: int, trials: bytes, rounds: range, population: int) -> list[Arrivals]:
    keys = streams.keys(
        seed, "cohort", np.frombuffer(trials, np.int64), rounds, np.arange(population)[:, None]
    )
    present = streams.fractions(keys) < np.asarray(rule.p).reshape(-1, 1)
    trial, line, _ = _from_mask(present.reshape(-1, present.shape[2]))
    client = line - line // population * population
    edges = line.searchsorted(np.arange(len(rounds) + 1) * population).tolist()
    return [Arrivals(trial[first:last], client[first:last]) for first, last in pairwise(edges)]


@dataclass(frozen=True, eq=False)
class Trace(Participation):
    """A recorded table of who was there: a row per round, a column per client."""

    mask: ArrayLike

    def __post_init__(self) -> None:
        mask = np.asarray(self.mask)
        if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
            raise InputError("Trace's mask must be a rounds x clients table of true and false, or 1 and 0.")
        object.__setattr__(self, "mask", mask.astype(bool))

    def check(self, population: int) -> None:
        _check_one_each("A row of Trace's mask", np.asarray(self.mask).T, population)

    def check_rounds(self, rounds: int) -> None:
        if rounds > (recorded := len(np.asarray(self.mask))):
            raise InputError(f"The Trace records {recorded} rounds, not {rounds}. Extend it or run fewer.")

    def probabilities(self, population: int) -> None:
        return None

    def draw(self, seed: int, trials: Indices, round: int, population: int, queue: Queue) -> Arrivals:
        self.check_rounds(round + 1)
        return _from_mask(np.asarray(self.mask)[round, :, None].repeat(len(trials), 1))


@dataclass(frozen=True, eq=False)
class Buffered(Participation):
    """Asynchrony as in FedBuff, on a simulated clock: a round ends when `size` updates have arrived.

    Every client works all the time, on the model that it last received. It gets a new one at the end of the
    round that used its update. An update that is `s` rounds stale is divided by `sqrt(1 + s)`.

    `delays` is the mean seconds per job (one number, or one per client), drawn exponentially, or a function
    `(client, round) -> seconds` for the job that the client starts before that round.
    """

    size: int
    delays: float | Sequence[float] | NDArray[np.float64] | Callable[[int, int], float] = 1.0
    independent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_count("Buffered's size", self.size)
        if not callable(self.delays):
            object.__setattr__(self, "delays", _checked_seconds(self.delays))

    def check(self, population: int) -> None:
        _check_fits("Buffered", self.size, population)
        _check_one_each("Buffered's delays", self.delays, population)

    def mean_size(self, population: int) -> float:
        return self.size

    def probabilities(self, population: int) -> None:
        return None

    def start(self, seed: int, trials: Indices, population: int) -> Queue:
        trial, client = np.divmod(np.arange(len(trials) * population), population)
        due = self._durations(seed, trials[trial], 0, client).reshape(len(trials), population)
        return {"due": due, "started": np.zeros(due.shape, np.int64), "clock": np.zeros(len(trials))}

    def draw(self, seed: int, trials: Indices, round: int, population: int, queue: Queue) -> Arrivals:
        due, started = queue["due"], queue["started"]
        first = due.argsort(axis=1, kind="stable")[:, : self.size]
        queue["clock"] = np.take_along_axis(due, first, 1)[:, -1]
        trial, client, _ = _from_table(first)
        staleness = round - started[trial, client]
        started[trial, client] = round + 1
        due[trial, client] = queue["clock"][trial] + self._durations(seed, trials[trial], round + 1, client)
        return Arrivals(trial, client, staleness)

    def _durations(self, seed: int, trial: Indices, round: int, client: Indices) -> NDArray[np.float64]:
        if callable(self.delays):
            return _checked_seconds([self.delays(int(one), round) for one in client])
        means = np.asarray(self.delays)
        exponential = -np.log(streams.fractions(streams.keys(seed, "delay", trial, round, client)))
        return exponential * (means[client] if means.ndim else means)


def _checked_seconds(delays: ArrayLike) -> NDArray[np.float64]:
    seconds = np.array(np.asarray(delays), float)
    if seconds.ndim > 1 or not (np.isfinite(seconds) & (seconds > 0)).all():
        raise InputError(f"Buffered's delays must be finite seconds above 0, not {delays!r}.")
    return seconds
