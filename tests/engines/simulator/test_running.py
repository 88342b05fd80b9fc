"""What goes into a simulation, how it runs and what comes out."""

import os
import random
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from small_federations import (
    Point,
    assert_close,
    assert_same_weights,
    bowl,
    bowls,
    labelled,
    network,
    numbers,
    path,
    plain_fedavg,
    seeded,
    trace_at_once,
    vector,
    vectors,
)
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, Subset, TensorDataset

import fedpoint as fp

CLIENTS, METHOD = labelled([9, 6, 3]), fp.FedAvg(local_steps=2, batch_size=4)
WHOLE = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)


def run(clients=CLIENTS, model=None, method=METHOD, **options):
    return fp.simulate(model or network(), clients, method, **{"rounds": 2} | options)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.read = x, y, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.read += 1
        return self.x[row], int(self.y[row])


FORMS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy(), index=range(len(x), 0, -1)), pd.Series(y.numpy())),
    "int32 labels": lambda x, y: (x, y.int()),
    "uint8 labels": lambda x, y: (x, y.byte()),
    "inputs that require gradients": lambda x, y: (x.clone().requires_grad_(), y),
    "tensor dataset": TensorDataset,
    "subset": lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(x))[::-1]),
    "dataset": Rows,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_the_data_changes_nothing(form):
    result, expected = (
        run([form(*client) for client in CLIENTS], test=form(*CLIENTS[0])),
        run(test=CLIENTS[0]),
    )
    assert_close(vector(result.model), vector(expected.model))
    pd.testing.assert_frame_equal(numbers(result), numbers(expected))


def test_a_dataset_is_read_only_as_far_as_the_batches_need():
    x, y = CLIENTS[0]
    clients = [Rows(x[:1].expand(10**7, 4), y[:1].expand(10**7)) for _ in range(2)]
    assert run(clients).history.clients.tolist() == [0, 2, 2]
    assert all(2 * 2 * 4 <= client.read < 100 for client in clients)


Sample = namedtuple("Sample", "x y")
TREES = {
    "dict": (lambda x, y: {"y": y, "inputs": {"x": x, "mask": x > 0}}, lambda b: (b["inputs"]["x"], b["y"])),
    "triple": (lambda x, y: (x[:, :1], x[:, 1:], y), lambda b: (torch.cat(b[:2], 1), b[2])),
    "named tuple": (Sample, lambda b: (b.x, b.y)),
    "bare tensor": (lambda x, y: torch.cat([x, y[:, None]], 1), lambda b: (b[:, :4], b[:, 4].long())),
}


@pytest.mark.parametrize(("pack", "unpack"), TREES.values(), ids=TREES)
def test_an_objective_gets_batches_in_the_shape_of_the_data(pack, unpack):
    def objective(model, batch):
        x, y = unpack(batch)
        return functional.cross_entropy(model(x), y)

    clients = [pack(*client) for client in CLIENTS]
    result, expected = run(clients, objective=objective, test=clients[0]), run(test=CLIENTS[0])
    assert_close(vector(result.model), vector(expected.model))
    assert_close(result.history.test_loss, expected.history.test_loss)


def test_clients_may_differ_in_sequence_length():
    clients = [*labelled([4], (5, 4)), *labelled([6], (2, 4))]

    def loss(output, y):
        return functional.cross_entropy(output.mean(1), y)

    result = run(clients, method=WHOLE, loss=loss)
    assert result.execution.mode == "sequential" and "shape" in result.execution.reason
    assert_same_weights(result.model, plain_fedavg(network(), clients, rounds=2, lr=0.1, steps=2, loss=loss))


def test_drifting_data_is_asked_for_by_round_from_zero():
    points = path([9.0], lambda round: bowls([1], [round**2]), fp.FedAvg(lr=1.0, local_steps=1), 4)
    assert points[:, 0].tolist() == [0, 1, 4, 9]


