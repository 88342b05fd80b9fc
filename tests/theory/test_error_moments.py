import numpy as np
from numpy.testing import assert_allclose

from fedpoint.conditions.moments import Moments
from fedpoint.theory.bounds import ORDERS
from fedpoint.theory.error_moments import sent_errors


def sent(batch=0.0, bias=0.0, spread=0.0, uplink=None):
    """The bias and the spread, at orders 2 and 3."""
    batch, bias, spread = (np.full((1, len(ORDERS), 1), value) for value in (batch, bias, spread))
    return np.array(sent_errors(batch, (bias, spread), uplink or Moments()))[:, 0, [0, 2], 0]


def test_centred_sources_add_in_squares():
    assert_allclose(sent(batch=3, bias=1, spread=4), [[1, 1], [5, 34**0.5]])
    assert_allclose(sent(spread=4, uplink=Moments(s=3.0)), [[0, 0], [5, 34**0.5]])


def test_a_source_known_only_by_its_norm_counts_twice_beside_noise():
    assert_allclose(sent(uplink=Moments.bounded(0.5)), [[0.5, 0.5], [0, 0]])
    assert_allclose(sent(spread=0.51, uplink=Moments.bounded(0.5)), [[0.5, 0.5], [1.01, 1.51]])
