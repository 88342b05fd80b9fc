"""Gradients and Hessian-vector products of an objective, for one lane or a stack of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedpoint.models.objective import Objective
from fedpoint.models.stackable import TWICE_DIFFERENTIABLE, SpelledOut

LossFunction = Callable[..., Tensor]
"""`(parameters, buffers, leaves[, row_weights]) -> loss`, as an Objective is."""

_NEWLY_UNSTACKABLE = (
    "The model and loss could be stacked when the run began, but now take another path, as after a change to "
    "a value that they read. Pass mode='sequential'; with checkpoint= the run continues where it was."
)


def stacked(objective: Objective) -> LossFunction:
    """The objective for arguments with a first axis of lanes."""
    mapped = torch.vmap(objective.__call__, randomness="different")

    def loss(*arguments: Any) -> Tensor:
        # Fused attention kernels cannot be stacked.
        with sdpa_kernel(SDPBackend.MATH), SpelledOut() if objective.spelled_out else nullcontext():
            try:
                return mapped(*arguments)
            except RuntimeError as error:
                if "vmap" in str(error) or "match the broadcast shape" in str(error):
                    error.add_note(_NEWLY_UNSTACKABLE)
                raise

    return loss


def _gradients(
    loss: Tensor, inputs: Sequence[Tensor], seed: Tensor | None, create_graph: bool = False
) -> Sequence[Tensor | None]:
    if not loss.requires_grad:  # A branch of the model may use no trainable parameter at all.
        return [None] * len(inputs)
    return torch.autograd.grad(loss, inputs, seed, create_graph=create_graph, allow_unused=True)


def _dense(gradients: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(tensor)
        if gradient is None
        else gradient.to_dense()
        if gradient.is_sparse
        else gradient
        for gradient, tensor in zip(gradients, inputs, strict=True)
    ]


def _differentiate(
    loss: Tensor, inputs: Sequence[Tensor], seed: Tensor | None, create_graph: bool = False
) -> list[Tensor]:
    return _dense(_gradients(loss, inputs, seed, create_graph), inputs)


@torch.enable_grad()
def loss_and_gradients(
    function: LossFunction, seed: Tensor, parameters: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    """The loss, followed by `seed` times its gradient in each parameter."""
    inputs = [parameter.detach().requires_grad_() for parameter in parameters]
    loss = function(inputs, *rest)
    if isinstance(function, Objective) and function.opaque:
        gradients = _dense(unscaled_gradients(function, loss, inputs), inputs)
        return [loss.detach(), *torch._foreach_mul(gradients, seed)]
    return [loss.detach(), *_differentiate(loss, inputs, seed)]


def unscaled_gradients(objective: Objective, loss: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    """The gradients as a plain loop gets them. Hooks and custom backward passes need not be linear."""
    for index, hook in objective.gradient_hooks:
        inputs[index].register_hook(hook)
    if not (objective.reentrant and loss.requires_grad):
        return _gradients(loss, inputs, None)
    loss.backward()
    return [one.grad for one in inputs]


@contextmanager
def twice_differentiable(recurrent: bool) -> Iterator[None]:
    """Leave out the fused kernels that lack a right second derivative, such as those of attention."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(SpelledOut(TWICE_DIFFERENTIABLE))
        stack.enter_context(torch.enable_grad())
        if recurrent:
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def hessian_products(loss: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor]) -> list[Tensor]:
    """The Hessian of `loss.sum()` in `inputs`, times `directions`. Call it within `twice_differentiable`."""
    gradients = _differentiate(loss, inputs, torch.ones_like(loss), create_graph=True)
    slope = torch.stack([(g * v).sum() for g, v in zip(gradients, directions, strict=True)]).sum()
    return _differentiate(slope, inputs, torch.ones_like(slope))
