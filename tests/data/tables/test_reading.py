import unicodedata

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pytest
from visits import saved, visits

from fedpoint import InputError
from fedpoint.data.tables import TableOptions, limits, read_table
from fedpoint.data.tables.cells import open_cells
from fedpoint.data.tables.database import private_database
from fedpoint.data.tables.reading import table_files

FRAME = visits(40)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def read(tmp_path, content, name="site.csv", target="readmitted", **options):
    path = tmp_path / name
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, TableOptions(target=target, **options))


def one_column(tmp_path, cells, separator=",", **options):
    text = pd.DataFrame({"x": cells, "y": 1}).to_csv(index=False, sep=separator)
    return read(tmp_path, text, target="y", **options).column("x")


def assert_is_the_frame(table):
    assert len(table) == len(FRAME)
    assert set(table.columns) == set(FRAME)
    for name in ("age", "cost"):
        assert table.values(name).tolist() == FRAME[name].tolist()
    assert table.values("seen").tolist() == [(day - pd.Timestamp(0).date()).days for day in FRAME["seen"]]
    for name in ("hospital", "ward", "readmitted"):
        keys = table.column(name).keys
        assert [keys[code] for code in table.values(name)] == FRAME[name].str.casefold().tolist()


def test_a_large_file_is_searched_like_a_small_one(tmp_path, monkeypatch):
    monkeypatch.setattr("fedpoint.data.tables.columns._FEW_CELLS", 0)
    assert_is_the_frame(read(tmp_path, EUROPEAN))
    with pytest.raises(InputError, match=r"row 3 .* 'high'"):
        one_column(tmp_path, ["1", "NA", "high", "2", "3"])
    with pytest.raises(InputError, match=r"row 2 .* reads two ways"):
        one_column(tmp_path, ["1", "1,234"])


def with_column(name, spell, **options):
    return FRAME.assign(**{name: FRAME[name].map(spell)}).to_csv(index=False, **options)


SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "title, semicolons and decimal commas": "Visits, 2024\n\n" + EUROPEAN,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 5).replace("no\n", "no\r"),
    "padded title that names the target": "readmitted,,,,,\n,,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "empty rows": f"{HEADER}\n\n  \n,,,,,\n{BODY},,\n\n",
    "quoted empty row": CLEAN + '"","","","","",""\n',
    "stray spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "reversed columns": FRAME.iloc[:, ::-1].to_csv(index=False),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "thousands commas": with_column("cost", "{:,.2f}".format),
    "thousands points": with_column(
        "cost", lambda x: f"{x:_.2f}".replace(".", ",").replace("_", "."), sep=";"
    ),
    "day first": with_column("seen", "{:%d.%m.%Y}".format),
    "month first": with_column("seen", "{:%m/%d/%Y 00:00}".format),
    "month names": with_column("seen", "{:%d %b %Y}".format),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, spelling):
    assert_is_the_frame(read(tmp_path, SPELLINGS[spelling]))


def test_a_windows_encoding_must_be_named_and_spares_utf8_files(tmp_path):
    with pytest.raises(InputError, match="--encoding cp1252"):
        read(tmp_path, CLEAN.encode("cp1252"))
    assert_is_the_frame(read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252"))
    assert_is_the_frame(read(tmp_path, CLEAN, encoding="cp1252"))
    with pytest.raises(InputError, match="'klingon' is unknown"):
        read(tmp_path, CLEAN.encode("cp1252"), encoding="klingon")


def test_a_path_is_no_pattern(tmp_path):
    (tmp_path / "a1.csv").write_text("readmitted\nyes\n")
    assert_is_the_frame(read(tmp_path, CLEAN, name="a[1].csv"))


def test_parquet(tmp_path):
    source, path = saved(FRAME, tmp_path / "source.csv"), tmp_path / "site.parquet"
    typed = f"read_csv('{source}', types = {{'readmitted': 'VARCHAR'}})"
    duckdb.connect().execute(f"COPY (SELECT *, [1, 2] AS codes FROM {typed}) TO '{path}'")
    with pytest.raises(InputError, match=r"'codes' .* holds lists"):
        read(tmp_path, None, name=path.name)
    assert_is_the_frame(read(tmp_path, None, name=path.name, drop=["codes"]))


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "site.xlsx") as book:
        pd.DataFrame({"About": ["Visits"], "Year": [2024]}).to_excel(book, sheet_name="Cover")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
        book.sheets["Data"]["A1"] = "Visits"
    assert_is_the_frame(read(tmp_path, None, name="site.xlsx"))


