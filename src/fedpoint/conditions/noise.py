"""Additive errors, independent from entry to entry. A scale is a number or a function of the round."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedpoint import streams
from fedpoint.conditions.moments import Floats, Moments
from fedpoint.errors import check_number
from fedpoint.streams import Keys

type Scale = float | Callable[[int], float]

_log_gamma = np.vectorize(math.lgamma, otypes=[float])
_ENTRIES_IN_CACHE = 2**17


@dataclass(frozen=True)
class Noise(ABC):
    """A law of errors. A new kind has a `scale`, and gives its draws and its moments at scale 1."""

    if TYPE_CHECKING:

        @property
        def scale(self) -> Scale: ...

    def __post_init__(self) -> None:
        if not callable(self.scale):
            self.scale_at(0)

    def scale_at(self, round: int) -> float:
        scale = self.scale(round) if callable(self.scale) else self.scale
        when = f" in round {round}" if callable(self.scale) else ""
        check_number(f"{type(self).__name__}'s scale{when}", scale, least=0)
        return float(scale)

    def sample(self, keys: Keys, size: int, round: int, like: Tensor) -> Tensor:
        """`[N, size]` errors, a row for each key, with the dtype and device of `like`."""
        return self.sample_at_scale(keys, size, self.scale_at(round), like)

    def sample_at_scale(self, keys: Keys, size: int, scale: float, like: Tensor) -> Tensor:
        if scale == 0:
            return like.new_zeros(len(keys), size)
        # In half precision a uniform number could round to 0 or 1, whose quantiles are infinite.
        precise = like if like.element_size() >= 4 else like.new_empty(0, dtype=torch.float32)
        rows = max(1, _ENTRIES_IN_CACHE // max(size, 1))
        if rows >= len(keys) or not like.is_cpu:
            return self._unit_sample(keys, size, precise).mul_(scale).to(like.dtype)
        out = like.new_empty(len(keys), size)
        for first in range(0, len(keys), rows):
            drawn = self._unit_sample(keys[first : first + rows], size, precise)
            torch.mul(drawn, scale, out=out[first : first + rows])
        return out

    def moments(self, size: int, round: int) -> Moments:
        """Proved moments of the length of `size` entries."""
        return self._unit_moments(size).scaled(self.scale_at(round))

    @abstractmethod
    def _unit_sample(self, keys: Keys, size: int, like: Tensor) -> Tensor: ...

    @abstractmethod
    def _unit_moments(self, size: int) -> Moments: ...


@dataclass(frozen=True)
class Gaussian(Noise):
    """Normal entries with mean 0 and standard deviation `scale`."""

    scale: Scale

    def _unit_sample(self, keys: Keys, size: int, like: Tensor) -> Tensor:
        return streams.normal(keys, size, like)

    def _unit_moments(self, size: int) -> Moments:
        return Moments(s=lambda k: 2**0.5 * np.exp((_log_gamma((size + k) / 2) - math.lgamma(size / 2)) / k))


@dataclass(frozen=True)
class Uniform(Noise):
    """Entries uniform on `[-scale, scale]`."""

    scale: Scale

    def _unit_sample(self, keys: Keys, size: int, like: Tensor) -> Tensor:
        return streams.uniform(keys, size, like).mul_(2).sub_(1)

    def _unit_moments(self, size: int) -> Moments:
        return Moments(s=lambda k: (k + 1) ** (-1 / k)).stacked(size)


@dataclass(frozen=True)
class Weibull(Noise):
    """Entries `scale * E^theta` with E exponential, so of Weibull shape `1 / theta`, and a random sign.

    The tail is as light as a Gaussian's at theta = 0.5, exponential at 1, and heavier above. With
    `signed=False` every entry is positive, with mean `scale * Gamma(1 + theta)`: a bias.
    """

    theta: float
    scale: Scale
    signed: bool = True

    def __post_init__(self) -> None:
        check_number("Weibull's theta", self.theta, least=0)
        super().__post_init__()

    def _unit_sample(self, keys: Keys, size: int, like: Tensor) -> Tensor:
        uniform = streams.uniform(keys, size, like)
        if not self.signed:
            return self._quantile(uniform)
        # The sign and the magnitude of a number uniform on (-1, 1) are independent.
        return self._quantile(uniform.mul_(2).sub_(1).abs()).copysign_(uniform)

    def _quantile(self, tail: Tensor) -> Tensor:
        exponential = tail.log_().neg_()
        if self.theta in (0.5, 1, 2):
            return exponential.pow_(self.theta)
        return exponential.log_().mul_(self.theta).exp_()  # Several times faster than a general power.

    def _unit_moments(self, size: int) -> Moments:
        if self.signed:
            return Moments(s=lambda k: np.exp(_log_gamma(1 + self.theta * k) / k)).stacked(size)
        log_mean = math.lgamma(1 + self.theta)

        def spread(k: Floats) -> Floats:
            log_moment = _log_gamma(1 + self.theta * k)
            ratio = np.exp(k * log_mean - log_moment)
            # The variance is exact. Higher orders use |X - EX| <= max(X, EX).
            return np.exp(log_moment / k) * np.where(k > 2, 1 + ratio, np.abs(1 - ratio)) ** (1 / k)

        return Moments(lambda k: np.exp(log_mean), spread).stacked(size)


@dataclass(frozen=True)
class StudentT(Noise):
    """`scale` times Student's t with `df` degrees of freedom. Only moments of order below `df` exist."""

    df: float
    scale: Scale

    def __post_init__(self) -> None:
        check_number("StudentT's df", self.df, above=0)
        super().__post_init__()

    def _unit_sample(self, keys: Keys, size: int, like: Tensor) -> Tensor:
        # One coordinate of a two-dimensional t, whose radius has a quantile function in closed form.
        uniform = streams.uniform(keys, 2 * size, like)
        radius = uniform[:, :size].log().mul_(-2 / self.df).expm1_().mul_(self.df).sqrt_()
        return radius.mul_(uniform[:, size:].mul(math.pi).cos_())

    def _unit_moments(self, size: int) -> Moments:
        def spread(k: Floats) -> Floats:
            exists = k < self.df
            log_moment = _log_gamma((k + 1) / 2) + _log_gamma(np.where(exists, (self.df - k) / 2, 1))
            log_moment -= math.lgamma(0.5) + math.lgamma(self.df / 2)
            return np.where(exists, math.sqrt(self.df) * np.exp(log_moment / k), np.inf)

        return Moments(0.0 if self.df > 1 else math.inf, spread).stacked(size)
