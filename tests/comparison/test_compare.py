import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedpoint as fp
from fedpoint.comparison import running
from fedpoint.models.problem import ConvexProblem

pytestmark = pytest.mark.filterwarnings("ignore:.*Widen the grid")


def at(*targets):
    return np.ones((len(targets), 1)), np.array(targets, float)


def on_a_line(methods=None, rounds=1, **options):
    """A step of size lr takes the model from 0 to lr, since the clients' mean target is 1."""
    methods = methods or {"gd": fp.FedAvg(local_steps=1)}
    return fp.compare(fp.Ridge(1, l2=0, bias=False), [at(-1), at(3)], methods, rounds=rounds, **options)


@pytest.fixture(scope="module")
def digits():
    train, (x, y), _ = fp.datasets.digits()
    return fp.partition(train, 4, fp.Dirichlet(0.5)), (x[:180], y[:180]), (x[180:], y[180:])


@pytest.fixture
def runs(monkeypatch):
    """The options of every run that takes rounds."""
    seen, records = [], fp.Simulation._records
    monkeypatch.setattr(fp.Simulation, "_records", lambda run: seen.append(vars(run)) or records(run))
    return seen


def test_validation_chooses_and_the_test_data_reports(runs):
    test = at(0.8)
    comparison = on_a_line(grid={"lr": [0.2, 0.4, 0.8]}, validation=at(0.4), test=test)
    assert comparison.chosen == {"gd": {"lr": 0.4}}
    assert list(comparison.tuning["validation_loss"]) == pytest.approx([0.02, 0, 0.08])
    assert comparison.table().loc["gd", "test_loss"] == pytest.approx(0.08)
    assert [run["test"] is test for run in runs] == [False, True]
    assert not comparison.table().loc["gd", "at_edge"]


def test_without_validation_the_training_loss_chooses():
    comparison = on_a_line(grid={"lr": np.array([0.5, 1.0, 1.4])}, test=at(0.5))
    assert comparison.chosen == {"gd": {"lr": 1.0}}
    assert list(comparison.tuning["training_loss"]) == pytest.approx([2.125, 2, 2.08])


def test_without_test_data_the_figures_are_called_validation():
    assert on_a_line(validation=at(0.3)).table().loc["gd", "validation_loss"] == pytest.approx(0.02)


def test_says_when_the_best_step_is_at_the_edge():
    with pytest.warns(UserWarning, match="gd's best lr, 0.2, is the highest tried"):
        comparison = on_a_line(grid={"lr": [0.2, 0.1], "weight_decay": [0, 1]})
    assert comparison.edges == {"gd": {"lr": "highest"}} and comparison.table().loc["gd", "at_edge"]


def test_a_metric_of_ones_own_chooses():
    options = {
        "metrics": {"height": lambda output, target: output.mean()},
        "validation": at(0),
        "test": at(1),
    }
    comparison = on_a_line(grid={"lr": [0.1, 0.3]}, select="height", maximize=True, **options)
    assert comparison.table(0.2, metric="height").loc["gd", ["lr", "rounds_to_target"]].tolist() == [0.3, 1]


def test_a_diverging_setting_or_method_stops_no_other():
    methods = {"tuned": fp.FedAvg(), "wild": fp.FedAvg(lr=1e30)}
    comparison = on_a_line(methods, 3, trials=2, grid={"tuned": {"lr": [1e30, 1.0]}}, validation=at(1))
    assert list(comparison.tuning["diverged"]) == [2, 0]
    assert list(comparison.table()["diverged"]) == [0, 2]
    assert comparison.table().loc["tuned", "validation_loss"] == 0
    assert "wild diverged in 2 of 2 trials" in repr(comparison)


def test_rounds_and_bytes_to_a_target():
    """The error halves each round, so the loss is 1/8, 1/32, 1/128. Two clients send 8 bytes each way."""
    methods = {"fast": fp.FedAvg(lr=0.5, local_steps=1), "slow": fp.FedAvg(lr=0.01, local_steps=1)}
    table = on_a_line(methods, 5, trials=2, test=at(1)).table(target=0.01)
    costs = table[["reached", "rounds_to_target", "bytes_to_target"]].to_numpy().tolist()
    assert costs == [[2, 3, 96], [0, np.inf, np.inf]]


