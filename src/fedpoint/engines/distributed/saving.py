"""Checkpoints of a training loop that are complete on all ranks, or are not used."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpoint.engines.checkpoints import Checkpoint
from fedpoint.engines.distributed.rounds import Business, Rounds
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.results import storage


class RankCheckpoint:
    """Each rank writes its own state, to two places in turn, so no weights cross the network.

    A save ends only when all ranks have written it. So whenever the job dies, one save is whole everywhere.
    """

    def __init__(
        self,
        folder: storage.StrPath,
        identity: Mapping[str, Any],
        rounds: Rounds,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        others: Mapping[str, Any],
    ) -> None:
        for name, other in others.items():
            if not isinstance(other, torch.Generator) and not hasattr(other, "load_state_dict"):
                raise InputError(f"{name} must be a torch.Generator, or have a state_dict, to be saved.")
        self.folder, self._rounds, self._team = Path(folder).expanduser(), rounds, rounds.wire.team
        # The optimizer comes last, so that its float32 weights and its rates stand.
        self._parts = [*(others[name] for name in sorted(others)), model, optimizer]
        self._identity, self._count = {**identity, "contents": sorted(others)}, 0
        self._resume()
        rounds.save = self._write

    def _slot(self, count: int) -> Checkpoint:
        return Checkpoint(self.folder / f"rank-{self._team.rank}-{'ab'[count % 2]}", self._identity)

    def _label(self, count: int) -> list[Any] | None:
        """A save's number and name. One with the same number from before a restart has another name."""
        with self._slot(count) as slot:
            state = slot.load()
        return None if state is None else _decode_text(state["label"])

    def _agree(self, result: Any, error: Exception | None) -> list[Any]:
        """Every rank's result. If one has an error, all raise it."""
        results, errors = zip(*self._team.gather_json([result, error and str(error)]), strict=True)
        if error is not None:
            raise error
        for rank, text in enumerate(errors):
            if text is not None:
                raise InputError(f"On rank {rank}: {text}")
        return list(results)

    def _resume(self) -> None:
        labels, error = [], None
        try:
            labels = [label for count in range(2) if (label := self._label(count))]
        except InputError as found:
            error = found
        everyone = self._agree(labels, error)
        if complete := [label for label in labels if all(label in own for own in everyone)]:
            self._count = max(complete)[0]
            with self._slot(self._count) as slot:
                tensors = slot.load() or {}
            states = _rebuild(_decode_text(tensors["tree"]), tensors)
            for part, state in zip(self._parts, states, strict=True):
                (part.set_state if isinstance(part, torch.Generator) else part.load_state_dict)(state)
        elif any(count > 1 for own in everyone for count, _ in own):
            raise InputError(
                f"No save in {self.folder} is whole on all ranks. Put the folder where every rank finds it "
                "after a restart, or restore the missing files."
            )

    def save(self) -> None:
        """Call it on every rank at the same step. A rank that waits in `finish()` joins in by itself."""
        self._rounds.meet(Business.SAVE)
        self._write()

    def _write(self) -> None:
        label, error = [self._count + 1, self._team.gather_json(uuid.uuid4().hex)[0]], None
        try:
            tensors: State = {"label": _encode_text(label)}
            states = [
                p.get_state() if isinstance(p, torch.Generator) else p.state_dict() for p in self._parts
            ]
            tensors["tree"] = _encode_text(_outline(states, tensors))
            with self._slot(self._count + 1) as slot:
                slot.save(tensors)
        except (OSError, InputError) as found:
            error = found
        self._agree(None, error)
        self._count += 1


def _encode_text(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode_text(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())


def _outline(value: Any, tensors: State) -> Any:
    """A state as JSON that keeps its keys' types, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[_outline(part, tensors) for part in pair] for pair in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_outline(one, tensors) for one in value]}
    if value is None or isinstance(value, int | float | str | np.number):
        return value.item() if isinstance(value, np.number) else value
    raise InputError(f"A checkpoint holds tensors and plain values, not a {type(value).__name__}.")


def _rebuild(outline: Any, tensors: State) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {_rebuild(key, tensors): _rebuild(value, tensors) for key, value in content}
    return (list if kind == "list" else tuple)(_rebuild(one, tensors) for one in content)
