"""The clients' rows, checked once and then served by number."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedpoint.arrays import fresh, on_device, take_rows
from fedpoint.data import trees
from fedpoint.errors import InputError
from fedpoint.streams import Indices

Check = Callable[[list[Tensor]], tuple[Tensor, str] | None]
"""Finds a fault in some leaves: a mask whose first axis is the rows, and what is wrong with those rows."""

_MOST_OF_FREE_GPU_MEMORY = 0.5
_ROWS_AS_EVIDENCE = 1024


class NoRows(InputError):
    """No client has any data."""


class Target(NamedTuple):
    """Where batches go, and the type of their floating-point leaves."""

    dtype: torch.dtype
    device: torch.device

    def cast(self, leaf: Tensor) -> Tensor:
        return leaf.to(self.device, self.dtype if leaf.is_floating_point() else leaf.dtype)


class ClientData(ABC):
    """Rows are numbered through all clients in turn, so client `i` has those from `offsets[i]`."""

    row_shapes: dict[tuple[torch.Size, ...], int]
    """Each way in which a row's leaves are shaped, and a client with such rows."""

    def __init__(self, sizes: Indices, structure: trees.Structure, target: Target, label: str) -> None:
        self.sizes, self.structure, self.target, self.label = sizes, structure, target, label
        self.offsets = np.concatenate([[0], sizes.cumsum()])

    @property
    def uniform(self) -> bool:
        """Whether all clients' rows have the same shapes, so that their batches can be stacked."""
        return len(self.row_shapes) == 1

    @abstractmethod
    def index(self, rows: Indices) -> Tensor:
        """Row numbers in the form that `take` reads."""

    @abstractmethod
    def take(self, index: Tensor) -> list[Tensor]:
        """Leaves `[N, B, ...]` for `[N, B]` rows, where each line stays within one client."""

    @abstractmethod
    def walk(self, size: int, client: int | None = None) -> Iterator[list[Tensor]]:
        """One client's rows, or everyone's, in batches of at most `size`."""

    @abstractmethod
    def require(self, check: Check) -> None:
        """Refuse rows that fail the check: now if they are in memory, otherwise as they are read."""

    @abstractmethod
    def evidence(self) -> Iterable[Tensor]:
        """Tensors that tell this data from other data."""

    def _apply(self, check: Check, leaves: list[Tensor], rows: Sequence[int]) -> None:
        if (fault := check(leaves)) is not None:
            row = rows[int(fault[0].reshape(len(rows), -1).any(1).nonzero()[0])]
            client = int(self.offsets.searchsorted(row, "right")) - 1
            raise InputError(f"{self.label.format(client)}, row {row - self.offsets[client]}: {fault[1]}")


class Pool(ClientData):
    """All rows in one tensor per leaf, on the device if they fit."""

    def __init__(
        self, leaves: list[Tensor], sizes: Indices, structure: trees.Structure, target: Target, label: str
    ) -> None:
        super().__init__(sizes, structure, target, label)
        home = target
        if target.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(target.device)
            if sum(leaf.nbytes for leaf in leaves) > _MOST_OF_FREE_GPU_MEMORY * free:
                home = target._replace(device=torch.device("cpu"))
        self.leaves = [home.cast(leaf).contiguous() for leaf in leaves]
        self.row_shapes = {_shapes(leaves): int(sizes.argmax())}

    def index(self, rows: Indices) -> Tensor:
        return on_device(rows, self.leaves[0].device)

    def take(self, index: Tensor) -> list[Tensor]:
        return [take_rows(leaf, index).to(self.target.device) for leaf in self.leaves]

    def walk(self, size: int, client: int | None = None) -> Iterator[list[Tensor]]:
        first, last = self.offsets[[0, -1] if client is None else [client, client + 1]]
        for start in range(first, last, size):
            # Copies, since a model may work on its input in place.
            yield [
                leaf[start : min(start + size, last)].to(self.target.device, copy=True)
                for leaf in self.leaves
            ]

    def require(self, check: Check) -> None:
        self._apply(check, self.leaves, range(self.offsets[-1]))

    def evidence(self) -> Iterable[Tensor]:
        return self.leaves

    @cached_property
    def row_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves) // len(self.leaves[0])

    @cached_property
    def identical(self) -> bool:
        """Whether every client holds the same rows."""
        if (self.sizes != self.sizes[0]).any():
            return False
        by_client = (leaf.unflatten(0, (len(self.sizes), -1)) for leaf in self.leaves)
        return all(torch.equal(leaf, leaf[0].expand_as(leaf)) for leaf in by_client)


