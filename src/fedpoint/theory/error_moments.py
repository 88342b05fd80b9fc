"""Tables of the errors' moments, `[rounds or 1, orders, blocks or 1]`, for the bounds to step through."""

import numpy as np

from fedpoint.conditions.moments import Moments, plus_centred
from fedpoint.conditions.noise import Noise
from fedpoint.theory.bounds import ORDERS
from fedpoint.theory.bounds.arguments import Array

_K = np.array(ORDERS)[:, None]


def noise_moments(noise: Noise | None, size: int, rounds: int) -> tuple[Array, Array]:
    """The bias and the spread of `size` entries."""
    if noise is None:
        return np.zeros((1, *_K.shape)), np.zeros((1, *_K.shape))
    scales = np.array([noise.scale_at(round) for round in range(rounds if callable(noise.scale) else 1)])
    loudest = noise.moments(size, int(scales.argmax()))
    shares = (scales / (scales.max() or 1))[:, None, None]
    bias, spread = (np.where(shares > 0, part, 0) * shares for part in (loudest.bias(_K), loudest.spread(_K)))
    return bias, spread


def sent_errors(batch_spread: Array, noise: tuple[Array, Array], uplink: Moments) -> tuple[Array, Array]:
    """The bias and the spread of a minibatch step that gets noise and is then compressed."""
    spread = np.minimum(plus_centred(batch_spread, noise[1], _K), plus_centred(noise[1], batch_spread, _K))
    if uplink.norm_only:
        # Its mean is unknown, and taking that away can double a moment above the second.
        spread = spread + (spread[:, :1] > 0) * np.where(_K > 2, 2, 1) * uplink.bias(_K)
    elif not uplink.is_zero:
        spread = plus_centred(spread, uplink.spread(_K), _K)
    return noise[0] + uplink.bias(_K), spread
