"""One lane's step on a CPU, with no more work than a hand-written loop does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedpoint.models import derivatives
from fedpoint.models.footprint import Footprint
from fedpoint.models.objective import Objective


class _SparseLookups:
    """A switch for the `forward` of large tables. Only a plain step can take their sparse gradients."""

    on = False

    def forward(self, table: Any, forward: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
        # Whatever has computed a table might refuse such a gradient too.
        vars(table)["sparse"] = self.on and table.weight.is_leaf
        try:
            return forward(*inputs, **options)
        finally:
            vars(table)["sparse"] = False


class PlainStep:
    def __init__(self, objective: Objective) -> None:
        self.objective, self._lookups = objective, _SparseLookups()
        for table in objective.large_tables if objective.device.type == "cpu" else ():
            vars(table)["forward"] = partial(self._lookups.forward, table, table.forward)

    def __call__(
        self,
        footprint: Footprint | None,
        targets: Sequence[Tensor],
        add: bool,
        seed: Tensor,
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        leaves: Sequence[Tensor],
    ) -> Tensor:
        """Give the loss, and add `seed` times each gradient to its target or overwrite the target with it."""
        inputs = [parameter.detach().requires_grad_() for parameter in parameters]
        self._lookups.on = True
        try:
            with torch.enable_grad():
                loss = self.objective(inputs, buffers, leaves)
                gradients = derivatives.unscaled_gradients(self.objective, loss, inputs)
        finally:
            self._lookups.on = False
        scale, noted = seed.item(), footprint is not None and add and footprint.note(gradients)
        _deposit(targets, gradients, add, scale)
        if footprint is not None and noted:
            footprint.vouch()
        return loss.detach()


def _deposit(targets: Sequence[Tensor], gradients: Sequence[Tensor | None], add: bool, scale: float) -> None:
    dense_targets, dense = [], []
    for target, gradient in zip(targets, gradients, strict=True):
        if gradient is None:
            if not add:
                target.zero_()
        elif gradient.is_sparse or (not add and scale != 1):
            (target if add else target.zero_()).add_(gradient, alpha=scale)
        else:
            dense_targets.append(target)
            dense.append(gradient)
    if dense and add:
        torch._foreach_add_(dense_targets, dense, alpha=scale)
    elif dense:
        torch._foreach_copy_(dense_targets, dense)
