"""One rank's way through the rounds: its local steps, and the meetings at which ranks synchronize."""

import warnings
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedpoint.arrays import fresh_copy
from fedpoint.engines.distributed.batches import Loop, LoopBatch, LoopClient
from fedpoint.engines.distributed.exchange import Heard, Reply, Roll, Wire, is_finite
from fedpoint.engines.distributed.groups import GroupSteps
from fedpoint.errors import InputError
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.part import Work
from fedpoint.methods.protocol import Exchange, State, Summary

_COUNTS = ("round", "steps", "position", "taken", "prepared", "new_start")
_NO_REPLY = Reply(None, ())


class Business(IntEnum):
    """What a rank comes to a meeting for. One that is out of data takes part in whatever the others do."""

    FINISH = 0
    MEASURE = 1
    SYNCHRONIZE = 2
    SAVE = 3


class Meeting(NamedTuple):
    business: Business
    begun: bool
    """Whether any rank has begun the round."""
    new_start: bool
    """Whether any rank's weights changed between construction or `finish` and its next step."""
    moved: list[str]
    """The buffers that have changed on any rank."""
    roll: Roll | None
    """The replies, if every rank brought its own along, for the same buffers."""


class Rounds:
    """Every rank holds the server's state, and updates it from the same sums."""

    def __init__(self, stepping: GroupSteps, loop: Loop, wire: Wire) -> None:
        self.loop, self.wire, self.flat, self.buffers = loop, wire, loop.flat, loop.buffers
        self.stepping = stepping
        self.round = self.steps = 0
        self.position = self.taken = 0
        """The round's calls of `step`, and those that were not skipped."""
        self.prepared = 0
        """How many of the exchanges before the round's steps are done."""
        self.new_start = self._paused = False
        self.work: Work | None = None
        self.dropped: list[tuple[int, int]] = []
        self.diverged = False
        self.save: Callable[[], None] | None = None
        """This rank's part in a checkpoint."""
        self._start()
        self._plan()

    @property
    def method(self) -> LocalMethod:
        return self.stepping.method

    def _start(self) -> None:
        x = self.flat.y.clone()
        self.server = self.method.server_state(x)
        self.client = self.method.client_state(x) | self.wire.links.client_state(x)

    def _plan(self) -> None:
        self._sampling = self.method.sampling(self.round)
        self._length = self._sampling.steps_for(1)
        self._place = self.wire.links.seed, self.round, self.wire.team.rank
        *self._preludes, self._training = self.method.exchanges(self.server, self.round)

    def _notice_new_start(self) -> None:
        """Weights loaded after construction or `finish` are a start, not an update to be amplified."""
        first = self.round == self.steps == 0
        if (first or self._paused) and not torch.equal(self.flat.y, self.server["x"]):
            if first:
                self._start()
            else:
                self.server["x"] = self.flat.y.clone()
            self.new_start = True
        self._paused = False

    def _begin(self) -> Work:
        state = {name: fresh_copy(entry) for name, entry in self.client.items()}
        return self.method.begin(self.method.send(self._training.name, self.server), state, self.flat.y)

    def step(self, skip: bool) -> None:
        """A skipped step still counts towards the round, so that all ranks synchronize in the same call."""
        self.flat.read()
        self._notice_new_start()
        while self.prepared < len(self._preludes):
            if not self._measure(None if skip else self._measurement()):
                skip = True
                break
        if not skip:
            if self.work is None:
                self.work = self._begin()
            batch = LoopBatch(self.loop, *self._place, self._sampling.purpose, self.taken)
            self.stepping.take(self.work, batch, self.taken + 1)
            self.flat.write()
            self.taken += 1
        self.steps += 1
        self.position += 1
        if self.position >= self._length:
            self._synchronize()

    def finish(self) -> None:
        self.flat.read()
        self._notice_new_start()
        while True:
            meeting = self.meet(Business.FINISH)
            business = meeting.business
            if business == Business.MEASURE:
                self._measure(None, meeting)
            elif business == Business.SAVE:
                if self.save is None:
                    raise InputError("Another rank saves a checkpoint. Open it on every rank.")
                self.save()
            elif business == Business.SYNCHRONIZE or meeting.begun or meeting.new_start:
                self._synchronize(meeting)
            else:
                self.buffers.settle(meeting.moved, {})
                self.flat.move_to(self.server["x"])
                self._paused = True
                return

    def meet(self, business: Business, reply: Reply = _NO_REPLY) -> Meeting:
        moved = [] if business == Business.MEASURE else self.buffers.moved()
        heading = [int(business), self.round, self.position > 0, self.new_start, moved]
        buffers = self.buffers.reply(self.buffers.named(moved)) if reply.entries else {}
        roll = self.wire.call_roll(heading, reply, buffers)
        wishes, rounds, begun, new_start, moves = zip(*(note.heading for note in roll.notes), strict=True)
        if len(set(wishes) - {Business.FINISH}) > 1 or len(set(rounds)) > 1:
            doing = (
                f"rank {rank} wants to {Business(wish).name.lower()} in round {round}"
                for rank, (wish, round) in enumerate(zip(wishes, rounds, strict=True))
            )
            raise InputError(
                f"The ranks are out of step: {', '.join(doing)}. Save and load on every rank at the same "
                "step, and call finish() on a rank that has no more data."
            )
        complete = Business.FINISH not in wishes and all(other == moved for other in moves)
        names = self.buffers.named(sorted(set().union(*moves)))
        return Meeting(Business(max(wishes)), any(begun), any(new_start), names, roll if complete else None)

    def _measurement(self) -> State:
        exchange = self._preludes[self.prepared]
        client = LoopClient(self.loop, *self._place, fresh=not exchange.setup)
        return self.method.reply(
            exchange.name, self.method.send(exchange.name, self.server), dict(self.client), client
        )

    def _measure(self, entries: State | None, meeting: Meeting | None = None) -> bool:
        """If no rank has a usable answer, as when all gradients overflow, the next step asks again."""
        exchange = self._preludes[self.prepared]
        reply = self.wire.send(entries, exchange.maxima, {}, self.round)
        meeting = meeting or self.meet(Business.MEASURE, reply)
        heard = self._hold(exchange, meeting.roll or self.wire.call_roll(None, reply, {}))
        self.prepared += bool(heard.used)
        return bool(heard.used)

    def _synchronize(self, meeting: Meeting | None = None) -> None:
        """`meeting` is where a rank that is out of data heard of it."""
        state, entries = dict(self.client), None
        if self.work is not None:
            # On a copy, so that a lost rank leaves the model with its weights.
            work = self.work | {"y": self.flat.spare_copy()}
            entries = self.method.finish(work, state, self.flat.y.new_full((1,), self.taken))
        reply = self.wire.send(entries, self._training.maxima, state, self.round)
        meeting = meeting or self.meet(Business.SYNCHRONIZE, reply)
        moved = meeting.moved
        if meeting.new_start:
            self.server["x"] = self.wire.team.broadcast(self.server["x"])
        roll = meeting.roll or self.wire.call_roll(None, reply, self.buffers.reply(moved))
        heard = self._hold(self._training, roll)
        if self.wire.team.rank in heard.used:
            self.client = state
        self.buffers.settle(moved, heard.mean)
        self.flat.move_to(self.server["x"])
        self.work, self.new_start = None, False
        self.stepping.end_round()
        self.position = self.taken = self.prepared = 0
        self.round += 1
        self._plan()

    def _hold(self, exchange: Exchange, roll: Roll) -> Heard:
        heard, round = self.wire.hear(roll, self.round), self.round + 1
        if heard.used:
            summary = Summary(heard.mean, self.flat.y.new_full((1, 1), heard.share), self.round)
            server = self.server | self.method.update(exchange.name, self.server, summary)
            if is_finite(server["x"]):
                self.server = server
            else:
                heard = Heard({}, 0.0, [], sorted(heard.used + heard.dropped))
        self.diverged = bool(heard.dropped) and not heard.used
        recent = self.dropped[-len(self.wire.weights) :]
        if new := [rank for rank in heard.dropped if (round, rank) not in recent]:
            self.dropped += [(round, rank) for rank in new]
            outcome = "The model keeps its last good weights" if self.diverged else "The others went on"
            warnings.warn(
                f"Round {round} dropped rank {', '.join(map(str, new))}, whose values were not finite. "
                f"{outcome}. If this recurs, lower lr or set clip.",
                RuntimeWarning,
                stacklevel=1,
            )
        return heard

    def state_dict(self) -> dict[str, Any]:
        self.flat.read()
        work = {} if self.work is None else self.work
        shared = {id(self.flat.y), *map(id, self.server.values())}
        return {name: getattr(self, name) for name in _COUNTS} | {
            "y": self.flat.y,
            "server": dict(self.server),
            "client": dict(self.client),
            "work": {name: entry for name, entry in work.items() if id(entry) not in shared},
            "buffers": dict(self.buffers.agreed),
            "dropped": [list(drop) for drop in self.dropped],
            "bytes_up": self.wire.bytes_up,
        }

    def check(self, state: dict[str, Any]) -> None:
        for part, own in {
            "server": self.server,
            "client": self.client,
            "buffers": self.buffers.agreed,
        }.items():
            if _shapes(state[part]) != _shapes(own):
                raise InputError(
                    f"The saved state is for another model, method or uplink: it holds "
                    f"{_shapes(state[part])}, where this optimizer holds {_shapes(own)}."
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.server, self.client = _like(self.server, state["server"]), _like(self.client, state["client"])
        self.buffers.agreed = _like(self.buffers.agreed, state["buffers"])
        vars(self).update({name: state[name] for name in _COUNTS})
        self.dropped, self.wire.bytes_up = [(r, rank) for r, rank in state["dropped"]], state["bytes_up"]
        self.flat.move_to(state["y"])
        self._paused = False
        self._plan()
        self.work = self._begin() if self.taken else None
        for name, entry in state["work"].items():
            assert self.work is not None
            self.work[name] = entry.to(self.flat.y.device, copy=True) if isinstance(entry, Tensor) else entry


def _shapes(entries: State) -> dict[str, list[int]]:
    return {name: list(entries[name].shape) for name in sorted(entries)}


def _like(own: State, saved: State) -> State:
    return {name: saved[name].to(entry, copy=True) for name, entry in own.items()}