def test_drifting_data_may_draw_from_the_global_generators():
    def clients(round):
        return [(x + torch.randn_like(x), y) for x, y in CLIENTS]

    before = torch.get_rng_state()
    assert torch.equal(vectors(run(clients)), vectors(run(clients)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_round_in_which_drifting_data_has_no_rows_changes_nothing():
    def clients(round):
        return bowls([1], [round + 1], [int(round != 1)])

    assert path([0.0], clients, fp.FedAvg(lr=1.0, local_steps=1), 3)[:, 0].tolist() == [1, 1, 3]


def test_a_result_shares_no_part_with_the_caller_even_from_a_factory():
    backbone = network().requires_grad_(False)
    result = run(model=lambda: nn.Sequential(backbone, nn.Linear(3, 3).double()))
    backbone[0].weight.zero_()
    assert_same_weights(result.model[0], network(), 0)


def test_history_has_a_row_per_trial_and_round():
    history = run(trials=2, participation=fp.Cohort(2), test=CLIENTS[0]).history
    assert list(history) == [
        "trial",
        "round",
        "train_loss",
        "clients",
        "dropped",
        "bytes_up",
        "bytes_down",
        "seconds",
        "test_loss",
        "test_accuracy",
    ]
    assert history["trial"].tolist() == [0, 0, 0, 1, 1, 1] and history["round"].tolist() == [0, 1, 2] * 2
    assert history.train_loss.isna().tolist() == [True, False, False] * 2
    assert history.bytes_up.tolist() == history.bytes_down.tolist() == [0, 2 * 43 * 8, 2 * 43 * 8] * 2


def test_train_loss_is_the_weighted_mean_of_the_batch_losses_met():
    # The larger client meets 8 and 2 in its two steps, the smaller one 2 in its one.
    method = fp.FedAvg(lr=0.5, local_epochs=1, batch_size=2)
    result = run(bowls([1, 1], [4, 2], [3, 1]), Point([0.0]), method, objective=bowl)
    assert result.history.train_loss[1] == pytest.approx((3 * 5 + 2) / 4, abs=1e-12)


def test_stepping_through_a_run_changes_nothing_and_early_results_stay():
    options = {"rounds": 4, "trials": 2, "test": CLIENTS[0]}
    simulation = fp.Simulation(network(), CLIENTS, METHOD, **options)
    assert torch.equal(vector(simulation.result().model), vector(network()))
    for record in simulation:
        if record.round == 2:
            break
    early, rest = simulation.result(), [record.round for record in simulation]
    assert rest == [3, 4] and early.rounds == 2
    assert torch.equal(vectors(early), vectors(run(**options | {"rounds": 2})))
    assert torch.equal(vectors(simulation.result()), vectors(run(**options)))
    assert record.metrics["test_loss"] == pytest.approx(early.history.query("round == 2").test_loss.mean())


@pytest.mark.parametrize("progress", [None, False, True])
def test_off_a_terminal_the_bar_shows_only_on_request_and_never_on_standard_output(
    progress, capsys, monkeypatch
):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    run(progress=progress)
    output, errors = capsys.readouterr()
    assert output == "" and ("2/2" in errors and "train_loss" in errors if progress else errors == "")


class Jitter(nn.Module):
    def forward(self, x):
        return x + random.random() + np.random.rand() + torch.rand(())


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), Jitter()], ids=["dropout", "python's generators"])
def test_a_random_model_follows_the_seed_alone(layer):
    model = nn.Sequential(layer, network())
    expected = vectors(run(model=model, method=WHOLE, rounds=3, trials=2))
    simulation = fp.Simulation(model, CLIENTS, WHOLE, rounds=3, trials=2, test=CLIENTS[0])
    for _ in simulation:
        torch.rand(3), random.random(), np.random.rand(), simulation.result()
    assert torch.equal(vectors(simulation.result()), expected)
    assert not torch.equal(expected[0], expected[1])
    assert not torch.equal(vectors(run(model=model, method=WHOLE, rounds=3, trials=2, seed=1)), expected)


