"""Class labels: how many a model tells apart, which are valid, and which it gets right."""

import torch
from torch import Tensor

from fedpoint.data.clients import Check
from fedpoint.errors import InputError
from fedpoint.models import losses
from fedpoint.models.convex import Logistic, Softmax
from fedpoint.models.first_call import refusing_misfits
from fedpoint.models.objective import Objective


@torch.no_grad()
def count_classes(objective: Objective, leaves: list[Tensor]) -> int | None:
    """The number of classes, if the model gives a score for each and the targets name one.

    It runs before any loss does, since on a GPU a label out of range breaks the whole process.
    """
    if objective.custom is not None:
        return None
    x, target = objective.batch(leaves)
    with refusing_misfits(leaves), objective.evaluating(), objective.precision():
        output = objective.module(x)
    if isinstance(objective.convex, Logistic | Softmax):
        return max(2, objective.convex.outputs)
    tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    scores = tensors and output.ndim > 1 and output.shape[:1] + output.shape[2:] == target.shape
    if scores and not target.is_floating_point() and output.shape[1] > 1:
        objective.plain_labels = target.ndim == 1 and losses.is_plain_cross_entropy(objective.given_loss)
        return int(output.shape[1])
    soft_labels = tensors and output.shape == target.shape and output.ndim > 1 and output.shape[1] > 1
    if objective.given_loss is None and not isinstance(output, Tensor):
        raise InputError(
            f"The default loss, cross-entropy, needs a tensor of scores, but the model gives a "
            f"{type(output).__name__}. Pass loss=lambda output, target: ... to say how that gives a loss."
        )
    if objective.given_loss is None and not (soft_labels and _are_probabilities(target)):
        found = (
            f"outputs {list(output.shape)} and {target.dtype} targets {list(target.shape)}"
            if tensors
            else "several targets"
        )
        raise InputError(
            f"The default loss, cross-entropy, needs a score per class and integer labels, but there are "
            f"{found}. Convert the labels with .long(), or pass loss=, such as nn.MSELoss() for a regression."
        )
    return None


def _are_probabilities(target: Tensor) -> bool:
    return target.is_floating_point() and bool(
        (target >= 0).all() and ((target.sum(1) - 1).abs() < 0.02).all()
    )


def label_check(objective: Objective, classes: int | None) -> Check | None:
    """What the targets must pass, where the loss is known."""
    loss, convex = objective.given_loss, objective.convex
    own_loss = convex is not None and loss == convex.loss
    if classes is None or not (own_loss or losses.is_cross_entropy(loss)):
        return None

    def check(leaves: list[Tensor]) -> tuple[Tensor, str] | None:
        target = leaves[-1]
        if own_loss and isinstance(convex, Logistic):
            wrong = (target != 1) & (target != (-1 if (target.double() == -1).any() else 0))
            allowed = "labels 0 and 1, or -1 and 1"
        else:
            wrong = (target < 0) | (target.long() >= classes) | (target != target.long())
            allowed = f"labels from 0 to {classes - 1}"
            if not own_loss and not objective.plain_labels:
                wrong &= target != getattr(loss, "ignore_index", losses.IGNORED_LABEL)
        if not wrong.any():
            return None
        label = target[wrong][0].item()
        return (
            wrong,
            f"label {label:g} is out of range, as the model takes {allowed}. "
            "Recode the labels or widen the model.",
        )

    return check


def true_classes(objective: Objective, target: Tensor) -> Tensor:
    classes = None if objective.convex is None else objective.convex.classes(target)
    return target.long() if classes is None else classes


def hits(objective: Objective, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
    """How many labels the model gets right, and how many there are; None if the targets are no labels."""
    if objective.convex is not None:
        predicted = objective.convex.predict(output)
    elif not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        predicted = None
    elif (
        type(objective.given_loss) is torch.nn.BCEWithLogitsLoss
        or objective.given_loss is losses.binary_cross_entropy
    ):
        predicted, target = output > 0, target > 0.5
    elif type(objective.given_loss) is torch.nn.BCELoss:
        predicted, target = output > 0.5, target > 0.5
    elif losses.is_cross_entropy(objective.given_loss) and output.shape == target.shape:
        predicted, target = output.argmax(1), target.argmax(1)
    else:
        predicted = (
            output.argmax(1)
            if output.ndim > target.ndim and not target.is_floating_point() and output.shape[1] > 1
            else None
        )
    if predicted is None or predicted.shape != (truth := true_classes(objective, target)).shape:
        return None
    counted = losses.labelled(objective.given_loss, truth)
    return ((predicted == truth) & counted).sum(), counted.sum()