def test_two_sheets_with_the_table_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "site.xlsx") as book:
        FRAME[:5].to_excel(book, sheet_name="2023", index=False)
        FRAME.to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(InputError, match=r"'2023', '2024'.*--sheet"):
        read(tmp_path, None, name="site.xlsx")
    assert_is_the_frame(read(tmp_path, None, name="site.xlsx", sheet="2024"))


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["dose", "y"], [5, 1], [None, 0], [None, 1]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "site.xlsx")
    np.testing.assert_equal(read(tmp_path, None, name="site.xlsx", target="y").values("dose"), [5, 5, np.nan])


FAULTS = {
    "empty": ("", "is empty"),
    "header only": (HEADER + "\n", "no rows below its header"),
    "long row": (CLEAN + "West,1,2,5,Surgery,2024-01-01,no\n", "line 42: the header has 6 fields.* more"),
    "footnote": ("Title\n" + CLEAN + "\nSource: us\n", "line 44: .* only 1"),
    "unclosed quote": (f'{HEADER}\n"{BODY}', "quote"),
    "repeated header": (CLEAN + CLEAN, "row 41 below the header: 'age' in column 'age'"),
    "named totals": (CLEAN + "Total,,,,,\n", "totals"),
    "bare totals": (CLEAN + f"Summe,{FRAME['age'].sum()},{FRAME['cost'].sum():.2f},,,\n", "totals"),
    "twin names": (CLEAN.replace("cost", "Age"), "two columns named 'Age'"),
    "nameless column": (CLEAN.replace("cost", ""), "Column 3 .* no name"),
    "misspelled target": (CLEAN.replace("readmitted", "re-admitted"), "nearest names are 're-admitted'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_gets_its_cause_named(tmp_path, fault):
    content, message = FAULTS[fault]
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["site.xlsx", "site.parquet"])
def test_a_file_of_another_format_than_its_name(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read(tmp_path, CLEAN, name=name)


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["1", "2", "unknown"], ",", "row 3 .* 'unknown' in column 'x' is not a plain number"),
        (["<5"] * 9 + ["6", "7", "8"], ",", "'<5'"),
        (["1", "2", "18_25"], ",", "'18_25'"),
        ([f"{n} kg" for n in range(30)], ",", "'0 kg'"),
        (["1.5", "2.5", "3,5"], ";", "'3,5'"),
        (["1", "inf"], ",", "infinite"),
        (["1,234", "12"], ",", "'1,234' .* reads two ways.*--decimal"),
        (["1.234", "12"], ";", "'1.234' .* reads two ways"),
        (["01/02/2024", "03/03/2024"], ",", "'01/02/2024' .* reads two ways.*%d/%m/%Y or .*%m/%d/%Y"),
        (["2024-01-01", "2024-02-30"], ",", "row 2 .* not a date"),
        (["31/01/24", "01/02/24"], ",", "four-digit year"),
    ],
)
def test_a_column_is_never_misread(tmp_path, cells, separator, message):
    with pytest.raises(InputError, match=message):
        one_column(tmp_path, cells, separator)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.234", "NA", " ", "n/a", "-"], {}, [1.234, *[np.nan] * 4]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["1.234"], {"decimal": ",", "separator": ";"}, [1234]),
        (["1", "Unknown", "-999.0"], {"missing": ["unknown", "-999"]}, [1, np.nan, np.nan]),
        (["01/02/1970"], {"date_format": "%d/%m/%Y"}, [31]),
        (["01/02/70"], {"date_format": "%m/%d/%y"}, [1]),
        (["1970-01-02T18:00:00+06:00", ""], {}, [1.5, np.nan]),
    ],
)
def test_worked_values(tmp_path, cells, options, expected):
    np.testing.assert_equal(one_column(tmp_path, cells, **options).values, expected)


