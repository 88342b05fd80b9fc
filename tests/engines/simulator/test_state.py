"""Buffers, frozen parts, precision, failed clients and memory."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_federations import (
    Point,
    assert_close,
    bowl,
    bowls,
    end,
    labelled,
    network,
    seeded,
    vector,
    vectors,
)
from torch import nn

import fedpoint as fp

both_modes = pytest.mark.parametrize("mode", ["stacked", "sequential"])


def normalized(momentum=1.0):
    return seeded(lambda: nn.Sequential(nn.BatchNorm1d(1, momentum=momentum), nn.Linear(1, 2)).double())


def holding(*columns):
    return [(np.array(column, float)[:, None], np.arange(len(column)) % 2) for column in columns]


@both_modes
@pytest.mark.parametrize(("momentum", "expected"), [(1.0, 5.0), (0.5, 2.5)])
def test_running_statistics_are_averaged_and_no_client_sees_anothers(momentum, expected, mode):
    clients, method = holding([-1, 1], [9, 11]), fp.FedAvg(local_steps=1)
    result = fp.simulate(normalized(momentum), clients, method, rounds=1, mode=mode)
    assert_close(result.model[0].running_mean, [expected])


@both_modes
def test_counters_take_the_maximum_and_constant_buffers_stay(mode):
    model = normalized()
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("table", torch.tensor([0.1, -torch.inf]))
    method = fp.FedAvg(local_epochs=1, batch_size=2)
    trained = fp.simulate(model, holding(range(6), range(8)), method, rounds=1, mode=mode).model
    torch.testing.assert_close(trained[0].num_batches_tracked, torch.tensor(4))
    torch.testing.assert_close((trained.mask, trained.table), (model.mask, model.table), rtol=0, atol=0)


@pytest.mark.parametrize(
    "method", [fp.FedAdam(server_lr=0.1), fp.SAVIC(outer=fp.Nesterov()), fp.FedGD(lr=0.1)]
)
def test_buffers_bypass_server_steps_noise_and_compression(method):
    model = normalized()
    model[0].running_var.fill_(0.01)
    links = {"noise": fp.Gaussian(1.0), "uplink": fp.TopK(0.2), "downlink": fp.Round(1.0)}
    result = fp.simulate(model, holding([-0.05, 0.05], [0.95, 1.05]), method, rounds=2, **links)
    assert_close(result.model[0].running_var, [0.005])


def test_a_frozen_part_neither_travels_nor_decays():
    model = seeded(lambda: nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.Linear(1000, 2)))
    clients = [(x, y % 2) for x, y in labelled([3, 3], (1000,))]
    result = fp.simulate(model, clients, fp.FedAvg(local_steps=2, weight_decay=0.1), rounds=1)
    assert result.history.loc[1, ["bytes_up", "bytes_down"]].tolist() == [2 * 2002 * 4] * 2
    assert torch.equal(vector(result.model[0]), vector(model[0])) and not result.model[0].weight.requires_grad
    assert not torch.equal(result.model[1].weight, model[1].weight)


def test_a_parameter_that_a_client_does_not_use_counts_as_unchanged():
    model = nn.ParameterDict({"a": torch.tensor(1.0), "b": torch.tensor(10.0)})

    def objective(model, which):
        return -model["a"] if which[0] == 0 else -10 * model["b"]

    method = fp.FedAvg(lr=1.0, local_steps=1)
    trained = fp.simulate(
        model, [torch.tensor([0]), torch.tensor([1])], method, rounds=1, objective=objective
    ).model
    assert (trained["a"].item(), trained["b"].item()) == (1.5, 15.0)


@pytest.mark.parametrize(("weights", "expected"), [("samples", 4.0), ("equal", 3.0)])
def test_weights_follow_rows_or_clients_and_an_empty_client_has_none(weights, expected):
    clients = bowls([1, 1, 1], [100, 1, 5], [0, 1, 3])
    assert_close(end([0.0], clients, fp.FedAvg(lr=1.0, local_steps=1), 1, weights=weights), [expected])


@both_modes
def test_every_row_trains_once_an_epoch_in_batches_of_their_real_size(mode):
    clients = list(torch.arange(37).split([1, 3, 33]))
    method = fp.FedAvg(lr=1.0, local_epochs=1, batch_size=32)
    x = end(
        [0.0] * 37, clients, method, 1, lambda model, rows: -model.x[rows].sum(), weights="equal", mode=mode
    )
    assert_close(x, [1 / 3] * 37)


def test_local_steps_go_on_past_the_end_of_the_data():
    method = fp.FedAvg(lr=1.0, local_steps=20, batch_size=2)
    assert_close(
        end([0.0] * 10, [torch.arange(10)], method, 1, lambda model, rows: -model.x[rows].sum()), [4] * 10
    )


@both_modes
def test_a_batch_of_one_row_uses_the_running_statistics(mode):
    clients, method = holding([7], [7], [1, 3]), fp.FedAvg(local_steps=1)
    result = fp.simulate(normalized(), clients, method, rounds=1, mode=mode)
    assert result.drops.empty
    assert_close(result.model[0].running_mean, [(0 + 0 + 2 * 2) / 4])


def rooted(model, batch):
    """A bowl whose loss is NaN where the curvature is negative."""
    return bowl(model, (batch[0].sqrt(), batch[1]))


@both_modes
@pytest.mark.parametrize("aggregate", [fp.Mean(), fp.Median(), fp.ClippedMean(10.0)], ids=repr)
def test_a_client_that_fails_is_named_left_out_and_rolled_back(aggregate, mode):
    method = fp.Scaffold(lr=1.0, local_steps=1, aggregate=aggregate)
    simulation = fp.Simulation(
        Point([0.0]), bowls([1, -1, 1], [1, 0, 3]), method, rounds=1, objective=rooted, mode=mode
    )
    result = simulation.run()
    assert result.model.x.item() == 2 and result.stopped == "rounds"
    assert result.drops.to_dict("records") == [{"trial": 0, "round": 1, "client": 1}]
    assert result.history.dropped.tolist() == [0, 1] and result.history.train_loss[1] == 2.5
    assert simulation.state_dict()["clients.control"].flatten().tolist() == [-1, 0, -3]


def test_when_every_client_fails_the_run_keeps_its_last_good_model():
    def clients(round):
        return bowls([1, 1] if round < 2 else [-1, -1], [4, 4])

    result = fp.simulate(Point([0.0]), clients, fp.FedAvg(lr=0.5, local_steps=1), rounds=9, objective=rooted)
    assert (result.stopped, result.rounds, result.model.x.item()) == ("diverged", 3, 3.0)


@pytest.mark.parametrize("kind", [fp.FedAvg, fp.Scaffold, fp.FedVARP])
def test_other_trials_go_on_when_one_diverges(kind):
    def run(**options):
        method = kind(lr=0.1, local_steps=2)
        return fp.simulate(Point([1.0]), bowls([1, 2], [0, 1]), method, rounds=6, objective=bowl, **options)

    result = run(sweep={"lr": [1e40, 0.1]})
    assert result.stops == ["diverged", "rounds"] and vectors(result).isfinite().all()
    assert result.history.groupby("trial")["round"].max().tolist() == [3, 6]
    assert_close(vectors(result)[1], vector(run().model))


def test_a_bf16_model_sums_in_float32():
    method = fp.FedAvg(lr=1e-3, local_steps=1)
    simulation = fp.Simulation(
        Point([1.0]).bfloat16(),
        [torch.ones(1)] * 1000,
        method,
        rounds=16,
        objective=lambda m, one: -(m.x * one).sum(),
    )
    next(iter(simulation))
    assert simulation.state_dict()["server.x"].item() == pytest.approx(1.001, abs=2e-6)
    torch.testing.assert_close(
        vector(simulation.run().model), torch.tensor([1.016]).bfloat16(), rtol=0, atol=0
    )


@both_modes
def test_bf16_precision_computes_in_bf16_and_keeps_float32_weights(mode):
    def trained(**options):
        method = fp.FedAvg(local_steps=2)
        return vector(
            fp.simulate(network().float(), labelled([8, 8]), method, rounds=2, mode=mode, **options).model
        )

    rough, exact = trained(precision="bf16"), trained()
    assert rough.dtype == torch.float32
    assert 1e-6 < (rough - exact).abs().max() < 2**-8


def live_tensors():
    return [found for found in gc.get_objects() if type(found) is torch.Tensor]


def test_hessian_probes_leave_nothing_behind_without_garbage_collection():
    method = fp.SAVIC(scaling="oasis", scope="local", local_steps=20)
    simulation = fp.Simulation(network(), labelled([8, 8]), method, rounds=10, compile=False)
    gc.collect()
    gc.disable()
    try:
        counts = [len(live_tensors()) for record in simulation if record.round in (2, 10)]
    finally:
        gc.enable()
    assert counts[1] <= counts[0]
    assert not any(tensor.requires_grad for tensor in simulation.state_dict().values())


def test_stateless_clients_cost_no_state():
    def size(population):
        clients = labelled([2]) * population
        simulation = fp.Simulation(
            network(), clients, fp.SAVIC(local_steps=1), rounds=2, participation=fp.Cohort(10)
        )
        assert simulation.run().history.clients.tolist() == [0, 10, 10]
        return sum(tensor.nbytes for tensor in simulation.state_dict().values())

    assert size(100) == size(10_000)


def test_client_state_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**9))
    model, clients = nn.Linear(4, 10**4), labelled([1]) * 1000
    with pytest.raises(fp.InputError, match=r"takes 2\.0 GB"):
        fp.Simulation(model, clients, fp.Scaffold(), rounds=1, trials=10, participation=fp.Cohort(1))


def test_counters_never_go_back_when_a_late_update_arrives():
    participation = fp.Buffered(1, lambda client, round: [1.0, 2.5][client])
    simulation = fp.Simulation(
        normalized(), holding([0, 1], [2, 3]), fp.FedAvg(local_steps=1), rounds=3, participation=participation
    )
    assert [simulation.result().model[0].num_batches_tracked.item() for _ in simulation] == [1, 2, 2]


class Lowest(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(torch.inf))

    def forward(self, x):
        self.seen.copy_(self.seen.minimum(x.min()))
        return x


def test_a_buffer_may_start_at_infinity():
    model = nn.Sequential(Lowest(), normalized()).double()
    result = fp.simulate(model, holding([0, 1], [2, 3]), fp.FedAvg(local_steps=1), rounds=1)
    assert result.stopped == "rounds" and result.model[0].seen.item() == 1
