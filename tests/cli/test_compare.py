import numpy as np
import pandas as pd
import pytest
import torch
from command_line import refusal, run, run_json

from fedpoint.cli.compare import _hold_out


def test_compares_networks_on_digits(tmp_path):
    words = (
        "compare --method fedavg,savic --grid lr=0,0.1 --grid savic.lr=0,0.003 --local-steps 5 --clients 3"
    )
    answer = run_json(*words.split(), "--rounds", 3, "--trials", 2, "--reach", 0.5, "--out", tmp_path)
    assert [(row["method"], row["lr"], row["reached"]) for row in answer["table"]] == [
        ("FedAvg", 0.1, 2),
        ("SAVIC", 0.003, 2),
    ]
    assert "chosen by its validation loss" in (tmp_path / "report.html").read_text()
    assert "would be lost" in refusal("compare", "--out", tmp_path)


def test_a_table_gets_default_methods_and_grids(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x @ [1, 2]}).to_csv(tmp_path / "rows.csv", index=False)
    outcome = run("compare", tmp_path / "rows.csv", "--target", "y", "--rounds", 4, "--out", tmp_path / "out")
    assert outcome.status == 0 and "LBFGS" in outcome.out
    tuning = pd.read_csv(tmp_path / "out" / "tuning.csv")
    assert list(tuning["lr"]) == [0.01, 0.03, 0.1, 0.3, 1, 3] * 2


def test_a_tenth_is_held_out_also_from_small_clients():
    clients, (held, _) = _hold_out([(rows, rows) for rows in torch.arange(100).split(4)], seed=0)
    assert len(held) == 10
    assert sorted(torch.cat([held, *(x for x, _ in clients)]).tolist()) == list(range(100))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid lr", "--grid must be like"),
        ("--grid lr=fast", "lr must be"),
        ("--grid speed=1,2", "'speed'"),
        ("--method fedavg --mu 1", "has --mu"),
        ("--method lbfgs", "exact curvature"),
        ("--reach 90", "--reach must be"),
    ],
)
def test_refusals(words, message, tmp_path):
    assert message in refusal("compare", *words.split(), "--out", tmp_path)
