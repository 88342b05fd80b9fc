"""Four unreliable sensors track a target that moves in a circle, with a bound on how far they lag."""

import math

import numpy as np

import fedpoint as fp
from fedpoint import operators as ops

sensors, turn = 4, 0.02


def target(step):
    return np.array([math.cos(turn * step), math.sin(turn * step)])


def operator(step):
    """Each sensor moves halfway to the sensors' mean, and then 30% of the way to the target."""
    return ops.affine(0.7, 0.3 * target(step)) @ ops.relax(ops.project_consensus(), 0.5)


result = fp.iterate(
    operator,
    np.zeros((sensors, 2)),
    steps=200,
    participation=fp.Bernoulli(0.7),
    noise=fp.Weibull(theta=1, scale=0.01),
    trials=200,
    fixed_point=target,
    drift=turn * math.sqrt(sensors),  # Each of the blocks moves by at most `turn`.
)

observed = (result.history.distance**2).groupby(result.history.step).mean() ** 0.5
bound = result.guarantee(delta=0.01)
print(
    f"Root mean square distance: {observed.iloc[-1]:.3f}, and proved to be at most {bound.rms.iloc[-1]:.3f}"
)
print(f"With probability 99% the last distance is at most {bound['quantile'].iloc[-1]:.3f}")
