"""From cells to numbers, dates and categories. A column that reads two ways, or only in part, is refused."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpoint.data.tables import limits
from fedpoint.data.tables.cells import Cells
from fedpoint.data.tables.names import fold, quoted, tidy
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.table import Column, number_key
from fedpoint.errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
MISSING_NUMBER = (*MISSING, "none", "-", ".")  # Among words, these can be categories.

_MACROS = r"""
CREATE TEMP MACRO bare(x) AS replace(trim(x, E' \t\n' || chr(160) || chr(8239)), chr(8722), '-');
CREATE TEMP MACRO absent(x) AS x IS NULL OR list_contains(getvariable('missing'), lower(bare(x)));
CREATE TEMP MACRO plain(x) AS CASE WHEN NOT contains(x, '_') THEN try_cast(x AS DOUBLE) END;
CREATE TEMP MACRO with_point(x) AS coalesce(plain(x), plain(
    CASE WHEN regexp_full_match(bare(x), '[+-]?[1-9]\d{0,2}([,''’\pZ]\d{3})+(\.\d*)?')
    THEN regexp_replace(bare(x), '[,''’\pZ]', '', 'g') ELSE bare(x) END));
CREATE TEMP MACRO with_comma(x) AS CASE WHEN contains(x, '.')
    THEN with_point(translate(x, ',.', '.,')) ELSE with_point(replace(x, ',', '.')) END;
CREATE TEMP MACRO with_unit(x) AS regexp_full_match(bare(x),
    '\p{Sc} ?-?[\d.,]+|-?[\d.,]+ ?(%|\p{Sc}|[°µ]?[a-zA-Z]{1,4}(/[a-zA-Z]+)?)');
CREATE TEMP MACRO like_date(x) AS regexp_matches(bare(x),
    '^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][a-zA-Z]{3,9}[- ]\d{2,4}|[a-zA-Z]{3,9} \d\d?, \d{4})'
    || '([ T]\d|$)');
CREATE TEMP MACRO year_first(x) AS CASE WHEN regexp_matches(bare(x), '^\d{4}[-/.]')
    THEN try_cast(regexp_replace(bare(x), '^(\d+)[/.](\d+)[/.]', '\1-\2-') AS TIMESTAMPTZ) END;
