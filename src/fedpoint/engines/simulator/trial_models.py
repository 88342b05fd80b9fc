"""Each trial's model: from the user's module or factory to flat state, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fedpoint import streams
from fedpoint.engines.randomness import seeded
from fedpoint.engines.settings import describe_architecture
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.models.copying import copy_module
from fedpoint.models.layout import Layout, named_tensors

ModelSource = nn.Module | Callable[[], nn.Module]


def starting_models(source: ModelSource, trials: int, seed: int, device: torch.device) -> list[nn.Module]:
    """A copy of a module, which all trials start from, or a model per trial from a factory."""
    if isinstance(source, nn.Module):
        models = [source]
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
        places: dict[int, str] = {}
        for name, parameter in model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(
                    f"The model's {name} has no shape yet. Call the model once on a batch first."
                )
            if parameter.requires_grad and not parameter.isfinite().all():
                raise InputError(f"The model's {name} holds NaN or infinity. Start from finite weights.")
            trains = parameter.requires_grad and parameter.numel()
            if trains and (other := places.setdefault(parameter.data_ptr(), name)) != name:
                raise InputError(
                    f"The model's {other} and {name} share their memory, but would train apart. Tie them by "
                    "assigning the parameter itself, not its .data, or part them with .clone()."
                )
    models = [getattr(model, "_orig_mod", model) for model in models]
    if len(models) > 1 and len(set(map(describe_architecture, models))) > 1:
        raise InputError(
            "The model factory must make the same architecture each time; only the weights may differ."
        )
    # The first is the template of the trained models, and even a factory's may hold the caller's modules.
    return [copy_module(models[0]), *models[1:]]


def differing_constants(models: Sequence[nn.Module]) -> list[str]:
    """Frozen parameters and buffers that are not the same in every trial, so that lanes cannot share them."""
    first, *others = (named_tensors(model) for model in models)
    if any([t.shape for t in other.values()] != [t.shape for t in first.values()] for other in others):
        raise InputError("The model factory must make buffers of the same shapes each time.")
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
            model = self._built[trial] = copy_module(self._template)
            model.zero_grad()
            for name, layout in self._layouts.items():
                layout.write(model, self._state[name][trial])
        return self._built[trial]
