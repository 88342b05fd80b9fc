"""Putting the kernels in place of PyTorch's layers under vmap, and fusing them with the ReLUs around them."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from fedpoint.models.fast_layers import is_thin
from fedpoint.models.kernels.convolution import convolve
from fedpoint.models.kernels.pooling import pool
from fedpoint.models.kernels.products import thin_product

aten, own = torch.ops.aten, torch.ops.fedpoint
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else (list(value) * 2)[:2]


def _lanes_first(tensor: Tensor, axis: int | None, lanes: int) -> Tensor:
    return tensor.expand(lanes, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


class _UnderVmap(torch.autograd.Function):
    """Only its vmap rule is ever differentiated."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


class _Convolution(_UnderVmap):
    @staticmethod
    def forward(images: Tensor, filters: Tensor, bias: Tensor | None, window: list[int]) -> Tensor:
        return torch.conv2d(images, filters, bias, window[:2], window[2:4], window[4:])

    @staticmethod
    def vmap(
        info: Any, axes: Any, images: Tensor, filters: Tensor, bias: Tensor | None, window: list[int]
    ) -> tuple[Tensor, int]:
        images = _lanes_first(images, axes[0], info.batch_size)
        if axes[1] is None and axes[2] is None:  # A frozen layer is one convolution over all lanes' rows.
            rows = images.flatten(0, 1).to(memory_format=torch.channels_last)
            return _Convolution.forward(rows, filters, bias, window).unflatten(0, images.shape[:2]), 0
        bias = None if bias is None else _lanes_first(bias, axes[2], info.batch_size)
        return convolve(images, _lanes_first(filters, axes[1], info.batch_size), bias, window, False), 0


class _Pooling(_UnderVmap):
    @staticmethod
    def forward(images: Tensor, taps: list[int]) -> Tensor:
        return functional.max_pool2d(images, taps)

    @staticmethod
    def vmap(info: Any, axes: Any, images: Tensor, taps: list[int]) -> tuple[Tensor, int]:
        return pool(images.movedim(axes[0], 0), taps)[0], 0


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """`torch.conv2d`, or None for a case that the kernel does not cover."""
    if padding == "valid" or (padding == "same" and all(taps % 2 for taps in weight.shape[2:])):
        reach = [gap * (taps // 2) for gap, taps in zip(_pair(dilation), weight.shape[2:], strict=True)]
        padding = reach if padding == "same" else 0
    if groups != 1 or isinstance(padding, str) or input.ndim != 4 or input.dtype not in _DTYPES:
        return None
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
        input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Convolution.apply(input, weight, bias, [*_pair(stride), *_pair(padding), *_pair(dilation)])


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """`torch.nn.functional.max_pool2d`, or None for a case that the kernel does not cover."""
    taps = _pair(kernel_size)
    plain = _pair(stride or taps) == taps and _pair(padding) == [0, 0] and _pair(dilation) == [1, 1]
    if (
        not plain
        or ceil_mode
        or return_indices
        or input.ndim != 4
        or taps[0] * taps[1] > 16
        or input.dtype not in _DTYPES
    ):
        return None
    return _Pooling.apply(input, taps)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Under autocast, casting the weight of a thin product would cost more than the product."""
    device = input.device.type
    if not torch.is_autocast_enabled(device) or not is_thin(input.shape[:-1].numel(), weight):
        return None
    with torch.autocast(device, enabled=False):
        output = functional.linear(input.float(), weight, bias)
    return output.to(torch.get_autocast_dtype(device))


REPLACEMENTS: dict[Any, Any] = {
    functional.linear: linear,
    torch.conv2d: conv2d,
    functional.max_pool2d: max_pool2d,
}


def use_thin_products(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        rows, weight = (factor.meta.get("val") for factor in node.args)
        is_gradient = graph.output_node() in node.users
        if not is_gradient and rows is not None and weight is not None and is_thin(rows.shape[1], weight):
            node.target = thin_product._opoverload


def fuse_relus(graph: fx.Graph) -> None:
    """Spare each ReLU next to a kernel, and its gradient, their own passes over the largest tensors."""
    for node in list(graph.nodes):
        if node.target not in (aten.relu.default, aten.relu_.default, aten.threshold_backward.default):
            continue
        source: Any = node.args[0]
        if len(source.users) > 1:
            continue
        if node.target is not aten.threshold_backward.default:
            fused = source.target is own.convolve.default
        elif node.args[2] != 0:
            continue
        elif source.target is own.unpool.default:
            fused = _gate_before_unpooling(graph, source, node.args[1])
        else:
            fused = source.target is own.image_gradient.default and source.args[2] is node.args[1]
        if fused:
            if source.target is not own.unpool.default:
                source.update_arg(4, True)
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _gate_before_unpooling(graph: fx.Graph, unpooling: Any, gate: Any) -> bool:
    """Only a window's winner gets a gradient, so its pooled value can stand for the gate."""
    pooling = unpooling.args[1].args[0]
    (pooled,) = (user for user in pooling.users if user.args[1] == 0)
    if pooling.args[0] is not gate or not all(map(_leaves_unchanged, pooled.users)):
        return False
    with graph.inserting_before(unpooling):
        unpooling.update_arg(
            0, graph.call_function(aten.threshold_backward.default, (unpooling.args[0], pooled, 0))
        )
    return True


def _leaves_unchanged(user: Any) -> bool:
    schema = getattr(user.target, "_schema", None)
    if schema is None or schema.is_mutable:
        return False
    return not user.target.is_view or all(map(_leaves_unchanged, user.users))
