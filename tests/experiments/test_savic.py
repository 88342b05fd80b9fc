import shutil

import pandas as pd
import pytest
from command_line import refusal, run, run_json

import fedpoint as fp
from fedpoint.experiments import savic
from fedpoint.experiments.savic_results import Runs

TINY = ["reproduce", "savic", "--quick", "--rounds", 2, "--trials", 1, "--level", 70]
GRIDS = [
    "--variant",
    "sgd",
    "--variant",
    "oasis-local",
    "--grid",
    "sgd=1e-5,0.03",
    "--grid",
    "oasis-local=1e-3",
]


def experiment(folder, **plan):
    plan = savic.Plan(data="digits", quick=True, rounds=5, trials=1, batch_size=16, **plan)
    return savic.Experiment(plan, Runs(folder), print)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("savic")
    return folder, run_json(*TINY, *GRIDS, "--out", folder)["results"]


def test_chooses_a_step_and_redraws_from_the_table_alone(finished, tmp_path):
    folder, results = finished
    assert [(row["variant"], row["lr"], row["at_edge"]) for row in results] == [
        ("sgd", 0.03, True),
        ("oasis-local", 1e-3, True),
    ]
    assert results[0]["test_accuracy"] > 0.6
    shutil.copy(folder / "runs.csv", tmp_path)
    assert run_json("reproduce", "savic", "--redraw", "--out", tmp_path)["results"] == results
    assert (tmp_path / "savic.png").read_bytes().startswith(b"\x89PNG")


def test_continues_where_it_was_interrupted(finished, tmp_path, monkeypatch):
    trained, stop_at = [], [3]

    def simulate(*arguments, **options):
        simulation = fp.Simulation(*arguments, **options)
        for record in simulation:
            trained.append(record.round)
            if len(trained) in stop_at:
                raise KeyboardInterrupt
        return simulation.result()

    monkeypatch.setattr(fp, "simulate", simulate)
    assert run(*TINY, *GRIDS, "--out", tmp_path).status == 130
    assert run_json(*TINY, *GRIDS, "--out", tmp_path)["results"] == finished[1]
    assert trained == [1, 2] * 3
    assert not list((tmp_path / "checkpoints").iterdir())


def test_the_search_walks_until_both_neighbours_are_worse(tmp_path, monkeypatch):
    searcher = experiment(tmp_path)
    monkeypatch.setattr(searcher, "score", lambda run: -abs(run.lr - 0.01))
    assert searcher.tune(50, "sgd") == (0.01, [0.1, 0.03, 0.3, 0.01, 0.003])


def test_test_labels_play_no_part_in_the_choice(tmp_path):
    part = {"levels": [30], "variants": ["sgd"], "grids": {"sgd": [1e-5, 0.03]}}
    tuned = experiment(tmp_path, **part, tune_level=50, tune_rounds=1)
    assert (len(tuned.train[1]), len(tuned.validation[1])) == (1294, 144)
    tuned.test = tuned.test[0], (tuned.test[1] + 1) % 10
    tuned.complete()
    runs = pd.read_csv(tmp_path / "runs.csv")[["level", "lr", "rounds", "chosen"]].drop_duplicates()
    assert runs.to_numpy().tolist() == [[50, 1e-5, 1, False], [50, 0.03, 1, False], [30, 0.03, 5, True]]


def test_refusals(finished, tmp_path):
    assert '"seed": 1' in refusal(*TINY, "--seed", 1, "--out", finished[0])
    assert "no finished variant" in refusal(*TINY, "--redraw", "--out", tmp_path)
    assert "oasis-global" in refusal(*TINY, "--variant", "oasis", "--out", tmp_path)
    assert "--grid must be like" in refusal(*TINY, "--grid", "sgd", "--out", tmp_path)
    (tmp_path / "runs.csv").write_text("mine\n1\n")
    assert "not this experiment's" in refusal(*TINY, "--out", tmp_path)
