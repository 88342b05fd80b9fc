"""Each trial's model: from the user's module or factory to flat state, and back."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fedpoint import streams
from fedpoint.engines.simulator.randomness import seeded
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.models.layout import Layout, named_tensors

ModelSource = nn.Module | Callable[[], nn.Module]


def starting_models(source: ModelSource, trials: int, seed: int, device: torch.device) -> list[nn.Module]:
    """A copy of a module, which all trials start from, or a model per trial from a factory."""
    if isinstance(source, nn.Module):
        models = [copy.deepcopy(getattr(source, "_orig_mod", source))]
    elif callable(source):
        models = []
        for trial in range(trials):
            with seeded(int(streams.keys(seed, "start", trial, 0, 0)[0]), device):
                models.append(source())
    else:
        raise InputError(
            f"model must be an nn.Module, or a function that makes one, not a {type(source).__name__}."
        )
    for model in models:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model factory must return an nn.Module, not a {type(model).__name__}.")
        for name, parameter in model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(
                    f"The model's {name} has no shape yet. Call the model once on a batch first."
                )
            if parameter.requires_grad and not parameter.isfinite().all():
                raise InputError(f"The model's {name} holds NaN or infinity. Start from finite weights.")
    if len(models) > 1 and len({repr(_architecture(model)) for model in models}) > 1:
        raise InputError(
            "The model factory must make the same architecture each time; only the weights may differ."
        )
    return models


def _architecture(model: nn.Module) -> Any:
    return model, [
        (name, tensor.shape, tensor.requires_grad) for name, tensor in named_tensors(model).items()
    ]


def differing_constants(models: Sequence[nn.Module]) -> list[str]:
    """Frozen parameters and buffers that are not the same in every trial, so that lanes cannot share them."""
    first, *others = (named_tensors(model) for model in models)
    constants = (name for name, tensor in first.items() if not tensor.requires_grad)
    return [name for name in constants if any(not torch.equal(other[name], first[name]) for other in others)]


class TrainedModels(Sequence[nn.Module]):
    """Copies of the template with each trial's weights, made when first asked for."""

    def __init__(self, template: nn.Module, layouts: dict[str, Layout], state: State) -> None:
        self._template, self._layouts = template, layouts
        self._state = {name: state[name].to("cpu", copy=True) for name in layouts}
        self._built: dict[int, nn.Module] = {}

    def __len__(self) -> int:
        return len(self._state["x"])

    def __getitem__(self, index: Any) -> Any:
        trial = range(len(self))[index]
        if isinstance(trial, range):
            return [self[one] for one in trial]
        if trial not in self._built:
            model = self._built[trial] = copy.deepcopy(self._template)
            model.zero_grad()
            for name, layout in self._layouts.items():
                layout.write(model, self._state[name][trial])
        return self._built[trial]
