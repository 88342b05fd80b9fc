"""The bounds against exact moments of random linear systems. Each must hold, and be attained."""

from itertools import product

import numpy as np
import pytest

from fedpoint import bounds

STEPS = 40


def masks(blocks):
    return np.array(list(product((0.0, 1.0), repeat=blocks)))


def independent_chances(p):
    return np.where(masks(len(p)), p, 1 - p).prod(axis=1)


def dependent_chances(rng, blocks):
    chances = rng.dirichlet(np.full(2**blocks, 0.5))
    return chances, np.minimum(chances @ masks(blocks), 1)


def second_moments(matrix, chances, first, *, bias=0.0, deviation=0.0, move=0.0):
    """`E[d d']` after each step of `d <- d + u * (matrix (d - move) + bias + noise - (d - move)) - move`."""
    size = len(matrix)
    active = masks(size)
    maps = np.tile(np.eye(size + 1), (len(active), 1, 1))
    maps[:, :size, :size] += active[:, :, None] * (matrix - np.eye(size))
    maps[:, :size, size] = active * bias - maps[:, :size, :size] @ np.broadcast_to(move, size)
    noise = np.diag(np.append(chances @ active * deviation**2, 0))
    moments = [np.outer(np.append(first, 1), np.append(first, 1))]
    for _ in range(STEPS):
        moments.append(np.tensordot(chances, maps @ moments[-1] @ maps.transpose(0, 2, 1), 1) + noise)
    return np.array(moments)[:, :size, :size]


def sometimes(rng, size):
    return rng.normal(size=size) * rng.choice([0, 0.1, 1])


def with_norm(rng, size, norm):
    matrix = rng.normal(size=(size, size))
    return norm * matrix / np.linalg.norm(matrix, 2)


def assert_holds_and_is_sharp(ratios, slack=1e-6):
    assert np.min([ratio.min() for ratio in ratios]) >= 1 - 1e-9
    assert np.min([ratio[-1].min() for ratio in ratios]) <= 1 + slack


def test_b2_and_proposition_1():
    rng, ratios, norm = np.random.default_rng(0), [], np.linalg.norm
    for _ in range(300):
        size, zeta = rng.integers(1, 4), rng.uniform(0.1, 0.99)
        chances, p = dependent_chances(rng, size)
        first, (bias, deviation, move) = rng.normal(size=size), (sometimes(rng, size) for _ in range(3))
        matrix = with_norm(rng, size, zeta)
        moments = second_moments(matrix, chances, first, bias=bias, deviation=deviation, move=move)
        common = {"zeta": zeta, "p": p, "start": norm(first), "drift": norm(move), "steps": STEPS}
        rms = bounds.contraction_rms(**common, bias=norm(bias), spread=norm(deviation))
        ratios.append(rms / np.sqrt(np.trace(moments, axis1=1, axis2=2)))
        if not bias.any() and not deviation.any() and not move.any():
            assert (bounds.mean_distance(**common) >= rms * (1 - 1e-9)).all()
    assert_holds_and_is_sharp(ratios)


def test_b3_and_proposition_1_on_every_path():
    """Two blocks, four steps, dependent updates, and skewed two-point errors that both blocks share."""
    rng, ratios, orders = np.random.default_rng(1), [], np.array([2, 2.5, 4, 8])
    for case in range(150):
        matrix = with_norm(rng, 2, rng.uniform(0.1, 0.99)) * (np.eye(2) if case % 2 else 1)
        chances, p = dependent_chances(rng, 2)
        rare = rng.uniform(0.02, 0.5)
        kicks, odds = np.array([1 - rare, -rare]), np.array([rare, 1 - rare])
        first, (bias, scale, move) = rng.normal(size=2), (sometimes(rng, 2) for _ in range(3))
        paths, mass, truth = first[None], np.ones(1), []
        for _ in range(4):
            paths = paths - move
            fresh = (paths @ matrix.T + bias)[:, None] + kicks[:, None] * scale
            paths = np.where(masks(2), fresh[:, :, None], paths[:, None, None]).reshape(-1, 2)
            mass = (mass[:, None, None] * odds[:, None] * chances).ravel()
            truth.append((mass @ np.linalg.norm(paths, axis=1)[:, None] ** orders) ** (1 / orders))
        spread = ((odds @ abs(kicks[:, None]) ** orders) ** (1 / orders))[:, None] * abs(scale)
        moments = bounds.block_moments(
            gain=abs(matrix),
            p=p,
            start=abs(first),
            bias=abs(bias),
            spread=spread,
            drift=abs(move),
            steps=4,
            orders=orders,
        )
        ratios.append(moments[1:] / truth)
        mean = bounds.mean_distance(
            zeta=np.linalg.norm(matrix, 2),
            p=p,
            start=np.linalg.norm(first),
            error=np.linalg.norm([bias, spread[0]]),
            drift=np.linalg.norm(move),
            steps=4,
        )
        assert mean[-1] >= mass @ np.linalg.norm(paths, axis=1)
    assert_holds_and_is_sharp(ratios)