def test_other_columns_show_the_decimal_mark(tmp_path):
    table = read(tmp_path, "a;b;y\n1.234;0,5;1\n2.500;1,25;0\n", target="y")
    assert table.values("a").tolist() == [1234, 2500]


def test_a_workbooks_own_numbers_keep_their_point_beside_text_with_commas(tmp_path):
    pd.DataFrame({"a": [1.234], "b": ["0,5"], "y": 1}).to_excel(tmp_path / "site.xlsx", index=False)
    table = read(tmp_path, None, name="site.xlsx", target="y")
    assert (table.values("a")[0], table.values("b")[0]) == (1.234, 0.5)


def test_numbers_as_categories_keep_their_zeros(tmp_path):
    assert one_column(tmp_path, ["01", "1", "1.0", "3+"], categorical=["X"]).keys == ["01", "1", "3+"]


def test_letter_case(tmp_path):
    column = one_column(tmp_path, ["AA", "Aa", "Aa", "None", "NA"])
    assert (column.spellings, column.mixed_case) == ({"aa": "Aa", "none": "None"}, True)
    assert one_column(tmp_path, ["AA", "Aa"], keep_case=True).keys == ["AA", "Aa"]


def test_every_row_needs_a_client(tmp_path):
    with pytest.raises(InputError, match=r"row 41 .* 'hospital' is blank"):
        read(tmp_path, CLEAN + ",30,1.5,Surgery,2024-01-01,no\n", client_column="hospital")


@pytest.mark.parametrize(
    ("limit", "unit"), [("ROWS", "rows"), ("CELLS", "rows"), ("COLUMNS", "columns"), ("BYTES", "bytes")]
)
def test_limits(tmp_path, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match=rf"more than the limit of \d {unit}"):
        read(tmp_path, CLEAN)


def test_the_database_reaches_no_other_file_and_loads_no_extension(tmp_path):
    path = saved(FRAME, tmp_path / "site.csv")
    with (
        private_database() as database,
        open_cells(database, path, ["age"], TableOptions(target="age")) as cells,
    ):
        with pytest.raises(duckdb.PermissionException):
            cells.fetch("FROM read_csv(?)", str(path))
        for setting in (
            "autoinstall_known_extensions",
            "autoload_known_extensions",
            "enable_external_access",
        ):
            assert cells.fetch(f"SELECT current_setting('{setting}')") == [(False,)]


def test_a_folders_tables(tmp_path):
    for name in ("b.CSV", "A.xlsx", "~$A.xlsx", "._b.CSV", "README.md"):
        (tmp_path / name).touch()
    assert [file.name for file in table_files(tmp_path)] == ["A.xlsx", "b.CSV"]
    (tmp_path / "a.csv").touch()
    with pytest.raises(InputError, match="name the same site"):
        table_files(tmp_path)
    (tmp_path / "c.xls").touch()
    with pytest.raises(InputError, match=r"c\.xls is in a format that is not read"):
        table_files(tmp_path)


@pytest.mark.parametrize("top", ["NA", "none", "NaN ", "unknown"])
def test_a_missing_word_on_top_leaves_a_column_of_numbers(tmp_path, top):
    column = one_column(tmp_path, [top, *["1.5"] * 30], missing=["Unknown"])
    assert column.kind == "number"
    assert np.isnan(column.values[0]) and (column.values[1:] == 1.5).all()
