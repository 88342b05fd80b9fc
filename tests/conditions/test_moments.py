import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedpoint.conditions.moments import Moments

ORDERS = np.array([2, 2.5, 4, 9, 64])


def exact_norms(lengths):
    return np.mean(np.abs(lengths)[:, None] ** ORDERS, axis=0) ** (1 / ORDERS)


def test_a_centred_term_adds_in_squares():
    assert_allclose(Moments(3.0, 4.0).norm([2, 2.5, 100]), [5, 33**0.5, 7])
    assert (Moments(3.0, 4.0).norm(ORDERS) >= exact_norms(np.array([1, 7]))).all()


def test_scaling_and_stacking():
    assert Moments(1.0, 3.0).scaled(-2).spread(4) == Moments(1.0, 3.0).stacked(4).spread(4) == 6
    assert Moments(np.inf, np.inf).scaled(0).is_zero


def test_the_minibatch_value():
    assert Moments.minibatch(np.ones(150), 10).spread(2) == pytest.approx(0.306529, abs=1e-6)
    assert Moments.minibatch(np.ones(150), 150).is_zero


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_the_minibatch_bound_holds_over_every_batch(batch_size):
    gradients = np.array([-9, -1, 0, 0.5, 1, 2, 2.5, 4])
    errors = np.mean(list(itertools.combinations(gradients, batch_size)), axis=1)
    bound = Moments.minibatch(np.abs(gradients), batch_size).spread(ORDERS)
    assert (exact_norms(errors) <= bound * (1 + 1e-12)).all()
    assert bound[0] == pytest.approx(exact_norms(errors)[0])
