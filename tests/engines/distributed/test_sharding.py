"""A simulation spread over torchrun's ranks, or over workers, beside one process."""

import importlib.util
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from engines.distributed.problems import network
from engines.distributed.processes import HERE, Reports, running, torchrun
from engines.distributed.simulation_cases import RUNS, STATEFUL, digest, simulation
from torch.nn.functional import cross_entropy

import fedpoint as fp
from fedpoint.engines.distributed.team import LostRank
from fedpoint.engines.simulator.sharding import balance

pytestmark = pytest.mark.xdist_group("sharded ranks")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(3, HERE / "simulation_cases.py", folder)
    return Reports(folder)


def assert_as_alone(found, **changes):
    expected = digest(simulation(**changes).run())
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=1e-13, equal_nan=True)


@pytest.mark.parametrize("name", RUNS)
def test_three_ranks_agree_with_one_process(reports, name):
    first, *others = reports[name]
    assert_as_alone(first, **RUNS[name])
    assert bool(len(first["drops"])) == (name in ("drops", "median", "divergence"))
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0, equal_nan=True)


def test_when_one_rank_leaves_its_loop_all_stop_and_can_go_on(reports):
    for rounds, result in reports["leaving"]:
        assert rounds == 2
        assert_as_alone(result, **STATEFUL)


def test_rank_0_alone_keeps_the_checkpoint_and_shows_progress(reports):
    for rank, (result, wrote, showed) in enumerate(reports["resumed"]):
        assert_as_alone(result, **STATEFUL)
        assert wrote == showed == (rank == 0)


def test_ranks_with_other_data_are_refused(reports):
    assert all("Ranks 0 and 2 differ in their training data" in error for error in reports["other data"])


def test_an_error_on_one_rank_frees_the_others(reports):
    assert [error.partition(":")[0] for error in reports["failing"]] == ["LostRank", "KeyError", "LostRank"]


def test_a_simulation_on_rank_0_alone_never_hangs(reports):
    ((result, error),) = reports["alone"]
    assert_as_alone(result, **RUNS["plain"])
    assert "Run it on every rank, or leave workers out" in error


def test_workers_listen_on_loopback_and_end_with_the_loop(tmp_path):
    own, changes = (
        psutil.Process(),
        STATEFUL | {"model": lambda: network(int(torch.randint(99, ()))), "trials": 2},
    )
    changes["clients"], before = RUNS["drift"]["clients"], set(own.children())
    simulation(rounds=2, checkpoint=tmp_path, **changes).run()
    run = simulation(workers=2, checkpoint=tmp_path, **changes)
    for record in run:
        (worker,) = set(own.children()) - before
        sockets = [one for one in worker.net_connections() if one.status == psutil.CONN_LISTEN]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        if record.round == 4:
            break
    assert not worker.is_running()
    assert_as_alone(digest(simulation(checkpoint=tmp_path, **changes).run()), **changes)


def test_ctrl_c_while_the_bar_is_drawn_ends_the_workers_and_frees_the_folder(tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("rich.progress.Progress.update", interrupt)
    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps its last traceback.
        simulation(workers=2, checkpoint=tmp_path, progress=True).run()
    assert kept.traceback and set(psutil.Process().children()) == before
    assert simulation(checkpoint=tmp_path).result().rounds == 1


LOADED_BY_PATH = """
import os

PARENT = os.getpid()

def objective(model, batch):
    if os.getpid() != PARENT and len(batch[0]) in (4, 6):
        raise KeyError("a broken batch")
    return model(batch[0]).square().mean()
"""


def test_an_error_in_code_that_a_worker_cannot_import_is_raised_with_its_traceback(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(LOADED_BY_PATH)
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "own.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    objective, before = module.objective, psutil.Process().children()
    with pytest.raises(KeyError, match="a broken batch") as caught:
        simulation(workers=2, objective=objective, mode="sequential").run()
    assert "In worker 1" in caught.value.__notes__[0] and "in objective" in caught.value.__notes__[0]
    assert psutil.Process().children() == before


def test_a_killed_worker_is_named_and_its_lost_state_never_used():
    before, run = set(psutil.Process().children()), simulation(workers=2, **STATEFUL)
    with pytest.raises(LostRank, match="Worker 1 ended with status -9"):
        for _ in run:
            (worker,) = set(psutil.Process().children()) - before
            worker.kill()
    assert run.result().rounds == 1
    with pytest.raises(LostRank, match="state was lost"):
        run.run()


def test_what_cannot_be_copied_to_workers_is_refused():
    lock, before = threading.Lock(), psutil.Process().children()
    with pytest.raises(fp.InputError, match="copied to the workers"):
        simulation(workers=2, loss=lambda output, target: lock and cross_entropy(output, target)).run()
    assert psutil.Process().children() == before


def test_an_unguarded_script_works_and_its_workers_die_with_it():
    with running(HERE / "unguarded_script.py") as script:
        # The output closes only when the worker, which shares it, has ended too.
        output, _ = script.communicate(timeout=200)
    assert script.returncode == -9 and output.count("started") == 1, output
    assert not Path(output.split()[-1]).exists()


@pytest.mark.parametrize(
    ("costs", "loads"),
    [([3, 10, 3, 4], [10, 10]), ([1] * 999, [333] * 3), ([900] + [1] * 600, [900, 300, 300])],
)
def test_loads_are_balanced(costs, loads):
    assert np.bincount(balance(np.array(costs, float), len(loads)), costs).tolist() == loads


@pytest.mark.gpu
def test_workers_share_a_gpu():
    for changes in STATEFUL, RUNS["trimmed ties"], RUNS["idle ranks"]:
        assert_as_alone(
            digest(simulation(workers=2, device="cuda", **changes).run()), device="cuda", **changes
        )
