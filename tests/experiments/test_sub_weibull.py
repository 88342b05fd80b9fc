import numpy as np
import pandas as pd
import pytest
from command_line import refusal, run, run_json
from numpy.testing import assert_allclose

from fedpoint.experiments.sub_weibull import Experiment, Table

CONTRACTION = 0.184 * 0.075


def test_the_three_tables_match_the_paper(tmp_path):
    answer = run_json("reproduce", "sub-weibull", "--trials", 8, "--out", tmp_path)
    first, second, third = (pd.DataFrame(answer[f"table_{number}"]) for number in (1, 2, 3))

    assert_allclose(first.rate, first.paper_rate, rtol=0, atol=5e-4)
    assert_allclose(first.rate, 1 - first.p * CONTRACTION, rtol=0, atol=5e-4)
    assert_allclose((1 - first.rate) / (1 - first.rate.iloc[-1]), first.p, rtol=0.08)

    for nu, tolerance in ((0.1, 0.12), (0.01, 0.4)):
        rows = second[second.nu == nu]
        assert_allclose(rows.error, rows.paper_error, rtol=tolerance)
    error = second.set_index(["theta", "nu"]).error
    assert (error[2, 0.1] - error[1, 0.1]) / (0.1 * 10**0.5) == pytest.approx(1 / CONTRACTION, rel=0.08)

    assert 1.10 <= third.error[0] <= 1.61
    assert_allclose(third.error / third.error[0], third.paper_error / 1.298, rtol=0, atol=0.07)
    assert (np.diff(third.unbiased_error) < 0).all()
    assert (third.unbiased_error < third.error / 5)[:-1].all()

    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "table_2.csv"), second)
    assert (tmp_path / "sub-weibull.png").read_bytes().startswith(b"\x89PNG")


def test_tables_are_printed_beside_the_papers_and_saved_under_runs(tmp_path, monkeypatch):
    names = ["p", "theta", "nu", "batch_size", "rate", "paper_rate", "error", "paper_error", "unbiased_error"]
    table = Table("A title", pd.DataFrame([dict.fromkeys(names, 0.123456)]), {"curve": np.ones(2)})
    for name in ("asynchrony", "additive_errors", "stochastic_gradients"):
        monkeypatch.setattr(Experiment, name, lambda self: table)
    monkeypatch.chdir(tmp_path)
    title, headings, row, *_ = run("reproduce", "sub-weibull").out.splitlines()
    assert (title, headings.split()[4:6], row.split()[4]) == ("A title", ["rate", "paper"], "0.1235")
    assert len(list(tmp_path.glob("runs/sub-weibull-*/*"))) == 4


def test_mistakes_are_refused_before_the_work(tmp_path):
    assert "--trials" in refusal("reproduce", "sub-weibull", "--trials", 0)
    (tmp_path / "file").touch()
    assert "exists" in refusal("reproduce", "sub-weibull", "--out", tmp_path / "file")
