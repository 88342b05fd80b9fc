"""What a run takes on trust about the model's writes, since no trial call can show all that a model may do.

Each guess is checked after every round. A wrong one is given up, and the round is run again.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch

from fedpoint.arrays import same_bits
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.federation import Federation, Outcome
from fedpoint.methods.protocol import State
from fedpoint.models.footprint import Footprint
from fedpoint.models.layout import BUFFER_KINDS, buffer_layouts, named_tensors


class Guesses:
    """That the lanes can share the assembly's `still` buffers, and that only steps change large tables."""

    def __init__(self, assembly: Assembly, federation: Federation) -> None:
        self._assembly, self._objective, self._federation = assembly, assembly.objective, federation
        given = named_tensors(assembly.models[0])  # Trial calls may have written to the objective's copies.
        self._starts = {name: given[name].detach().to(assembly.device, copy=True) for name in assembly.still}
        self._watch()

    def _watch(self) -> None:
        objective = self._objective
        shared = (name for name in self._starts if name not in objective.carried_names)
        self._versions = {name: objective.tensors[name]._version for name in shared}

    def _moved(self, name: str) -> bool:
        buffer = self._objective.tensors[name]
        untouched = self._objective.holds(name) and buffer._version == self._versions[name]
        return not (untouched and same_bits(buffer, self._starts[name]))

    def _trusted_footprint(self) -> Footprint | None:
        footprint = self._federation.footprint
        return footprint if footprint and footprint.trusted else None

    def _suspects(self) -> list[bool]:
        """Stacked lanes fail at their first write to a shared buffer, which then shows no change."""
        return [self._federation.worker.plan.stacked or self._moved(name) for name in self._versions]

    def run(self, play_round: Callable[[], Outcome]) -> Outcome:
        federation = self._federation
        while (footprint := self._trusted_footprint()) or self._versions:
            with federation.undoable(self._suspects) as undo:
                try:
                    outcome = play_round()
                except Exception as error:
                    if not (suspects := list(compress(self._versions, federation.blame(error)))):
                        raise
                    undo()
                    self._hand_out(suspects)
                    continue
                faults = [bool(footprint and not footprint.verify()), *map(self._moved, self._versions)]
                tables, *buffers = faults = federation.on_any_rank(faults)
                if not any(faults):
                    return outcome
                undo()
            if footprint and tables:
                footprint.trusted = False
            if moved := [name for name, fault in zip(self._versions, buffers, strict=True) if fault]:
                self._hand_out(moved)
        return play_round()

    def _hand_out(self, names: Sequence[str]) -> None:
        """Give every lane its own copy of these buffers from now on."""
        objective, state = self._objective, self._federation.buffer_state()
        objective.tensors.update(starts := {name: self._starts[name].clone() for name in names})
        self._carry([*objective.carried_names, *names])
        for kind, layout in buffer_layouts(starts, objective.layout.dtype).items():
            added = layout.flatten([starts[name] for name in layout.names])
            for group in ("server", "inbox")[: 1 + self._federation.asynchronous]:
                old = state.get(f"{group}.{kind}", added.new_empty(*state[f"{group}.x"].shape[:-1], 0))
                state[f"{group}.{kind}"] = torch.cat([old, added.expand(*old.shape[:-1], -1)], -1)
        self._federation.load_buffers(state)

    def _carry(self, names: Sequence[str]) -> None:
        if list(names) != self._objective.carried_names:
            self._objective.carry(names)
            self._federation.worker.follow_buffers()
            self._watch()

    def state_dict(self) -> State:
        """The federation's state, with the guesses that it rests on."""
        state, footprint = self._federation.state_dict(), self._federation.footprint
        places = list(self._objective.tensors)
        if self._objective.buffer_names:
            carried = [places.index(name) for name in self._objective.carried_names]
            state["carried"] = torch.from_numpy(np.array(carried, np.int64))
        return state | ({"whole_updates": torch.ones(1)} if footprint and not footprint.trusted else {})

    def load_state_dict(self, state: State) -> None:
        if footprint := self._federation.footprint:
            footprint.trusted = "whole_updates" not in state
        names = list(self._objective.tensors)
        self._carry(
            [names[place] for place in state["carried"]] if "carried" in state else self._unlisted(state)
        )
        self._federation.load_state_dict(state)

    def _unlisted(self, state: State) -> Sequence[str]:
        """What a state without a list carries: all that may vary or, for a once opaque model, more."""
        assembly, tensors = self._assembly, self._objective.tensors
        stored = sum(state[f"server.{kind}"].shape[1] for kind in BUFFER_KINDS if f"server.{kind}" in state)
        if stored == sum(tensors[name].numel() for name in assembly.varying):
            return assembly.varying
        return list(dict.fromkeys([*self._objective.buffer_names, *assembly.varying]))
