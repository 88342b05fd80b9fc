import numpy as np
import pandas as pd
import pytest
from command_line import refusal, run
from numpy.testing import assert_allclose

CONTRACTION = 0.184 * 0.075


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    outcome = run("reproduce", "sub-weibull", "--trials", 8, "--out", folder)
    assert outcome.status == 0, outcome.err
    return folder, outcome.out


def test_the_three_tables_match_the_paper(reproduced):
    folder, printed = reproduced
    first, second, third = (pd.read_csv(folder / f"table_{number}.csv") for number in (1, 2, 3))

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

    assert all(text in printed for text in ("Table I:", "Table II:", "Table III:", "0.9862", "72.060"))
    assert (folder / "sub-weibull.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_refused_before_the_work(tmp_path):
    assert "--trials" in refusal("reproduce", "sub-weibull", "--trials", 0)
    (tmp_path / "file").touch()
    assert "exists" in refusal("reproduce", "sub-weibull", "--out", tmp_path / "file")