"""  # noqa: RUF001
_MARKS = {".": "with_point", ",": "with_comma"}
_DATE_FORMATS = (
    *(order.replace("/", mark) for mark in "/.-" for order in ("%d/%m/%Y", "%m/%d/%Y")),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_WORD = re.compile(r"(?!inf|nan)[a-z][ -~]*")
_LARGEST = 1e100
_FEW_CELLS = 50_000
"""Up to this size, planning a query takes longer than running it on every cell."""


class ColumnReader:
    """Reads the columns of one file. They are read together, since they share a decimal mark."""

    def __init__(self, cells: Cells, options: TableOptions) -> None:
        self.cells, self.options = cells, options
        self.missing_words = {*MISSING, *(fold(word) for word in options.missing)}
        cells.database.execute(_MACROS)
        given = [tidy(word).lower() for word in options.missing]
        self._missing_numbers = [*MISSING_NUMBER, *given]
        cells.fetch("SET VARIABLE missing = ?", self._missing_numbers)
        self.count: int = cells.fetch("SELECT count(*) FROM cells")[0][0]
        self._small = self.count * len(cells.header) <= _FEW_CELLS
        self._firsts: dict[str, dict[int, int]] = {}

    def read(self, kinds: Mapping[int, str], date_formats: Mapping[int, str]) -> dict[int, Column]:
        """Each kind is "number", "date", "category", "name" (only a blank is missing) or "any".

        `date_formats` settles dates that read two ways.
        """
        numbers = self._numbers([index for index, kind in kinds.items() if kind in ("any", "number")])
        columns = {}
        for index, kind in kinds.items():
            if index in numbers:
                columns[index] = self._measured(
                    index, Column(self.cells.header[index], "number", numbers[index])
                )
                continue
            codes = self._list_texts(index)
            if kind == "any" and not self.cells.fetch("FROM texts WHERE x GLOB '*[0-9]*' LIMIT 1"):
                kind = "category"
            if kind in ("any", "number"):
                self._refuse_partial_numbers(index, always=kind == "number")
            if kind == "date" or (kind == "any" and self._mostly_dates(index)):
                columns[index] = self._dates(index, codes, date_formats.get(index))
            else:
                columns[index] = self._categories(
                    index, codes, {""} if kind == "name" else self.missing_words
                )
        return columns

    def spell_labels(self, index: int, column: Column) -> Column:
        """A numeric column with the file's spelling of each value, such as "01", if they can be labels."""
        query = f"SELECT min(rowid), c{index}::VARCHAR FROM cells GROUP BY 2 LIMIT {limits.CLASSES * 4}"
        found = self.cells.fetch(query)
        if len(found) == limits.CLASSES * 4:
            return column
        spellings = {number_key(column.values[row]): tidy(text) for row, text in sorted(found)[::-1] if text}
        return replace(column, spellings=spellings)

    def verbatim(self, index: int) -> list[str | None]:
        return [text for (text,) in self.cells.fetch(f"SELECT c{index}::VARCHAR FROM cells")]

    def refuse(self, index: int, row: int, cause: str) -> InputError:
        ((text,),) = self.cells.fetch(f"SELECT c{index}::VARCHAR FROM cells WHERE rowid = ?", int(row))
        return InputError(
            f"{self.cells.source}, row {row + 1:,} below the header: {quoted(text or '')} in column "
            f"{quoted(self.cells.header[index])} {cause}"
        )

    def _first(self, index: int, condition: str) -> int | None:
        """The first row whose cell, called x, is not missing and meets the condition."""
        meets = f"WHERE CASE WHEN {condition} THEN NOT absent(x) END"
        if self._small:
            if not self._firsts:
                texts = ", ".join(f"c{place}::VARCHAR" for place in range(len(self.cells.header)))
                self.cells.fetch(
                    f"CREATE TEMP TABLE every AS SELECT rowid AS row, unnest([{texts}]) AS x, "
                    f"unnest(range({len(self.cells.header)})) AS place FROM cells"
                )
            if condition not in self._firsts:
                self._firsts[condition] = dict(
                    self.cells.fetch(f"SELECT place, min(row) FROM every {meets} GROUP BY 1")
                )
            return self._firsts[condition].get(index)
        found = self.cells.fetch(
            f"SELECT row FROM (SELECT rowid AS row, c{index}::VARCHAR AS x FROM cells) {meets} LIMIT 1"
        )
        return found[0][0] if found else None

    def _arrays(self, expressions: list[str], table: str = "cells") -> list[NDArray[Any]]:
        chosen = ", ".join(f"{expression} AS a{place}" for place, expression in enumerate(expressions))
        return list(self.cells.database.execute(f"SELECT {chosen} FROM {table}").fetchnumpy().values())

    def _numbers(self, indices: list[int]) -> dict[int, NDArray[np.float64]]:
        """The columns that hold nothing but numbers and missing values."""
        typed = [index for index in indices if index in self.cells.numeric]
        texts = self._without_words([index for index in indices if index not in self.cells.numeric])
        numbers = self._by_index(
            {index: f"coalesce(c{index}::DOUBLE, 'nan')" for index in typed}
            | {index: f"CASE WHEN c{index} IS NULL THEN 'nan' ELSE plain(c{index}) END" for index in texts}
        )
        plain = {index: not np.ma.is_masked(numbers[index]) for index in texts}
        marks = {index: {"."} if plain[index] else self._fitting_marks(index) for index in texts}
        if self.cells.separator != "," or any("," in fitting for fitting in marks.values()):
            marks |= {index: self._fitting_marks(index) for index in texts if plain[index]}
        shown = {mark for index in texts if len(marks[index]) == 1 for mark in marks[index]}
        expressions = {}
        for index in texts:
            mark = self._choose_mark(index, marks[index], shown) if marks[index] else None
            if not (plain[index] and mark == "."):
                del numbers[index]
                if mark:
                    expressions[index] = f"coalesce({_MARKS[mark]}(c{index}), 'nan')"
        return numbers | self._by_index(expressions)

    def _by_index(self, expressions: dict[int, str]) -> dict[int, NDArray[Any]]:
        arrays = self._arrays(list(expressions.values())) if expressions else []
        return dict(zip(expressions, arrays, strict=True))

    def _without_words(self, indices: list[int]) -> list[int]:
        """A word among a column's top cells spares it the costly tests for numbers."""

        def is_word(cell: str | None) -> bool:
            text = (cell or "").lower().strip()
            return bool(_WORD.fullmatch(text)) and text not in self._missing_numbers

        top = ", ".join(f"c{index}" for index in indices)
        columns = zip(*self.cells.fetch(f"SELECT {top} FROM cells LIMIT 20"), strict=True) if top else ()
        worded = {index for index, cells in zip(indices, columns, strict=False) if any(map(is_word, cells))}
        return [index for index in indices if index not in worded]

    def _fitting_marks(self, index: int) -> set[str]:
        return {mark for mark, macro in _MARKS.items() if self._first(index, f"{macro}(x) IS NULL") is None}

    def _choose_mark(self, index: int, fitting: set[str], shown: set[str]) -> str:
        """Where both marks fit, as for 1.234, the user decides or else the file's other columns do."""
        if len(fitting) == 1:
            return min(fitting)
        comma = self._first(index, "contains(x, ',')")
        if comma is None and (self.cells.typed or (self.cells.separator == "," and "," not in shown)):
            return "."
        row = self._first(index, "contains(x, '.')") if comma is None else comma
        if row is None or self.options.decimal:
            return self.options.decimal or "."
        if len(shown) == 1:
            return min(shown)
        raise self.refuse(index, row, "reads two ways. Name the decimal mark: --decimal . or --decimal ,")

    def _measured(self, index: int, column: Column) -> Column:
        values = column.values
        for word in self.options.missing:  # A code such as -999.
            ((code,),) = self.cells.fetch("SELECT plain(?::VARCHAR)", word)
            if code is not None:
                values = np.where(values == code, np.nan, values)
        if (huge := np.abs(values) > _LARGEST).any():
            raise self.refuse(
                index, int(huge.argmax()), "is infinite or too large. Correct or empty the cell."
            )
        return replace(column, values=values, kind="empty" if np.isnan(values).all() else column.kind)

    def _list_texts(self, index: int) -> NDArray[np.int64]:
        """Put the column's distinct texts in the table `texts`. Returns each row's place there, or -1."""
        self.cells.fetch(
            "CREATE OR REPLACE TEMP TABLE texts AS "
            f"SELECT c{index}::VARCHAR AS x, count(*) AS n, min(rowid) AS row "
            f"FROM cells WHERE c{index} IS NOT NULL GROUP BY 1"
        )
        rows, places = self._arrays(
            ["cells.rowid", "texts.rowid"], f"cells JOIN texts ON c{index}::VARCHAR = x"
        )
        codes = np.full(self.count, -1)
        codes[rows] = places
        return codes

    def _shares(self, index: int, condition: str) -> tuple[float, float, int]:
        """The shares of rows and of distinct texts that meet a condition, and the count of such texts."""
        if self._small and self._first(index, condition) is None:
            return 0, 0, 0
        ((rows, texts, count),) = self.cells.fetch(
            "SELECT sum(n * met) / sum(n), avg(met), sum(met) FROM "
            f"(SELECT n, ({condition})::INT AS met FROM (FROM texts LIMIT 100000) WHERE NOT absent(x))"
        )
        return rows or 0, texts or 0, count or 0

    def _refuse_partial_numbers(self, index: int, always: bool) -> None:
        found = {macro: self._shares(index, f"{macro}(x) IS NOT NULL") for macro in _MARKS.values()}
        macro = max(found, key=found.__getitem__)
        rows, texts, count = found[macro]
        with_units, _, spellings = self._shares(index, "with_unit(x)")
        if always or rows >= 0.5 or (texts >= 0.5 and count >= 3) or (with_units >= 0.5 and spellings > 20):
            remedy = "Correct it, or count it as --missing"
            if not always:
                remedy += ", or name the column in --categorical or --drop"
            row = self._first(index, f"{macro}(x) IS NULL") or 0
            raise self.refuse(index, row, f"is not a plain number, in a column of numbers. {remedy}.")

    def _mostly_dates(self, index: int) -> bool:
        condition = "like_date(x)"
        if self.options.date_format:
            condition += f" OR {self._date_expression(self.options.date_format)} IS NOT NULL"
        return max(self._shares(index, condition)[:2]) >= 0.5

    def _date_expression(self, date_format: str | None) -> str:
        if date_format is None:
            return "year_first(x)"
        timed = any(code in date_format for code in ("%H", "%I"))
        spelled = [(date_format + time).replace("'", "''") for time in (("",) if timed else _TIMES)]
        parsed = f"""try_strptime(bare(x), ['{"', '".join(spelled)}'])"""
        if date_format == self.options.date_format:
            try:
                self.cells.fetch(f"SELECT {parsed} FROM (SELECT '' AS x)")
            except Exception as error:
                raise InputError(f"--date-format {quoted(date_format)} is not like %d/%m/%Y.") from error
        # %Y would take the 24 of 1/2/24 for the year 24.
        return f"CASE WHEN year({parsed}) >= 1000 THEN {parsed} END"

    def _dates(self, index: int, codes: NDArray[np.int64], preferred: str | None) -> Column:
        given = self.options.date_format
        formats = (
            [given, None] if given else [None, *dict.fromkeys([*filter(None, [preferred]), *_DATE_FORMATS])]
        )
        readings: dict[str | None, NDArray[np.float64]] = {}
        absent, first_rows = self._arrays(["absent(x)", "row"], "texts")
        fewest = ~absent
        for date_format in formats:
            (days,) = self._arrays(
                [f"coalesce(epoch({self._date_expression(date_format)}) / 86400, 'nan')"], "texts"
            )
            unread = np.isnan(days) & ~absent
            fewest = min(fewest, unread, key=np.sum)
            if not unread.any():
                readings[date_format] = np.where(absent, np.nan, days)
                if date_format in (None, given, preferred):
                    break
        if not readings:
            raise self.refuse(
                index,
                first_rows[fewest].min(),
                "is not a date with a four-digit year, written like the others. Correct it, or give "
                "--date-format, as in %d/%m/%y, or name the column in --categorical or --drop.",
            )
        (date_format, days), *others = readings.items()
        for other_format, other in others:
            if (differs := (days != other) & ~absent).any():
                remedy = f"--date-format {date_format} or --date-format {other_format}"
                raise self.refuse(index, first_rows[differs].min(), f"reads two ways. Give {remedy}")
        values = np.append(days, np.nan)[codes]
        column = Column(self.cells.header[index], "date", values, date_format=date_format)
        return self._measured(index, column)

    def _categories(self, index: int, codes: NDArray[np.int64], missing: set[str]) -> Column:
        texts, counts, first_rows = self._arrays(["x", "n", "row"], "texts")
        cased = [fold(text, keep_case=True) for text in texts]
        folded = cased if self.options.keep_case else [key.casefold() for key in cased]
        spellings: dict[str, str] = {}
        for place in np.lexsort((first_rows, -counts)).tolist():
            if (key := folded[place]) not in spellings and key.casefold() not in missing:
                spellings[key] = tidy(texts[place])
        keys = sorted(spellings)
        places = {key: place for place, key in enumerate(keys)}
        values = np.array([*(places.get(key, -1) for key in folded), -1], np.int32)[codes]
        mixed_case = len(set(cased)) > len(set(folded))
        return Column(self.cells.header[index], "category", values, keys, spellings, mixed_case=mixed_case)
