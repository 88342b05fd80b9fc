"""A site's side: one request in, one reply out, on the simulator's own worker."""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedpoint import streams
from fedpoint.data.clients import Pool, client_weights
from fedpoint.data.tables import limits
from fedpoint.engines.checkpoints import fingerprint
from fedpoint.engines.randomness import seeded
from fedpoint.engines.simulator.evaluation import Evaluator
from fedpoint.engines.simulator.lanes import Lanes
from fedpoint.engines.simulator.trial_models import TrainedModels
from fedpoint.errors import InputError
from fedpoint.flower import wire
from fedpoint.flower.faults import Fault
from fedpoint.flower.job import BaseJob, Config, frozen_weights
from fedpoint.flower.site_state import SiteState
from fedpoint.flower.wire import Packet, group_of, grouped
from fedpoint.methods.protocol import Constants, State
from fedpoint.models.layout import buffer_change
from fedpoint.models.problem import ConvexProblem
from fedpoint.theory.certificate import certificate_pieces
from fedpoint.version import __version__


def discreetly(answer: Callable[[], RecordDict]) -> RecordDict:
    """Flower would send an exception's text to the server, and that text may quote a row.

    So the text goes to this machine's standard error, past any log handler, and the server gets one word.
    """
    try:
        return answer()
    except Exception as error:
        plain = isinstance(error, InputError | Fault)
        print(f"fedpoint: {error if plain else traceback.format_exc()}", file=sys.stderr, flush=True)
        return wire.encode(Packet({"fault": error.reason if isinstance(error, Fault) else "failed"}))


def answer(job: BaseJob, config: Config, request: Packet) -> Packet:
    header = request.header
    if header["version"] != __version__:
        raise Fault("version")
    echo = {"ticket": header["ticket"]}
    if "terms" not in header:
        return Packet(echo | {"introduction": job.introduce(config, job.sites[header["site"]])})
    site, tensors = Site(job, config, request), {}
    if header.get("smoothness"):
        tensors["smoothness"] = torch.from_numpy(site.problem.client_smoothness)
    if "observe" in header:
        tensors |= site.observe(header["observe"])
    if "exchange" in header:
        tensors |= site.train(header["exchange"])
    return Packet(echo, tensors)


class Site:
    def __init__(self, job: BaseJob, config: Config, request: Packet) -> None:
        self.job, self.header = job, request.header
        self.number, self.round, self.terms = (self.header[key] for key in ("site", "round", "terms"))
        self.assembly = assembly = job.assemble(config, job.sites[self.number], self.terms)
        assembly.objective.carry(self.terms["carried"])
        self.tensors = {name: tensor.to(assembly.device) for name, tensor in request.tensors.items()}
        self.message = group_of("message", self.tensors)
        self.disk = SiteState(config, self.header["run"], self.number)
        if assembly.data.sizes[0] != self.header["rows"]:
            raise Fault("changed data")
        with seeded(0, assembly.device):
            self.disk.require_same_data(
                fingerprint([*assembly.data.evidence(), *frozen_weights(assembly.models[0])])
            )

    @cached_property
    def problem(self) -> ConvexProblem:
        model, data = self.assembly.objective.convex, self.assembly.data
        assert model is not None and isinstance(data, Pool)
        x, target = data.leaves
        return ConvexProblem(model, x, target, data.sizes, np.ones(1))

    def _own_randomness(self, purpose: str) -> AbstractContextManager[None]:
        key = streams.keys(self.job.seed, purpose, 0, self.round, self.number)
        return seeded(int(key[0]), self.assembly.device)

    def observe(self, wanted: list[str]) -> State:
        """Figures of the server's exact model, which is the message's unless it comes separately."""
        assembly = self.assembly
        model = self.message | group_of("model", self.tensors)
        evaluator = Evaluator(assembly, ())
        rows = 0 if evaluator.test is None else int(evaluator.test.sizes[0])
        if rows < limits.FEW_ROWS:
            evaluator.test, rows = None, 0
        with self._own_randomness("evaluation"):
            values = evaluator.measure(model, assembly.data)
        figures = [values.get(column, [np.nan])[0] for column in self.job.columns]
        seen = {"figures": torch.tensor(figures, dtype=torch.float64), "test_rows": torch.tensor(rows)}
        if "certificate" in wanted:
            seen["pieces"] = certificate_pieces(self.problem, model["x"])
        if "tally" in wanted:
            trained = TrainedModels(assembly.models[0], assembly.layouts, model)[0]
            seen |= grouped("tally", self.job.tally(trained, assembly.options.test, self.terms))
        return grouped("seen", seen)

    def train(self, exchange: str) -> State:
        assembly, links, method = self.assembly, self.job.links, self.job.method
        if "constants" in self.terms:
            method = method.with_constants(Constants(*self.terms["constants"]))
        saved = self._saved_state()
        state, held = group_of("client", saved), group_of("held", saved)
        if "change" in self.tensors:
            assert links.downlink is not None
            keys = links.keys("downlink", 0, self.round, self.number)
            held["x"] += wire.unpack(links.downlink, self.tensors["change"], keys, True, like=held["x"])
        worker, zero, sizes = assembly.worker(method, 1), np.zeros(1, np.int64), assembly.data.sizes
        worker.first_client = self.number
        lanes = Lanes(zero, zero, zero, sizes, client_weights(sizes, self.job.weights))
        with self._own_randomness("training"):
            clients = worker.clients(lanes, self.round, self.message | held)
            reply = method.reply(exchange, self.message | held, state, clients)
        if "update" in reply:
            reply |= {"update": self._upload(reply["update"], state)} | clients.buffers()
            if "buffers" in reply:
                reply["buffers"] = buffer_change(reply["buffers"], self.message["buffers"])
        if saved:
            advanced = grouped("client", state) | grouped("held", held)
            self.disk.save(self.header["ticket"], advanced, keep=(self.header["base"], self.header["saved"]))
        return grouped("reply", reply | {"loss": clients.mean_loss()})

    def _saved_state(self) -> State:
        """The state after the last reply that the server used. Empty if the job keeps none."""
        if self.header["base"] is not None:
            saved = self.disk.load(self.header["base"])
            return {name: entry.to(self.assembly.device) for name, entry in saved.items()}
        start = self.tensors.get("start")
        return {} if start is None else first_state(self.job, start)

    def _upload(self, update: Tensor, state: State) -> Tensor:
        links = self.job.links
        packer = wire.Packer(links.uplink) if links.uplink else None
        trial, client = np.zeros(1, np.int64), np.array([self.number])
        update, _ = links.upload(update, state, trial, self.round, client, packer)
        return packer.payload if packer else update


def first_state(job: BaseJob, start: Tensor) -> State:
    kept = grouped("client", job.method.client_state(start) | job.links.client_state(start))
    held = {"held.x": start} if job.downlink else {}
    return {name: entry.clone() for name, entry in (kept | held).items()}
