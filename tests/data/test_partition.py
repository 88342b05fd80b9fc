import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

import fedpoint as fp

SCHEMES = [fp.IID(), fp.Dirichlet(0.3), fp.Dirichlet(1e-9, min_rows=2), fp.Shards(2), fp.MainClass(0.3)]


def numbered(rows, classes=10):
    return torch.arange(rows), torch.arange(rows) % classes


def class_counts(clients, classes=10):
    return np.array([np.bincount(y, minlength=classes) for _, y in clients])


def rows_of(clients):
    return [client[0].tolist() for client in clients]


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0 * torch.rand(()), int(self.y[row])


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
@given(
    rows=st.integers(100, 300), count=st.integers(2, 30), classes=st.integers(1, 4), seed=st.integers(0, 99)
)
def test_every_row_lands_once_with_its_label(scheme, rows, count, classes, seed):
    clients = fp.partition(numbered(rows, classes), count, scheme, seed=seed)
    assert len(clients) == count
    assert torch.equal(torch.cat([x for x, _ in clients]).sort().values, torch.arange(rows))
    assert all(len(x) and torch.equal(x % classes, y) for x, y in clients)


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_the_seed_alone_decides(scheme):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (rows_of(fp.partition(numbered(200), 10, scheme, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state[0], torch.get_rng_state()) and (state[1] == np.random.get_state()[1]).all()


def test_iid_has_equal_sizes_and_mixes_sorted_data():
    clients = fp.partition((torch.arange(1003), torch.arange(1003) // 502), 4)
    assert [len(x) for x, _ in clients] == [251, 251, 251, 250]
    assert all(0.4 < y.float().mean() < 0.6 for _, y in clients)


@pytest.mark.parametrize("alpha", [0.05, 1, 100])
def test_dirichlet_has_the_variance_of_a_dirichlet_multinomial(alpha):
    rows, count, classes = 50, 5, 2000
    clients = fp.partition(numbered(rows * classes, classes), count, fp.Dirichlet(alpha))
    expected = rows * (1 / count) * (1 - 1 / count) * (rows + count * alpha) / (1 + count * alpha)
    assert class_counts(clients, classes).var() == pytest.approx(expected, rel=0.06)


def test_dirichlet_fills_small_clients_and_stays_skewed():
    counts = class_counts(fp.partition(numbered(1000), 100, fp.Dirichlet(0.01, min_rows=5)))
    assert counts.sum(1).min() == 5
    assert np.median((counts > 0).sum(1)) == 1
    assert {len(x) for x, _ in fp.partition(numbered(1000), 100, fp.Dirichlet(0.01, min_rows=10))} == {10}
    with pytest.raises(fp.InputError, match="need 1,100 rows, but the data has 1,000"):
        fp.partition(numbered(1000), 100, fp.Dirichlet(0.01, min_rows=11))


def test_shards_give_at_most_k_classes():
    counts = class_counts(fp.partition(numbered(1000), 10, fp.Shards(2)))
    assert (counts.sum(1) == 100).all()
    assert set(counts.ravel()) <= {0, 50, 100}


@pytest.mark.parametrize(("fraction", "count"), [(0.3, 10), (0.5, 10), (0.7, 20), (1, 10)])
def test_main_class_has_its_share_and_the_rest_is_even(fraction, count):
    counts = class_counts(fp.partition(numbered(45_000), count, fp.MainClass(fraction)))
    size = 45_000 // count
    main = np.eye(10, dtype=bool)[np.arange(count) % 10]
    assert (counts.sum(1) == size).all()
    assert (counts[main] == round(fraction * size)).all()
    assert counts[~main] == pytest.approx((1 - fraction) * size / 9, rel=0.15)


def test_natural_split_sorts_ids_and_keeps_row_order():
    for ids in (
        ["b", "a", "b", "c"],
        torch.tensor([7, -1, 7, 9]),
        pd.Series(["b", "a", "b", "c"], [3, 2, 1, 0]),
    ):
        assert rows_of(fp.partition(numbered(4), by=ids)) == [[1], [0, 2], [3]]


def test_each_kind_of_data_gives_the_same_split_in_its_own_kind():
    x, y = numbered(60, 3)

    def split(data, **options):
        return fp.partition(data, 4, fp.Dirichlet(0.5), **options)

    expected = rows_of(split((x, y)))
    arrays = split((x.numpy(), pd.Series(y.numpy()).map({0: "a", 1: "b", 2: "c"})))
    assert rows_of(arrays) == expected and isinstance(arrays[0][0], np.ndarray)
    assert rows_of(split((x, y.tolist()))) == expected
    assert rows_of(split((x, y.float()[:, None]))) == expected
    assert rows_of(split((x, x, x), labels=y)) == expected
    assert [client.tolist() for client in split(x, labels=y)] == expected
    assert [client["ids"].tolist() for client in split({"ids": x, "labels": y})] == expected
    for dataset in (TensorDataset(x, y), Pairs(x, y), Subset(TensorDataset(x.flip(0), y.flip(0)), x.flip(0))):
        state = torch.get_rng_state()
        subsets = split(dataset)
        assert torch.equal(state, torch.get_rng_state())
        assert isinstance(subsets[0], Subset)
        assert [[int(subset[row][0]) for row in range(len(subset))] for subset in subsets] == expected


def test_listed_targets_spare_reading_a_dataset():
    unreadable = Pairs(range(20), None)
    unreadable.targets = [0] * 10 + [1] * 10
    subsets = fp.partition(unreadable, 2, fp.Shards(1))
    assert sorted(sorted(subset.indices) for subset in subsets) == [list(range(10)), list(range(10, 20))]


X, Y = numbered(20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp.partition((X, Y)), "number of clients"),
        (lambda: fp.partition((X, Y), 0), "count"),
        (lambda: fp.partition((X, Y), 21), "20 rows cannot fill 21"),
        (lambda: fp.partition((X, Y[:3]), 2), r"data\[0\] has 20, data\[1\] has 3"),
        (lambda: fp.partition((X[:0], Y[:0]), 2), "no rows"),
        (lambda: fp.partition("data.csv", 2), "found str"),
        (lambda: fp.partition((X, Y), 2, "iid"), "scheme"),
        (lambda: fp.partition((X, Y), 2, fp.IID), "scheme"),
        (lambda: fp.partition((X, Y), 2, by=Y), "leave out count"),
        (lambda: fp.partition((X, Y), by=Y[:3]), "each of the 20 rows"),
        (lambda: fp.partition((X, Y), by=["a"] * 19 + [float("nan")]), "no value in row 19"),
        (lambda: fp.partition({"ids": X}, 2, fp.Shards(1)), "labels="),
        (lambda: fp.partition((X, torch.eye(20)), 2, fp.Shards(1)), "labels="),
        (lambda: fp.partition((X, Y / 3), 2, fp.Dirichlet(1)), "not whole numbers"),
        (lambda: fp.partition((X, Y), 10, fp.Shards(3)), "need 30 rows"),
        (lambda: fp.partition((X, Y), 2, fp.MainClass(0.5)), "needs 5 rows of class number 0, which has 2"),
        (lambda: fp.Dirichlet(0), "alpha"),
        (lambda: fp.MainClass(50), "fraction"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(fp.InputError, match=message):
        call()
