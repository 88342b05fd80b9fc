"""Rewrites of a traced gradient that keep its value and make it cheaper to run."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fedpoint.models import cpu_products

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_TRANSPOSES = (aten.transpose.int, aten.t.default)
_PRODUCTS = (aten.bmm.default, aten.mm.default)
_SMALLEST_DEFERRED = 2**12
"""Entries of a weight. Below this, a product per lane costs more than storing the gradient."""

_SMALLEST_QUICK = 2**11
"""Entries of a weight or of a result. Below this, a product is not worth asking about."""

_METHODS = {
    "view", "_unsafe_view", "transpose", "t", "permute", "expand", "unsqueeze", "squeeze", "select",
    "bmm", "mm", "addmm", "mul", "add", "sub", "div", "neg", "relu", "sum", "mean", "gather", "scatter_add",
    "scatter_add_", "new_zeros", "baddbmm", "tanh", "sigmoid",
}  # fmt: skip
_FUNCTIONS = {"_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data"}


def _value(node: Any) -> Tensor:
    return node.meta["val"]


def _drop_unused(graph: fx.Graph) -> None:
    # BatchNorm updates its running statistics without declaring so.
    graph.eliminate_dead_code(lambda node: node.is_impure() or "batch_norm" in str(node.target))


def _reshaped_in_place(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose tensor is given another shape at some point. No other tensor can stand for them."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        in_place = getattr(node.target, "_opname", "").endswith("_")
        if in_place and (node in found or torch.Tag.inplace_view in node.target.tags):
            found |= {node, node.args[0]}
    return found


def drop_idle_operations(graph: fx.Graph) -> None:
    """Remove what returns its input as it is, and what nothing uses."""
    _drop_unused(graph)
    reshaped = _reshaped_in_place(graph)
    for node in list(graph.nodes):
        idle = node.target in (aten.detach.default, aten.alias.default)
        if node.target in _RESHAPES:
            idle = _value(node).shape == _value(node.args[0]).shape
        elif node.target is aten.permute.default:
            idle = list(node.args[1]) == list(range(_value(node).ndim))
        elif node.target is aten.mul.Scalar and node.args[1] == 1 and isinstance(node.args[1], int):
            # A product with one is also a copy, which matters if something is later changed in place.
            idle = _only_read(node)
        if idle and reshaped.isdisjoint((node, node.args[0])):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _only_read(node: fx.Node) -> bool:
    """Whether all that follows from the node by reshaping is either returned or added to something."""
    return all(
        _only_read(user) if user.target in _RESHAPES else user.target in ("output", aten.add.Tensor)
        for user in node.users
    )


def drop_needless_views(graph: fx.Graph) -> None:
    """Let products broadcast by themselves, and sums drop the axes that a view would drop after them."""
    if _reshaped_in_place(graph):
        return
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        left, right = node.args
        if _is_like(left, node) and left.target is aten.expand.default and _is_like(right, node):
            node.update_arg(0, left.args[0])
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if node.args[2:] == (True,) and node.args[1] and len(node.users) == 1:
            (user,) = node.users
            dropped = _value(node).squeeze(node.args[1])
            if user.target in (aten.view.default, aten.squeeze.dim) and _value(user).shape == dropped.shape:
                node.args, node.meta["val"] = node.args[:2], dropped
                user.replace_all_uses_with(node)
    _drop_unused(graph)


def _is_like(operand: Any, result: fx.Node) -> bool:
    if not isinstance(operand, fx.Node) or "val" not in operand.meta:
        return False
    return (_value(operand).shape, _value(operand).dtype) == (_value(result).shape, _value(result).dtype)


def join_permutations(graph: fx.Graph) -> None:
    """Make one permutation of axes, or none, out of several in a row."""
    reshaped = _reshaped_in_place(graph)
    for node in list(graph.nodes):
        if (outer := _permutation(node)) is not None and (inner := _permutation(node.args[0])) is not None:
            source, axes = node.args[0].args[0], [inner[axis] for axis in outer]
            if not reshaped.isdisjoint((node, source)):
                continue
            if axes == sorted(axes):
                node.replace_all_uses_with(source)
            else:
                node.target, node.args = aten.permute.default, (source, axes)
    _drop_unused(graph)


def _permutation(node: Any) -> list[int] | None:
    if node.target not in (*_TRANSPOSES, aten.permute.default):
        return None
    axes = list(range(_value(node).ndim))
    if node.target is aten.permute.default:
        return [axes[axis] for axis in node.args[1]]
    if len(axes) > 1:
        first, second = node.args[1:] or (0, 1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def _scatters_on_zeros(node: Any) -> bool:
    """As the gradient of a gather does, which starts from zeros of its own."""
    if not isinstance(node, fx.Node) or node.target is not aten.scatter_add.default:
        return False
    zeros: Any = node.args[0]
    return zeros.target is aten.new_zeros.default and len(zeros.users) == 1 and zeros not in node.args[1:]


def scatter_in_place(graph: fx.Graph) -> None:
    for node in filter(_scatters_on_zeros, graph.nodes):
        node.target = aten.scatter_add_.default


def detach_constants(module: fx.GraphModule) -> None:
    """A trace forgets `no_grad` and `detach`, so autograd would track all that a teacher's weights touch."""
    for name, constant in (module._parameters | module._buffers).items():
        if constant is not None and constant.requires_grad:
            delattr(module, name)
            module.register_buffer(name, constant.detach())


