import html
import re
import shlex
from html.parser import HTMLParser

import example_runs
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpoint.report.pages import Run, comparison_page, run_page
from fedpoint.report.privacy import hidden, merged_bins
from fedpoint.results.folder import write_report

pytestmark = pytest.mark.filterwarnings("error")
BARE = example_runs.history(1)[["trial", "round"]]


def text(page):
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def clients_page(counts, test_rows=None, accuracy=None):
    counts = pd.DataFrame(counts)
    per_client = pd.DataFrame({"client": counts.index, "rows": counts.sum(axis=1)})
    if test_rows is not None:
        per_client = per_client.assign(test_rows=test_rows, test_accuracy=accuracy)
    return run_page(Run(BARE, ["rounds"], per_client=per_client, label_counts=counts))


def test_a_saved_run_has_a_self_contained_report(tmp_path):
    table = {
        "task": "binary",
        "target": "readmitted",
        "labels": ["no", "yes"],
        "positive": "yes",
        "clients": ["north", "east", "south", "west"],
        "metrics": {"AUC": 0.87654},
        "rules": ["A fifth is held out."],
        "calibration": [{"rows": 20, "predicted": 0.2, "observed": 0.25}],
        "coefficients": [
            {"column": "age", "value": 5, "standardized": 0.1},
            {"column": "dose", "value": -0.002, "standardized": -3},
        ],
    }
    result = example_runs.result(
        trials=1,
        certificates=[0.0012301],
        prove=lambda delta: example_runs.guarantee(),
        notes={"table": table},
    )
    page = (result.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    for expected in (
        "Predicting readmitted Training ran for 8 rounds.",
        f"right {result.history['test_accuracy'].iloc[-1]:.1%} of the time",
        "AUC 0.8765",
        "at most 0.00124 from the optimum, the fit that pooling",
        "at most 0.11 with probability 99%",
        "dose -0.002 age 5",
        "4 clients, with 370 training rows",
        "north 120 east 100",
        "Clients to server 8 kB 1 kB Server to clients 24 kB 3 kB",
        "A fifth is held out.",
        "method FedAvg(lr=0.1)",
    ):
        assert expected in text(page)
    assert page.count("<svg") == 6 and 'title="yes: 70"' in page
    links = [
        value for _, found in tags(page) for name, value in found.items() if name.endswith(("src", "href"))
    ]
    assert all(link.startswith("#") for link in links)
    assert write_report(tmp_path).read_text(encoding="utf-8") == page


def test_users_text_stays_text():
    name = "\"><script>'$x^$ {{7*7}} & `a`"
    history = BARE.assign(**{name: 1.0})
    table = {"target": name, "labels": [name] * 2, "positive": name, "clients": [name], "rules": [name]}
    table |= {
        "metrics": {name: 1},
        "coefficients": [{"column": name, "category": name, "label": name, "value": 1}],
    }
    notes = {"command": ["fedpoint", "train", name], "remarks": [name], "table": table}
    run = Run(history, ["rounds"], {name: name}, name, label_counts=pd.DataFrame([[20, 30]]), notes=notes)
    summary = pd.DataFrame({name: [name]}, index=[name])
    for page in (run_page(run), comparison_page(history.assign(method=name), summary, notes)):
        assert "<script" not in page and text(page).count(name) >= 7
        assert shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1])) == notes["command"]


def test_small_counts_leave_no_trace():
    """Federations that differ only in what is hidden get the very same page."""
    first = clients_page(
        [[3, 40, 60], [1, 1, 0], [9, 11, 10], [70, 80, 90]], [25, 1, 12, 60], [0.5, 1, 0.2, 0.7]
    )
    second = clients_page(
        [[8, 35, 60], [0, 2, 5], [1, 4, 20], [70, 80, 90]], [25, 4, 11, 60], [0.5, 0, 0.9, 0.7]
    )
    assert first == second
    assert "0 103 25 50.0% 1 hidden hidden hidden 2 hidden hidden hidden 3 240 60 70.0%" in text(first)


def test_small_test_sets_and_categories_are_hidden():
    rare = {"column": "ward", "category": "isolation", "value": 1, "rows": 9}
    table = {
        "test_rows": 9,
        "metrics": {"AUC": 0.5},
        "coefficients": [rare, rare | {"category": "ICU", "rows": 10}],
    }
    page = text(run_page(Run(example_runs.history(1), ["rounds"], notes={"table": table})))
    assert "ICU" in page and "Training loss" in page
    assert not any(word in page for word in ("isolation", "AUC", "Test accuracy", "Test loss", "is right"))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8))
