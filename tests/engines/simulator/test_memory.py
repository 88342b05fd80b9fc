"""A simulation's memory is freed without the garbage collector, which may not come for many runs."""

import gc
import weakref

import pytest
from small_federations import labelled, network, trace_at_once

import fedpoint as fp

CLIENTS = labelled((6, 5, 4))


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("build", [network, lambda: fp.Softmax(4, 3)])
def test_client_state_goes_with_the_simulation(build, tmp_path, monkeypatch, without_collector):
    trace_at_once(monkeypatch)
    method = fp.Scaffold(local_steps=2)
    simulation = fp.Simulation(build(), CLIENTS, method, rounds=2, test=CLIENTS, checkpoint=tmp_path)
    result = simulation.run()
    parts = weakref.ref(simulation._federation), weakref.ref(simulation._federation.worker)
    del simulation
    assert [part() for part in parts] == [None, None]
    assert result.history["round"].max() == 2
