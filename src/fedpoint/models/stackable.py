"""Layers that vmap cannot stack, or stacks wrongly, spelled out in operations that it can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fedpoint.models import lookups, recurrence
from fedpoint.models.fast_layers import Replacements


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor | None:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    if dim < -1 or not others:  # -1 stands for no axis at all.
        return None
    return direction * (length / torch.linalg.vector_norm(direction, dim=others, keepdim=True))


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = functional.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    output = (halfway * first.unsqueeze(-2)).sum(-1)
    return output if bias is None else output + bias


def _kl_div(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False, **deprecated: Any
) -> Tensor | None:
    if any(value is not None for value in deprecated.values()) or torch.is_autocast_enabled(
        input.device.type
    ):
        return None
    terms = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    if reduction == "none":
        return terms
    if reduction == "mean":
        return terms.mean()
    return terms.sum() / input.shape[0] if reduction == "batchmean" and input.ndim else terms.sum()


TWICE_DIFFERENTIABLE: Replacements = {
    functional.embedding_bag: lookups.embedding_bag,
    torch._weight_norm: _weight_norm,
}
"""PyTorch's own bag has no second derivative, and its weight norm has a wrong one."""

_FORMS: Replacements = {
    **TWICE_DIFFERENTIABLE,
    functional.embedding: lookups.embedding,
    functional.kl_div: _kl_div,
    torch.bilinear: _bilinear,
    **recurrence.FORMS,
}
_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.Bilinear, nn.RNNBase, nn.RNNCellBase)


def needs_spelling_out(part: nn.Module) -> bool:
    return isinstance(part, _LAYERS) or parametrize.is_parametrized(part)


class SpelledOut(TorchFunctionMode):
    def __init__(self, forms: Replacements = _FORMS) -> None:
        super().__init__()
        self._forms = forms

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in self._forms and (result := self._forms[function](*args, **kwargs)) is not None:
            return result
        return function(*args, **kwargs)
