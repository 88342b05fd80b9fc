"""The named methods against worked values, hand calculations and each other."""

import numpy as np
import pytest
import torch
from small_federations import assert_close, bowls, end, labelled, network, path, vector
from torch.nn import functional

import fedpoint as fp

A, B, START = np.array([[1.0, 4], [3, 2], [2, 1]]), np.array([[0.0, 1], [1, -1], [-2, 3]]), [2.0, 2.0]
SIZES = [1, 3, 4]
SHARE, CLIENTS = np.divide(SIZES, 8), bowls(A, B, SIZES)
PRESENT = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1]], bool)


def local_sgd(x, extra=lambda y: 0):
    """Each client's model after three steps of 0.1, and its mean gradient."""
    y, gradients = x, []
    for _ in range(3):
        gradients.append(A * (y - B))
        y = y - 0.1 * (gradients[-1] + extra(y))
    return y, np.mean(gradients, 0)


def cohort_mean(rows, present):
    return np.average(rows, 0, SHARE * present)


def under_trace(kind, **settings):
    return path(START, CLIENTS, kind(lr=0.1, **settings), 4, participation=fp.Trace(PRESENT))


@pytest.mark.parametrize(("kind", "settings"), [(fp.FedAvg, {}), (fp.FedProx, {"mu": 2.0})])
def test_the_server_averages_the_models_of_those_present(kind, settings):
    points = [np.array(START)]
    for present in PRESENT:
        y, _ = local_sgd(points[-1], lambda y: settings.get("mu", 0) * (y - points[-1]))
        points.append(cohort_mean(y, present))
    assert_close(under_trace(kind, local_steps=3, **settings), points[1:])


def test_scaffold_keeps_the_controls_of_absent_clients():
    points, controls = [np.array(START)], np.zeros((3, 2))
    for present in PRESENT:
        y, gradients = local_sgd(points[-1], lambda y: SHARE @ controls - controls)
        controls[present] = gradients[present]
        points.append(cohort_mean(y, present))
    assert_close(under_trace(fp.Scaffold, local_steps=3), points[1:])


def test_fedvarp_stands_in_for_absent_clients():
    points, latest = [np.array(START)], np.zeros((3, 2))
    for present in PRESENT:
        updates = local_sgd(points[-1])[0] - points[-1]
        points.append(points[-1] + SHARE @ latest + cohort_mean(updates - latest, present))
        latest[present] = updates[present]
    assert_close(under_trace(fp.FedVARP, local_steps=3), points[1:])


def test_fedgd_averages_every_clients_latest_model():
    points, latest = [np.array(START)], np.tile(START, (3, 1))
    for present in PRESENT:
        latest[present] = (points[-1] - 0.1 * A * (points[-1] - B))[present]
        points.append(SHARE @ latest)
    assert_close(under_trace(fp.FedGD), points[1:])


def server_path(method, updates):
    """The one client's update is given for each round, whatever the model."""
    return path(
        [0.0], lambda round: [np.array([updates[round]])], method, len(updates), lambda m, u: -(m.x * u).sum()
    )[:, 0]


ONE_STEP = {"lr": 1.0, "local_steps": 1}


def test_worked_server_steps():
    assert_close(
        server_path(fp.FedAdam(server_lr=0.1, **ONE_STEP), [1.0, 0.5]), [0.09900505, 0.22360490], 5e-9
    )
    assert_close(server_path(fp.FedAvg(outer=fp.Nesterov(), **ONE_STEP), [1.0, 0.5]), [1.33, 2.562])


def test_yogi_moves_its_squares_by_a_signed_amount():
    # v: 1, then 1 + 4 / 2 = 3, then 3 - 1 / 2.  m: 1, then 1.
    method = fp.FedYogi(server_lr=1.0, beta1=0.5, beta2=0.5, tau=1.0, **ONE_STEP)
    assert_close(server_path(method, [2.0, 1.0]), np.cumsum([1 / (3**0.5 + 1), 1 / (2.5**0.5 + 1)]))


@pytest.mark.parametrize(("tau", "expected"), [(1e-2, 0.04423), (1e-4, 0.04387), (1e-6, 0.04387)])
def test_fedadagrad_does_not_stall_as_tau_shrinks(tau, expected):
    method = fp.FedAdagrad(lr=tau, tau=tau, server_lr=0.1, local_steps=5)
    assert_close(end([1.0], bowls([1], [0]), method, 100, compile=False), [expected], 5e-6)


