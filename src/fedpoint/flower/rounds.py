"""The server's side of a round."""

import math
import secrets
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpoint.data.clients import client_weights
from fedpoint.engines.links import lag_of, payload_bytes, server_step
from fedpoint.engines.totals import Totals
from fedpoint.errors import InputError
from fedpoint.flower import wire
from fedpoint.flower.faults import Fault
from fedpoint.flower.job import BaseJob, Json
from fedpoint.flower.ledger import Ledger
from fedpoint.flower.observation import Observation, blank_observation, check_observation
from fedpoint.flower.roster import Question, Replies, Roster, log
from fedpoint.flower.shapes import blank_reply, require_finite, require_shapes
from fedpoint.flower.site import first_state
from fedpoint.flower.wire import Packet, group_of, grouped
from fedpoint.methods.exact import ExactMethod
from fedpoint.methods.protocol import Constants, Exchange, State, Summary
from fedpoint.models.convex import ConvexModel
from fedpoint.models.layout import buffer_layouts, named_tensors, trainable_layout
from fedpoint.version import __version__


class Answer(NamedTuple):
    ticket: str
    reply: State
    seen: State
    held: Tensor | None
    bytes_down: int
    bytes_up: int


def new_header(site: int, round: int = 0) -> Json:
    return {"version": __version__, "site": site, "round": round, "ticket": f"{round}-{secrets.token_hex(8)}"}


