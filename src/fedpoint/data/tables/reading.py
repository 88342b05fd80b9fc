"""Reading a site's file: CSV, TSV, Parquet or xlsx."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedpoint.data.tables import limits
from fedpoint.data.tables.encoding import Encoding
from fedpoint.data.tables.identifiers import is_code, is_id
from fedpoint.data.tables.names import fold, listed, no_such_column, quoted
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.table import Column, Table
from fedpoint.errors import InputError
lazy from fedpoint.data.tables.cells import Cells, open_cells
lazy from fedpoint.data.tables.columns import ColumnReader
lazy from fedpoint.data.tables.database import Database, private_database

type StrPath = str | os.PathLike[str]
type Verbatim = dict[str, list[str | None]]

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_OTHER_TABLES = (".xls", ".xlsm", ".xlsb", ".ods", ".gz", ".zip", ".sav", ".dta", ".sas7bdat", ".feather")
_ROW_LABELS = re.compile(r"|unnamed: 0|__index_level_\d+__")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")


def holds_tables(path: StrPath) -> bool:
    """Whether `path` is named like a table, or is a folder of tables without subfolders."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    entries = _visible(path)
    return any(map(holds_tables, entries)) if not any(entry.is_dir() for entry in entries) else False


def table_files(path: StrPath) -> list[Path]:
    """The file, or the tables in a folder in the order of their names."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    entries = _visible(path) if path.is_dir() else [path]
    if unread := [entry for entry in entries if entry.suffix.lower() in _OTHER_TABLES]:
        raise InputError(f"{unread[0]} is in a format that is not read. Save it as CSV, Parquet or xlsx.")
    if not path.is_dir():
        return entries
    files = [entry for entry in entries if entry.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no file that ends in {', '.join(SUFFIXES)}.")
    limits.check(len(files), limits.CLIENTS, str(path), "files", "Join some of them.")
    by_name: dict[str, Path] = {}
    for file in files:
        if (twin := by_name.setdefault(fold(file.stem), file)) != file:
            raise InputError(f"{listed([twin.name, file.name])} in {path} name the same site. Remove one.")
    return [by_name[name] for name in sorted(by_name)]


def other_entries(path: Path) -> list[str]:
    """The names in a folder that `table_files` passes over."""
    return (
        [entry.name for entry in _visible(path) if entry.suffix.lower() not in SUFFIXES]
        if path.is_dir()
        else []
    )


def _visible(folder: Path) -> list[Path]:
    # Excel keeps "~$name.xlsx" beside an open workbook.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))


def read_tables(path: StrPath, options: TableOptions) -> list[Table]:
    """A file to train on, or each of a folder's. A column's kind follows from its cells."""
    with private_database() as database:
        return [_read_table(database, file, options) for file in table_files(path)]


def read_table(path: StrPath, options: TableOptions) -> Table:
    with private_database() as database:
        return _read_table(database, Path(path), options)


def _read_table(database: Database, path: Path, options: TableOptions) -> Table:
    required = [options.target, *options.identifiers]
    with open_cells(database, path, required, options) as cells:
        dropped = {fold(name) for name in options.drop} - {fold(name) for name in required}
        places = _places(cells, {fold(name) for name in cells.header} - dropped, required)
        left_out = {key: "it only labels the rows" for key in places if _ROW_LABELS.fullmatch(key)}
        kinds = {place: "any" for key, place in places.items() if key not in left_out}
        for names, kind in ((options.categorical, "category"), (options.identifiers, "name")):
            kinds |= {places[fold(name)]: kind for name in names if fold(name) in places}
        reader = ColumnReader(cells, options)
        columns = reader.read(kinds, {})
        target = places[fold(options.target)]
        if columns[target].kind == "number":
            columns[target] = reader.spell_labels(target, columns[target])
        features = {
            key: place for key, place in places.items() if kinds.get(place) == "any" and place != target
        }
        left_out |= {key: "it is an id" for key, place in features.items() if is_id(columns[place])}
        codes = (place for key, place in features.items() if key not in left_out and is_code(columns[place]))
        columns |= reader.read(dict.fromkeys(codes, "category"), {})
        table = _table(cells, columns.values(), reader.count, left_out)
        _refuse_totals(table)
        for name in options.identifiers:
            if not (present := table.column(name).present()).all():
                cause = "is blank, and every row needs one. Fill it in or remove the row."
                raise reader.refuse(places[fold(name)], int(present.argmin()), cause)
    return table


def read_features(
    path: StrPath,
    encoding: Encoding,
    options: TableOptions,
    *,
    target: bool = False,
    keep: Sequence[str] = (),
) -> Iterator[tuple[Table, Verbatim]]:
    """A file to apply an encoding to, or each of a folder's, with the cells of the columns in `keep`.

    Other columns are ignored. With `target`, a file must have the target too, and its client and group
    columns are read if it has them.
    """
    with private_database() as database:
        for file in table_files(path):
            yield _read_features(database, file, encoding, options, target, keep)


def _read_features(
    database: Database,
    path: Path,
    encoding: Encoding,
    options: TableOptions,
    target: bool,
    keep: Sequence[str],
) -> tuple[Table, Verbatim]:
    wanted: dict[str, str] = {column["name"]: column["kind"] for column in encoding["columns"]}
    if target:
        wanted[encoding["target"]["name"]] = encoding["target"]["kind"]
    with open_cells(database, path, wanted, options) as cells:
        if target:
            has = {fold(name) for name in cells.header}
            wanted |= {name: "name" for name in options.identifiers if fold(name) in has}
        required = [*wanted, *keep]
        places = _places(cells, {fold(name) for name in required}, required)
        formats = {
            places[fold(column["name"])]: column["date_format"]
            for column in encoding["columns"]
            if column.get("date_format")
        }
        reader = ColumnReader(cells, options)
        columns = reader.read({places[fold(name)]: kind for name, kind in wanted.items()}, formats)
        kept = {name: reader.verbatim(places[fold(name)]) for name in keep}
        table = _table(cells, columns.values(), reader.count, {})
    if target:
        _refuse_totals(table)
    return table, kept


def _places(cells: Cells, wanted: Collection[str], required: Iterable[str]) -> dict[str, int]:
    """Where each wanted column is, by folded name."""
    keys = [fold(name) for name in cells.header]
    for name in required:
        if fold(name) not in keys:
            raise no_such_column(cells.source, name, cells.header)
    places: dict[str, int] = {}
    for place, key in enumerate(keys):
        if key not in wanted:
            continue
        if place in cells.nested:
            raise InputError(
                f"Column {quoted(cells.header[place])} of {cells.source} holds lists or bytes: --drop it."
            )
        if not key and not cells.fetch(f"FROM cells WHERE trim(c{place}::VARCHAR) != '' LIMIT 1"):
            continue
        if not key and place > 0:
            raise InputError(
                f"Column {place + 1} of {cells.source} has values but no name. Name or remove it."
            )
        if places.setdefault(key, place) != place:
            raise InputError(
                f"{cells.source} has two columns named {quoted(cells.header[place])}. Rename one."
            )
    return places


def _table(cells: Cells, columns: Iterable[Column], count: int, left_out: dict[str, str]) -> Table:
    if count == 0:
        raise InputError(f"{cells.source} has no rows below its header.")
    by_name = {fold(column.name): column for column in columns}
    return Table(cells.source, cells.header, by_name, np.arange(count), left_out)


def _refuse_totals(table: Table) -> None:
    """A last row that sums up the others would pass for an extreme patient."""
    sums, named = [], False
    for column in table.columns.values():
        above, last = column.values[:-1], column.values[-1]
        if column.kind == "category" and last >= 0:
            named |= bool(_TOTAL.fullmatch(column.keys[last].casefold())) and last not in above
        elif column.kind == "number" and not np.isnan(last) and (above > 0).sum() >= 5:
            sums.append(np.isclose(last, np.nansum(above), rtol=1e-4, atol=0))
    if named or (sums and np.mean(sums) >= 0.5):
        raise InputError(f"The last row of {table.source} holds totals, not a record. Remove it.")
