import json
import os
import subprocess
import sys
from pathlib import Path


def test_the_built_wheel_trains_outside_the_checkout(tmp_path):
    def run(*words, **options):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        "dist",
        Path(__file__).parents[2],
    )
    (wheel,) = (tmp_path / "dist").iterdir()
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        wheel,
    )
    installed = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import fedpoint; print(fedpoint.__file__)", env=installed).startswith(
        str(site)
    )
    answer = json.loads(run(site / "bin" / "fedpoint", "train", "--rounds", "3", "--json", env=installed))
    assert answer["test_accuracy"] > 0.5
    assert (tmp_path / answer["report"]).stat().st_size > 10_000
