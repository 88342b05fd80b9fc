"""What is known about a loss function, beyond calling it."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]

binary_cross_entropy = functional.binary_cross_entropy_with_logits
_ROW_FUNCTIONS = (functional.mse_loss, functional.l1_loss, binary_cross_entropy)
_ROW_MODULES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.BCEWithLogitsLoss)
_FEW_CLASSES = 16
IGNORED_LABEL = -100


def is_cross_entropy(loss: Loss | None) -> bool:
    """Whether targets are class numbers that index the output's second axis."""
    return loss in (None, functional.cross_entropy, functional.nll_loss) or type(loss) in (
        nn.CrossEntropyLoss,
        nn.NLLLoss,
    )


def is_plain_cross_entropy(loss: Loss | None) -> bool:
    if type(loss) is nn.CrossEntropyLoss:
        return (
            loss.weight is None
            and loss.reduction == "mean"
            and not loss.label_smoothing
            and loss.ignore_index == IGNORED_LABEL
        )
    return loss is None or loss is functional.cross_entropy


def labelled(loss: Loss | None, labels: Tensor) -> Tensor:
    """Which of the class numbers count."""
    return (labels >= 0) & (labels != getattr(loss, "ignore_index", IGNORED_LABEL))


def mean_weight(loss: Loss | None, target: Tensor) -> Tensor | None:
    """What a cross-entropy over class numbers divides its sum by. None for any other loss."""
    if not is_cross_entropy(loss) or target.is_floating_point() or getattr(loss, "reduction", "") == "sum":
        return None
    counted, weights = labelled(loss, target.long()), getattr(loss, "weight", None)
    return (counted if weights is None else weights[target.long() * counted] * counted).double().sum()


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(_widened(output), target if target.is_floating_point() else target.long())


def log_likelihoods(output: Tensor, target: Tensor) -> Tensor:
    """Minus each row's cross-entropy, for `[rows, classes]` outputs, in fewer operations under vmap."""
    output, target = _widened(output), target.long()
    if output.is_cpu and output.shape[1] < _FEW_CLASSES:
        # The CPU kernel vectorizes along the last axis, which a few classes would not fill.
        return output.T.log_softmax(0).gather(0, target[None])
    return output.log_softmax(1).gather(1, target[:, None])


def _widened(output: Tensor) -> Tensor:
    return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output


def unreduced(loss: Loss | None) -> Loss | None:
    """The loss entry by entry, if it is known to be a plain mean of those."""
    if loss in _ROW_FUNCTIONS:
        return partial(loss, reduction="none")
    if isinstance(loss, nn.Module) and type(loss) in _ROW_MODULES and loss.reduction == "mean":
        entrywise = copy.copy(loss)
        entrywise.reduction = "none"  # type: ignore[assignment]
        return entrywise
    return None
