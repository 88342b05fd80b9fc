"""Asking the sites, under a deadline and a quorum."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

from fedpoint.errors import InputError
from fedpoint.flower import wire
from fedpoint.flower.faults import REASONS, Fault
from fedpoint.flower.job import BaseJob
from fedpoint.flower.wire import Packet

type Question[Answer] = tuple[Packet, Callable[[Packet], Answer]]
"""A request, and the function that checks its reply and takes it apart."""

log = logging.getLogger("flwr.fedpoint")

_POLL_SECONDS = 0.5
_SECONDS_BEFORE_LOOKING_AGAIN = 2.0
_SECONDS_BEFORE_ASKING_AGAIN = 15.0


@dataclass
class Replies[Answer]:
    answers: dict[int, Answer] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    """Why each other site is left out."""
    duplicates: set[int] = field(default_factory=set)


class _Flight(NamedTuple):
    message_id: str
    ticket: str
    expires: float
    read: Callable[[Packet], object]


class Roster:
    """A site is known by the name that the operator registered with its key, never by what it says."""

    def __init__(self, job: BaseJob, grid: Grid) -> None:
        self.job, self.grid = job, grid

    def ask[Answer](
        self,
        label: str,
        question: Callable[[int], Question[Answer]],
        needed: int,
        excused: dict[int, str] | None = None,
    ) -> Replies[Answer]:
        """Ask each connected site, and wait until all have answered or had their deadline.

        While fewer than `needed` answers are in or on their way, the other sites are asked again, and so
        are those `excused` by an earlier fault. Fewer come back only if the rest are not finite, which
        asking again would not change.
        """
        replies = Replies[Answer](faults=dict(excused or {}))
        sites, began = range(len(self.job.sites)), time.monotonic()
        flights: dict[int, _Flight] = {}
        pause_until = dict.fromkeys(sites, began)
        due = [site for site in sites if site not in replies.faults]
        while True:
            online = self._online() if due or flights else {}
            for site in due:
                if site not in online:
                    self._note(label, replies, site, "offline")
                    pause_until[site] = time.monotonic() + _SECONDS_BEFORE_LOOKING_AGAIN
                elif flight := self._send(online[site], question(site)):
                    flights[site] = flight
                else:
                    raise OSError(f"The SuperLink did not accept the message for {self.job.sites[site]}.")
            for site, flight in list(flights.items()):
                if self._settle(label, site, flight, replies, site in online):
                    del flights[site]
                    # Each request starts a process at the site, so one that keeps failing is asked ever less.
                    pause = min((time.monotonic() - began) / 10, self.job.deadline)
                    pause_until[site] = time.monotonic() + max(pause, _SECONDS_BEFORE_ASKING_AGAIN)
            able = [site for site in sites if replies.faults.get(site) != "not finite"]
            now, waited_enough = time.monotonic(), time.monotonic() - began > self.job.patience
            if not flights and (len(replies.answers) >= needed or len(able) < needed):
                replies.answers = dict(sorted(replies.answers.items()))
                return replies
            if not flights and waited_enough:
                raise TimeoutError(self._no_quorum(label, replies, needed))
            short = len(replies.answers) + len(flights) < needed and not waited_enough
            idle = (site for site in able if site not in replies.answers and site not in flights)
            due = [site for site in idle if short and now >= pause_until[site]]
            time.sleep(_POLL_SECONDS)

    def _online(self) -> dict[int, int]:
        """The node id of each connected site."""
        nodes: dict[int, int] = {}
        for node in self.grid.get_nodes():
            if node.name not in self.job.sites:
                continue
            if nodes.setdefault(self.job.sites.index(node.name), node.node_id) != node.node_id:
                raise InputError(f"Two connected nodes are registered as {node.name}. Unregister one.")
        return nodes

    def _send(self, node: int, question: Question) -> _Flight | None:
        (request, read), expires = question, time.monotonic() + self.job.deadline
        # The lifetime keeps a returning site from working through requests that nobody waits for.
        message = Message(
            wire.encode(request),
            node,
            "train",
            ttl=float(self.job.deadline),
            group_id=str(request.header["round"] + 1),
        )
        message_id = next(iter(self.grid.push_messages([message])), None)
        return _Flight(message_id, request.header["ticket"], expires, read) if message_id else None

    def _settle(self, label: str, site: int, flight: _Flight, replies: Replies, connected: bool) -> bool:
        """Take in the site's reply or its fault, if there is one by now."""
        try:
            # One id at a time, so that whatever comes back is this site's, whatever its metadata says.
            messages = list(self.grid.pull_messages([flight.message_id]))
        except ValueError, LookupError:
            self._note(label, replies, site, "malformed")
            return True
        late = time.monotonic() >= flight.expires
        if not messages and not late and connected:  # Flower sends no error in the name of a dead site.
            return False
        try:
            if not messages or messages[0].has_error():
                raise Fault("late" if late else "unreachable")
            replies.answers[site] = _read(messages[0], flight)
            replies.faults.pop(site, None)
        except Exception as error:
            self._note(label, replies, site, error.reason if isinstance(error, Fault) else "malformed")
        if len(messages) > 1:
            replies.duplicates.add(site)
            log.warning("%s: %s %s.", label, self.job.sites[site], REASONS["duplicate"])
        return True

    def _note(self, label: str, replies: Replies, site: int, reason: str) -> None:
        if replies.faults.get(site) != reason:
            log.warning("%s: %s %s.", label, self.job.sites[site], REASONS[reason])
        replies.faults[site] = reason

    def _no_quorum(self, label: str, replies: Replies, needed: int) -> str:
        return (
            f"{label} needs {needed} of the sites, and has {len(replies.answers)} after "
            f"{self.job.patience:g} seconds: {named(self.job.sites, replies.faults)}. "
            f"Submit the run again to continue it in {self.job.out}."
        )


def _read(message: Message, flight: _Flight) -> object:
    packet = wire.decode(message.content)
    if "fault" in packet.header:
        raise Fault(packet.header["fault"])
    if packet.header["ticket"] != flight.ticket:
        raise Fault("wrong round")
    return flight.read(packet)


def named(sites: Collection[str], faults: dict[int, str]) -> str:
    return "; ".join(f"{name} {REASONS[faults[site]]}" for site, name in enumerate(sites) if site in faults)
