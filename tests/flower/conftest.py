import os

import pytest

from fedpoint.flower.apps import SWITCHES

os.environ.update(SWITCHES)


@pytest.fixture(autouse=True)
def private_flower_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower-home"))
