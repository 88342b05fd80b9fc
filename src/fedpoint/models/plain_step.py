"""One lane's step after another on a CPU, with no more work than a hand-written loop does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedpoint.arrays import addable
from fedpoint.models import derivatives
from fedpoint.models.footprint import Footprint
from fedpoint.models.objective import Objective

Call = tuple[Sequence[Tensor], tuple[Any, ...]]
"""Where a lane's gradients go, and its seed, parameters, buffers, leaves and perhaps row weights."""


class _SparseLookups:
    """A switch for the `forward` of large tables. Only a plain step can take their sparse gradients."""

    def __init__(self) -> None:
        self.on = False

    def forward(self, table: Any, forward: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
        # Whatever has computed a table might refuse such a gradient too.
        vars(table)["sparse"] = self.on and table.weight.is_leaf
        try:
            return forward(*inputs, **options)
        finally:
            vars(table)["sparse"] = False


class PlainSteps:
    def __init__(self, objective: Objective) -> None:
        self.objective, self._lookups = objective, _SparseLookups()
        for table in objective.large_tables if objective.device.type == "cpu" else ():
            vars(table)["forward"] = partial(self._lookups.forward, table, table.forward)

    def __call__(self, calls: Sequence[Call], add: bool, footprint: Footprint | None) -> list[Tensor]:
        """Give each lane's loss. Its seed times each gradient is added to a target, or overwrites that."""
        objective, losses = self.objective, []
        self._lookups.on = objective.eager = True
        try:
            with torch.enable_grad():
                for targets, (seed, parameters, *rest) in calls:
                    inputs = [parameter.detach().requires_grad_() for parameter in parameters]
                    loss = objective(inputs, *rest)
                    gradients = derivatives.unscaled_gradients(objective, loss, inputs)
                    noted = footprint is not None and add and footprint.note(gradients)
                    _deposit(targets, gradients, add, seed.item())
                    if footprint is not None and noted:
                        footprint.vouch()
                    losses.append(loss.detach())
        finally:
            self._lookups.on = objective.eager = False
        return losses


def _deposit(targets: Sequence[Tensor], gradients: Sequence[Tensor | None], add: bool, scale: float) -> None:
    dense_targets, dense = [], []
    for target, gradient in zip(targets, gradients, strict=True):
        if gradient is None:
            if not add:
                target.zero_()
        elif gradient.is_sparse or (not add and scale != 1):
            (target if add else target.zero_()).add_(addable(gradient), alpha=scale)
        else:
            dense_targets.append(target)
            dense.append(gradient)
    if dense and add:
        torch._foreach_add_(dense_targets, dense, alpha=scale)
    elif dense:
        torch._foreach_copy_(dense_targets, dense)
