"""Models to and from their saved weights, with no pickles."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedpoint.errors import InputError
from fedpoint.results import blueprints

type State = dict[str, Tensor]
type Template = nn.Module | Callable[[], nn.Module]


class SavedModels(Sequence[nn.Module]):
    """The models of a loaded run, each built when it is first asked for."""

    def __init__(self, states: list[State], blueprint: dict[str, Any], template: Template | None) -> None:
        self.states = states
        self.blueprint = blueprint
        self.template = template
        self.built: dict[int, nn.Module] = {}

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> Any:
        trial = range(len(self))[index]
        if isinstance(trial, range):
            return [self[each] for each in trial]
        if trial not in self.built:
            self.built[trial] = _filled(self._blank(), self.states[trial])
        return self.built[trial]

    def _blank(self) -> nn.Module:
        if isinstance(self.template, nn.Module):
            return copy.deepcopy(self.template)
        with torch.random.fork_rng(devices=[]):
            model = blueprints.build(self.blueprint) if self.template is None else self.template()
        if isinstance(model, nn.Module):
            return model
        if self.template is not None:
            raise InputError(f"model must make an nn.Module, but it returned a {type(model).__name__}.")
        raise InputError(
            f"A run folder holds no code, so it cannot rebuild a {self.blueprint['class']}. Pass one, "
            "as in fp.load(folder, model=my_model), or read the weights from .state_dict."
        )


def _filled(model: nn.Module, state: State) -> nn.Module:
    own = model.state_dict(keep_vars=True)
    for name, value in own.items():
        if isinstance(value, Tensor) and name in state and value.dtype != state[name].dtype:
            value.data = value.data.to(state[name].dtype)  # Copying into another dtype would round.
    extras = {name: value for name, value in own.items() if not isinstance(value, Tensor)}
    try:
        model.load_state_dict(extras | state)
    except RuntimeError as error:
        raise InputError(
            f"The model does not fit the saved weights. {' '.join(str(error).split())}"
        ) from None
    return model


def state_of(models: Sequence[nn.Module], trial: int) -> State:
    if isinstance(models, SavedModels) and trial not in models.built:
        return dict(models.states[trial])
    return {name: value for name, value in models[trial].state_dict().items() if isinstance(value, Tensor)}


def blueprint_of(models: Sequence[nn.Module]) -> dict[str, Any]:
    return models.blueprint if isinstance(models, SavedModels) else blueprints.describe(models[0])
