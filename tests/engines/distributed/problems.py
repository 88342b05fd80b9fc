"""Small float64 problems that every process builds alike."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def clients(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, 4, generator=generator, dtype=torch.float64) + number / 2,
            torch.randint(3, (size,), generator=generator),
        )
        for number, size in enumerate(sizes)
    ]


def network(seed=0, norm=False):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        # A bias before BatchNorm has a gradient of pure rounding error, which scalings would blow up.
        middle = [nn.BatchNorm1d(5)] if norm else []
        return nn.Sequential(nn.Linear(4, 5, bias=not norm), *middle, nn.Tanh(), nn.Linear(5, 3)).double()


def weights(model):
    """Parameters and buffers as one vector."""
    return torch.cat([tensor.detach().double().flatten() for tensor in model.state_dict().values()])


def train(model, opt, data, steps, scheduler=None):
    def closure():
        return cross_entropy(model(data[0]), data[1])

    for _ in range(steps):
        closure().backward()
        opt.step(closure)
        opt.zero_grad()
        if scheduler is not None:
            scheduler.step()
