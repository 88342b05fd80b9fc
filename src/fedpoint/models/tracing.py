"""A gradient as a fixed list of tensor operations, which spares each step the cost of vmap and autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from fedpoint.models import cpu_layers, cpu_products, rewrites
from fedpoint.models.derivatives import LossFunction, loss_and_gradients
from fedpoint.models.fast_layers import NARROW_OUTPUTS, ONE_LANE, FastLayers, Replacements, is_thin
from fedpoint.models.first_call import first_line
from fedpoint.models.layout import Layout
from fedpoint.models.objective import Objective
from fedpoint.models.trace_check import check_trace
lazy from fedpoint.models.kernels import layers, products

type Piece = Any
"""A parameter's gradient: a tensor, two matrices whose product it is, or what `scatter_add` puts on zeros."""
type Arguments = tuple[Any, ...]
"""The seed, parameters, buffers, leaves and perhaps row weights, as `loss_and_gradients` takes them."""

_TRACED_WIDTHS = (2, 3)
_BAND = 8
_CPU_REWRITES = (
    rewrites.join_permutations,
    rewrites.drop_needless_views,
    rewrites.defer_scatters,
    rewrites.scatter_in_place,
)


def deposit(
    targets: Sequence[Tensor], pieces: Sequence[Piece], add: bool, kernels: bool, spare: Tensor | None
) -> None:
    """Add each gradient to its target, or overwrite the target. Products need no memory but `spare`."""
    plain_targets, plain = [], []
    for target, piece in zip(targets, pieces, strict=True):
        if isinstance(piece, Tensor):
            plain_targets.append(target)
            plain.append(piece)
        elif len(piece) == 3:
            (target if add else target.zero_()).scatter_add_(*piece)
        else:
            _multiply_into(target, piece[0], piece[1], add, kernels, spare)
    if plain:
        (torch._foreach_add_ if add else torch._foreach_copy_)(plain_targets, plain)


def _multiply_into(
    target: Tensor, left: Tensor, right: Tensor, add: bool, kernels: bool, spare: Tensor | None
) -> None:
    thin = is_thin(left.shape[-1], target)
    if thin and kernels and target.ndim == 3:
        return products.multiply_into(target, left, right, add)
    if target.is_cpu and cpu_products.multiply_into(target, left, right, add):
        return
    if spare is not None and target.ndim == 3 and torch.get_num_threads() > 1:
        # Threads share out the lanes only for a contiguous result. Otherwise they share each small product.
        product = torch.bmm(left, right, out=spare[: target.numel()].view(target.shape))
        (target.add_ if add else target.copy_)(product)
        return
    if thin and target.is_cpu and target.ndim == 2 and target.shape[0] % _BAND == 0:
        # Into a target beyond the cache, this is twice as fast in bands of rows.
        target, left = target.unflatten(0, (-1, _BAND)), left.unflatten(0, (-1, _BAND))
        right = right.expand(target.shape[0], -1, -1)
    (target.addmm_ if target.ndim == 2 else target.baddbmm_)(left, right, beta=int(add))


