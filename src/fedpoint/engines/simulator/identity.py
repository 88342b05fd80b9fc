"""What makes a simulation the same run, and the checkpoint that is kept under that identity."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fedpoint import streams
from fedpoint.data.clients import ClientData
from fedpoint.engines.checkpoints import Checkpoint, fingerprint
from fedpoint.engines.randomness import seeded
from fedpoint.engines.settings import describe, describe_architecture, digest_of_code
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.options import Options
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Method, State
from fedpoint.models.layout import named_tensors
from fedpoint.results.storage import StrPath

_FREE_TO_CHANGE = ("mode", "chunk", "compile", "device", "workers")
_NOT_SETTINGS = ("rounds", "test", "checkpoint", "progress")


def _digest_of_others(model: nn.Module, names: set[str]) -> str:
    return fingerprint(tensor for name, tensor in named_tensors(model).items() if name not in names)


class Identity:
    """Each part is worked out once, since the values that a user's functions refer to may move in the run."""

    def __init__(self, assembly: Assembly, method: Method, test: ClientData | None) -> None:
        self.assembly, self.method, self.test = assembly, method, test

    @cached_property
    def settings(self) -> dict[str, Any]:
        assembly, options, model = self.assembly, self.assembly.options, self.assembly.models[0]
        about = {
            "model": repr(model) if assembly.closed_form else type(model).__name__,
            "parameters": assembly.objective.layout.size,
            "clients": len(assembly.data.sizes),
            "method": self.method,
        }
        names = (field.name for field in fields(Options) if field.name not in _NOT_SETTINGS)
        given = {name: getattr(options, name) for name in names}
        return dict(describe(about | given | {"device": options.device and str(options.device)}))

    @cached_property
    def course(self) -> dict[str, Any]:
        """All that decides the run's course, except the start: a script may draw that anew each time."""
        assembly, model = self.assembly, self.assembly.models[0]
        carried = {*assembly.objective.layout.names, *assembly.varying}
        return {name: value for name, value in self.settings.items() if name not in _FREE_TO_CHANGE} | {
            "architecture": describe_architecture(model),
            # A framework fills its registries with each model that a process builds.
            "model's code": digest_of_code(model, own=model, whole=False),
            "frozen weights": _digest_of_others(model, carried),
            "training data": self._digest(assembly.data),
            "test data": self.test and self._digest(self.test),
            "drifting data": describe(assembly.drift),
        }

    def earlier_courses(self) -> Iterator[dict[str, Any]]:
        """Only an opaque model's constant buffers are stored, and releases differ in which models are."""
        assembly, objective = self.assembly, self.assembly.objective
        own = {*objective.layout.names, *assembly.varying}
        for stored in (own.union(objective.buffer_names), own.difference(assembly.seemingly_constant)):
            yield self.course | {"frozen weights": _digest_of_others(assembly.models[0], stored)}

    def _digest(self, data: ClientData) -> str:
        with seeded(streams.round_key(self.assembly.options.seed, "fingerprint", 0), self.assembly.device):
            return fingerprint([torch.from_numpy(data.sizes), *data.evidence()])


class Keeper:
    """A simulation's checkpoint folder, which is locked only between `open` and `close`."""

    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.checkpoint: Checkpoint | None = None
        self.run_id: str | None = None
        self._saved_rounds: int | None = None

    def open(self, options: Options, restore: Callable[[State], None]) -> None:
        folder, rounds = options.checkpoint, options.rounds
        if folder is None or self.checkpoint is not None or not options.leads:
            return
        checkpoint, self._saved_rounds = self._claim(folder), None
        try:
            if (state := checkpoint.load()) is not None:
                if (done := len(state["history.values"]) - 1) > rounds:
                    raise InputError(
                        f"{folder} holds {done} rounds, more than rounds={rounds}. "
                        "Ask for at least as many, or choose another folder."
                    )
                restore(state)
                self._saved_rounds = done
        except BaseException:
            checkpoint.close()
            raise
        self.checkpoint, self.run_id = checkpoint, checkpoint.run_id

    def _claim(self, folder: StrPath) -> Checkpoint:
        try:
            return Checkpoint(folder, self.identity.course)
        except InputError:
            for course in self.identity.earlier_courses():
                with suppress(InputError):
                    return Checkpoint(folder, course)
            raise

    def save(self, rounds: int, state: Callable[[], State]) -> None:
        """Save the state after that many rounds, unless the folder holds it already."""
        if self.checkpoint is not None and rounds != self._saved_rounds:
            self.checkpoint.save(state())
            self._saved_rounds = rounds

    def close(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.close()
            self.checkpoint = None
