"""Split one data set into clients. A scheme names each row's client, and `partition` cuts the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset, Subset

from fedpoint.data.labels import encode, find_labels
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.streams import Indices, round_key


@runtime_checkable
class Scheme(Protocol):
    needs_labels: ClassVar[bool]

    def assign(self, labels: Indices, count: int, random: Generator) -> Indices:
        """Each row's client. The rows come shuffled, then sorted by their labels 0, 1, 2, ..."""


@dataclass(frozen=True)
class IID:
    """Rows dealt at random. Sizes differ by one row at most."""

    needs_labels: ClassVar[bool] = False

    def assign(self, labels: Indices, count: int, random: Generator) -> Indices:
        return np.arange(len(labels)) % count


@dataclass(frozen=True)
class Dirichlet:
    """Each class draws shares p ~ Dirichlet(alpha, ..., alpha), and its rows go to client i with chance p_i.

    A small `alpha` gives few classes per client and unequal sizes. Clients left below `min_rows` are then
    filled with rows that others can spare, of as few classes as possible.
    """

    alpha: float
    min_rows: int = 1
    needs_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, above=0)
        check_count("min_rows", self.min_rows, least=0)

    def assign(self, labels: Indices, count: int, random: Generator) -> Indices:
        if count * self.min_rows > len(labels):
            raise InputError(
                f"{count:,} clients with min_rows={self.min_rows} need {count * self.min_rows:,} rows, but "
                f"the data has {len(labels):,}. Use fewer clients, or min_rows={len(labels) // count}."
            )
        # Polya's urn has this distribution without a classes x clients table: a row picks a client at random,
        # or joins an earlier row of its class.
        rows, earlier = np.arange(len(labels)), _ranks(np.bincount(labels))
        draw = random.random(len(labels)) * (earlier + count * self.alpha)
        leader = np.where(draw < earlier, rows - earlier + np.minimum(draw, earlier).astype(np.int64), rows)
        while (leader != (further := leader[leader])).any():
            leader = further
        return self._fill(random.integers(count, size=len(labels))[leader], count, random)

    def _fill(self, owners: Indices, count: int, random: Generator) -> Indices:
        sizes = np.bincount(owners, minlength=count)
        needy = random.permutation(np.flatnonzero(sizes < self.min_rows))
        if len(needy):
            takers = needy.repeat(self.min_rows - sizes[needy])
            spare = _shuffled_within(owners, random)[_ranks(sizes) >= self.min_rows]
            owners[np.sort(random.choice(spare, len(takers), replace=False))] = takers
        return owners


@dataclass(frozen=True)
class Shards:
    """Rows sorted by label and cut into equal shards, `k` for each client (McMahan et al., 2017)."""

    k: int
    needs_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("k", self.k)

    def assign(self, labels: Indices, count: int, random: Generator) -> Indices:
        shards = count * self.k
        if shards > len(labels):
            raise InputError(
                f"{count:,} clients with {self.k} shards each need {shards:,} rows, but the data has "
                f"{len(labels):,}. Use fewer clients or fewer shards."
            )
        return (random.permutation(shards) % count)[np.arange(len(labels)) * shards // len(labels)]


@dataclass(frozen=True)
class MainClass:
    """Equal sizes; `fraction` of client i's rows are of class i, and the rest spread over the other classes.

    This is the split of the SAVIC paper. With more clients than classes, the main classes repeat. A class too
    large to fit elsewhere exceeds `fraction` at its own clients.
    """

    fraction: float
    needs_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, above=0, most=1)

    def assign(self, labels: Indices, count: int, random: Generator) -> Indices:
        supply = np.bincount(labels)
        main = np.arange(count) % len(supply)
        sizes = np.bincount(np.arange(len(labels)) % count)
        quota = np.rint(self.fraction * sizes).astype(np.int64)
        demand = np.bincount(main, quota, len(supply)).astype(np.int64)
        if (demand > supply).any():
            short = (demand - supply).argmax()
            raise InputError(
                f"MainClass({self.fraction}) over {count:,} clients needs {demand[short]:,} rows of class "
                f"number {short}, which has {supply[short]:,}. Lower the fraction, use a multiple of "
                f"{len(supply)} clients, or use Dirichlet."
            )
        owners = np.empty(len(labels), np.int64)
        reserved = _ranks(supply) < demand[labels]
        by_class = main.argsort(kind="stable")
        owners[reserved] = by_class.repeat(quota[by_class])
        # Dealing sorted rows in turn spreads every class evenly. Swaps then remove each client's main class.
        room, rest = sizes - quota, labels[~reserved]
        dealt = np.arange(count).repeat(room)[_ranks(room).argsort(kind="stable")]
        dealt = dealt[np.lexsort((dealt, rest))]
        wanted = main[dealt]
        for label in np.unique(rest[rest == wanted]):
            is_label, at_home = rest == label, wanted == label
            clashes, partners = np.flatnonzero(is_label & at_home), np.flatnonzero(~(is_label | at_home))
            swaps = min(len(clashes), len(partners))
            evenly = np.linspace(0, len(partners), swaps, endpoint=False, dtype=np.int64)
            in_turn = _ranks(np.unique_counts(dealt[clashes]).counts).argsort(kind="stable")
            swapped = np.concatenate([clashes[in_turn[:swaps]], partners[evenly]])
            dealt[swapped] = dealt[swapped[::-1]]
            wanted[swapped] = main[dealt[swapped]]
        owners[~reserved] = dealt
        return owners


