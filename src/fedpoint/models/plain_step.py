"""One lane's step on a CPU, with no more work than a hand-written loop does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedpoint.models import derivatives
from fedpoint.models.objective import Objective


def plain_step(
    objective: Objective,
    targets: Sequence[Tensor],
    add: bool,
    seed: Tensor,
    parameters: Sequence[Tensor],
    buffers: Sequence[Tensor],
    leaves: Sequence[Tensor],
) -> Tensor:
    """Give the loss, and add `seed` times each gradient to its target or overwrite the target with that."""
    inputs = [parameter.detach().requires_grad_() for parameter in parameters]
    with torch.enable_grad(), objective.sparse_lookups():
        loss = objective(inputs, buffers, leaves)
        gradients = derivatives.unscaled_gradients(objective, loss, inputs)
    scale = seed.item()
    for target, gradient in zip(targets, gradients, strict=True):
        if gradient is None:
            if not add:
                target.zero_()
        elif add or gradient.is_sparse:
            (target if add else target.zero_()).add_(gradient, alpha=scale)
        else:
            torch.mul(gradient, scale, out=target)
    return loss.detach()
