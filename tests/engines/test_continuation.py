import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import resumable_runs
import torch
from example_runs import full_disk
from pandas.testing import assert_frame_equal
from resumable_runs import CASES, arguments, clients, rows, run
from torch.utils.data import TensorDataset

import fedpoint as fp

FIXTURE = Path(__file__).parents[1] / "results" / "format_1"


def other_process(task, folder):
    return [sys.executable, resumable_runs.__file__, task, str(folder)]


def assert_same(a, b, tolerance=0):
    exactness = {"rtol": tolerance, "atol": tolerance}
    histories = (result.history.drop(columns="seconds") for result in (a, b))
    assert_frame_equal(*histories, **(exactness if tolerance else {"check_exact": True}))
    assert_frame_equal(a.drops, b.drops)
    torch.testing.assert_close(a.state_dicts, b.state_dicts, **exactness)
    torch.testing.assert_close(a.certificates, b.certificates, **exactness)
    averages = ([model.state_dict() for model in result.average_models or ()] for result in (a, b))
    torch.testing.assert_close(*averages, **exactness)
    assert a.stops == b.stops


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("started")
    subprocess.run(other_process("start_every_case", folder), check=True)
    return folder


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_three_rounds_in_another_process_and_three_more_equal_six(started, case):
    simulation = fp.Simulation(**arguments(*case, rounds=6, checkpoint=started / "-".join(case)))
    assert [record.round for record in simulation] == [4, 5, 6]
    assert_same(simulation.result(), run(*case, rounds=6))


def with_a_broken_client():
    x, y = rows(6)
    return [*clients()[:3], (x * 1e38, y)]


