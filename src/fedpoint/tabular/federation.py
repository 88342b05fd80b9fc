"""Every site's steps in one process: from a file or a folder to clients and test rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpoint.data import tables
from fedpoint.data.partition import IID, Scheme, partition
from fedpoint.data.tables import Encoding, Summary, Table, TableOptions, limits
from fedpoint.data.tables.names import fold, listed, no_such_column, quoted
from fedpoint.data.tables.reading import SUFFIXES, StrPath, other_entries
from fedpoint.errors import InputError, check_count

type Rows = tuple[Tensor, Tensor]
type Parts = list[tuple[str, Table]]
"""Tables with the name of the client that holds each. A client may have one from each of several files."""

SIMULATED_CLIENTS = 10


@dataclass(frozen=True)
class Federation:
    """Tables made ready for `simulate`, `compare` and `plan`."""

    encoding: Encoding
    names: list[str]
    clients: list[Rows]
    test: list[Rows] | Rows | None
    """One set per client where the test rows have clients."""
    split: dict[str, Any]
    """The seed, and the test rows of each file, counted from 1 below the header."""
    rules: list[str]
    options: TableOptions

    @property
    def test_sets(self) -> list[Rows]:
        return self.test if isinstance(self.test, list) else [self.test] if self.test else []


def prepare(
    data: StrPath,
    options: TableOptions,
    *,
    test: StrPath | None = None,
    clients: int | None = None,
    scheme: Scheme | None = None,
    seed: int = 0,
) -> Federation:
    """Read, split and encode a file, or a folder with a file per site.

    One file with no client column is dealt to `clients` clients by `scheme` (default: 10, at random).
    """
    check_count("seed", seed, least=0)
    data = Path(data).expanduser()
    simulated = not data.is_dir() and not options.client_column
    if not simulated and (clients is not None or scheme is not None):
        raise InputError(
            "The files or --client-column already name the clients: leave out --clients and --split."
        )
    files = tables.read_tables(data, options)
    _check_names(files, data, options)
    parts = _by_client(files, options)
    train, held_out = list[tuple[str, Table]](), list[tuple[str, Table]]()
    splitting = replace(options, test_fraction=0) if test else options
    for name, table in parts:
        sides = tables.split_rows(table, splitting, seed, "" if simulated else name)
        train.append((name, sides[0]))
        held_out.append((name, sides[1]))
    encoding = tables.merge(_summaries(train, options), options)
    split = {"seed": seed, "test_rows": _row_numbers(held_out)}
    rules = [_split_rule(options, test, seed)]
    if unread := other_entries(data):
        rules.append(f"Not read, since a table's name ends in one of {' '.join(SUFFIXES)}: {listed(unread)}.")
    if gaps := _count(parts) - _count(train) - _count(held_out):
        rules.append(f"Rows without a target are left out: {_hide_few(gaps)}.")
    if test:
        held_out = _read_test(test, encoding, options, train)
    known = [(name, tables.labelled(table, encoding)) for name, table in held_out]
    if unknown := _count(held_out) - _count(known):
        rules.append(
            f"Test rows with no target, or a label unseen in training, are left out: {_hide_few(unknown)}."
        )
    if test and not _count(known):
        raise InputError(f"No row of {test} has a target that training knows.")

    names = _names(parts)
    if simulated:
        federated = _deal(train[0][1], encoding, clients, scheme, seed)
        names = [f"client {number}" for number in range(len(federated))]
        rules.append(f"With no --client-column, the rows are dealt to {len(names):,} simulated clients.")
    else:
        federated = _encode(train, names, encoding)
    test_rows: list[Rows] | Rows | None = None
    if _count(known) and not simulated and {fold(name) for name, _ in known} <= set(map(fold, names)):
        test_rows = _encode(known, names, encoding)
    elif _count(known):
        (test_rows,) = _encode([("", table) for _, table in known], [""], encoding)
    return Federation(encoding, names, federated, test_rows, split, rules, options)


def _count(parts: Parts) -> int:
    return sum(len(table) for _, table in parts)


def _hide_few(count: int) -> str:
    return f"{count:,}" if count >= limits.FEW_ROWS else f"under {limits.FEW_ROWS}"


def _names(parts: Parts) -> list[str]:
    spellings = {fold(name): name for name, _ in reversed(parts)}
    return [spellings[key] for key in sorted(spellings)]


def _check_names(files: list[Table], data: Path, options: TableOptions) -> None:
    header = {fold(name): name for table in files for name in table.header}
    for name in (*options.drop, *options.categorical):
        if fold(name) not in header:
            raise no_such_column(str(data), name, header.values())


def _by_client(files: list[Table], options: TableOptions) -> Parts:
    parts: Parts = []
    for table in files:
        if options.client_column and fold(options.client_column) in table.columns:
            count = len(table.column(options.client_column).keys)
            subject = f"--client-column {quoted(options.client_column)}"
            limits.check(count, limits.CLIENTS, subject, "clients", "For a patient's id, use --group.")
            parts += table.by(options.client_column).items()
        else:
            parts.append((Path(table.source).stem, table))
    return parts


def _summaries(train: Parts, options: TableOptions) -> dict[str, Summary]:
    """A client with under ten rows would tell nothing, so those of one file are summarized together."""
    several_files = options.client_column and len({table.source for _, table in train}) > 1
    summaries, small = {}, dict[str, list[Table]]()
    for name, table in train:
        people = len(np.unique(table.values(options.group))) if options.group else len(table)
        if people < limits.FEW_ROWS and options.client_column:
            small.setdefault(table.source, []).append(table)
        else:
            summaries[f"{name} in {table.source}" if several_files else name] = tables.summarize(
                table, options
            )
    for source, pieces in small.items():
        summaries[f"the small clients in {source}"] = tables.summarize(Table.join(pieces), options)
    return summaries


def _row_numbers(parts: Parts) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for _, table in parts:
        numbers.setdefault(Path(table.source).name, []).extend((table.rows + 1).tolist())
    return {file: sorted(rows) for file, rows in numbers.items()}


def _split_rule(options: TableOptions, test: StrPath | None, seed: int) -> str:
    if test:
        return f"The test rows are those of {Path(test).name}."
    if not options.test_fraction:
        return "No rows are held out for testing."
    share = f"{100 * options.test_fraction:g}%"
    if options.group:
        return (
            f"About {share} of the groups in {quoted(options.group)} are held out for testing (seed {seed})."
        )
    return f"{share} of the rows are held out for testing, evenly over sites and the target (seed {seed})."


def _read_test(test: StrPath, encoding: Encoding, options: TableOptions, train: Parts) -> Parts:
    files = [table for table, _ in tables.read_features(test, encoding, options, target=True)]
    if options.group:
        columns = {table.source: table.column(options.group) for _, table in train}
        seen = {key for column in columns.values() for key in column.keys}
        for table in files:
            if fold(options.group) not in table.columns:
                raise no_such_column(table.source, options.group, table.header)
            if both := seen.intersection(table.column(options.group).keys):
                raise InputError(
                    f"{len(both):,} groups in {quoted(options.group)}, such as {quoted(min(both))}, are "
                    f"in both {table.source} and the training data. Remove them from one of the two."
                )
    return _by_client(files, options)


def _encode(parts: Parts, names: list[str], encoding: Encoding) -> list[Rows]:
    pieces: dict[str, list[Rows]] = {fold(name): [] for name in names}
    for name, table in parts:
        pieces[fold(name)].append(tables.encode(table, encoding))
    nothing = tables.encode(parts[0][1].take(np.arange(0)), encoding)
    return [
        rows[0]
        if len(rows) == 1
        else (torch.cat([nothing[0], *(x for x, _ in rows)]), torch.cat([nothing[1], *(y for _, y in rows)]))
        for rows in pieces.values()
    ]


def _deal(
    train: Table, encoding: Encoding, count: int | None, scheme: Scheme | None, seed: int
) -> list[Rows]:
    scheme = scheme or IID()
    if scheme.needs_labels and encoding["task"] == "regression":
        raise InputError("This --split skews labels, and the target is a quantity. Use --split iid.")
    count = SIMULATED_CLIENTS if count is None else count
    limits.check(count, limits.CLIENTS, "--clients", "clients", "Use fewer.")
    rows = np.arange(len(train)), tables.encode_target(train, encoding).numpy()
    return [
        tables.encode(train.take(chosen), encoding) for chosen, _ in partition(rows, count, scheme, seed=seed)
    ]