def partition(
    data: Any,
    count: int | None = None,
    scheme: Scheme | None = None,
    *,
    by: Any = None,
    labels: Any = None,
    seed: int = 0,
) -> list[Any]:
    """Split `data` into a list of clients of the same kind. Every row lands in exactly one client.

        clients = fp.partition((x, y), 10, fp.Dirichlet(0.3), seed=0)
        clients = fp.partition((x, y), by=site_ids)

    `data` is a tuple or dict of tensors or arrays, or a Dataset, which gives Subsets. `scheme` defaults to
    `IID()`. `labels` gives each row's class where the data does not show it. `by` gives each row's client
    instead: clients then come in the sorted order of their ids, and rows keep their order.
    """
    rows = _count_rows(data)
    if rows == 0:
        raise InputError("The data has no rows to partition.")
    if by is not None:
        if count is not None or scheme is not None or labels is not None:
            raise InputError("by= already names each row's client: leave out count, scheme and labels.")
        owners = encode("by", by, rows)
        return _cut(data, owners.argsort(kind="stable"), np.bincount(owners).tolist())

    if count is None:
        raise InputError("Give a number of clients, as in partition(data, 10), or each row's client as by=.")
    check_count("count", count)
    check_count("seed", seed, least=0)
    scheme = IID() if scheme is None else scheme
    if isinstance(scheme, type) or not isinstance(scheme, Scheme):
        raise InputError(f"scheme must be like fp.IID() or fp.Dirichlet(0.3), not {scheme!r}.")
    if count > rows:
        raise InputError(f"{rows:,} rows cannot fill {count:,} clients. Use fewer clients.")
    classes = np.zeros(rows, np.int64)
    if scheme.needs_labels:
        classes = encode("labels", find_labels(data) if labels is None else labels, rows, whole=True)
    random = np.random.default_rng(round_key(seed, "partition", 0) % 2**64)
    shuffled = _shuffled_within(classes, random)
    owners = np.empty(rows, np.int64)
    owners[shuffled] = scheme.assign(classes[shuffled], count, random)
    return _cut(data, _shuffled_within(owners, random), np.bincount(owners, minlength=count).tolist())


def _ranks(sizes: Indices) -> Indices:
    """0, 1, ..., size - 1 for each size, end to end."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def _shuffled_within(groups: Indices, random: Generator) -> Indices:
    """Row numbers sorted by group, in random order inside each."""
    return (groups * len(groups) + random.permutation(len(groups))).argsort()


def _count_rows(data: Any) -> int:
    if isinstance(data, Mapping | tuple | list):
        parts = dict(data if isinstance(data, Mapping) else enumerate(data))
        rows = {
            key: len(part) if isinstance(part, list) else _count_rows(part) for key, part in parts.items()
        }
        if len(set(rows.values())) > 1:
            found = ", ".join(f"data[{key!r}] has {count:,}" for key, count in rows.items())
            raise InputError(f"Every part of the data needs the same number of rows, but {found}.")
        return max(rows.values(), default=0)
    if isinstance(data, str) or not hasattr(data, "__len__") or getattr(data, "ndim", 1) == 0:
        raise InputError(
            "partition takes (x, y) tensors or arrays, a dict of them, or a Dataset with a length, "
            f"but found {type(data).__name__}."
        )
    return len(data)


def _cut(data: Any, order: Indices, sizes: list[int]) -> list[Any]:
    """One reordered copy of the data, as a view for each client."""
    if isinstance(data, Mapping | tuple | list):
        parts = data.values() if isinstance(data, Mapping) else data
        pieces = [_cut(np.asarray(part) if isinstance(part, list) else part, order, sizes) for part in parts]
        clients = list(zip(*pieces, strict=True))
        return (
            [dict(zip(data, one, strict=True)) for one in clients] if isinstance(data, Mapping) else clients
        )
    if isinstance(data, Tensor):
        return list(data.detach()[torch.from_numpy(order)].split(sizes))
    bounds = pairwise([0, *np.cumsum(sizes).tolist()])
    if isinstance(data, Dataset) or not hasattr(data, "__array__"):
        rows = order.tolist()
        return [Subset(data, rows[start:stop]) for start, stop in bounds]
    array = np.asarray(data)[order]
    return [array[start:stop] for start, stop in bounds]
