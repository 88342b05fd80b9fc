"""Small problems, and a plain PyTorch loop to hold the simulator against."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fedpoint as fp


def seeded(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def network(seed=0):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), seed)


def labelled(sizes, shape=(4,), seed=0):
    """Clients with three classes, each client's inputs around a mean of its own."""

    def client(size):
        return torch.randn(size, *shape).double() + torch.randn(shape), torch.randint(3, (size,))

    return seeded(lambda: [client(size) for size in sizes], seed)


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def vectors(result):
    return torch.stack([vector(model) for model in result.models])


def numbers(result):
    """The history without its clock."""
    return result.history.drop(columns="seconds")


def assert_close(actual, expected, tolerance=1e-12):
    actual, expected = (
        value if torch.is_tensor(value) else torch.from_numpy(np.array(value, float))
        for value in (actual, expected)
    )
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance, check_dtype=False, equal_nan=not expected.isnan().all()
    )


def assert_same_weights(model, expected, tolerance=1e-10):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def trace_at_once(monkeypatch):
    monkeypatch.setattr("fedpoint.engines.simulator.execution._SECONDS_BEFORE_TRACING", 0)


def plain_fedavg(model, clients, *, rounds, lr, steps, loss=functional.cross_entropy, objective=None):
    """FedAvg on whole clients, in place on `model`, with nothing but torch.optim."""
    objective = objective or (lambda model, batch: loss(model(batch[0]), batch[1]))
    sizes = [len(next(tensor for tensor in _leaves(client))) for client in clients]
    for _ in range(rounds):
        start, ends = copy.deepcopy(model.state_dict()), []
        for client in clients:
            model.load_state_dict(start)
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)
            for _ in range(steps):
                optimizer.zero_grad()
                objective(model, copy.deepcopy(client)).backward()
                optimizer.step()
            ends.append(copy.deepcopy(model.state_dict()))
        model.load_state_dict({name: _combined([end[name] for end in ends], sizes) for name in start})
    return model


def _leaves(tree):
    if torch.is_tensor(tree):
        yield tree
    else:
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)


def _combined(tensors, sizes):
    if not tensors[0].is_floating_point():
        return torch.stack(tensors).amax(0)
    return sum(size * tensor for size, tensor in zip(sizes, tensors, strict=True)) / sum(sizes)


class Point(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))


def bowl(model, batch):
    """`sum a (x - b)^2 / 2`, with a row for each pair of curvatures `a` and centre `b`."""
    a, b = batch
    return (a * (model.x - b).square()).sum(1).mean() / 2


def bowls(curvatures, centres, sizes=None):
    """Clients whose rows are all alike, so that every batch gives the exact gradient."""
    a, b = (np.array(table, float).reshape(len(table), 1, -1) for table in (curvatures, centres))
    return [(a[m].repeat(size, 0), b[m].repeat(size, 0)) for m, size in enumerate(sizes or [1] * len(a))]


def path(start, clients, method, rounds, objective=bowl, **options):
    """The server's point after each round, `[rounds, P]`."""
    simulation = fp.Simulation(Point(start), clients, method, rounds=rounds, objective=objective, **options)
    return np.array([simulation.result().model.x.tolist() for _ in simulation])


def end(start, clients, method, rounds, objective=bowl, **options):
    return vector(
        fp.simulate(Point(start), clients, method, rounds=rounds, objective=objective, **options).model
    )
