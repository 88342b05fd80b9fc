"""Over Flower's messages, each method does what it does in the simulator."""

import pandas as pd
import pytest
import torch
from flower.fake_grid import TEST, TRAIN, assert_same_model, job_of, logistic, run, simulated
from torch import nn

import fedpoint as fp

STEPS = {"local_steps": 3, "batch_size": 8}
METHODS = {
    "savic": fp.SAVIC(lr=0.01, **STEPS),
    "savic-oasis": fp.SAVIC(scaling="oasis", correct_drift=True, **STEPS),
    "savic-certified": fp.SAVIC.certified(lr=0.01, floor=0.5, ceiling=2, **STEPS),
    "fedavg-median": fp.FedAvg(momentum=0.5, aggregate=fp.Median(), **STEPS),
    "fedadam": fp.FedAdam(**STEPS),
    "fedyogi": fp.FedYogi(**STEPS),
    "scaffold": fp.Scaffold(**STEPS),
    "fedvarp": fp.FedVARP(**STEPS),
    "diloco": fp.DiLoCo(**STEPS),
    "fedgd": fp.FedGD(),
    "auto": fp.Auto(local_steps=3),
    "lbfgs": fp.LBFGS(),
}


def assert_same_columns(result, expected, columns):
    pd.testing.assert_frame_equal(result.history[columns], expected.history[columns], rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_matches_the_simulator(name, tmp_path):
    result, _ = run(job_of(METHODS[name], seed=3), tmp_path)
    expected = simulated(METHODS[name], seed=3)
    assert_same_model(result, expected)
    assert_same_columns(result, expected, ["round", "train_loss", "test_loss", "test_accuracy", "bytes_up"])
    assert result.certificate == pytest.approx(expected.certificate, abs=1e-10)
    assert result.certificate >= expected.history["distance"].iloc[-1]
    assert (result.average_model is None) == (expected.average_model is None)
    pd.testing.assert_frame_equal(result.per_client, expected.per_client)


@pytest.mark.parametrize(
    ("name", "links"),
    [
        ("scaffold", {"uplink": fp.TopK(0.4)}),
        ("fedgd", {"uplink": fp.RandK(0.4), "downlink": fp.Round(0.01)}),
        ("fedadam", {"uplink": fp.Quantize(4), "downlink": fp.TopK(0.6), "eval_every": 2}),
        ("savic-oasis", {"uplink": fp.Round(0.001, stochastic=True), "downlink": fp.RandK(0.6)}),
    ],
)
def test_compression_matches_the_simulator(name, links, tmp_path):
    result, grid = run(job_of(METHODS[name], **links), tmp_path)
    expected = simulated(METHODS[name], **links)
    assert_same_model(result, expected)
    assert_same_columns(result, expected, ["train_loss", "bytes_up", "bytes_down"])
    updates = [reply.tensors["reply.update"] for _, reply in grid.replies if "reply.update" in reply.tensors]
    assert {update.dtype for update in updates} == {torch.uint8}
    if "eval_every" in links:
        assert_same_columns(result, expected, ["test_loss"])
    elif "downlink" in links:
        training = [request for _, request in grid.requests if "exchange" in request.header]
        assert not any({"message.x", "model.x"} & set(request.tensors) for request in training)


def network():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    model[0].requires_grad_(False)
    return model.double()


def test_a_network_with_buffers_and_frozen_layers_matches_the_simulator(tmp_path):
    options = {"weights": "equal", "metrics": {"full_loss": fp.TrainingLoss()}, "rounds": 3}
    result, grid = run(job_of(METHODS["savic"], network, **options), tmp_path)
    expected = simulated(METHODS["savic"], network, **options)
    assert_same_model(result, expected)
    assert_same_columns(result, expected, ["train_loss", "test_loss", "full_loss", "bytes_up"])
    assert result.state_dict["2.num_batches_tracked"] == 9
    assert result.certificate is None
    assert grid.requests[-1][1].tensors["model.x"].shape == (1, 42 + 12 + 14)


def test_a_bf16_model_travels_and_keeps_its_dtype(tmp_path):
    result, _ = run(job_of(fp.FedAvg(**STEPS), lambda: nn.Linear(4, 2).bfloat16()), tmp_path)
    assert result.state_dict["weight"].dtype == torch.bfloat16
    assert result.history["test_loss"].iloc[-1] < result.history["test_loss"].iloc[0]


def test_the_run_stops_at_the_tolerance_like_the_simulator(tmp_path):
    result, _ = run(job_of(fp.LBFGS(), rounds=100, tolerance=1e-6), tmp_path)
    expected = simulated(fp.LBFGS(), rounds=100, tolerance=1e-6)
    assert (result.stopped, result.rounds) == ("converged", expected.rounds)
    assert expected.history["distance"].iloc[-1] <= result.certificate <= 1e-6
    assert_same_model(result, expected)


def test_a_round_costs_each_site_one_message(tmp_path):
    _, grid = run(job_of(METHODS["scaffold"], tolerance=1e-12), tmp_path)
    assert len(grid.requests) == 3 * (1 + 4 + 1)


def test_a_site_may_have_no_test_data(tmp_path):
    metrics = {"mean_output": lambda output, target: output.mean()}
    result, _ = run(job_of(fp.LBFGS(), test=[TEST[0], None, None], metrics=metrics), tmp_path)
    expected = fp.simulate(logistic, TRAIN, fp.LBFGS(), rounds=4, test=TEST[0], metrics=metrics)
    assert_same_columns(result, expected, ["test_loss", "mean_output"])
    assert result.per_client["test_rows"].tolist() == [12, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": fp.LBFGS(), "model": network}, "exact curvature"),
        ({"method": fp.LBFGS(), "uplink": fp.TopK(0.5)}, "compression"),
        ({"model": network, "tolerance": 0.1}, "needs a certificate"),
        ({"quorum": 4}, "quorum"),
        ({"deadline": 0}, "deadline"),
        ({"downlink": fp.TopK(0.5), "tolerance": 0.1}, "eval_every"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message, tmp_path):
    with pytest.raises(fp.InputError, match=message):
        run(job_of(**{"method": fp.FedAvg()} | options), tmp_path)
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_rows_cannot_be_put_in_the_job():
    with pytest.raises(fp.InputError, match="only that site"):
        fp.flower.Job(model=logistic, method=fp.FedAvg(), data=TRAIN[0], sites=["a"], rounds=1)