@pytest.mark.parametrize("mode", ["stacked", "sequential"])
def test_traced_dropout_draws_a_new_mask_for_every_client_and_step(mode, monkeypatch):
    trace_at_once(monkeypatch)
    result = run(
        [torch.ones(1)] * 2,
        Point([0.0] * 400),
        fp.FedAvg(lr=1.0, local_steps=2),
        objective=lambda model, _: -functional.dropout(model.x, 0.5).sum(),
        mode=mode,
    )
    # Each entry counts the masks, of 2 clients x 2 steps x 2 rounds, that kept it: a variance of 2.
    assert "traced" in result.execution.compilation and 1.6 < vector(result.model).var() < 2.4


def unseeded():
    return nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 3)).double()


@pytest.mark.parametrize("mode", ["stacked", "sequential"])
def test_each_trial_trains_its_own_start_from_a_factory_with_its_own_frozen_part(mode):
    starts = run(model=unseeded, trials=3, rounds=0).models
    assert len({start[0].weight.sum().item() for start in starts}) == 3
    assert_same_weights(run(model=unseeded, rounds=0).model, starts[0], 0)
    result = run(model=unseeded, method=WHOLE, trials=3, mode=mode, test=CLIENTS[0])
    for trial, start in enumerate(starts):
        assert torch.equal(result.models[trial][0].weight, start[0].weight)
        assert_same_weights(result.models[trial], plain_fedavg(start, CLIENTS, rounds=2, lr=0.1, steps=2))
        loss = functional.cross_entropy(start(CLIENTS[0][0]), CLIENTS[0][1])
        assert_close(result.history.test_loss[3 * trial + 2], loss.detach())
    assert result.history.bytes_up.max() == 3 * 18 * 8


@pytest.mark.parametrize(
    "surrounding",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["no grad", "inference", "autocast"],
)
def test_the_callers_autograd_and_autocast_modes_do_not_reach_the_run(surrounding):
    model, method = network().float(), fp.SAVIC(local_steps=2)
    expected = run(model=model, method=method)
    with surrounding():
        result = run(model=model, method=method)
    assert torch.equal(vectors(result), vectors(expected))


def test_the_default_dtype_does_not_reach_the_run():
    options = {"model": network().float(), "method": fp.SAVIC(local_steps=2), "noise": fp.Gaussian(0.01)}
    expected = run(**options)
    torch.set_default_dtype(torch.float64)
    try:
        result = run(**options)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(vectors(result), vectors(expected), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["stacked", "sequential"])
def test_a_loss_that_is_retuned_between_rounds_takes_effect_under_tracing(mode, monkeypatch):
    def trained(compile):
        penalty = {"weight": 0.0}

        def loss(output, y):
            return functional.cross_entropy(output, y) + penalty["weight"] * output.square().mean()

        simulation = fp.Simulation(
            network(), labelled([4, 4]), METHOD, rounds=3, loss=loss, mode=mode, compile=compile
        )
        for record in simulation:
            penalty["weight"] = record.round / 2
        return vectors(simulation.result())

    trace_at_once(monkeypatch)
    assert_close(trained(None), trained(False), 1e-10)


def test_the_result_says_why_a_model_runs_one_client_at_a_time():
    def objective(model, batch):
        return model(batch[0])[0].square().mean()

    options = {
        "clients": labelled([3, 3], (5, 4)),
        "model": seeded(lambda: nn.LSTM(4, 2)),
        "objective": objective,
    }
    execution = run(**options).execution
    assert execution.mode == "sequential" and "recurrent" in execution.reason
    with pytest.raises(fp.InputError, match="recurrent"):
        run(mode="stacked", **options)


