import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_and_the_plain_loop_agrees(tmp_path):
    command = ["-m", "benchmarks", "tabular", "--contenders", "fedpoint,plain", "--rounds", "2"]
    figures = tmp_path / "figures.json"
    subprocess.run([sys.executable, *command, "--json", figures], cwd=Path(__file__).parents[1], check=True)
    own, plain = json.loads(figures.read_text())["rows"]
    assert plain["agrees"] and plain["exact"] < 1e-12
    assert plain["ratio"] == plain["round_ms"] / own["round_ms"]