class TracedGradient:
    """`loss_and_gradients` for arguments of the example's shapes, with any number of lanes if stacked."""

    def __init__(self, function: LossFunction, objective: Objective, example: Arguments) -> None:
        self.compiled = self.kernels = False
        self.failure = ""
        self._optimized: Any = None
        seed, layout = example[0], objective.layout
        # Tracing runs the model, and must not use up the dropout masks of the step that it interrupts.
        with torch.random.fork_rng([seed.device] if seed.is_cuda else []):
            if seed.ndim == 0:
                traces = [_trace(function, _resized(layout, example, None), ONE_LANE)]
            else:
                traces = self._trace_stacked(function, [_resized(layout, example, n) for n in _TRACED_WIDTHS])
            self.module = rewrites.for_any_width(traces, _TRACED_WIDTHS)
            trial = partial(
                _resized,
                layout,
                (torch.ones_like(seed), *example[1:]),
                _TRACED_WIDTHS[0] if seed.ndim else None,
            )
            check_trace(
                lambda: loss_and_gradients(function, *trial()),
                (lambda: self._whole_gradients(trial())) if seed.is_cpu else None,
                seed.device,
                objective.coarse,
            )
        if seed.is_cpu:
            cpu_layers.use_quick_layers(self.module)
        if seed.is_cpu and cpu_products.BLAS_IS_NARROW:
            rewrites.use_quick_products(self.module)
        self._forward = rewrites.with_direct_calls(self.module).forward

    def _whole_gradients(self, arguments: Arguments) -> list[Tensor]:
        loss, *pieces = _call(rewrites.with_direct_calls(self.module).forward, *arguments)
        gradients = [parameter.new_empty(parameter.shape) for parameter in arguments[1]]
        deposit(gradients, pieces, False, False, None)
        return [loss, *gradients]

    def _trace_stacked(self, function: LossFunction, examples: list[Arguments]) -> list[fx.GraphModule]:
        if examples[0][0].is_cuda:
            try:
                traces = [
                    _trace(function, one, layers.REPLACEMENTS, layers.fuse_relus, layers.use_thin_products)
                    for one in examples
                ]
                if any(getattr(node.target, "namespace", "") == "fedpoint" for node in traces[0].graph.nodes):
                    products.check_against_pytorch(examples[0][0].device)
                    self.kernels = True
                return traces
            except Exception as error:
                self.failure = f"no Triton kernels ({first_line(error)})"
        replacements = NARROW_OUTPUTS if examples[0][0].is_cpu else {}
        return [_trace(function, example, replacements) for example in examples]

    def __call__(self, *arguments: Any) -> Sequence[Piece]:
        return _call(self._forward, *arguments)

    def compiled_call(self, *arguments: Any) -> Sequence[Piece]:
        """The same through torch.compile, unless that has failed, as it does without a C++ compiler."""
        if not self.failure:
            try:
                if self._optimized is None:
                    self._optimized = torch.compile(self.module.forward, dynamic=False, fullgraph=True)
                result, self.compiled = _call(self._optimized, *arguments), True
                return result
            except Exception as error:
                self.failure = f"not compiled, since torch.compile failed ({first_line(error)})"
        return self(*arguments)


def _call(
    forward: Callable[..., Sequence[Piece]],
    seed: Tensor,
    parameters: Any,
    buffers: Any,
    leaves: Any,
    *weights: Tensor,
) -> Sequence[Piece]:
    return forward(seed.numel(), seed, *parameters, *buffers, *leaves, *weights)


def _resized(layout: Layout, arguments: Arguments, width: int | None) -> Arguments:
    """A copy of the arguments with `width` lanes, laid out in memory as the real ones are."""
    leading = () if width is None else (width,)
    copy = Tensor.clone if width is None else lambda tensor: tensor[:1].repeat_interleave(width, 0)
    seed, parameters, *rest = tree_map(copy, arguments)
    flat = layout.flatten(parameters, *leading)
    return (
        seed,
        layout.views(flat if width is None else layout.new_rows(width, flat.device).copy_(flat)),
        *rest,
    )


def _trace(
    function: LossFunction,
    arguments: Arguments,
    replacements: Replacements,
    *fusions: Callable[[fx.Graph], None],
) -> fx.GraphModule:
    tensors, structure = tree_flatten(arguments)

    fast_layers = FastLayers(replacements)

    def with_fast_layers(*arguments: Any) -> Tensor:
        with fast_layers:
            return function(*arguments)

    def flat(*tensors: Tensor) -> list[Tensor]:
        return loss_and_gradients(with_fast_layers, *tree_unflatten(tensors, structure))

    module = make_fx(flat)(*tensors)
    if fast_layers.layout_mattered:
        return _trace(function, arguments, {})
    rewrites.detach_constants(module)
    for node in module.graph.find_nodes(op="placeholder")[1 : 1 + len(arguments[1])]:
        node.meta["parameter"] = True
    for rewrite in (
        rewrites.drop_idle_operations,
        rewrites.match_pooling_layouts,
        rewrites.defer_products,
        *fusions,
        *_CPU_REWRITES * tensors[0].is_cpu,
    ):
        rewrite(module.graph)
    return module
