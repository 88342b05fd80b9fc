"""How heavy the tail of a model's gradient noise looks. All of it is an estimate, never a guarantee."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
lazy from matplotlib.figure import Figure

from fedpoint import streams
from fedpoint.engines.randomness import seeded
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.options import Options
from fedpoint.errors import InputError, check_count
from fedpoint.methods.fedgd import FedGD
from fedpoint.models.losses import Loss
from fedpoint.theory.subweibull import FEWEST_SAMPLES, SubWeibull
lazy from fedpoint.report.plots import COLORS, panels


@dataclass(frozen=True)
class GradientNoise:
    norms: NDArray[np.float64] = field(repr=False)
    """The distance of each sampled minibatch gradient from the mean of them all."""
    fit: SubWeibull

    def plot(self) -> Figure:
        """The share of samples at or above each size, under the tail that the fit implies."""
        figure, (ax,) = panels()
        norms = np.sort(self.norms)[::-1]
        shares = np.arange(1, len(norms) + 1) / len(norms)
        levels = np.linspace(0, max(norms[0], self.fit.quantile(shares[0])), 200)
        label = f"estimated bound: θ = {self.fit.theta:.2g}, scale {self.fit.nu:.2g}"
        ax.step(norms, shares, where="post", color=COLORS[0], label=f"{len(norms):,} minibatches")
        ax.plot(levels, self.fit.tail(levels), "--", color=COLORS[1], label=label)
        ax.set(
            yscale="log", ylim=(shares[0] / 2, 1.5), xlabel="length of the noise", ylabel="share at or above"
        )
        ax.set_title("Gradient noise: an estimate, not a guarantee", fontsize="medium")
        ax.legend(frameon=False, fontsize="small")
        return figure


def gradient_noise(
    model: nn.Module,
    data: Any,
    *,
    batch_size: int = 32,
    samples: int = 1000,
    loss: Loss | None = None,
    objective: Callable[[nn.Module, Any], Tensor] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> GradientNoise:
    """Sample minibatch gradients at the model's weights, in training mode, and fit the tail of their noise.

    `data` is one client's: `(x, y)`, a dict of tensors or a Dataset. The model is left as it is.

    >>> gradient_noise(model, clients[0], batch_size=16).plot()
    """
    check_count("batch_size", batch_size)
    check_count("samples", samples, least=FEWEST_SAMPLES)
    if not isinstance(model, nn.Module):
        raise InputError(f"gradient_noise takes a model, such as result.model, not {type(model).__name__}.")
    options = Options(rounds=0, loss=loss, objective=objective, seed=seed, device=device)
    options.check()
    assembly = Assembly([model], [data], FedGD(batch_size=batch_size), options)
    if batch_size >= (rows := int(assembly.data.sizes[0])):
        raise InputError(
            f"A batch of {batch_size} holds all {rows} rows, so it has no noise. Lower batch_size."
        )
    batches = streams.choose(
        streams.keys(seed, "tail", np.arange(samples), 0, 0), np.full(samples, rows), batch_size
    )
    # The gradients are taken twice, so that memory does not grow with the number of samples.
    with seeded(seed, assembly.device):
        mean = sum(gradient / samples for gradient in _gradients(assembly, batches))
    with seeded(seed, assembly.device):
        norms = np.array([float((gradient - mean).norm()) for gradient in _gradients(assembly, batches)])
    if not np.isfinite(norms).all():
        raise InputError("Some of the model's gradients are NaN or infinite, so their tail cannot be fitted.")
    return GradientNoise(norms, SubWeibull.fit(norms))


def _gradients(assembly: Assembly, batches: streams.Indices) -> Iterator[Tensor]:
    objective, data, start = assembly.objective, assembly.data, assembly.start(np.zeros(1, np.int64))
    for rows in batches:
        leaves = [leaf[0] for leaf in data.take(data.index(rows[None]))]
        buffers = [
            view.to(objective.tensors[name].dtype, copy=True)
            for kind, layout in objective.carried.items()
            for name, view in zip(layout.names, layout.views(start[kind][0]), strict=True)
        ]
        with torch.enable_grad():
            x = start["x"][0].detach().requires_grad_()
            (gradient,) = torch.autograd.grad(objective(objective.layout.views(x), buffers, leaves), x)
        yield gradient.double()
