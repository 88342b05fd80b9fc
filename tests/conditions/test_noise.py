import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import fedpoint as fp
from fedpoint import streams

KEYS = streams.keys(0, "test", 0, 0, np.arange(200))
DOUBLE = torch.zeros((), dtype=torch.float64)
LAWS = [
    (fp.Gaussian(2.0), stats.norm(scale=2)),
    (fp.Uniform(2.0), stats.uniform(-2, 4)),
    (fp.Weibull(2, 3.0), stats.dweibull(0.5, scale=3)),
    (fp.Weibull(0.7, 3.0, signed=False), stats.weibull_min(1 / 0.7, scale=3)),
    (fp.StudentT(4.5, 2.0), stats.t(4.5, scale=2)),
]


@pytest.mark.parametrize(("noise", "law"), [*LAWS, (fp.StudentT(1, 1.0), stats.cauchy())])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_follow_the_law(noise, law, dtype):
    drawn = noise.sample(KEYS, 101, 0, DOUBLE.to(dtype))
    assert (drawn.shape, drawn.dtype) == ((200, 101), dtype)
    assert stats.kstest(drawn.flatten(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("noise", [noise for noise, _ in LAWS])
def test_a_row_depends_on_its_key_alone(noise):
    together = noise.sample(KEYS, 1001, 0, DOUBLE)
    assert torch.equal(noise.sample(KEYS[170:171], 1001, 0, DOUBLE)[0], together[170])
    assert noise.sample(KEYS[:0], 3, 0, DOUBLE).shape == (0, 3)
    assert noise.sample(KEYS, 1001, 0, DOUBLE.bfloat16()).isfinite().all()


@pytest.mark.parametrize(("noise", "law"), LAWS)
def test_moments_against_scipy(noise, law):
    moments, mean, variance = noise.moments(9, 0), law.mean(), law.var()
    assert_allclose([moments.bias(2), moments.spread(2)], [3 * mean, 3 * law.std()], atol=1e-12)
    fourth = 9 * (law.stats("k") + 3) * variance**2 + 72 * variance**2
    assert fourth**0.25 * (1 - 1e-12) <= moments.spread(4)


def test_exact_and_missing_moments():
    assert_allclose(fp.Gaussian(1).moments(10, 0).spread([2, 4]), [10**0.5, 120**0.25])
    assert_allclose(fp.Weibull(1, 1).moments(1, 0).spread(4), 24**0.25)
    assert_allclose(fp.Weibull(1, 1, signed=False).moments(1, 0).spread(4), 25**0.25)
    assert np.isfinite(fp.StudentT(3, 1).moments(1, 0).spread([2, 2.9, 3, 4])).tolist() == [1, 1, 0, 0]
    assert fp.StudentT(1, 1).moments(1, 0).bias(2) == np.inf


def test_the_scale_may_follow_the_round():
    vanishing = fp.Gaussian(lambda round: 1 / (1 + round))
    assert torch.equal(vanishing.sample(KEYS, 4, 3, DOUBLE), fp.Gaussian(0.25).sample(KEYS, 4, 3, DOUBLE))
    assert vanishing.moments(4, 3).spread(2) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fp.Gaussian(-1), "Gaussian's scale"),
        (lambda: fp.Weibull(-1, 1), "theta"),
        (lambda: fp.StudentT(0, 1), "df"),
        (lambda: fp.Uniform(lambda round: 1 - round).sample(KEYS, 1, 2, DOUBLE), "scale in round 2"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fp.InputError, match=message):
        mistake()
