"""SAVIC against worked values, torch.optim and a few lines of NumPy."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_federations import Point, assert_close, bowl, bowls, end, labelled, network, path, seeded, vector
from torch.nn import functional

import fedpoint as fp

A, B, START = np.array([[1.0, 4], [3, 2]]), np.array([[0.0, 1], [1, -1]]), [2.0, 2.0]
EXAMPLE = bowls([1, 3], [0, 1])
"""x^2 / 2 and 3 (x - 1)^2 / 2, whose mean is least at 0.75."""


def constant_scaling(value, **settings):
    """The floor lies above every statistic, so it is the scaling."""
    return fp.SAVIC(**{"momentum": 0.0, "floor": value, "relative_floor": 0.0} | settings)


@pytest.mark.parametrize(
    ("settings", "points"),
    [
        (
            {"statistic": "fresh-squares", "momentum": 0.0},
            [[1.81234540, 1.80926848], [1.63543591, 1.62865851]],
        ),
        ({"momentum": 0.5, "heavy_ball": True}, [[1.76331637, 1.76023945], [1.46410959, 1.44762655]]),
    ],
)
def test_worked_run(settings, points):
    method = fp.SAVIC(lr=0.1, local_steps=2, beta=0.5, relative_floor=0.0, **settings)
    assert_close(path(START, bowls(A, B), method, 2), points, 5e-9)


@pytest.mark.parametrize(
    ("method", "first_two", "limit"),
    [
        (
            fp.SAVIC(scaling="oasis", scope="local", momentum=0, lr=0.1, local_steps=5),
            [0.204755, 0.32566078],
            0.5,
        ),
        (fp.SAVIC(scaling="oasis", momentum=0, lr=0.2, local_steps=1), [0.15, 0.27], 0.75),
        (fp.SAVIC(scaling="oasis", momentum=0, lr=0.2, local_steps=5), [0.415965, 0.57373221], 0.67013307),
        (
            fp.SAVIC(scaling="oasis", momentum=0, lr=0.2, local_steps=5, correct_drift=True),
            [0.415965, 0.62872278],
            0.75,
        ),
    ],
    ids=["local scaling", "shared, one step", "shared, five steps", "shared and corrected"],
)
def test_where_each_scope_settles_on_unlike_clients(method, first_two, limit):
    # In one dimension OASIS measures the curvature exactly: 1 and 3 locally, 2 when shared.
    assert_close(path([0.0], EXAMPLE, method, 2)[:, 0], first_two, 5e-9)
    assert_close(
        end([0.0], EXAMPLE, method, 90 if method.local_steps == 1 else 40, compile=False), [limit], 5e-9
    )


def by_hand(method, sizes, rounds):
    """Global scope on the two bowls. Their Hessians are diagonal, so Hutchinson's estimate is exact."""
    share = np.divide(sizes, sum(sizes))
    default_beta = 0.99 if method.scaling == "rmsprop" else 0.999
    floor = method.floor or (0.01 if method.scaling == "oasis" else 1e-8)
    x, u, smoothed, controls, squares, t = np.array(START), 0, 0, 0, None, 0
    for r in range(rounds):
        steps = method.local_steps(r) if callable(method.local_steps) else method.local_steps
        beta = default_beta**steps if method.beta is None else method.beta
        g = A * (x - B) + method.weight_decay * x
        if method.scaling in ("oasis", "adahessian"):
            statistic = share @ (A + method.weight_decay) ** (1 if method.scaling == "oasis" else 2)
        elif method.statistic == "accumulated" and r:
            statistic = share @ np.mean(squares, 0)
        else:
            statistic = (share @ g) ** 2 if method.statistic == "fresh-mean" else share @ g**2
        keep = beta if method.scaling == "rmsprop" else (beta - beta ** (r + 1)) / (1 - beta ** (r + 1))
        smoothed = (
            smoothed + statistic if method.scaling == "adagrad" else keep * smoothed + (1 - keep) * statistic
        )
        raw = abs(smoothed) if method.scaling == "oasis" else smoothed**0.5
        d = (
            raw + floor
            if method.additive_floor
            else np.maximum(raw, max(floor, method.relative_floor * raw.mean()))
        )
        y, gradients, b1 = x, [], method.momentum
        for _ in range(steps):
            t += 1
            gradients.append(A * (y - B) + method.weight_decay * y)
            u = b1 * u + (1 if method.heavy_ball else 1 - b1) * (gradients[-1] - controls)
            y = y - method.lr * u / (1 if method.heavy_ball else 1 - b1**t) / d
        x, u, squares = share @ y, share @ u, np.square(gradients)
        if method.correct_drift:
            controls = np.mean(gradients, 0) - share @ np.mean(gradients, 0)
        yield x


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scaling": "rmsprop"},
        {"scaling": "adagrad"},
        {"scaling": "adagrad", "statistic": "fresh-mean"},
        {"scaling": "adahessian", "weight_decay": 0.5},
        {"scaling": "oasis", "weight_decay": 0.5},
        {"statistic": "fresh-squares", "beta": 0.3, "weight_decay": 0.5},
        {"statistic": "fresh-mean"},
        {"floor": 4.0},
        {"floor": 4.0, "additive_floor": True},
        {"relative_floor": 0.95},
        {"heavy_ball": True},
        {"correct_drift": True},
        {"local_steps": lambda round: [1, 4, 2, 3][round], "beta": 0.9},
    ],
    ids=lambda settings: " ".join(f"{k}={v}" for k, v in settings.items() if not callable(v)),
)
def test_global_scope_follows_its_equations_with_weighted_clients(settings):
    method = fp.SAVIC(**{"lr": 0.1, "local_steps": 3} | settings)
    assert_close(path(START, bowls(A, B, [1, 3]), method, 4), list(by_hand(method, [1, 3], 4)))


