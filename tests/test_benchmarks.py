import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_benchmark_runs_and_the_plain_loop_agrees(tmp_path):
    command = ["-m", "benchmarks", "tabular", "--contenders", "fedpoint,plain", "--rounds", "2"]
    figures = tmp_path / "figures.json"
    subprocess.run([sys.executable, *command, "--json", figures], cwd=Path(__file__).parents[1], check=True)
    own, plain = json.loads(figures.read_text())["rows"]
    assert plain["agrees"] and plain["exact"] < 1e-12
    assert plain["ratio"] == plain["round_ms"] / own["round_ms"]


def test_the_other_interfaces_agree_with_their_plain_loops(tmp_path):
    cases = ["iterate-small-exact", "optimizer-small-*", "compare-small"]
    command = ["-m", "benchmarks", "wide", *cases, "--rounds", "2", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, *command], cwd=Path(__file__).parents[1], check=True)
    *exact, tuned = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert len(exact) == 4 and tuned["agrees"]
    for row in exact:
        assert row["fedpoint"]["scores"]["2"] == pytest.approx(row["plain"]["scores"]["2"], rel=1e-4)