class Rounds:
    def __init__(self, job: BaseJob, roster: Roster, run_id: str, ledger: Ledger) -> None:
        self.job, self.roster, self.run_id, self.ledger = job, roster, run_id, ledger
        terms, self.links = ledger.terms, job.links
        self.model = job.start(terms)
        layout, tensors = trainable_layout(self.model), named_tensors(self.model)
        carried = buffer_layouts({name: tensors[name] for name in terms["carried"]}, layout.dtype)
        self.layouts, self.buffer_names = {"x": layout, **carried}, tuple(carried)
        self.strong_convexity = (
            self.model.l2 if terms["convex"] and isinstance(self.model, ConvexModel) else 0
        )
        self.method = job.method
        if "constants" in terms:
            self.method = job.method.with_constants(Constants(*terms["constants"]))
        self.weights = client_weights(np.array(ledger.rows), job.weights)
        self.sites_keep_state = bool(first_state(job, ledger.start))
        self.certificate: float | None = None
        """Of the server's present model, if all sites have sent their pieces for it."""

    def header(self, site: int) -> Json:
        ledger = self.ledger
        about = {"run": self.run_id, "terms": ledger.terms, "rows": ledger.rows[site]}
        return new_header(site, ledger.round) | about

    @property
    def converged(self) -> bool:
        return self._within_tolerance(self.certificate)

    def _within_tolerance(self, certificate: float | None) -> bool:
        tolerance = self.job.tolerance
        return certificate is not None and tolerance is not None and certificate <= tolerance

    def advance(self) -> str | None:
        """Run a round, and say why the run ends if it does. After "diverged", only `server` is sound.

        The sites' figures for the model of the last round come with the first replies of this one.
        """
        ledger, round, began = self.ledger, self.ledger.round, time.perf_counter()
        before, saved, downloaded = ledger.server, list(ledger.bases), set[int]()
        certify = self.job.tolerance is not None
        observe = self.job.evaluates(round) and (certify or bool(self.job.columns))
        row: dict[str, Any] = {"train_loss": math.nan, "bytes_up": 0, "bytes_down": 0}
        faults, duplicates, diverged = dict[int, str](), set[int](), False
        members, fitted = ledger.membership.members, False
        for exchange in self.method.exchanges(before, round):
            if exchange.trials is not None and not exchange.trials[0]:
                continue
            blank = blank_observation(self.job, ledger.start, certify, {}) if observe else {}
            replies = self._exchange(exchange, blank, saved, downloaded, faults)
            used = {site: replies.answers[site] for site in members if site in replies.answers}
            if observe:
                observation = self._observed(replies)
                ledger.history[-1] |= observation.figures()
                if self.converged and round > 0:
                    return "converged"
                if len(members) < len(ledger.rows):
                    fitted = self._within_tolerance(observation.certificate(self.strong_convexity, members))
                    if fitted and len(used) == len(replies.answers):
                        return "rounds"
            faults, observe = replies.faults, False
            duplicates |= replies.duplicates
            row["bytes_up"] += sum(answer.bytes_up for answer in replies.answers.values())
            row["bytes_down"] += sum(answer.bytes_down for answer in replies.answers.values())
            if diverged := len(replies.answers) < self.job.needed:
                break
            faults |= dict.fromkeys(replies.answers.keys() - used.keys(), "rejoining")
            if used:
                row["train_loss"] = self._update(exchange, used)
            if isinstance(self.method, ExactMethod):
                self._follow(replies, before, fitted)
            downloaded |= {site for site, answer in replies.answers.items() if answer.held is not None}
        left_out = [*faults.items(), *((site, "duplicate") for site in duplicates)]
        ledger.drops += [(round + 1, site, reason) for site, reason in sorted(left_out)]
        counts = {"clients": len(ledger.rows), "dropped": len(faults), "seconds": time.perf_counter() - began}
        ledger.history.append(row | counts)
        if diverged or not ledger.server["x"].isfinite().all():
            ledger.server = before
            return "diverged"
        self.certificate = None
        return None

    def _follow(self, replies: Replies[Answer], before: State, fitted: bool) -> None:
        """Start an exact method anew from its present model, if the members change."""
        ledger, question = self.ledger, self.ledger.server["question"]
        if ledger.membership.follow(
            replies.answers, ledger.round, bool(question > before["question"]), fitted
        ):
            anew = self.method.server_state(ledger.server["x"]) | {"question": question + 1}
            ledger.server = ledger.server | anew
            names = ", ".join(self.job.sites[site] for site in ledger.membership.members)
            log.warning("Round %d: training goes on with the rows of %s.", ledger.round + 1, names)

    def _exchange(
        self,
        exchange: Exchange,
        blank_seen: State,
        saved: list[str | None],
        downloaded: set[int],
        excused: dict[int, str],
    ) -> Replies[Answer]:
        ledger, round, server = self.ledger, self.ledger.round, self.ledger.server
        message = self.method.send(exchange.name, server) | {name: server[name] for name in self.buffer_names}
        blank = blank_reply(self.method, exchange.name, message, ledger.start, round)
        expected = grouped("reply", blank) | grouped("seen", blank_seen)
        x = message.pop("x") if self.links.downlink and "x" in message else None
        shared = grouped("message", message)
        if blank_seen and message.get("x") is not server["x"]:
            shared["model.x"] = server["x"]

        def question(site: int) -> Question[Answer]:
            header = self.header(site)
            header.update(exchange=exchange.name, base=ledger.bases[site], saved=saved[site])
            if blank_seen:
                header["observe"] = ["certificate"] * ("pieces" in blank_seen)
            tensors, held, bytes_down = dict(shared), None, payload_bytes(message)
            if self.sites_keep_state and ledger.bases[site] is None:
                tensors["start"] = ledger.start
            if x is not None and site not in downloaded:
                held, tensors["change"] = self._download(x, site)
                bytes_down += len(tensors["change"])

            def read(packet: Packet) -> Answer:
                received, bytes_up = self._received(packet.tensors, site)
                require_shapes(received, expected)
                reply, seen = group_of("reply", received), group_of("seen", received)
                require_finite(reply)
                if seen:
                    check_observation(seen)
                return Answer(header["ticket"], reply, seen, held, bytes_down, bytes_up)

            return Packet(header, tensors), read

        return self.roster.ask(f"Round {round + 1}", question, self.job.needed, excused)

    def _download(self, x: Tensor, site: int) -> tuple[Tensor, Tensor]:
        """What the site will hold of the model, and the payload that gets it there."""
        assert self.links.downlink is not None
        held = self.ledger.held.get(str(site), self.ledger.start).clone()
        packer = wire.Packer(self.links.downlink)
        self.links.download(x, held, np.zeros(1, np.int64), self.ledger.round, np.array([site]), packer)
        return held, packer.payload

    def _received(self, tensors: State, site: int) -> tuple[State, int]:
        """A reply's tensors with the update unpacked, and the bytes that the method's part of them took."""
        links, size = self.links, payload_bytes(group_of("reply", tensors))
        if links.uplink is None or (payload := tensors.get("reply.update")) is None:
            return tensors, size
        keys = links.keys("uplink", 0, self.ledger.round, site)
        try:
            update = wire.unpack(links.uplink, payload, keys, links.carries_errors_over, self.ledger.start)
        except InputError:
            raise Fault("wrong shape") from None
        return tensors | {"reply.update": update}, size + len(payload)

    def _update(self, exchange: Exchange, answers: dict[int, Answer]) -> float:
        """Move the server, and with it the state of the sites that answered. Returns their mean loss."""
        ledger, x = self.ledger, self.ledger.server["x"]
        totals = Totals(1, self.method.aggregator, (*exchange.maxima, "counters"))
        for site, answer in answers.items():
            if self.sites_keep_state:
                ledger.bases[site] = answer.ticket
            if answer.held is not None:
                ledger.held[str(site)] = answer.held
            lagging = self.links.downlink is not None and "update" in answer.reply
            lag = lag_of(self.method, ledger.held[str(site)], x) if lagging else {}
            totals.add(answer.reply | lag, np.zeros(1, np.int64), self.weights[[site]])
        whole = self.weights[ledger.membership.members].sum()
        share = torch.from_numpy(totals.weight[:, None] / whole).to(x.dtype)
        summary = Summary(totals.means(), share, ledger.round)
        ledger.server = ledger.server | server_step(self.method, exchange.name, ledger.server, summary)
        return float(summary.mean["loss"])

    def _observed(self, replies: Replies[Answer]) -> Observation:
        seen = {site: answer.seen for site, answer in replies.answers.items()}
        observation = Observation(self.job, self.weights, seen)
        certificate = observation.certificate(self.strong_convexity, range(len(self.job.sites)))
        if certificate is not None:
            self.certificate = certificate
        return observation

    def evaluate(self, blank_tally: State) -> tuple[Observation, dict[int, str]]:
        """The last look at the model, and why sites are missing from it."""
        certify = self.strong_convexity > 0 and self.certificate is None
        if not certify and not self.job.columns:
            return Observation(self.job, self.weights, {}), {}
        expected = grouped("seen", blank_observation(self.job, self.ledger.start, certify, blank_tally))
        model = grouped("model", {name: self.ledger.server[name] for name in self.layouts})
        wanted = ["certificate"] * certify + ["tally"] * bool(blank_tally)

        def read(packet: Packet) -> Answer:
            require_shapes(packet.tensors, expected)
            check_observation(seen := group_of("seen", packet.tensors))
            return Answer(packet.header["ticket"], {}, seen, None, 0, 0)

        replies = self.roster.ask(
            "The evaluation", lambda site: (Packet(self.header(site) | {"observe": wanted}, model), read), 1
        )
        return self._observed(replies), replies.faults