def test_b3_for_the_server_is_b3_with_a_rank_one_gain():
    gain, weights = np.array([0.5, 0.9]), np.array([1.0, 0.0])
    common = {"p": (0.3, 0.8), "start": (1, 2), "spread": 0.1, "steps": 9}
    alone = bounds.block_moments(gain=0.5, p=0.3, start=1, spread=0.1, steps=9)
    assert bounds.block_moments(gain=gain, weights=weights, **common) == pytest.approx(alone)


def test_b3_with_a_range_of_probabilities_covers_each_one_in_it():
    common = {"gain": (0.5, 0.9), "weights": (0.4, 0.6), "start": (0, 5), "spread": 0.5, "steps": 30}
    ranged = bounds.block_moments(p=0.2, p_most=0.7, **common)
    for p in product((0.2, 0.4, 0.7), repeat=2):
        assert (ranged >= bounds.block_moments(p=p, **common) * (1 - 1e-12)).all()


def test_b4():
    rng, ratios = np.random.default_rng(2), []
    for _ in range(200):
        size, alpha = rng.integers(1, 4), rng.uniform(0.1, 0.95)
        matrix = (1 - alpha) * np.eye(size) + alpha * np.linalg.qr(rng.normal(size=(size, size)))[0]
        matrix = matrix if size > 1 else np.array([[1 - 2 * alpha]])
        chances, p = dependent_chances(rng, size)
        first, deviation, gap = rng.normal(size=size), sometimes(rng, size), np.eye(size) - matrix
        moments = second_moments(matrix, chances, first, deviation=deviation)
        squares = np.trace(gap @ moments @ gap.T, axis1=1, axis2=2)[:-1]
        bound = bounds.averaged_residual(
            alpha=alpha, p=p, start=abs(first), spread=np.linalg.norm(deviation), steps=STEPS
        )
        ratios.append(bound[1:] / np.maximum(squares.cumsum() / np.arange(1, STEPS + 1), 1e-200))
    assert_holds_and_is_sharp(ratios)


def server_truth(curvatures, weights, lr, p, first, deviation):
    matrix = np.outer(1 - lr * curvatures, weights)
    chances = independent_chances(np.full(len(weights), p))
    return np.sqrt(weights @ second_moments(matrix, chances, first, deviation=deviation) @ weights)


def test_b5_with_unequal_weights():
    rng, ratios = np.random.default_rng(3), []
    for _ in range(200):
        size = rng.integers(1, 5)
        curvatures, weights = rng.uniform(0.05, 1, size), rng.dirichlet(np.ones(size))
        lr, p, mean = rng.uniform(0.05, 1.95) / curvatures.max(), rng.uniform(0.1, 1), weights @ curvatures
        first, deviation = rng.normal(size=size), sometimes(rng, size)
        gains = bounds.federated_gains(
            lr=lr,
            mu=mean,
            smoothness=mean,
            client_mu=curvatures * rng.integers(2),
            client_smoothness=curvatures,
            weights=weights,
        )
        truth = server_truth(curvatures, weights, lr, p, first, deviation)
        start, spread = np.sqrt(weights @ first**2), np.sqrt(weights @ deviation**2)
        b2 = bounds.contraction_rms(zeta=gains.stacked, p=p, start=start, spread=spread, steps=STEPS)
        b3 = bounds.block_moments(
            gain=gains.clients, weights=weights, p=p, start=abs(first), spread=abs(deviation), steps=STEPS
        )
        ratios += [b2 / truth, b3[:, 0] / truth]
    assert_holds_and_is_sharp(ratios)


def test_b6():
    rng, ratios = np.random.default_rng(4), []
    for _ in range(300):
        size = rng.integers(1, 6)
        curvatures, p = rng.uniform(0.05, 1, size), min(1, rng.uniform(0.1, 1.3))
        limit = 2 / max(curvatures.max(), p * curvatures.mean() + 6 * (1 - p) * curvatures.max() / size)
        lr, first, deviation = rng.uniform(0.05, 0.95) * limit, rng.normal(size=size), sometimes(rng, size)
        recursion = bounds.server_recursion(
            clients=int(size),
            p=p,
            lr=lr,
            mu=curvatures.mean(),
            smoothness=curvatures.mean(),
            largest_smoothness=curvatures.max(),
            start=abs(first.mean()),
            disagreement=first.std(),
            spread=np.sqrt(np.mean(deviation**2)),
        )
        truth = server_truth(curvatures, np.full(size, 1 / size), lr, p, first, deviation)
        # The exact moments cancel down to about 1e-8, where they are only rounding.
        ratios.append((recursion.rms(STEPS) / truth)[truth > 1e-3])
    assert_holds_and_is_sharp([ratio for ratio in ratios if len(ratio) > 1])


def test_b6_is_false_with_unequal_weights():
    weights = np.array([0.91, 0.03, 0.03, 0.03])
    claim = bounds.server_recursion(
        clients=4, p=1, lr=0.5, mu=1, smoothness=1, largest_smoothness=1, start=0, spread=1
    )
    assert server_truth(np.ones(4), weights, 0.5, 1, np.zeros(4), 1)[-1] > 1.8 * claim.rms(STEPS)[-1]
