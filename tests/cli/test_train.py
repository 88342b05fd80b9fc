import io
import shlex
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import refusal, run, run_json
from PIL import Image
from visits import saved, visits

import fedpoint as fp
from fedpoint.cli.methods import METHODS
from fedpoint.methods.protocol import Method

TABLE = ("train", "visits.csv", "--target", "readmitted", "--client-column", "hospital")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(visits(), tmp_path / "visits.csv")


@pytest.fixture
def quick(monkeypatch):
    """Drawing the report takes longer than these runs do."""
    monkeypatch.setattr("fedpoint.results.folder._page", lambda result, guarantee: b"")


def assert_same_model(first, second):
    torch.testing.assert_close(fp.load(first).state_dict, fp.load(second).state_dict, rtol=0, atol=0)


def test_with_no_arguments_it_learns_the_digits(tmp_path):
    answer = run_json("train")
    assert answer["test_accuracy"] >= 0.93
    assert [answer[key] for key in ("method", "clients", "stopped", "certificate")] == [
        "SAVIC",
        10,
        "rounds",
        None,
    ]
    (folder,) = (tmp_path / "runs").iterdir()
    assert {"model.safetensors", "history.csv", "run.json", "report.html"} <= {
        file.name for file in folder.iterdir()
    }


def test_a_table_from_training_to_predictions_and_report(tmp_path):
    status, printed, _ = run(*TABLE, "--out", "run")
    assert status == 0
    for words in (
        "Binary classification of 'readmitted': 'yes' (positive)",
        "l2 = ",
        "converged",
        "pooled fit",
    ):
        assert words in printed
    assert fp.load("run").notes["command"] == ["fedpoint", *TABLE]

    predicted = pd.read_csv(io.StringIO(run("predict", "run", "visits.csv", "--keep", "readmitted").out))
    assert list(predicted) == ["readmitted", "prediction", "probability_no", "probability_yes"]
    assert (predicted["prediction"] == predicted["readmitted"]).mean() > 0.75
    assert (
        run_json("predict", "run", "visits.csv")["columns"]["prediction"] == predicted["prediction"].tolist()
    )
    assert (
        run_json("predict", "run", "visits.csv", "--out", "p.csv")["rows"] == len(pd.read_csv("p.csv")) == 300
    )
    assert "exists" in refusal("predict", "run", "visits.csv", "--out", "visits.csv")

    (tmp_path / "run" / "report.html").unlink()
    assert run("report", "run").status == 0
    assert "Cardiología" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_lowers_the_loss(quick, method):
    assert run_json(*TABLE, "--method", method, "--rounds", 5)["test_loss"] < np.log(2) - 0.01


def test_every_exported_method_has_a_name():
    exported = {name: getattr(fp, name) for name in fp.__all__ if name[0].isupper()}
    methods = {
        name for name, value in exported.items() if isinstance(value, type) and issubclass(value, Method)
    }
    assert methods == set(METHODS.values())


def test_options_reach_the_method(quick):
    steps = ("--lr", 0.02, "--local-steps", 3, "--batch-size", 8, "--cohort", 2, "--l2", 0.5, "--seed", 4)
    run_json(*TABLE, "--method", "FedAvg", *steps, "--rounds", 3, "--out", "run")
    options = fp.tabular.TableOptions(target="readmitted", client_column="hospital")
    federation = fp.tabular.prepare("visits.csv", options, seed=4)
    method = fp.FedAvg(lr=0.02, local_steps=3, batch_size=8)
    expected = fp.simulate(
        fp.Logistic(5, l2=0.5), federation.clients, method, rounds=3, participation=fp.Cohort(2), seed=4
    )
    torch.testing.assert_close(fp.load("run").state_dict, expected.state_dict, rtol=0, atol=0)


@pytest.mark.parametrize(("model", "name"), [("cnn", "CNN"), ("resnet18", "ResNet18"), ("linear", "Softmax")])
def test_models_for_images(quick, model, name):
    np.savez("images.npz", x=np.random.default_rng(0).normal(size=(30, 1, 8, 8)), y=np.arange(30) % 3)
    small = (
        "--clients",
        2,
        "--split",
        "iid",
        "--rounds",
        1,
        "--method",
        "fedavg",
        "--local-steps",
        1,
        "--lr",
        0.001,
    )
    answer = run_json("train", "images.npz", "--model", model, *small)
    assert (answer["model"], answer["clients"]) == (name, 2)


def test_a_network_on_a_regression_table_predicts_from_its_folder(quick):
    printed = run(
        "train", "visits.csv", "--target", "age", "--model", "mlp", "--rounds", 3, "--out", "run"
    ).out
    assert "Test R squared" in printed
    predicted = run_json("predict", "run", "visits.csv")["columns"]["prediction"]
    assert np.corrcoef(predicted, visits()["age"])[0, 1] > 0.5


