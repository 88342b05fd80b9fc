import csv
import io
import math

import pandas as pd

from fedpoint.results.spreadsheets import write_csv


def test_formulas_become_text_and_numbers_stay_numbers():
    labels = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "-1", "-1.5e3", "a=b", "x\r=1", None]
    table = pd.DataFrame({"=name": labels, "-x": -0.1 - 0.2, "kind": pd.Categorical(labels)})
    before, text = table.copy(), io.StringIO()
    write_csv(table, text)
    header, *rows = csv.reader(io.StringIO(text.getvalue(), newline=""))
    expected = ["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "' =1", "'\t1", "-1", "-1.5e3", "a=b", "x\n=1", ""]
    assert header == ["'=name", "'-x", "kind"]
    assert rows == [[label, "-0.30000000000000004", label] for label in expected]
    pd.testing.assert_frame_equal(table, before)


def test_floats_are_written_as_pandas_writes_them():
    table, text = pd.DataFrame({"a": [0.1, -0.0, 1e16, 1e-5, 5e-324, math.inf, math.nan]}), io.StringIO()
    table["b"] = (table["a"] / 3).astype("float32")
    write_csv(table, text)
    assert text.getvalue() == table.to_csv(index=False)


def test_mixed_and_colliding_values(tmp_path):
    write_csv(pd.DataFrame({"a": [-1, "=é", "'=é", True, 1]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text(encoding="utf-8").split() == ["a", "-1", "'=é", "'=é", "True", "1"]
