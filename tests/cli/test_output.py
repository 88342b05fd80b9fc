import gc
import subprocess
import sys

import numpy as np
from command_line import refusal, run

import fedpoint
from fedpoint.cli import output


def test_help_loads_no_heavy_library():
    code = "import sys; from fedpoint.cli import main; main(['--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Usage: fedpoint" in printed
    assert not {"torch", "numpy", "pandas", "duckdb", "sklearn", "matplotlib"} & set(printed.split())


def test_version():
    assert run("--version") == (0, f"fedpoint {fedpoint.__version__}\n", "")


def test_a_usage_mistake_is_one_line():
    assert "No such command 'fly'" in refusal("fly")


def test_users_text_stays_text(capsys):
    output.say("[red]é\x1b[2J\nnext")
    assert capsys.readouterr().out == "[red]é\\x1b[2J\\nnext\n"


def test_json_is_valid_and_alone(capsys):
    with output.working():
        print("chatter")
    output.answer(
        True, {"loss": np.float32("nan"), "rounds": np.int64(3), "bands": [float("inf"), 0.5]}, ["no"]
    )
    assert capsys.readouterr().out == '{"loss": null, "rounds": 3, "bands": [null, 0.5]}\n'


def test_a_command_that_has_traced_ends_quietly():
    code = "import torch._dynamo; from fedpoint.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True).stderr == b""


def test_a_command_called_from_python_leaves_the_collector_alone():
    before = gc.get_threshold(), gc.get_freeze_count()
    assert run("--version").status == 0
    assert (gc.get_threshold(), gc.get_freeze_count()) == before