class Streamed(ClientData):
    """Rows read when a batch needs them: from Datasets, or from clients whose shapes differ."""

    def __init__(self, clients: list[Any], sizes: Indices, target: Target, label: str) -> None:
        super().__init__(sizes, None, target, label)
        self._clients = clients
        self._checks: list[Check] = []
        filled = np.flatnonzero(sizes)
        self.structure = trees.flatten(self._read(int(filled[0]), [0]), [])
        self.row_shapes = {_shapes(self.rows_of(client, [0])): client for client in filled.tolist()}

    def _read(self, client: int, rows: list[int]) -> Any:
        source = self._clients[client]
        if isinstance(source, _Rows):
            return trees.rebuild(source.structure, (leaf[rows] for leaf in source.leaves))
        many = getattr(source, "__getitems__", None)
        items = many(rows) if many else [source[row] for row in rows]
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            message = f"{self.label.format(client)}: its rows do not stack into a batch ({error})."
            raise InputError(f"{message} Return tensors, padded to one shape.") from error

    def rows_of(self, client: int, rows: list[int]) -> list[Tensor]:
        read = _read_rows(self._read(client, rows), self.label, client)
        _check_structure(read.structure, self.structure, self.label, client)
        for check in self._checks:
            self._apply(check, read.leaves, self.offsets[client] + np.asarray(rows))
        return [self.target.cast(leaf) for leaf in read.leaves]

    def index(self, rows: Indices) -> Tensor:
        return torch.from_numpy(rows)

    def take(self, index: Tensor) -> list[Tensor]:
        clients = self.offsets.searchsorted(index[:, 0].numpy(), "right") - 1
        lines = (index.numpy() - self.offsets[clients, None]).tolist()
        return [
            torch.stack(leaf) for leaf in zip(*map(self.rows_of, clients, lines, strict=True), strict=True)
        ]

    def walk(self, size: int, client: int | None = None) -> Iterator[list[Tensor]]:
        for one in range(len(self.sizes)) if client is None else [client]:
            for start in range(0, self.sizes[one], size):
                yield self.rows_of(one, list(range(start, min(start + size, self.sizes[one]))))

    def require(self, check: Check) -> None:
        self._checks.append(check)
        for client, source in enumerate(self._clients):
            if isinstance(source, _Rows) and self.sizes[client]:
                self._apply(check, source.leaves, range(self.offsets[client], self.offsets[client + 1]))

    def evidence(self) -> Iterator[Tensor]:
        """Reading all of a Dataset could take hours, so rows spread evenly through each stand for it."""
        for client in np.flatnonzero(self.sizes).tolist():
            source, size = self._clients[client], int(self.sizes[client])
            spaced = range(0, size, -(-size * len(self.sizes) // _ROWS_AS_EVIDENCE))
            yield from source.leaves if isinstance(source, _Rows) else self.rows_of(client, list(spaced))

    def pooled(self) -> ClientData:
        """The same rows, read into memory."""
        leaves = [torch.cat(leaf) for leaf in zip(*self.walk(4096), strict=True)]
        return Pool(leaves, self.sizes, self.structure, self.target, self.label)


def _shapes(leaves: list[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(leaf.shape[1:] for leaf in leaves)


class _Rows(NamedTuple):
    structure: trees.Structure
    leaves: list[Tensor]
    size: int


def read_clients(clients: Any, target: Target, label: str = "Client {}") -> ClientData:
    """Check a sequence with one entry per client. `label` names a client in messages."""
    if not isinstance(clients, Sequence) or isinstance(clients, str) or not clients:
        raise InputError(
            "clients must be a list with one entry per client, such as [(x, y), ...]. "
            "fp.partition makes one from a single data set."
        )
    if (pool := _pool_of_pairs(clients, target, label)) is not None:
        return pool
    sources = [_open(entry, label, client) for client, entry in enumerate(clients)]
    sizes = np.array([source.size if isinstance(source, _Rows) else len(source) for source in sources])
    if not sizes.any():
        raise NoRows(
            f"{label.format(0)} has no rows{', nor has any other' * (len(sizes) > 1)}. Give some data."
        )
    filled = np.flatnonzero(sizes).tolist()
    if not all(isinstance(sources[client], _Rows) for client in filled):
        return Streamed(sources, sizes, target, label)
    structure = sources[filled[0]].structure
    for client in filled:
        _check_structure(sources[client].structure, structure, label, client)
    columns = list(zip(*(sources[client].leaves for client in filled), strict=True))
    if any(len({leaf.shape[1:] for leaf in column}) > 1 for column in columns):
        return Streamed(sources, sizes, target, label)
    leaves = [_joined([leaf.to(column[0].device) for leaf in column], int(sizes.sum())) for column in columns]
    return Pool(leaves, sizes, structure, target, label)


def _pool_of_pairs(clients: Sequence[Any], target: Target, label: str) -> Pool | None:
    """The usual case, `(x, y)` tensors with nothing wrong, read by column: quick for a million clients."""
    if not all(type(entry) is tuple and len(entry) == 2 for entry in clients):
        return None
    columns = [[entry[place] for entry in clients] for place in range(2)]
    try:
        sizes, others = (np.array([Tensor.size(leaf, 0) for leaf in column]) for column in columns)
        if not (sizes.all() and (sizes == others).all()):
            return None
        leaves = [trees.as_tensor(_joined(column, int(sizes.sum())), "") for column in columns]
    except TypeError, IndexError, RuntimeError, InputError:
        return None
    return Pool(leaves, sizes, trees.PAIR, target, label)


def _joined(column: list[Tensor], rows: int) -> Tensor:
    """Drifting data is joined in every round, and most of that time can go to taking new memory."""
    first = column[0]
    if first.layout != torch.strided or any(leaf.dtype != first.dtype for leaf in column):
        return torch.cat(column)
    return torch.cat(column, out=fresh(first, rows, *first.shape[1:]))


def _open(entry: Any, label: str, client: int) -> Any:
    """A client as `_Rows` if it is in memory, else as it is."""
    if type(entry) is Subset and isinstance(whole := _open(entry.dataset, label, client), _Rows):
        if (index := torch.as_tensor(entry.indices)).dtype == torch.bool:
            raise InputError(f"{label.format(client)} is a Subset by a mask. Give it row numbers instead.")
        index = index.long()
        return _Rows(whole.structure, [leaf[index] for leaf in whole.leaves], len(index))
    if type(entry) is TensorDataset:
        entry = entry.tensors
    if isinstance(entry, IterableDataset | torch.utils.data.DataLoader) or (
        isinstance(entry, Dataset) and not hasattr(entry, "__len__")
    ):
        raise InputError(
            f"{label.format(client)} is a {type(entry).__name__}, whose rows cannot be read by number. "
            "Pass a Dataset with __len__ and __getitem__."
        )
    return entry if is_dataset(entry) else _read_rows(entry, label, client)


def is_dataset(entry: Any) -> bool:
    """Whether it serves rows by number. As for a DataLoader, it need not inherit from Dataset."""
    is_array = hasattr(entry, "__array__") or hasattr(entry, "toarray")
    if isinstance(entry, Mapping | tuple | list | range | str | bytes) or is_array:
        return isinstance(entry, Dataset)
    return isinstance(entry, Dataset) or (hasattr(entry, "__len__") and hasattr(entry, "__getitem__"))


def _read_rows(tree: Any, label: str, client: int) -> _Rows:
    found: list[Any] = []
    structure = trees.flatten(tree, found)
    try:
        leaves = [trees.as_tensor(leaf, "an entry") for leaf in found]
    except InputError as error:
        raise InputError(f"{label.format(client)}: {error}") from None
    lengths = [leaf.shape[0] for leaf in leaves]
    if len(set(lengths)) > 1:
        counts = ", ".join(
            f"{name} has {n} rows" for name, n in zip(trees.leaf_names(structure), lengths, strict=True)
        )
        raise InputError(f"{label.format(client)}: {counts}. Give them the same length.")
    return _Rows(structure, leaves, lengths[0] if lengths else 0)


def _check_structure(found: trees.Structure, expected: trees.Structure, label: str, client: int) -> None:
    if found != expected:
        own, first = (", ".join(trees.leaf_names(structure)) for structure in (found, expected))
        raise InputError(
            f"{label.format(client)} holds {own}, where others hold {first}. Give all the same fields."
        )


def numbers_only(structure: trees.Structure, allow_infinity: bool) -> Check:
    """The check for NaN, and for infinities unless the user's own objective may give them a meaning."""

    def check(leaves: list[Tensor]) -> tuple[Tensor, str] | None:
        for name, leaf in zip(trees.leaf_names(structure), leaves, strict=True):
            if leaf.is_floating_point() and not leaf.sum().isfinite():
                for kind, found in (
                    ("NaN", leaf.isnan()),
                    ("an infinite value", leaf.isinf() & (not allow_infinity)),
                ):
                    if found.any():
                        return found, f"{name} holds {kind}. Fill in or remove such values."
        return None

    return check


def client_weights(sizes: Indices, weights: str) -> np.ndarray:
    """Each client's weight before normalization. An empty client has none."""
    return (sizes if weights == "samples" else sizes > 0).astype(float)