def step(optimizer, model, x, y):
    optimizer.zero_grad()
    functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def test_diloco_is_adamw_on_each_client_under_nesterov_sgd():
    clients, server, models = labelled(SIZES), network(), [network() for _ in SIZES]
    method = fp.DiLoCo(lr=0.01, weight_decay=0.1, local_steps=3)
    result = fp.simulate(server, clients, method, rounds=4, participation=fp.Trace(PRESENT))
    x = vector(server).requires_grad_()
    outer = torch.optim.SGD([x], lr=0.7, momentum=0.9, nesterov=True)
    inner = [torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1) for model in models]
    for present in PRESENT:
        for client in np.flatnonzero(present):
            torch.nn.utils.vector_to_parameters(x.detach().clone(), models[client].parameters())
            for _ in range(3):
                step(inner[client], models[client], *clients[client])
        x.grad = x.detach() - torch.from_numpy(cohort_mean([vector(m).numpy() for m in models], present))
        outer.step()
    assert_close(vector(result.model), x.detach())


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_one_local_step_is_sgd_on_the_union(momentum):
    clients, model, settings = (
        labelled(SIZES),
        network(),
        {"lr": 0.1, "momentum": momentum, "weight_decay": 0.1},
    )
    result = fp.simulate(model, clients, fp.FedAvg(local_steps=1, **settings), rounds=4)
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    for _ in range(4):
        step(optimizer, model, *map(torch.cat, zip(*clients, strict=True)))
    assert_close(vector(result.model), vector(model))


@pytest.mark.parametrize(
    ("kind", "participation"),
    [
        (fp.FedVARP, None),
        (fp.FedAvg, fp.Buffered(3)),
        (fp.FedAvg, fp.Cohort(3)),
        (fp.FedAvg, fp.Bernoulli(1.0)),
    ],
)
def test_with_everyone_present_it_is_fedavg(kind, participation):
    def trained(kind, participation):
        method = kind(local_steps=3, batch_size=2)
        return vector(
            fp.simulate(network(), labelled(SIZES), method, rounds=3, participation=participation).model
        )

    assert_close(trained(kind, participation), trained(fp.FedAvg, None))


def test_a_late_update_comes_from_the_old_model_and_is_discounted():
    # Client 0 reports at 1, 2 and 3 seconds; client 1 at 2.5, from the start and two rounds late.
    participation = fp.Buffered(1, lambda client, round: [1.0, 2.5][client])
    method = fp.FedAvg(lr=0.5, local_steps=1)
    points = path([0.0], bowls([1, 1], [4, -6]), method, 4, participation=participation)
    assert_close(points[:, 0], np.cumsum([2, 1, -3 / 3**0.5, 0.5 / 2**0.5]))


def test_schedules_are_read_once_a_round_from_zero():
    method = fp.FedAvg(lr=lambda round: [0.5, 0.0, 0.1][round], local_steps=lambda round: [2, 1, 3][round])
    assert_close(path([1.0], bowls([1], [0]), method, 3)[:, 0], [0.25, 0.25, 0.25 * 0.9**3])


def test_epochs_give_a_larger_client_more_steps():
    method = fp.FedAvg(lr=0.5, local_epochs=2, batch_size=2)
    assert_close(end([1.0], bowls([1, 1], [0, 0], [5, 1]), method, 1), [(5 * 0.5**6 + 0.5**2) / 6])


def test_clipping_shrinks_only_long_gradients_and_precedes_weight_decay():
    clients = bowls([[1, 1], [1, 1]], [[-2, -4], [0.7, -0.4]])
    x = end([1.0, 0.0], clients, fp.FedAvg(lr=1.0, local_steps=1, clip=1.0, weight_decay=0.25), 1)
    assert_close(x, [1 - (0.6 + 0.3) / 2 - 0.25, -(0.8 + 0.4) / 2])


def test_zeroth_order_estimates_average_to_the_gradient():
    method = fp.FedAvg(lr=1.0, local_steps=1, gradient=fp.ZerothOrder(directions=10, radius=0.1))
    assert_close(end([3.0], bowls([2], [1]), method, 1), [-1.0])
    # The gradient is (1, 2). Each of 4000 estimates is off by the other entry, either way.
    x = end([0.0, 0.0], bowls([[1, 1]] * 400, [[-1, -2]] * 400), method, 1)
    assert_close(x, [-1, -2], 4 * 2 / 4000**0.5)


@pytest.mark.parametrize("kind", [fp.FedAvg, fp.FedGD, fp.FedVARP, fp.Scaffold])
def test_a_method_follows_the_optimum_when_client_sizes_change(kind):
    def clients(round):
        return bowls([1, 1], [0, 1], [1, 1] if round < 3 else [1, 3])

    method = kind(lr=0.5) if kind is fp.FedGD else kind(lr=0.5, local_steps=1)
    assert_close(end([0.0], clients, method, 40), [0.75], 1e-9)


def test_a_chunk_asks_once_for_its_number_of_steps():
    """A function that draws at random must not give the steps and their count two answers."""
    asked = []
    method = fp.Scaffold(local_steps=lambda round: asked.append(round) or 2)
    fp.simulate(network(), labelled(SIZES), method, rounds=3)
    assert (asked.count(1), asked.count(2)) == (1, 1)
