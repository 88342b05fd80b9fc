"""Dropout and attention in a trace on a CPU, where PyTorch's forms can take half of a step."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

aten = torch.ops.aten

_FEWEST_DRAWS = 2**12
_MOST_THREADS = 4
"""NumPy draws four times as fast as PyTorch, but on one thread."""


def _drawn(like: Tensor, seed: Tensor, chance: float) -> Tensor:
    count, mask = like.numel(), torch.empty_like(like)
    words = np.random.SFC64(int(seed)).random_raw(-(-count // 2)).view(np.uint32)[:count]
    kept = words < round(chance * 2**32)
    mask.as_strided((count,), (1,)).copy_(torch.from_numpy(kept.view(np.uint8)))
    return mask


_left_to_numpy = torch.library.custom_op("fedpoint::random_mask", _drawn, mutates_args=())
_left_to_numpy.register_fake(lambda like, seed, chance: torch.empty_like(like))


def random_mask(like: Tensor, chance: float) -> Tensor:
    """Ones with this chance, and else zeros. It follows PyTorch's global generator."""
    if like.numel() < _FEWEST_DRAWS:
        return torch.empty_like(like).bernoulli_(chance)
    draw = _left_to_numpy if torch.compiler.is_compiling() else _drawn
    return draw(like, torch.randint(2**62, ()), chance)


def masked_softmax(scores: Tensor, axis: int) -> Tensor:
    """Attention gives zeros for a row that is all masked. Only a row of NaN calls for that search."""
    if not torch.compiler.is_compiling():
        weights = scores.softmax(axis)
        if not math.isnan(weights.select(axis, 0).sum()):
            return weights
    return aten._safe_softmax.default(scores, axis)


def use_quick_layers(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if len(node.args) != 2 or node.kwargs:
            continue
        if node.target is aten._safe_softmax.default and node.meta["val"].numel():
            node.target = masked_softmax
        elif torch.get_num_threads() <= _MOST_THREADS:
            _use_random_mask(module.graph, node)
    module.recompile()


def _use_random_mask(graph: fx.Graph, node: Any) -> None:
    like = node.args[0]
    if node.target is aten.bernoulli.p:
        with graph.inserting_before(node):
            layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
            node.update_arg(0, graph.call_function(aten.empty_like.default, (like,), layout))
        node.target = random_mask
    elif (
        node.target is aten.bernoulli_.float
        and like.target is aten.empty_like.default
        and len(like.users) == 1
    ):
        node.target = random_mask
