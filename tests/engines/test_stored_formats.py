"""Folders that earlier releases wrote with the user's own code. They must never be written afresh."""

import shutil
from pathlib import Path

import own_code
import pytest
import torch

import fedpoint as fp
from fedpoint.engines import checkpoints

STORED = Path(__file__).parents[1] / "results"
OTHER_PYTHON = "saved under another version of Python"


def assert_continues(folder):
    simulation = own_code.simulation(4, folder)
    assert [record.round for record in simulation] == [3, 4]
    expected = own_code.simulation(4).run().state_dict
    torch.testing.assert_close(simulation.result().state_dict, expected, rtol=0, atol=1e-10)


# fedpoint 0.2.1 wrote the first under Python 3.12 and PyTorch 2.11, and 0.3.0 the second.
@pytest.mark.parametrize("name", ["format_1_own_code", "format_2"])
@pytest.mark.filterwarnings(f"ignore:.*{OTHER_PYTHON}")
def test_a_stored_folder_opens_and_continues(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    expected = own_code.simulation(2).run().state_dict
    torch.testing.assert_close(fp.load(folder).state_dict, expected, rtol=0, atol=1e-10)
    with pytest.raises(fp.InputError, match=r"data: method.local_steps was 2 and is now 3\. Restore"):
        own_code.simulation(4, folder, local_steps=3)
    assert_continues(folder)


def test_code_goes_unchecked_only_until_the_first_save_under_this_python(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "format_1_own_code", tmp_path / "run")
    with pytest.warns(RuntimeWarning, match=OTHER_PYTHON):
        assert_continues(folder)
    monkeypatch.setattr(own_code.loss, "__code__", (lambda output, target: output.sum()).__code__)
    with pytest.raises(fp.InputError, match="loss was"):
        own_code.simulation(5, folder)
    monkeypatch.setattr(checkpoints, "_BYTECODE", "cpython-399")
    with pytest.warns(RuntimeWarning, match=OTHER_PYTHON):
        assert own_code.simulation(5, folder).run().rounds == 5
