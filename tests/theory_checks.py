"""Whether a guarantee holds of many trials, with room for the trials' own randomness."""

import numpy as np
from scipy import stats


def distances(history):
    clock = "round" if "round" in history else "step"
    return history.pivot(index=clock, columns="trial", values="distance")


def violations(history, guarantee, delta):
    """The columns that the trials refute in some round. A true bound has a 1e-6 chance of that."""
    table = distances(history)
    seen, bounds = table.to_numpy(), guarantee.iloc[table.index]
    assert np.isfinite(seen).all()
    assert np.isfinite(bounds[["rms", "quantile"]]).all(axis=None)
    rounds, trials = seen.shape
    squares = seen**2
    least_mean = squares.mean(1) - stats.norm.isf(1e-6 / rounds) * squares.std(1) / np.sqrt(trials)
    misses = (seen > bounds[["quantile"]].to_numpy()).sum(1)
    refuted = {
        "rms": least_mean > bounds["rms"] ** 2,
        "quantile": misses > stats.binom.isf(1e-6 / rounds, trials, delta),
    }
    return {column for column, by_round in refuted.items() if by_round.any()}
