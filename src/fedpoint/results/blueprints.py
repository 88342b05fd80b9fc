"""fedpoint's own models as a class name and arguments, so that a run folder needs no code to rebuild them."""

from typing import Any

import torch
from torch import nn

from fedpoint.models.convex import ConvexModel, Logistic, Ridge, Softmax
from fedpoint.models.reference import CNN, MLP, ResNet18

_BUILT_IN = {kind.__name__: kind for kind in (Logistic, Softmax, Ridge, MLP, CNN, ResNet18)}


def describe(model: nn.Module) -> dict[str, Any]:
    """The class's name and, only if they give back this very architecture, its arguments."""
    name = type(model).__name__
    if _BUILT_IN.get(name) is type(model):
        try:
            blueprint = {"class": name, "arguments": _arguments(model)}
            with torch.device("meta"):
                if repr(build(blueprint)) == repr(model):
                    return blueprint
        except LookupError, ValueError:
            pass  # The user has changed its layers.
    return {"class": name}


def build(blueprint: dict[str, Any]) -> nn.Module | None:
    if "arguments" in blueprint and blueprint["class"] in _BUILT_IN:
        return _BUILT_IN[blueprint["class"]](**blueprint["arguments"])
    return None


def _arguments(model: nn.Module) -> dict[str, Any]:
    if isinstance(model, ConvexModel):
        classes = {"classes": model.outputs} if isinstance(model, Softmax) else {}
        return {"features": model.features, **classes, "l2": model.l2, "bias": model.bias is not None}
    dense = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    classes = {"classes": dense[-1].out_features}
    if isinstance(model, MLP):
        return {
            "features": dense[0].in_features,
            **classes,
            "hidden": [each.out_features for each in dense[:-1]],
        }
    if isinstance(model, ResNet18):
        return {**classes, "channels": convolutions[0].in_channels}
    # The layers record only the pooled image's area, and any shape that gives that area makes the same ones.
    area = dense[0].in_features // convolutions[-1].out_channels
    dropout = any(isinstance(layer, nn.Dropout) for layer in model.modules())
    return {"shape": [convolutions[0].in_channels, 6, 4 + 2 * area], **classes, "dropout": dropout}
