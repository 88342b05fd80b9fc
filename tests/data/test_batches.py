import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedpoint import streams
from fedpoint.data.batches import Sampling, Timetable

sizes = st.lists(st.integers(1, 40) | st.just(900), min_size=1, max_size=6).map(lambda s: sorted(s)[::-1])
batch_sizes = st.none() | st.integers(1, 12)


def batches(sampling, sizes, first_client=0):
    """Each client's list of batches, without padding."""
    keys = streams.keys(0, "batches", 0, 0, first_client + np.arange(len(sizes)))
    timetable = Timetable(sampling, np.array(sizes))
    rows, counts = timetable.draw(keys, 1000 * np.arange(len(sizes))), timetable.counts
    client, rows = np.divmod(rows, 1000)
    assert (client == counts.nonzero()[1][:, None]).all() and (rows < np.array(sizes)[client]).all()
    return [
        [batch[:count].tolist() for batch, count in zip(rows[client[:, 0] == n], counts[:, n], strict=False)]
        for n in range(len(sizes))
    ]


def passes(own, size):
    rows = np.concatenate(own).tolist()
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@given(sizes, batch_sizes, st.integers(1, 20))
def test_steps_take_full_batches_and_no_row_twice_in_a_pass(sizes, batch_size, steps):
    for size, own in zip(sizes, batches(Sampling(batch_size, steps=steps), sizes), strict=True):
        assert [len(batch) for batch in own] == [min(size, batch_size or size)] * steps
        assert all(len(set(rows)) == len(rows) for rows in passes(own, size))


@given(sizes, batch_sizes, st.integers(1, 3))
def test_each_epoch_takes_every_row_once(sizes, batch_size, epochs):
    for size, own in zip(sizes, batches(Sampling(batch_size, epochs=epochs), sizes), strict=True):
        full, rest = divmod(size, batch_size or size)
        assert [len(batch) for batch in own] == ([batch_size or size] * full + [rest] * bool(rest)) * epochs
        assert [sorted(rows) for rows in passes(own, size)] == [list(range(size))] * epochs


@pytest.mark.parametrize(
    "how", [{"steps": 5}, {"epochs": 2}, {"steps": 5, "fresh": True}, {"epochs": 2, "fresh": True}]
)
@given(sizes=sizes, batch_size=batch_sizes)
def test_a_clients_batches_do_not_depend_on_who_is_planned_beside_it(how, sizes, batch_size):
    sampling = Sampling(batch_size, **how)
    assert batches(sampling, sizes) == [batches(sampling, [size], n)[0] for n, size in enumerate(sizes)]


def test_each_pass_is_shuffled_anew():
    (own,) = batches(Sampling(4, steps=20), [20])
    assert len({tuple(rows) for rows in passes(own, 20)}) == 4


def test_fresh_batches_are_independent_and_hold_no_row_twice():
    (own,) = batches(Sampling(2, steps=3000, fresh=True), [5])
    assert all(first != second for first, second in own)
    first = np.array(own)[:, 0]
    assert stats.chisquare(np.bincount(5 * first[::2] + first[1::2], minlength=25)).pvalue > 1e-4