def test_only_what_is_no_number_needs_a_run_of_its_own(runs, monkeypatch):
    methods = {"gd": fp.FedAvg(), "lbfgs": fp.LBFGS()}
    comparison = on_a_line(methods, grid={"lr": [0.1, 0.2, 0.3], "local_epochs": [1, 2]})
    assert [run.get("sweep") for run in runs] == [{"lr": [0.1, 0.2, 0.3]}] * 2 + [None] * 2
    assert comparison.chosen == {"gd": {"lr": 0.3, "local_epochs": 2}, "lbfgs": {}}
    monkeypatch.setattr(running, "_MOST_STACKED_VALUES", 2)
    cut = on_a_line(methods, grid={"lr": [0.1, 0.2, 0.3], "local_epochs": [1, 2]})
    pd.testing.assert_frame_equal(cut.tuning, comparison.tuning)


def test_matches_separate_runs_on_the_same_starts_cohorts_and_batches(digits):
    clients, validation, test = digits
    options = {"rounds": 3, "trials": 3, "participation": fp.Cohort(2), "seed": 4}
    methods = {"avg": fp.FedAvg(local_steps=3), "twin": fp.FedProx(mu=0, local_steps=3)}

    def model():
        return fp.MLP(64, 10, 8).to(torch.float64)

    grid = {"lr": [0.03, 0.3]}
    comparison = fp.compare(model, clients, methods, grid=grid, validation=validation, test=test, **options)

    def finals(lr, data):
        history = fp.simulate(model, clients, replace(methods["avg"], lr=lr), test=data, **options).history
        return history[history["round"] == 3]

    expected = [finals(lr, validation)["test_loss"].mean() for lr in grid["lr"]]
    assert list(comparison.tuning["validation_loss"]) == pytest.approx(expected * 2, rel=1e-9)
    accuracy = finals(0.3, test)["test_accuracy"]
    interval = stats.t.interval(0.8, 2, accuracy.mean(), stats.sem(accuracy))
    for _, row in comparison.table(confidence=0.8).filter(like="test_accuracy").iterrows():
        assert list(row) == pytest.approx([accuracy.mean(), *interval])
    with pytest.raises(fp.InputError, match="target accuracy"):
        comparison.table(90)


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.parametrize(
    "grid, options",
    [
        ({"local_steps": [1, 3, 2]}, {"eval_every": 2, "trials": 2, "uplink": fp.TopK(0.5)}),
        (
            {"lr": [1e-3, 0.1, 1e30]},
            {"mode": "sequential", "compile": False, "participation": fp.Buffered(2)},
        ),
        ({"local_steps": [2, 3]}, {"noise": fp.Gaussian(lambda round: 1e38 * (round == 3)), "trials": 2}),
    ],
)
def test_a_setting_that_ran_alone_is_not_trained_again(digits, runs, monkeypatch, grid, options):
    (clients, validation, test), method = digits, fp.FedAvg(local_steps=2, momentum=0.5)
    model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.BatchNorm2d(1), fp.MLP(64, 10, 8))
    metrics = {"full": fp.TrainingLoss(), "top": lambda output, target: output.max()}
    options = options | {"rounds": 5, "test": test, "metrics": metrics}
    comparison = fp.compare(model, clients, [method], grid=grid, validation=validation, **options)
    assert [run["test"] is validation for run in runs] == [True] * len(comparison.tuning)

    found = comparison.results["FedAvg"]
    expected = fp.simulate(model, clients, replace(method, **comparison.chosen["FedAvg"]), **options)
    pd.testing.assert_frame_equal(
        *(one.history.drop(columns="seconds") for one in (found, expected)), check_exact=True
    )
    assert found.drops.equals(expected.drops)
    assert (found.stops, found.settings) == (expected.stops, expected.settings)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)

    runs.clear()
    monkeypatch.setattr(running, "_MOST_RECORDED_BYTES", 1000)
    fp.compare(model, clients, [method], grid=grid, validation=validation, **options)
    assert runs[-1]["test"] is test


class Cooling(torch.nn.Linear):
    """Its temperature falls once the weight has grown, which no first call shows."""

    temperature = 1.0

    def forward(self, x):
        if self.training and self.weight.item() > 0.1:
            self.temperature *= 0.9
        return super().forward(x)[:, 0] / self.temperature


def test_a_model_that_changes_its_attributes_is_trained_again():
    model, method = Cooling(1, 1, bias=False), fp.FedAvg(lr=0.1)
    torch.nn.init.zeros_(model.weight)
    options = {"rounds": 3, "test": at(1), "loss": torch.nn.MSELoss()}
    comparison = fp.compare(model, [at(-1), at(3)], [method], grid={"local_steps": [1, 2]}, **options)
    expected = fp.simulate(model, [at(-1), at(3)], replace(method, **comparison.chosen["FedAvg"]), **options)
    assert comparison.history["test_loss"].tolist() == expected.history["test_loss"].tolist()