def test_a_total_gives_away_no_small_count(counts):
    counts, mask = np.array(counts), hidden(counts)
    small = (counts > 0) & (counts < 10)
    assert mask[small].all() and mask.any() == small.any() and mask.sum() <= small.sum() + 1
    if mask.any() and counts[~mask].any():
        assert mask.sum() >= 2 and counts[mask].sum() >= 10


def test_small_calibration_bins_are_merged():
    bins = [
        {"rows": rows, "predicted": share, "observed": share and share / 2}
        for rows, share in ((2, 0.1), (0, None), (8, 0.35), (12, 0.5), (4, 0.9))
    ]
    merged = pd.DataFrame(merged_bins(bins))
    np.testing.assert_allclose(merged, [[10, 0.3, 0.15], [16, 0.6, 0.3]])
    assert merged_bins(bins[:1]) == []


def test_a_diverged_run_says_so():
    history = example_runs.history(2)[["trial", "round", "train_loss", "test_loss"]]
    history["train_loss"] = np.resize([np.nan, 1, 1e20, 1e308, np.inf, -np.inf], len(history))
    history["test_loss"] = np.nan
    drops = pd.DataFrame({"trial": [1, 1], "round": [7, 8], "client": [3, 3]})
    page = text(run_page(Run(history, ["rounds", "diverged"], drops=drops, certificates=[np.inf, np.nan])))
    assert "Of 2 trials, 1 ran 8 rounds, 1 diverged." in page and "2 updates, from client 3." in page
    assert "There is no certificate" in page and "Test loss" not in page


@pytest.mark.parametrize("columns", [["trial", "round", "train_loss"], slice(None)])
def test_a_run_of_no_rounds(columns):
    page = text(run_page(Run(example_runs.history(1, rounds=0)[columns], ["rounds"])))
    assert "No round was run" in page and "Communication" not in page


def test_equal_weights_are_not_called_the_pooled_fit():
    page = text(run_page(Run(BARE, ["converged"], {"weights": "equal"}, certificates=[0.5])))
    assert "converged after 8 rounds" in page and "at most 0.5 from the optimum." in page


@pytest.mark.parametrize(
    ("stops", "outcome"),
    [
        (["rounds"], "Training ran for 8 rounds. It did not reach the tolerance of 0.001."),
        (["converged", "rounds"], "1 trial did not reach the tolerance"),
        (
            ["converged"] * 2,
            "All 2 trials converged. The parameters are within 0.0009 of the fit on the pooled",
        ),
    ],
)
def test_the_outcome_says_whether_the_tolerance_was_reached(stops, outcome):
    run = Run(BARE, stops, {"tolerance": 1e-3}, certificates=[2e-4, 9e-4][: len(stops)])
    assert outcome in text(run_page(run))


def test_the_guarantee_is_quoted_for_the_rounds_that_ran():
    page = text(run_page(Run(BARE, ["converged"], guarantee=example_runs.guarantee(32))))
    assert "after 8 rounds, the distance to the optimum is at most 2.21 " in page
    assert "stopped early, go by the certificate" in page


def test_large_runs_make_small_pages():
    random = np.random.default_rng(0)
    assert len(run_page(Run(example_runs.history(100, 10_000), ["rounds"] * 100))) < 200_000
    page = clients_page(random.integers(0, 50, (100_000, 20)), 20, random.random(100_000))
    assert len(page) < 200_000 and "100,000 clients" in page and "Test accuracy by client" in page


def test_a_comparison_shows_its_table_and_both_axes():
    columns = ["trial", "round", "test_accuracy", "bytes_up", "bytes_down"]
    history = pd.concat(example_runs.history()[columns].assign(method=name) for name in ("SAVIC", "FedAvg"))
    table = pd.DataFrame({"method": ["SAVIC", "FedAvg"], "test_accuracy": [0.9, 0.8], "rounds": [12, np.nan]})
    page = text(comparison_page(history, table, {"remarks": ["The best step is at the edge."]}))
    assert "2 methods compared, over 3 trials. The best step is at the edge." in page
    assert "method test_accuracy rounds SAVIC 90.0% 12 FedAvg 80.0% \N{EN DASH}" in page
    assert "Test accuracy by round" in page and "Test accuracy by bytes" in page
