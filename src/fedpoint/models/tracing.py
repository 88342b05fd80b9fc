"""A gradient as a fixed list of tensor operations, which spares each step the cost of vmap and autograd."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from fedpoint.models import rewrites
from fedpoint.models.derivatives import LossFunction, loss_and_gradients
from fedpoint.models.fast_layers import FastLayers
from fedpoint.models.layout import Layout
from fedpoint.models.survey import first_line

Piece: TypeAlias = Any
"""A parameter's gradient: a tensor, or two matrices whose product it is."""

_TRACED_WIDTHS = (2, 3)


def deposit(targets: Sequence[Tensor], pieces: Sequence[Piece], add: bool) -> None:
    """Add each gradient to its target, or overwrite the target. A product is never stored on its own."""
    plain_targets, plain = [], []
    for target, piece in zip(targets, pieces, strict=True):
        if isinstance(piece, Tensor):
            plain_targets.append(target)
            plain.append(piece)
        else:
            (target.addmm_ if target.ndim == 2 else target.baddbmm_)(*piece, beta=int(add))
    if plain:
        (torch._foreach_add_ if add else torch._foreach_copy_)(plain_targets, plain)


class TracedGradient:
    """`loss_and_gradients(function, *arguments)` for arguments of these shapes and, if stacked, any number of lanes."""

    def __init__(
        self, function: LossFunction, layout: Layout, arguments: tuple[Any, ...], stacked: bool
    ) -> None:
        self.stacked, self.compiled, self.failure = stacked, False, ""
        device = arguments[0].device
        # Tracing runs the model, and must not use up the dropout masks of the step that it interrupts.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            graphs = [
                _trace(function, _example(layout, arguments, width))
                for width in (_TRACED_WIDTHS if stacked else [None])
            ]
        self.module = rewrites.for_any_width(graphs, _TRACED_WIDTHS)
        self._forward = rewrites.with_direct_calls(self.module).forward
        self._optimized: Any = None

    def __call__(
        self,
        seed: Tensor,
        parameters: list[Tensor],
        buffers: list[Tensor],
        leaves: list[Tensor],
        *weights: Tensor,
    ) -> Sequence[Piece]:
        return self._forward(seed.numel(), seed, *parameters, *buffers, *leaves, *weights)

    def compiled_call(
        self,
        seed: Tensor,
        parameters: list[Tensor],
        buffers: list[Tensor],
        leaves: list[Tensor],
        *weights: Tensor,
    ) -> Sequence[Piece]:
        """The same through torch.compile, unless that has failed, as it does without a C++ compiler."""
        if not self.failure:
            try:
                self._optimized = self._optimized or torch.compile(
                    self.module.forward, dynamic=False, fullgraph=True
                )
                result = self._optimized(seed.numel(), seed, *parameters, *buffers, *leaves, *weights)
                self.compiled = True
                return result
            except Exception as error:
                self.failure = f"not compiled, since torch.compile failed ({first_line(error)})"
        return self(seed, parameters, buffers, leaves, *weights)


def _example(layout: Layout, arguments: tuple[Any, ...], width: int | None) -> tuple[Any, ...]:
    """A copy of the arguments with `width` lanes, laid out in memory as the real ones are."""
    leading = () if width is None else (width,)
    seed, parameters, *rest = tree_map(
        lambda t: t.clone() if width is None else t[:1].repeat_interleave(width, 0), arguments
    )
    return seed, layout.views(layout.flatten(parameters, *leading)), *rest


def _trace(function: LossFunction, arguments: tuple[Any, ...]) -> torch.fx.GraphModule:
    tensors, structure = tree_flatten(arguments)

    def fast(*arguments: Any) -> Tensor:
        with FastLayers(stacked=tensors[0].ndim > 0):
            return function(*arguments)

    def flat(*tensors: Tensor) -> list[Tensor]:
        return loss_and_gradients(fast, *tree_unflatten(tensors, structure))

    module = make_fx(flat)(*tensors)
    for node in module.graph.find_nodes(op="placeholder")[1 : 1 + len(arguments[1])]:
        node.meta["parameter"] = True
    rewrites.drop_idle_operations(module.graph)
    rewrites.defer_products(module.graph)
    return module