def test_the_papers_preset_is_fresh_squares_with_heavy_ball_and_no_relative_floor():
    spelled_out = fp.SAVIC(
        lr=0.1, local_steps=3, statistic="fresh-squares", beta=0.999, heavy_ball=True, relative_floor=0.0
    )
    points = path(START, bowls(A, B), fp.SAVIC.paper(lr=0.1, local_steps=3), 3)
    assert_close(points, list(by_hand(spelled_out, [1, 1], 3)))


@pytest.mark.parametrize(("scaling", "divisor"), [("oasis", 1.0), ("adahessian", 5**0.5)])
def test_negative_curvature_is_averaged_before_its_sign_is_dropped(scaling, divisor):
    method = fp.SAVIC(scaling=scaling, lr=0.1, local_steps=1, momentum=0.0)
    assert_close(end([1.0], bowls([-3, 1], [0, 0]), method, 1), [1 + 0.1 / divisor])


def test_probes_of_a_full_hessian_average_to_its_diagonal():
    hessian = torch.tensor([[2.0, 1.0], [1.0, 4.0]]).double()
    method = fp.SAVIC(scaling="oasis", lr=1.0, local_steps=1, momentum=0.0)
    x = end([1.0, 0.0], [torch.zeros(1)] * 2000, method, 1, lambda model, _: model.x @ hessian @ model.x / 2)
    scaling = hessian[0] / (torch.tensor([1.0, 0.0]) - x)
    # Each probe is off by 1 either way, so the mean of 2000 has a deviation of 0.022.
    assert_close(scaling, [2.0, 4.0], 4 * 0.022)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"scaling": "adam"}, torch.optim.Adam),
        ({"scaling": "adam", "weight_decay": 0.1}, partial(torch.optim.Adam, weight_decay=0.1)),
        ({"scaling": "rmsprop", "momentum": 0.0}, torch.optim.RMSprop),
        ({"scaling": "adagrad", "momentum": 0.0}, partial(torch.optim.Adagrad, eps=1e-8)),
        ({"scaling": "none"}, partial(torch.optim.SGD, momentum=0.9)),
    ],
)
def test_one_client_with_local_scope_is_a_torch_optimizer(settings, optimizer):
    model, [(x, y)] = network(), labelled([8])
    method = fp.SAVIC(lr=0.01, scope="local", additive_floor=True, local_steps=3, **settings)
    result = fp.simulate(model, [(x, y)], method, rounds=3)
    optimizer = optimizer(model.parameters(), lr=0.01)
    for _ in range(9):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_close(vector(result.model), vector(model))


def test_local_adahessian_divides_by_each_clients_own_curvature():
    method = fp.SAVIC(scaling="adahessian", scope="local", lr=0.1, local_steps=3, momentum=0.0)
    assert_close(end(START, bowls(A, B), method, 1), B.mean(0) + 0.9**3 * (START - B.mean(0)))


def trained(method, rounds=3):
    return vector(fp.simulate(network(), labelled([9, 14, 5]), method, rounds=rounds, seed=3).model)


def test_a_constant_scaling_is_fedavg_with_a_smaller_step():
    steps = {"local_steps": 3, "batch_size": 4}
    assert_close(trained(constant_scaling(50.0, lr=5.0, **steps)), trained(fp.FedAvg(lr=0.1, **steps)))


def test_a_frozen_scaling_is_fedavg_in_stretched_coordinates():
    # OASIS measures the same mean curvature in every round.
    root, steps = A.mean(0) ** 0.5, {"lr": 0.1, "local_steps": 3, "momentum": 0.5}
    scaled = path(START, bowls(A, B), fp.SAVIC(scaling="oasis", heavy_ball=True, **steps), 3)
    assert_close(scaled * root, path(START * root, bowls(A / root**2, B * root), fp.FedAvg(**steps), 3))


def test_drift_correction_changes_nothing_at_one_local_step():
    method = partial(fp.SAVIC, lr=0.01, local_steps=1, batch_size=4, momentum=0.0)
    assert_close(trained(method(correct_drift=True)), trained(method()))