def test_a_recorded_run_keeps_its_distance_certificate_and_guarantee():
    model, clients = fp.Ridge(1, l2=0.1, bias=False), [at(-1, 0), at(3, 2)]
    options = {"rounds": 30, "tolerance": 1e-3, "test": at(1)}
    comparison = fp.compare(model, clients, [fp.FedGD(lr=0.5)], grid={"batch_size": [None, 1]}, **options)
    found, expected = comparison.results["FedGD"], fp.simulate(model, clients, fp.FedGD(lr=0.5), **options)
    assert (found.stopped, found.certificate) == ("converged", expected.certificate)
    assert found.history.drop(columns="seconds").equals(expected.history.drop(columns="seconds"))
    assert found.guarantee().equals(expected.guarantee())


def test_continues_from_checkpoints(tmp_path):
    options = {"grid": {"lr": [0.1, 0.2]}, "test": at(1)}
    on_a_line(rounds=2, checkpoint=tmp_path, **options)
    continued = on_a_line(rounds=4, checkpoint=tmp_path, **options)
    pd.testing.assert_frame_equal(continued.table(), on_a_line(rounds=4, **options).table())


def test_plots_and_saves_but_never_over_another(tmp_path):
    comparison = on_a_line({"=1+1<b>": fp.FedAvg()}, 2, grid={"lr": [0.01, 0.02]}, test=at(1))
    assert [ax.get_xlabel() for ax in comparison.plot().axes] == ["round", "bytes sent, both ways"]
    comparison.save(tmp_path, target=0.4)
    assert pd.read_csv(tmp_path / "table.csv").loc[0, ["method", "lr"]].tolist() == ["'=1+1<b>", 0.02]
    assert json.loads((tmp_path / "comparison.json").read_text())["chosen"] == {"=1+1<b>": {"lr": 0.02}}
    page = (tmp_path / "report.html").read_text()
    assert "=1+1&lt;b&gt;" in page and "Widen the grid" in page
    with pytest.raises(fp.InputError, match="would be lost"):
        on_a_line().save(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"step": [1]}}, "None of the methods has an argument 'step'.*lr"),
        ({"grid": {"gd": {"mu": [1]}}}, "gd has no argument 'mu'"),
        ({"grid": {"sgd": {"lr": [1]}}}, "none of the methods"),
        ({"grid": {"lr": 0.1}}, "list of values"),
        ({"grid": {"lr": [0.1, -1]}}, "lr must be"),
        ({"methods": {"gd": fp.FedAvg}}, "method object"),
        ({"methods": [fp.FedAvg(), fp.FedAvg()]}, "Name them"),
        ({"methods": [fp.FedAvg(), fp.LBFGS()], "noise": fp.Gaussian(1)}, "LBFGS"),
        ({"select": "accuracy"}, "Pass validation="),
        ({"select": "own", "metrics": {"own": print}}, "maximize"),
        (dict.fromkeys(["validation", "test"], at(1)), "same data"),
        ({"sweep": {"lr": [1]}}, "grid="),
    ],
)
def test_mistakes_are_refused_before_any_round(options, message, runs):
    with pytest.raises(fp.InputError, match=message):
        on_a_line(**options)
    assert not runs


def test_the_optimum_is_solved_once_for_all_runs(monkeypatch):
    solved, solve = [], ConvexProblem.optimum
    monkeypatch.setattr(ConvexProblem, "optimum", lambda problem: solved.append(1) or solve(problem))
    methods = {"one": fp.FedAvg(local_steps=1), "two": fp.FedAvg(local_steps=2)}
    for count, target in enumerate((3, 7), 1):
        clients = [at(-1), at(target)]
        comparison = fp.compare(
            fp.Ridge(1, l2=1, bias=False), clients, methods, rounds=1, grid={"lr": [0.1, 0.2]}
        )
        assert len(solved) == count
        assert list(comparison.history.query("round == 0").distance) == pytest.approx([(target - 1) / 4] * 2)


@pytest.mark.parametrize(
    "conditions, stacks",
    [
        ({"participation": fp.Cohort(1), "uplink": fp.Quantize()}, 1),
        ({"participation": fp.Buffered(1)}, 2),
        ({"uplink": fp.TopK(1.0)}, 2),
    ],
)
def test_only_state_that_clients_keep_cuts_a_stack(runs, monkeypatch, conditions, stacks):
    monkeypatch.setattr(running, "_MOST_STACKED_VALUES", 2)
    on_a_line(grid={"lr": [0.1, 0.2]}, test=at(1), **conditions)
    assert sum(run["test"] is None for run in runs) == stacks
