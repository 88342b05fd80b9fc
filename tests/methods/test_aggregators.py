import numpy as np
import pytest
from scipy import stats
from small_federations import assert_close, bowls, end

import fedpoint as fp


def aggregated(aggregate, updates, sizes=None, **options):
    """One step of size 1 on a unit bowl ends at its centre."""
    method = fp.FedAvg(lr=1.0, local_steps=1, aggregate=aggregate)
    return end([0.0] * updates.shape[1], bowls(np.ones_like(updates), updates, sizes), method, 1, **options)


def updates(count):
    return np.random.default_rng(count).standard_cauchy((count, 6))


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_equal_weights_give_numpys_median_and_scipys_trimmed_mean(count):
    rows = updates(count)
    assert_close(aggregated(fp.Median(), rows, chunk=3), np.median(rows, 0))
    for fraction in (0.0, 0.2, 0.49):
        assert_close(aggregated(fp.TrimmedMean(fraction), rows, chunk=3), stats.trim_mean(rows, fraction))


@pytest.mark.parametrize("sizes", [[1, 2, 3, 4, 5], [1, 1, 2, 2, 6], [1, 1, 1, 1, 9]])
def test_the_weighted_median_counts_each_row_once(sizes):
    rows = updates(5)
    assert_close(aggregated(fp.Median(), rows, sizes), np.median(rows.repeat(sizes, 0), 0))
    assert_close(aggregated(fp.Median(), rows, sizes, weights="equal"), np.median(rows, 0))


def test_the_trimmed_mean_drops_clients_by_count_and_weighs_the_rest():
    rows = np.array([[100.0], [1], [-50], [4]])
    assert_close(aggregated(fp.TrimmedMean(0.25), rows, [9, 1, 5, 2]), [3.0])


def test_the_clipped_mean_shrinks_only_long_updates():
    rows = np.array([[30.0, 40], [1, 0], [0, 0]])
    assert_close(aggregated(fp.ClippedMean(5.0), rows, [1, 2, 1]), [5 / 4, 1])