@pytest.mark.parametrize("model", ["network", "convex"])
@pytest.mark.parametrize(
    "changes",
    [
        {"clients": clients},
        {"clients": [TensorDataset(*client) for client in clients()]},
        {"clients": with_a_broken_client()},
        {"test": clients(), "metrics": {"mean": lambda output, target: output.mean()}},
        {"mode": "sequential"},
        {"chunk": 3, "weights": "equal"},
        {"noise": fp.Weibull(2, lambda round: 0.01 / (1 + round))},
        {"noise": fp.StudentT(3, 0.01)},
        {"noise": fp.Uniform(0.01)},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_continuing_after_every_round_changes_nothing(tmp_path, model, changes):
    steps = [run(model, rounds=rounds, checkpoint=tmp_path, **changes) for rounds in (0, 1, 2, 3, 3, 4)]
    assert_same(steps[-1], run(model, rounds=4, **changes))
    assert len({result.run_id for result in steps}) == 1


@pytest.mark.parametrize("method", resumable_runs.TUNING_FREE)
@pytest.mark.parametrize("conditions", ["plain", "partial"])
def test_tuning_free_methods_continue_from_any_phase(tmp_path, method, conditions):
    for rounds in range(15):
        continued = run("convex", method, conditions, rounds=rounds, checkpoint=tmp_path)
    assert_same(continued, run("convex", method, conditions, rounds=14))


@pytest.mark.parametrize(
    ("method", "tolerance", "stop"), [(fp.FedGD(), 1e-3, "converged"), (fp.FedGD(lr=1e100), None, "diverged")]
)
def test_a_run_that_stopped_stays_stopped(tmp_path, method, tolerance, stop):
    settings = arguments("convex", conditions="plain", tolerance=tolerance) | {"method": method}
    for rounds in (2, 200, 300):
        continued = fp.simulate(**settings, rounds=rounds, checkpoint=tmp_path)
    assert continued.stopped == stop
    assert_same(continued, fp.simulate(**settings, rounds=300))
    assert_same(fp.load(continued.save(tmp_path)), continued)


def test_kills_at_random_moments_and_during_writes_lose_nothing(tmp_path):
    output = subprocess.run(other_process("kill_repeatedly", tmp_path), check=True, stdout=subprocess.PIPE)
    kept = [int(line) for line in output.stdout.split()]
    assert len(kept) == 12 and kept == sorted(set(kept))
    assert (tmp_path / ".fedpoint-partial").exists()
    saved = fp.Simulation(**arguments(rounds=10**6, checkpoint=tmp_path)).result().rounds
    assert saved > kept[-1]
    assert_same(run(rounds=saved + 2, checkpoint=tmp_path), run(rounds=saved + 2))
    assert not (tmp_path / ".fedpoint-partial").exists()


def test_a_second_process_is_refused_until_the_first_is_gone(tmp_path):
    with subprocess.Popen(
        other_process("hold", tmp_path), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        try:
            assert first.stdout.readline() == b"running\n"
            with pytest.raises(fp.InputError, match="in use"):
                run(rounds=6, checkpoint=tmp_path)
        finally:
            first.kill()
    assert_same(run(rounds=6, checkpoint=tmp_path), run(rounds=6))


def test_a_full_disk_loses_only_the_unsaved_rounds(tmp_path):
    run(rounds=3, checkpoint=tmp_path)
    with full_disk(1000), pytest.raises(OSError, match="saved before is intact"):
        run(rounds=6, checkpoint=tmp_path)
    simulation = fp.Simulation(**arguments(rounds=6, checkpoint=tmp_path))
    assert simulation.result().rounds == 3
    assert_same(simulation.run(), run(rounds=6))


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_the_round_in_progress_unless_pressed_twice(tmp_path, presses):
    waiting = [signal.SIGINT] * presses

    def rate(round):
        while round == 3 and waiting:
            signal.raise_signal(waiting.pop())
        return 0.1

    settings = arguments(rounds=6) | {"method": fp.FedAvg(lr=rate, momentum=0.9, local_steps=2)}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fp.simulate(**settings, checkpoint=tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    simulation = fp.Simulation(**settings, checkpoint=tmp_path)
    assert simulation.result().rounds in ([4] if presses == 1 else [1, 2, 3])
    assert_same(simulation.run(), fp.simulate(**settings))


def one_value_changed():
    changed = clients()
    changed[3][0][7, 1] += 1e-3
    return changed


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (
            {"method": fp.SAVIC(lr=0.5, correct_drift=True, local_steps=2, batch_size=4)},
            "method.lr was 0.001",
        ),
        ({"method": fp.FedAvg()}, "'SAVIC' and is now 'FedAvg'"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"trials": 3}, "trials"),
        ({"uplink": fp.TopK(0.5)}, "uplink.fraction"),
        ({"noise": fp.Gaussian(0.1)}, "noise"),
        ({"participation": fp.Cohort(3)}, "participation.size"),
        ({"model": lambda: resumable_runs.network().append(torch.nn.ReLU())}, "architecture"),
        ({"clients": one_value_changed()}, "training data"),
        ({"clients": clients()[::-1]}, "training data"),
        ({"test": rows(17)}, "test data"),
        ({"rounds": 2}, "holds 3 rounds"),
    ],
)
def test_other_settings_or_data_are_refused_and_nothing_is_lost(tmp_path, changes, named):
    run(rounds=3, checkpoint=tmp_path)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(fp.InputError, match=named):
        fp.simulate(**arguments(rounds=6, checkpoint=tmp_path) | changes)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before


def test_a_result_can_be_saved_beside_its_running_checkpoint(tmp_path):
    simulation = fp.Simulation(**arguments(rounds=4, checkpoint=tmp_path))
    for record in simulation:
        if record.round == 2:
            with pytest.raises(fp.InputError, match="only a checkpoint"):
                fp.load(tmp_path)
            simulation.result().save(tmp_path)
    assert_same(fp.load(tmp_path), run(rounds=2))


def test_a_folder_of_format_1_opens_and_continues(tmp_path, monkeypatch):
    """Version 0.1.0 wrote the folder, so it must never be written afresh. Its SAVIC had no early clamp."""
    monkeypatch.setattr("fedpoint.methods.scaling._EARLY_STEPS", 0)
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    loaded = fp.load(folder)
    assert isinstance(loaded.model, fp.Logistic) and loaded.model.l2 == 0.1
    # Another processor or version may round differently.
    assert_same(loaded, run("convex", rounds=3, eval_every=1), tolerance=1e-10)
    simulation = fp.Simulation(**arguments("convex", rounds=6, eval_every=1, checkpoint=folder))
    assert [record.round for record in simulation] == [4, 5, 6]
    simulation.result().save(folder)
    assert fp.load(folder).run_id == loaded.run_id
    assert_same(fp.load(folder), run("convex", rounds=6, eval_every=1), tolerance=1e-10)
