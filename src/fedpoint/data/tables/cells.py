"""A file's cells, as a table in DuckDB."""

import csv
import itertools
import json
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
lazy from python_calamine import CalamineError, CalamineWorkbook

from fedpoint.data.tables import limits
from fedpoint.data.tables.database import Database
from fedpoint.data.tables.names import fold, listed, quoted, tidy
from fedpoint.data.tables.options import TableOptions
from fedpoint.errors import InputError

_TOP_ROWS = 50
_SEPARATORS = ",;\t|"
_FEWER = "Use a sample of it."


@dataclass
class Cells:
    """The table `cells`, whose columns c0, c1, ... hold text or, if in `numeric`, numbers."""

    database: Any
    source: str
    header: list[str] = field(default_factory=list)
    numeric: set[int] = field(default_factory=set)
    nested: set[int] = field(default_factory=set)
    separator: str = ","
    typed: bool = False
    """Whether the format stores numbers as such, which then have a decimal point."""

    def fetch(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return list(self.database.execute(query, parameters).fetchall())


@contextmanager
def open_cells(
    database: Database, path: Path, expected: Collection[str], options: TableOptions
) -> Iterator[Cells]:
    """The cells below the header, which is the row that names the most `expected` columns."""
    limits.check(path.stat().st_size, limits.BYTES, str(path), "bytes", _FEWER)
    load = {".parquet": _load_parquet, ".xlsx": _load_workbook}.get(path.suffix.lower(), _load_text)
    # Temporary tables and macros end with this connection, so no file meets another's.
    with database.connection.cursor() as connection:
        connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        cells = Cells(connection, str(path), typed=load is not _load_text)
        # DuckDB reads a copy, so that it takes no part of a user's path for a pattern or an address.
        load(cells, path, database.scratch / "copy", {fold(name) for name in expected}, options)
        yield cells


def _find_header(rows: list[list[str]], expected: set[str]) -> tuple[int, int, int]:
    """How many expected names the header has, how many names in all, and its index. Titles are narrow."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    wide = [index for index, count in enumerate(filled) if 2 * count > max(filled)]
    if not wide:
        return 0, 0, 0
    named = {index: len(expected.intersection(map(fold, rows[index]))) for index in wide}
    best = max(wide, key=named.__getitem__)
    return named[best], filled[best], best


def _set_header(cells: Cells, names: Iterable[str]) -> int:
    """Returns the most rows that a table this wide may have."""
    cells.header = [tidy(name) for name in names]
    while cells.header and not cells.header[-1]:
        cells.header.pop()
    if not cells.header:
        raise InputError(f"{cells.source} is empty.")
    limits.check(len(cells.header), limits.COLUMNS, cells.source, "columns", "Remove some from the file.")
    return min(limits.ROWS, limits.CELLS // len(cells.header))


def _check_rows(cells: Cells, count: int, most: int) -> None:
    limits.check(count, most, cells.source, f"rows for {len(cells.header):,} columns", _FEWER)


def _load_text(cells: Cells, path: Path, copy: Path, expected: set[str], options: TableOptions) -> None:
    with path.open("rb") as file:
        unicode = json.detect_encoding(file.read(4))
    # --encoding is for the sites that need it: in one folder, others may well send UTF-8.
    for encoding in (unicode, *([options.encoding] if options.encoding else [])):
        try:
            with path.open(encoding=encoding) as lines:
                above = _copy_text(cells, lines, copy, expected)
        except UnicodeError:
            continue
        except LookupError:
            raise InputError(f"--encoding {quoted(encoding)} is unknown. An example is cp1252.") from None
        except csv.Error as error:
            raise InputError(f"{path} is not a table in CSV: {error}. Look for an unclosed quote.") from None
        return _load_copy(cells, copy, above)
    raise InputError(
        f"{path} is not text in the encoding {options.encoding or 'UTF-8'}. Name its encoding, as in "
        "--encoding cp1252 for Windows in Western Europe and the Americas, or save it as CSV UTF-8."
    )


def _copy_text(cells: Cells, lines: Iterator[str], copy: Path, expected: set[str]) -> int:
    """Copy the lines below the header as UTF-8, and return how many lines came before them."""
    top = list(itertools.islice(lines, _TOP_ROWS))

    def parse(separator: str) -> Any:
        return csv.reader(top, delimiter=separator, skipinitialspace=True)

    found = {separator: _find_header(list(parse(separator)), expected) for separator in _SEPARATORS}
    cells.separator = max(found, key=lambda separator: found[separator][:2])
    reader = parse(cells.separator)
    most = _set_header(cells, next(itertools.islice(reader, found[cells.separator][2], None), []))
    blank, count = " \t\n\xa0\x1a" + cells.separator, 0
    rest = itertools.chain(top[reader.line_num :], lines)
    with copy.open("w", encoding="utf-8", newline="") as file:
        while chunk := [line if line.strip(blank) else "\n" for line in itertools.islice(rest, 10_000)]:
            count += len(chunk) - chunk.count("\n")
            _check_rows(cells, count, most)
            file.write("".join(chunk))
    return int(reader.line_num)


def _load_copy(cells: Cells, copy: Path, above: int) -> None:
    columns = {f"c{index}": "VARCHAR" for index in range(len(cells.header))}
    # Nothing is left to the sniffer, which skips rows and changes separator until a ragged file fits.
    query = f"""
        CREATE TEMP TABLE cells AS FROM read_csv(?, columns = ?, delim = ?, quote = '"', escape = '"',
            comment = '', header = false, auto_detect = false, new_line = '\\n')
        WHERE coalesce({", ".join(columns)}) IS NOT NULL"""
    try:
        cells.fetch(query, str(copy), columns, cells.separator)
    except duckdb.InvalidInputException as error:
        line = re.search(r"Error on Line: (\d+)", str(error))
        where = f"{cells.source}, line {above + int(line[1])}" if line else cells.source
        if found := re.search(r"Expected Number of Columns: \d+ Found: (\d+)", str(error)):
            cause = f"the header has {len(columns)} fields, and this row has "
            cause += "more" if int(found[1]) > len(columns) else f"only {found[1]}"
            cause += f". Remove notes below the table, and quote values that hold {cells.separator!r}."
        else:
            cause = "a quote is unclosed or misplaced, or the line is over 2 MB long."
        raise InputError(f"{where}: {cause}") from error
    copy.unlink()


def _load_workbook(cells: Cells, path: Path, copy: Path, expected: set[str], options: TableOptions) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.check(unpacked, limits.BYTES // 5, str(path), "bytes unpacked", "Save it as CSV.")
        with path.open("rb") as file:
            sheet = _choose_sheet(cells, CalamineWorkbook.from_filelike(file), expected, options.sheet)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, locked, too large or no xlsx workbook: {error}") from error
    rows = sheet.to_python(skip_empty_area=False)
    above = _find_header(_top(sheet), expected)[2] + 1
    most = _set_header(cells, map(_as_typed, rows[above - 1] if rows else []))
    _check_rows(cells, len(rows) - above, most)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= above and column < len(cells.header):
            for row in rows[first + 1 : last + 1]:
                row[column] = rows[first][column]
    with copy.open("w", encoding="utf-8", newline="") as text:
        csv.writer(text, lineterminator="\n").writerows(map(_as_typed, row) for row in rows[above:])
    _load_copy(cells, copy, above)


def _as_typed(cell: object) -> str:
    """A workbook stores 12 as 12.0."""
    if isinstance(cell, str):
        return tidy(cell)
    return str(cell).removesuffix(".0")


def _top(sheet: Any) -> list[list[str]]:
    return [list(map(_as_typed, row)) for row in sheet.to_python(skip_empty_area=False, nrows=_TOP_ROWS)]


def _choose_sheet(cells: Cells, book: Any, expected: set[str], wanted: str | None) -> Any:
    names = [name for name in book.sheet_names if wanted is None or fold(name) == fold(wanted)]
    if not names:
        raise InputError(
            f"{cells.source} has no sheet {quoted(wanted or '')}. It has {listed(book.sheet_names)}."
        )
    sheets = [book.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    headers = [_find_header(_top(sheet), expected)[:2] for sheet in sheets]
    named = [name for name, header in zip(names, headers, strict=True) if header[0]]
    if len(named) > 1:
        raise InputError(
            f"{cells.source} has such a table in the sheets {listed(named)}. Choose one with --sheet."
        )
    return sheets[headers.index(max(headers))]


def _load_parquet(cells: Cells, path: Path, copy: Path, expected: set[str], options: TableOptions) -> None:
    shutil.copyfile(path, copy)
    file = "read_parquet(?, hive_partitioning = false)"
    try:
        described = cells.fetch(f"DESCRIBE FROM {file}", str(copy))
        most = _set_header(cells, (row[0] for row in described))
        _check_rows(cells, cells.fetch(f"SELECT count(*) FROM {file}", str(copy))[0][0], most)
        chosen = []
        for index, (_, kind, *_) in enumerate(described):
            if re.search(r"[\[]|^(STRUCT|MAP|UNION|BLOB)", kind):
                cells.nested.add(index)
            elif re.fullmatch(r"U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*", kind):
                cells.numeric.add(index)
            value = "NULL" if index in cells.nested else f"#{index + 1}"
            chosen.append(f"{value}{'' if index in cells.numeric else '::VARCHAR'} AS c{index}")
        cells.fetch(f"CREATE TEMP TABLE cells AS SELECT {', '.join(chosen)} FROM {file}", str(copy))
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].replace(str(copy), path.name)
        raise InputError(f"{path} is damaged or no Parquet file: {cause}") from error
    copy.unlink()
