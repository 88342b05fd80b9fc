import numpy as np
import pytest
import torch
from scipy import stats

from fedpoint import streams

UNLIKELY = 1e-4
LIKE = {"single": torch.zeros((), dtype=torch.float32), "double": torch.zeros((), dtype=torch.float64)}


def keys(count):
    return streams.keys(0, "test", 0, 0, np.arange(count))


def test_words_are_splitmix64s():
    words = streams.words(np.array([0, 1234567]), 3).view(np.uint64).tolist()
    assert words[0] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert words[1] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_every_part_of_a_key_matters():
    trial, client = np.arange(30)[:, None], np.arange(30)
    found = [streams.keys(s, p, trial, r, client) for s in range(5) for p in "ab" for r in range(5)]
    assert len(np.unique(streams.words(np.array(found), 4))) == 5 * 2 * 5 * 900 * 4


@pytest.mark.parametrize("moved", ["seed", "trial", "round", "client"])
def test_neighbouring_streams_are_uncorrelated(moved):
    parts = ({"seed": 0, "trial": 0, "round": 0, "client": 0} | {moved: n} for n in range(3000))
    drawn = streams.fractions(np.concatenate([streams.keys(purpose="test", **part) for part in parts]))
    assert stats.kstest(drawn, "uniform").pvalue > UNLIKELY
    assert stats.pearsonr(drawn[1:], drawn[:-1]).pvalue > UNLIKELY


def test_the_extreme_words_stay_strictly_between_zero_and_one():
    low, high = streams.fractions(np.array([-(2**63), 2**63 - 1]))
    assert 0 < low < 1e-15 and 0 < 1 - high < 1e-15


@pytest.mark.parametrize("like", LIKE.values(), ids=LIKE)
def test_draws_have_their_distributions(like):
    uniform, normal, signs = (
        draw(keys(200), 101, like) for draw in (streams.uniform, streams.normal, streams.signs)
    )
    assert uniform.dtype == normal.dtype == signs.dtype == like.dtype
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > UNLIKELY
    assert stats.kstest(normal.flatten(), "norm").pvalue > UNLIKELY
    assert stats.pearsonr(uniform[:, 1:].flatten(), uniform[:, :-1].flatten()).pvalue > UNLIKELY
    assert signs.unique().tolist() == [-1, 1]
    assert stats.binomtest(int((signs > 0).sum()), signs.numel()).pvalue > UNLIKELY


@pytest.mark.parametrize("like", LIKE.values(), ids=LIKE)
def test_a_draw_depends_neither_on_its_neighbours_nor_on_the_count(like):
    assert torch.equal(
        streams.uniform(keys(40), 5001, like)[33, :7], streams.uniform(keys(40)[33:34], 7, like)[0]
    )


@pytest.mark.parametrize("size", [4, 5, 200], ids=["a whole shuffle", "most of one", "a sparse choice"])
def test_choices_are_distinct_and_uniform_in_every_place(size):
    chosen = streams.choose(keys(6000), np.full(6000, size), 4)
    assert (np.diff(np.sort(chosen), axis=1) > 0).all() and chosen.min() == 0 and chosen.max() == size - 1
    for place in chosen.T:
        assert stats.chisquare(np.bincount(place)).pvalue > UNLIKELY


def test_all_orders_are_equally_likely():
    _, counts = np.unique(streams.choose(keys(6000), np.full(6000, 4), 4), axis=0, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > UNLIKELY


def test_a_choice_does_not_depend_on_the_sizes_beside_it():
    sizes = np.array([10**12, 500, 100, 9, 3])
    for key, size, row in zip(keys(5), sizes, streams.choose(keys(5), sizes, 5), strict=True):
        assert (streams.choose(key[None], size[None], 5)[0, :size] == row[:size]).all()