def test_a_users_own_model(quick, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "print('chatter')\n"
        "def make(features, classes): return torch.nn.Linear(features, classes)\n"
        "def narrow(features): return torch.nn.Linear(features, 7)\n"
        "def broken(): return 1 / 0\n"
    )
    assert run_json(*TABLE, "--model", "net.py:make", "--rounds", 2, "--out", "run")["model"] == "Linear"
    assert "add --model net.py:make" in refusal("predict", "run", "visits.csv")
    assert run_json("predict", "run", "visits.csv", "--model", "net.py:make")["rows"] == 300
    assert "to outputs (2, 2), not (2, 7)" in run(*TABLE, "--model", "net.py:narrow").err
    assert "line 5: ZeroDivisionError" in run(*TABLE, "--model", "net.py:broken").err
    assert "no function or class named 'absent'" in run(*TABLE, "--model", "net.py:absent").err


def test_the_same_out_continues_and_refuses_other_settings(quick):
    command = (*TABLE, "--model", "mlp", "--local-steps", 2)
    run_json(*command, "--rounds", 4, "--out", "straight")
    run_json(*command, "--rounds", 2, "--out", "paused")
    assert run_json(*command, "--rounds", 4, "--out", "paused")["rounds"] == 4
    assert_same_model("straight", "paused")
    assert "lr was" in refusal(*command, "--rounds", 5, "--out", "paused", "--lr", 0.5)
    assert_same_model("straight", "paused")


def test_ctrl_c_prints_the_command_that_continues(quick, monkeypatch):
    command = (*TABLE, "--method", "fedavg", "--rounds", 6)
    run_json(*command, "--out", "straight")
    update, calls = fp.FedAvg.update, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(fp.FedAvg, "update", interrupted)
    status, printed, message = run(*command)
    assert (status, printed) == (130, "")
    _, *again = shlex.split(message.partition("To continue: ")[2])
    assert run(*again).status == 0
    assert next(calls) == 6
    assert_same_model("straight", again[-1])


def test_ctrl_c_gives_no_traceback_where_a_library_raises_its_own_error(monkeypatch):
    def query(*arguments):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    monkeypatch.setattr("fedpoint.data.tables.cells.Cells.fetch", query)
    assert run(*TABLE) == (130, "", "")


def test_a_file_in_the_folder_that_is_not_read_is_named(quick, tmp_path):
    for name in ("north.csv", "south.txt"):
        saved(visits(), tmp_path / "sites" / name)
    printed = run("train", "sites", "--target", "readmitted", "--rounds", 1).out
    assert ".xlsx: 'south.txt'." in printed


def test_images_of_mixed_sizes_can_be_given_one(quick, tmp_path):
    for number in range(20):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8 + number, 8), number).save(folder / f"{number}.png")
    command = ("train", "photos", "--model", "linear", "--clients", 2, "--split", "iid", "--rounds", 1)
    assert "--image-size" in refusal(*command)
    assert fp.load(run_json(*command, "--image-size", 4)["out"]).model.weight.shape == (1, 16)
    assert "is a table" in refusal(*TABLE, "--image-size", 4)
    assert "Only image files" in refusal("train", "digits", "--image-size", 4)


def test_a_diverged_run_fails(quick):
    status, printed, message = run(
        "train", "visits.csv", "--target", "age", "--method", "fedavg", "--lr", 1e9, "--json"
    )
    assert status == 1
    assert '"stopped": "diverged"' in printed
    assert "smaller --lr" in message


def test_labels_stay_text(quick, tmp_path):
    labels = {"yes": "=1+1", "no": "[red]\x1b[2Jno"}
    saved(visits().replace(labels), tmp_path / "visits.csv")
    assert "'[red]\\x1b[2Jno'" in run(*TABLE, "--out", "run").out
    assert "'=1+1" in set(pd.read_csv(io.StringIO(run("predict", "run", "visits.csv").out))["prediction"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train", "visits.csv"), "--target"),
        (("train", "absent.csv", "--target", "y"), "no file or folder absent.csv"),
        (("train", "visits.csv", "--target", "readmited"), "nearest names are 'readmitted'"),
        ((*TABLE, "--drop", "wart"), "nearest names are 'ward'"),
        ((*TABLE, "--drop", "readmitted"), "is the target"),
        ((*TABLE, "--clients", 3), "already name the clients"),
        ((*TABLE, "--model", "ridge"), "Use --model logistic"),
        ((*TABLE, "--model", "cnn"), "needs images"),
        ((*TABLE, "--model", "mlp", "--l2", 1), "--weight-decay"),
        ((*TABLE, "--lr", 0.1), "has no --lr"),
        ((*TABLE, "--cohort", 4), "4"),
        ((*TABLE, "--device", "toaster"), "toaster"),
        (("train", "visits.csv", "--target", "age", "--split", "dirichlet:1"), "Use --split iid"),
        (("train", "--target", "y"), "--target is for tables"),
        (("train", "--method", "savick"), "Did you mean savic?"),
        (("train", "--model", "vgg"), "FILE.py:FACTORY"),
        (("train", "--split", "dirichlet"), "like iid, dirichlet:0.3"),
        (("train", "--split", "dirichlet:-1"), "alpha must be"),
        (("train", "--rounds", 0), "--rounds must be"),
        (("train", "--rounds", "many"), "'many' is not a valid"),
        (("predict", "absent", "visits.csv"), "No folder absent"),
        (("report", "."), "not a run folder"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_run(tmp_path, words, message):
    assert message in refusal(*words)
    assert not (tmp_path / "runs").exists()