def test_corrections_cancel_over_the_population_even_when_clients_are_absent():
    method = fp.SAVIC(lr=0.01, local_steps=2, correct_drift=True)
    simulation = fp.Simulation(network(), labelled([9, 14, 5]), method, rounds=4, participation=fp.Cohort(2))
    for _ in simulation:
        state = simulation.state_dict()
        mean = torch.tensor([9, 14, 5]).double() @ state["clients.control"][0] / 28
        assert mean.abs().max() > 0.01
        assert_close(state["server.mean_control"][0], mean)


@pytest.mark.parametrize("additive", [False, True])
def test_the_certified_preset_caps_growth_and_averages_its_iterates(additive):
    # A concave bowl: the gradient grows much faster than the cap allows, until it meets the ceiling.
    lr, floor, ceiling, mu = 0.3, 0.5, 3.0, 1.0
    eta = lr * mu / (2 * (ceiling + floor * additive))
    x, d, iterates, capped = 1.0, np.inf, [], 0
    for _ in range(5):
        wanted = min(x, ceiling) + floor if additive else max(min(x, ceiling), floor)
        capped += wanted > (1 + eta) * d
        d = min(wanted, (1 + eta) * d)
        for _ in range(3):
            iterates.append(x)
            x += lr * x / d
    assert capped == 4 and iterates[-3] > ceiling
    method = fp.SAVIC.certified(
        lr=lr,
        floor=floor,
        ceiling=ceiling,
        strong_convexity=mu,
        beta=0.0,
        local_steps=3,
        additive_floor=additive,
    )
    result = fp.simulate(Point([1.0]), bowls([-1, -1], [0, 0]), method, rounds=5, objective=bowl)
    assert_close(result.model.x, [x])
    assert_close(result.average_model.x, [np.average(iterates, weights=(1 - eta) ** -np.arange(1.0, 16))])


@pytest.mark.parametrize("scaling", ["adam", "adagrad", "oasis"])
def test_the_certified_scaling_stays_below_its_ceiling(scaling):
    method = fp.SAVIC.certified(lr=0.01, floor=0.5, ceiling=2.0, scaling=scaling, local_steps=1)
    assert_close(path([5.0], bowls([10], [0]), method, 3)[:, 0], 5 * 0.95 ** np.arange(1, 4))


@pytest.fixture(scope="module")
def digits():
    (x, y), (x_test, y_test), _ = fp.datasets.digits()
    return fp.partition((x.flatten(1), y), 5, fp.Dirichlet(0.5), seed=0), (x_test.flatten(1), y_test)


@pytest.mark.parametrize("scope", ["global", "local"])
@pytest.mark.parametrize("scaling", ["adam", "rmsprop", "adagrad", "adahessian", "oasis", "none"])
def test_each_scalings_defaults_train_a_network(scaling, scope, digits):
    clients, test = digits
    model = seeded(
        lambda: torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    )
    simulation = fp.Simulation(model, clients, fp.SAVIC(scaling=scaling, scope=scope), rounds=30, test=test)
    assert any(record.metrics["test_accuracy"] > 0.85 for record in simulation)


@pytest.mark.parametrize(("elapsed", "direction"), [(99, [-20.0, 19.0, 5.0]), (100, [-70.0, 19.0, 6.0])])
def test_gradients_are_clamped_in_early_rounds_but_measured_whole(elapsed, direction):
    method, x = fp.SAVIC(lr=1.0, heavy_ball=True), torch.zeros(2, 3, dtype=torch.float64)
    scaling, gradient = x + x.new_tensor([2.0, 2.0, 0.5]), x + x.new_tensor([-70.0, 19.0, 6.0])
    message = {"x": x, "scaling": scaling, "momentum": x, "elapsed": x.new_tensor([elapsed, 500])}
    work = method.begin(message, {}, x.clone())
    method.stepper()(work, SimpleNamespace(gradient=lambda y: gradient.clone()), 1, 1.0)
    assert_close(work["y"], -x.new_tensor([direction, [-70.0, 19.0, 6.0]]) / scaling)
    assert_close(work["squares"], gradient.square())


def test_the_default_survives_the_first_rounds_of_a_deep_network():
    digits, model = fp.datasets.digits(), seeded(lambda: fp.MLP(64, 10, (256,) * 4))
    result = fp.simulate(model, fp.partition(digits.train, 4), fp.SAVIC(), rounds=8, test=digits.test)
    assert result.stopped == "rounds" and result.history["test_accuracy"].iloc[-1] > 0.85


def test_untouched_entries_do_not_drag_the_relative_floor_down():
    scaling = fp.SAVIC().shared_scaling
    statistic = torch.zeros(3, 100, dtype=torch.float64)
    statistic[0, :60], statistic[1, :2] = 4.0, 4.0
    found = scaling.refresh(scaling.server_state(statistic), statistic, torch.ones(3))["scaling"]
    # 1% of 120 / 100; 1% of 4 / (2 * 2); and nothing to go by.
    assert_close(found[:, -1], [0.012, 0.01, 1.0])
    assert_close(found[:, 0], [2.0, 2.0, 1.0])
