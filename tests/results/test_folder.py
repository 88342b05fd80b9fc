import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import example_runs
import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from torch import nn

import fedpoint as fp
from fedpoint.results import folder as run_folder
from fedpoint.results.folder import fresh_folder, write_report

FILES = ["details.safetensors", "history.csv", "model.safetensors", "report.html", "run.json"]


@pytest.fixture
def quick_report(monkeypatch):
    monkeypatch.setattr(run_folder, "_page", lambda result, _: f"{result.rounds} rounds".encode())


pytestmark = pytest.mark.usefixtures("quick_report")


def files(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".fedpoint-lock")


def assert_same_weights(a, b):
    assert list(a) == list(b)
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def test_a_result_comes_back_whole(tmp_path):
    history = example_runs.history()
    history["=é\n,x"] = np.resize(np.array([-0.0, np.inf, 1e-42, 1 / 3], np.float32), len(history))
    history["bytes_up"] += 2**60
    history["remark"] = np.resize(["NA", "007", None], len(history))
    table = example_runs.guarantee()
    table.attrs["delta"] = 0.01
    result = example_runs.result(
        history=history,
        stops=["rounds", "diverged", "converged"],
        drops=pd.DataFrame({"trial": [1], "round": [2], "client": [3]}),
        label_counts=pd.DataFrame(
            [[1, 2], [3, 4]], index=pd.Index(["a", "b"], name="client"), columns=[-1, 1]
        ),
        certificates=[0.1 + 0.2, np.inf, np.nan],
        prove=lambda delta: table,
        average_models=[nn.Linear(3, 2) for _ in range(3)],
        notes={"command": ["fedpoint", "é"], "scale": np.array([0.1, 2.0]), "path": Path("a")},
        versions={"torch": "2.11"},
    )
    loaded = fp.load(result.save(tmp_path))
    for name in ("history", "drops", "per_client", "label_counts"):
        assert_frame_equal(getattr(loaded, name), getattr(result, name), check_exact=True)
    assert np.signbit(loaded.history["=é\n,x"][0])
    assert_frame_equal(loaded.guarantee(), table, check_exact=True)
    assert loaded.guarantee().attrs == {"delta": 0.01}
    for name in ("stops", "execution", "settings", "run_id", "versions"):
        assert getattr(loaded, name) == getattr(result, name)
    np.testing.assert_array_equal(loaded.certificates, result.certificates)
    assert loaded.notes == {"command": ["fedpoint", "é"], "scale": [0.1, 2.0], "path": "a"}
    for before, after in zip(result.state_dicts, loaded.state_dicts, strict=True):
        assert_same_weights(before, after)
    rebuilt = fp.load(loaded.save(tmp_path / "copy"), model=nn.Linear(3, 2))
    assert_same_weights(rebuilt.average_models[2].state_dict(), result.average_models[2].state_dict())
    with pytest.raises(fp.NoGuarantee, match=r"delta=0\.01 only"):
        loaded.guarantee(0.05)


def test_other_programs_can_read_the_folder(tmp_path):
    result = example_runs.result(certificates=[np.inf] * 3)
    result.save(tmp_path)
    assert files(tmp_path) == FILES
    assert len({(tmp_path / name).stat().st_mode for name in FILES}) == 1
    nn.Linear(3, 2).load_state_dict(load_file(tmp_path / "model.safetensors"))
    exported = pd.read_csv(tmp_path / "history.csv", dtype=str).astype(result.history.dtypes)
    assert_frame_equal(exported, result.history, check_exact=True)
    assert json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)["format"] == 2


def test_a_spreadsheet_may_rewrite_the_exported_history(tmp_path):
    result = example_runs.result()
    result.save(tmp_path)
    result.history.round(2).to_csv(tmp_path / "history.csv", sep=";", decimal=",")
    assert_frame_equal(fp.load(tmp_path).history, result.history, check_exact=True)


def test_the_reason_for_no_guarantee_is_kept(tmp_path):
    def prove(delta):
        raise fp.NoGuarantee("The step is too long.")

    loaded = fp.load(example_runs.result(prove=prove).save(tmp_path))
    assert loaded.certificate is None and loaded.average_model is None
    with pytest.raises(fp.NoGuarantee, match="step is too long"):
        loaded.guarantee()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: fp.Logistic(3, l2=0.123456789, bias=False), (3,)),
        (lambda: fp.Softmax(3, 4), (3,)),
        (lambda: fp.Ridge(3).float(), (3,)),
        (lambda: fp.MLP(6, 2, hidden=(5, 4)).double(), (2, 3)),
        (lambda: fp.CNN((2, 9, 12), 3, dropout=True), (2, 9, 12)),
        (lambda: fp.ResNet18(4, channels=1), (1, 8, 8)),
    ],
)
def test_built_in_models_are_rebuilt(tmp_path, make, shape):
    result = example_runs.result(trials=1, make=make)
    first = next(result.model.parameters())
    first.data += 0.1
    x = torch.rand(2, *shape, dtype=first.dtype)
    generator = torch.get_rng_state()
    model = fp.load(result.save(tmp_path)).model
    assert torch.equal(torch.get_rng_state(), generator)
    assert type(model) is type(result.model)
    assert getattr(model, "l2", None) == getattr(result.model, "l2", None)
    assert torch.equal(model.eval()(x), result.model.eval()(x))


def test_a_changed_built_in_model_is_not_mistaken_for_the_original(tmp_path):
    result = example_runs.result(trials=1, make=lambda: fp.MLP(3, 2))
    result.model.layers[2] = nn.Tanh()
    loaded = fp.load(result.save(tmp_path))
    with pytest.raises(fp.InputError, match=r"cannot rebuild a MLP.*model="):
        loaded.model  # noqa: B018
    assert_same_weights(loaded.state_dict, result.state_dict)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.tensor([True, False]))

    def get_extra_state(self):
        return {"not": "a tensor"}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("template", [Tied, Tied()])
