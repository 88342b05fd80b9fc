import json
import signal
import threading

import example_runs
import pytest
import torch

from fedpoint.engines import checkpoints
from fedpoint.engines.checkpoints import Checkpoint, deferred_interrupt, fingerprint
from fedpoint.errors import InputError

IDENTITY = {"method": {"lr": 0.1, "steps": (1, 2)}, "seed": 0, "limit": float("nan")}


def files(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".fedpoint-lock")


def test_state_comes_back_with_its_run_id(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    state = {
        "base": base,
        "same": base,
        "transposed": base.T,
        "row": base[1],
        "expanded": torch.tensor(2).expand(3, 2),
        "empty": base[:0],
        "flag": torch.tensor(True),
        "half": base.bfloat16().requires_grad_(),
    }
    with Checkpoint(tmp_path / "a" / "b", IDENTITY) as first:
        assert first.load() is None
        first.save(state)
    with Checkpoint(tmp_path / "a" / "b", IDENTITY) as second:
        torch.testing.assert_close(second.load(), state, rtol=0, atol=0)
        assert second.run_id == first.run_id
    assert files(tmp_path / "a" / "b") == ["checkpoint.safetensors"]
    assert Checkpoint(tmp_path / "other", IDENTITY).run_id != first.run_id


def test_loaded_tensors_outlive_the_next_save(tmp_path):
    with Checkpoint(tmp_path, {}) as checkpoint:
        checkpoint.save({"x": torch.ones(5000)})
        loaded = checkpoint.load()
        checkpoint.save({"x": torch.zeros(2)})
    assert loaded["x"].sum() == 5000


def test_each_difference_is_named(tmp_path):
    with Checkpoint(tmp_path, IDENTITY | {"long": [0] * 999}) as checkpoint:
        checkpoint.save({"x": torch.ones(1)})
    changed = IDENTITY | {
        "method": {"lr": 0.2, "steps": [1, 2]},
        "noise": 1,
        "long": [0] * 500 + [7] + [0] * 498,
    }
    with pytest.raises(InputError) as refusal:
        Checkpoint(tmp_path, changed)
    message = str(refusal.value)
    assert "method.lr was 0.1 and is now 0.2" in message and "noise was absent and is now 1" in message
    assert "0, 7, 0" in message and len(message) < 700
    assert "steps" not in message and "seed" not in message
    assert Checkpoint(tmp_path, IDENTITY | {"long": [0] * 999, "new": None}).load()["x"] == 1


def test_a_run_that_saved_nothing_does_not_bind_the_folder(tmp_path):
    Checkpoint(tmp_path, {"lr": -1}).close()
    assert Checkpoint(tmp_path, {"lr": 1}).load() is None


def test_one_live_checkpoint_per_folder(tmp_path):
    first = Checkpoint(tmp_path, {})
    with pytest.raises(InputError, match="in use"):
        Checkpoint(tmp_path, {})
    first.close()
    with pytest.raises(InputError, match="closed"):
        first.save({})
    abandoned = Checkpoint(tmp_path, {})
    first.close()
    with pytest.raises(InputError, match="in use"):
        Checkpoint(tmp_path, {})
    abandoned.cycle = abandoned
    del abandoned
    assert Checkpoint(tmp_path, {}).load() is None


@pytest.mark.parametrize(
    "name", ["model.safetensors", "history.csv", "report.html", "run.json", "checkpoint.safetensors"]
)
def test_other_peoples_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(InputError, match=name):
        Checkpoint(tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_unusable_folders_are_refused(tmp_path):
    example_runs.result().save(tmp_path / "finished")
    with pytest.raises(InputError, match="finished run"):
        Checkpoint(tmp_path / "finished", {})
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        Checkpoint(tmp_path / "file", {})
    with pytest.raises(InputError, match="Cannot write"):
        Checkpoint(tmp_path / "file" / "inside", {})


def test_a_run_saves_into_its_own_open_checkpoint_and_no_other_does(tmp_path):
    with Checkpoint(tmp_path, {}) as checkpoint:
        with pytest.raises(InputError, match="in use"):
            example_runs.result().save(tmp_path)
        checkpoint.save({"x": torch.ones(1)})
        example_runs.result(run_id=checkpoint.run_id).save(tmp_path)
        checkpoint.save({"x": torch.zeros(1)})
    assert json.loads((tmp_path / "run.json").read_text())["run_id"] == checkpoint.run_id
    assert Checkpoint(tmp_path, {}).load()["x"] == 0


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    with Checkpoint(tmp_path, {}) as checkpoint:
        checkpoint.save({"x": torch.ones(3)})
        with example_runs.full_disk(4096), pytest.raises(OSError, match="saved before is intact"):
            checkpoint.save({"x": torch.zeros(10_000)})
        assert files(tmp_path) == ["checkpoint.safetensors"]
        assert checkpoint.load()["x"].tolist() == [1, 1, 1]
        checkpoint.save({"x": torch.zeros(10_000)})
        assert len(checkpoint.load()["x"]) == 10_000


def test_saves_take_a_few_percent_of_the_time(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now)
    checkpoint, saving = Checkpoint(tmp_path, {}), 0.0
    assert checkpoint.due()
    for _ in range(100_000):
        now += 0.001
        if checkpoint.due():
            now += 0.25
            saving += 0.25
            checkpoint.save({})
    assert 0.01 < saving / now < 0.03


def test_fingerprints_see_values_shapes_and_dtypes_but_not_strides():
    x = torch.arange(6.0).view(2, 3)
    variants = [
        [x],
        [x.T],
        [x.view(6)],
        [x.view(torch.int32)],
        [x + 1e-6],
        [x, x[:0]],
        [x.bfloat16()],
        [x > 2],
    ]
    variants += [[x[0], x[1]], [x[1], x[0]], [x[0, 0]], [x.cfloat()], []]
    assert len({fingerprint(each) for each in variants}) == len(variants)
    assert fingerprint([x.T]) == fingerprint([x.T.contiguous().requires_grad_()])
    assert fingerprint([x[:1, 1]]) == fingerprint([torch.ones(1)])


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "steps"), [(1, ["inner", "outer"]), (2, [])])
def test_ctrl_c_waits_for_the_block_unless_pressed_twice(ctrl_c, presses, steps):
    done = []
    with pytest.raises(KeyboardInterrupt), deferred_interrupt():
        with deferred_interrupt():
            for _ in range(presses):
                ctrl_c()
            done.append("inner")
        done.append("outer")
    assert done == steps


def test_deferring_works_in_a_thread():
    done = []

    def work():
        with deferred_interrupt():
            done.append(True)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert done