@pytest.mark.parametrize("kind", ["attention", "lstm"])
def test_hessian_products_pass_through_fused_layers(kind):
    layers = {"attention": lambda: nn.TransformerEncoderLayer(4, 2, 8), "lstm": lambda: nn.LSTM(4, 4)}
    model = seeded(layers[kind])

    def objective(model, batch):
        return (model(batch[0])[0] - 1).square().mean()

    method = fp.SAVIC(scaling="oasis", local_steps=1)
    for mode in (None, "sequential"):
        result = run(labelled([3, 3], (5, 4)), model, method, objective=objective, mode=mode)
        assert result.drops.empty and not torch.equal(vector(result.model), vector(model))


def test_compiled_steps_agree_with_eager_ones():
    result, expected = (run(labelled([4, 4]), compile=compile) for compile in (True, False))
    assert "compiled from" in result.execution.compilation
    assert_close(vectors(result), vectors(expected), 1e-10)


def test_without_a_compiler_the_run_goes_on_and_says_so(tmp_path):
    script = (
        "from small_federations import *\n"
        "problem = network(), labelled([4, 4]), fp.FedAvg()\n"
        "a, b = (fp.simulate(*problem, rounds=1, compile=wanted) for wanted in (True, False))\n"
        "assert_close(vectors(a), vectors(b), 1e-10)\n"
        "print(a.execution.compilation)"
    )
    settings = {
        "CXX": str(tmp_path / "missing"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "not compiled" in done.stdout


@pytest.mark.parametrize("sizes", [[7, 7], [23, 6, 5, 2], [23]])
def test_short_last_batches_run_in_the_trace_and_change_nothing(sizes, monkeypatch):
    method, clients = fp.FedAvg(local_epochs=2, batch_size=4), labelled(sizes)
    expected = fp.simulate(network(), clients, method, rounds=2, mode="sequential", compile=False)
    trace_at_once(monkeypatch)
    for eager_means in ("PlainSteps.__call__", "partial"):
        monkeypatch.setattr(f"fedpoint.engines.simulator.stepping.{eager_means}", None)
    result = fp.simulate(network(), clients, method, rounds=2)
    assert_close(vector(result.model), vector(expected.model))
    assert_close(numbers(result), numbers(expected))


def test_logistic_trials_on_unequal_clients_match_automatic_differentiation():
    clients, model = [(x, y % 2) for x, y in labelled([300, 40, 40, 1])], fp.Logistic(4, l2=0.1)
    options = {"rounds": 5, "trials": 12, "participation": fp.Bernoulli(0.6)}
    result = fp.simulate(model, clients, fp.FedGD(lr=0.3), **options)
    expected = fp.simulate(model, clients, fp.FedGD(lr=0.3), loss=model.loss, **options)
    assert_close(vectors(result), vectors(expected))
    assert_close(result.history["train_loss"], expected.history["train_loss"])


def test_a_history_longer_than_a_page_keeps_its_records_and_resumes(tmp_path, monkeypatch):
    expected = run(rounds=7, trials=2)
    monkeypatch.setattr("fedpoint.engines.simulator.history._ENTRIES_PER_PAGE", 40)
    records = list(fp.Simulation(network(), CLIENTS, METHOD, rounds=4, trials=2, checkpoint=tmp_path))
    assert_close(numbers(run(rounds=7, trials=2, checkpoint=tmp_path)), numbers(expected), 0)
    means = expected.history.groupby("round")["train_loss"].mean()
    assert_close([record.metrics["train_loss"] for record in records], means[1:5])


@pytest.mark.parametrize("method", [METHOD, fp.SAVIC(local_steps=2, batch_size=4)])
@pytest.mark.parametrize("threads", [1, 4])
def test_traced_products_land_alike_with_any_number_of_threads(method, threads, monkeypatch):
    model = seeded(lambda: fp.MLP(4, 3, (70, 70)).double())
    expected = run(model=model, method=method, compile=False)
    trace_at_once(monkeypatch)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(vector(run(model=model, method=method).model), vector(expected.model))