def match_pooling_layouts(graph: fx.Graph) -> None:
    """Give a pooling's gradient the layout of its images. With mixed layouts the CPU is five times slower."""
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        slopes, images = map(_value, node.args[:2])
        if images.is_contiguous(**layout) and not slopes.is_contiguous(**layout):
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(aten.clone.default, node.args[:1], layout))


def defer_products(graph: fx.Graph) -> None:
    """Return a large weight's gradient as its two factors, to be multiplied straight into place."""
    output: Any = graph.output_node()
    loss, *gradients = output.args[0]
    with graph.inserting_before(output):
        output.args = ([loss, *(_factored(graph, gradient) for gradient in gradients)],)
    _drop_unused(graph)


def defer_scatters(graph: fx.Graph) -> None:
    """Return a table's gradient as the axis, places and values to add, without all its zeros."""
    output: Any = graph.output_node()
    output.args = (
        [
            node.args[1:] if _scatters_on_zeros(node) and all(map(_is_settled, node.args[2:])) else node
            for node in output.args[0]
        ],
    )
    _drop_unused(graph)


def _factored(graph: fx.Graph, gradient: Any) -> Any:
    node, transposed = gradient, False
    while (
        node.target in _TRANSPOSES
        and _value(node).shape == _value(node.args[0]).mT.shape
        and 0 not in _batch_axes(node)
    ):
        node, transposed = node.args[0], not transposed
    if node.target not in _PRODUCTS or not all(map(_is_settled, node.args)):
        return gradient
    factors = node.args
    if transposed:  # The other order is up to four times faster, and needs no strided copy afterwards.
        factors = tuple(_transposed(graph, factor) for factor in reversed(factors))
    if _value(node).shape[-2:].numel() < _SMALLEST_DEFERRED:
        product = graph.call_function(node.target, factors)
        product.meta["val"] = _value(gradient)
        return product
    return factors


def _transposed(graph: fx.Graph, matrices: Any) -> fx.Node:
    node = graph.call_function(aten.transpose.int, (matrices, -2, -1))
    node.meta["val"] = _value(matrices).mT
    return node


def _batch_axes(transpose: Any) -> list[int]:
    """The axes that a transpose of a stack of matrices swaps; none for a single matrix."""
    return [axis % 3 for axis in transpose.args[1:]] if _value(transpose).ndim == 3 else []


def _may_alias(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(result.alias_info is not None for result in schema.returns)


def _is_settled(factor: Any) -> bool:
    """Whether a factor keeps its value while gradients are put in place: it is no view of a parameter."""
    while factor.target is operator.getitem or _may_alias(factor):
        factor = factor.args[0]
    return not factor.meta.get("parameter", False)


def for_any_width(modules: Sequence[fx.GraphModule], widths: Sequence[int]) -> fx.GraphModule:
    """One module, whose new first argument is the number of lanes, from traces at two neighbouring widths.

    Every size in which the traces differ is linear in that number. A single trace only gains the argument.
    """
    module, graph = modules[0], modules[0].graph
    pairs = list(zip(graph.nodes, modules[-1].graph.nodes, strict=True))
    with graph.inserting_before():
        lanes = graph.placeholder("lanes")
    sizes: dict[int, fx.Node] = {1: lanes}

    def merge(narrow: Any, wide: Any) -> Any:
        if isinstance(narrow, list | tuple):
            return type(narrow)([merge(*pair) for pair in zip(narrow, wide, strict=True)])
        if isinstance(narrow, fx.Node) or narrow == wide or narrow != narrow:
            return narrow
        if not isinstance(narrow, int) or narrow != (wide - narrow) * widths[0]:
            raise ValueError(f"an argument goes from {narrow} to {wide} with the number of lanes")
        if wide - narrow not in sizes:
            sizes[wide - narrow] = graph.call_function(operator.mul, (lanes, wide - narrow))
        return sizes[wide - narrow]

    for node, other in pairs:
        if node.op == "call_function" and node.target != other.target:
            raise ValueError("the operations depend on the number of lanes")
        with graph.inserting_before(node):
            node.args = merge(node.args, other.args)
    module.recompile()
    return module


def use_quick_products(module: fx.GraphModule) -> None:
    """Let products choose their library as they run, when their size is known."""
    for node in module.graph.nodes:
        if node.target is aten.bmm.default and cpu_products.has_small_kernels():
            node.target = cpu_products.stacked_product
        elif node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            plain_bias = all(_value(one).shape == _value(right).shape[1:] for one in bias)
            if plain_bias and max(_value(node).numel(), _value(right).numel()) >= _SMALLEST_QUICK:
                node.target, node.args = cpu_products.product, (left, right, *bias)
    module.recompile()


def with_direct_calls(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that calls common operations directly, at a third of the overhead of `torch.ops`."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        name = getattr(node.target, "_opname", None)
        if getattr(node.target, "namespace", None) != "aten" or None in node.args or "out" in node.kwargs:
            continue
        if name in _METHODS and isinstance(node.args[0], fx.Node):  # `torch.sub` also takes a number first.
            node.op, node.target = "call_method", name.removeprefix("_unsafe_")
        elif name in _FUNCTIONS:
            node.target = getattr(torch, name)
    return fx.GraphModule(module, graph)