def test_tied_weights_stay_tied_and_keep_their_dtype(tmp_path, template):
    result = example_runs.result(make=lambda: Tied().double())
    loaded = fp.load(result.save(tmp_path), model=template)
    assert len(loaded.models[1:]) == 2 and loaded.models[-1] is loaded.models[2]
    for model, original in zip(loaded.models, result.models, strict=True):
        assert model is not template and model.head.weight is model.embedding.weight
        torch.testing.assert_close(model.head.weight, original.head.weight, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(4, 2), "does not fit.*size mismatch"),
        ("mlp", "must be an nn.Module"),
        (dict, "returned a dict"),
    ],
)
def test_a_wrong_model_is_refused(tmp_path, model, message):
    example_runs.result().save(tmp_path)
    with pytest.raises(fp.InputError, match=message):
        fp.load(tmp_path, model=model)


def test_weights_that_trials_share_are_stored_once(tmp_path):
    frozen = nn.Linear(100, 100)
    result = example_runs.result(make=lambda: nn.Sequential(frozen, nn.Linear(100, 1)))
    loaded = fp.load(result.save(tmp_path))
    assert (tmp_path / "details.safetensors").stat().st_size < 4 * 100 * 100
    assert_same_weights(loaded.state_dicts[2], result.state_dicts[2])


def test_nothing_is_saved_over_another_run_or_a_later_state(tmp_path):
    short = example_runs.result(rounds=3)
    short.save(tmp_path)
    example_runs.result(rounds=6, run_id=short.run_id).save(tmp_path)
    with pytest.raises(fp.InputError, match="another run"):
        example_runs.result(rounds=9).save(tmp_path)
    with pytest.raises(fp.InputError, match="after 6 rounds"):
        short.save(tmp_path)
    assert fp.load(tmp_path).rounds == 6


def test_unrelated_files_stay(tmp_path):
    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(fp.InputError, match=r"holds history\.csv"):
        example_runs.result().save(tmp_path)
    (tmp_path / "history.csv").rename(tmp_path / "mine.csv")
    example_runs.result().save(tmp_path)
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_a_failed_save_changes_nothing(tmp_path):
    short = example_runs.result(rounds=3)
    short.save(tmp_path)
    long = example_runs.result(rounds=600, run_id=short.run_id)
    with example_runs.full_disk(20_000), pytest.raises(OSError, match="saved before is intact"):
        long.save(tmp_path)
    with pytest.raises(fp.InputError, match="must be JSON values"):
        replace(long, notes={"a": object()}).save(tmp_path)
    assert files(tmp_path) == FILES and fp.load(tmp_path).rounds == 3


@pytest.mark.parametrize("saved_before", [False, True])
def test_a_crash_at_any_step_leaves_the_old_run_or_the_new(tmp_path, monkeypatch, saved_before):
    old = example_runs.result(rounds=3)
    new = example_runs.result(rounds=6, run_id=old.run_id, models=[nn.Linear(3, 2) for _ in range(3)])
    if saved_before:
        old.save(tmp_path / "run")
    crashes = []

    def after_a_snapshot(operation):
        def run(*args):
            crashes.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(crashes))))
            return operation(*args)

        return run

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "fsync"):
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        new.save(tmp_path / "run")
    seen = set()
    for folder in crashes:
        try:
            loaded = fp.load(folder)
        except fp.InputError as error:
            assert "has no run.json" in str(error)
            seen.add(None)
        else:
            expected = {3: old, 6: new}[loaded.settings["rounds"]]
            assert_frame_equal(loaded.history, expected.history)
            assert_same_weights(loaded.state_dict, expected.state_dict)
            seen.add(loaded.rounds)
        new.save(folder)
        assert files(folder) == FILES
    assert seen == {3 if saved_before else None, 6}


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "details.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda _: b"", lambda _: b"[]", None]
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    path = example_runs.result().save(tmp_path) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(fp.InputError, match=name):
        fp.load(tmp_path)


def test_what_is_not_a_readable_run_is_explained(tmp_path):
    run = example_runs.result().save(tmp_path / "run")
    for path, message in ((tmp_path / "none", "No folder"), (run / "run.json", "is a file")):
        with pytest.raises(fp.InputError, match=message):
            fp.load(path)
    shutil.copy(example_runs.result().save(tmp_path / "other") / "details.safetensors", run)
    with pytest.raises(fp.InputError, match="belongs to another run"):
        fp.load(run)
    (run / "run.json").write_text('{"format": 3}')
    with pytest.raises(fp.InputError, match=r"format 3.*Upgrade"):
        fp.load(run)


def test_the_report_can_be_written_again(tmp_path):
    example_runs.result().save(tmp_path)
    (tmp_path / "report.html").unlink()
    assert write_report(tmp_path).read_text() == "8 rounds"


def test_fresh_folders_differ(tmp_path):
    names = {fresh_folder("visits", tmp_path) for _ in range(20)}
    assert len(names) == 20 and not any(name.exists() for name in names)
    assert all(name.parent == tmp_path and name.name.startswith("visits-") for name in names)


def test_repr_is_short_and_rounds_the_certificate_up():
    history = pd.DataFrame(
        {"trial": [0, 0, 1], "round": [0, 1, 0], "test_loss": [1, 0.25, 9], "other": np.nan}
    )
    result = example_runs.result(trials=2, history=history, certificates=[0.12341, 1])
    assert (
        repr(result) == "Result(trial 0 of 2, rounds=1, stopped='rounds', test_loss=0.25, certificate=0.124)"
    )
