"""Flower's grid in this process, on a clock of its own, with the real apps at both ends."""

import dataclasses
import itertools
import uuid
from unittest import mock

import pytest
import torch

import fedpoint as fp

pytest.importorskip("flwr")
from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

from fedpoint.flower import roster, wire

SITES = ["east", "north", "west"]


class Crash(BaseException):
    """The end of the server's process."""


class FakeGrid:
    """`meddle(site, request, answer)` gives the replies that arrive; `answer()` runs the site.

    A reply is a Packet or a Message. `offline(site, seconds)` says who is not connected.
    """

    def __init__(self, job, folder, meddle=None, offline=None, configs=None):
        self.job, self.client = job, fp.flower.client_app(job)
        self.meddle = meddle or (lambda site, request, answer: [answer()])
        self.offline = offline or (lambda site, seconds: False)
        self.configs = [
            {"number": site, "state": str(folder / "state" / name)} | (configs[site] if configs else {})
            for site, name in enumerate(job.sites)
        ]
        self.seconds, self.waiting, self.requests, self.replies = 0.0, {}, [], []
        # Node ids and their order say nothing of the sites' numbers.
        self.nodes = {uuid.uuid4().int >> 65: site for site in reversed(range(len(job.sites)))}
        self.ids = map(str, itertools.count())

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds

    def get_nodes(self):
        return [
            NodeInfo(node_id=node, name=self.job.sites[site])
            for node, site in self.nodes.items()
            if not self.offline(site, self.seconds)
        ]

    def push_messages(self, messages):
        (message,), message_id = messages, next(self.ids)
        node = message.metadata.dst_node_id
        site, request = self.nodes[node], wire.decode(message.content)
        self.requests.append((site, request))
        self.message = message

        def answer():
            reply = self.client(message, Context(1, node, self.configs[site], RecordDict(), {}))
            self.replies.append((site, wire.decode(reply.content)))
            return wire.decode(reply.content)

        self.waiting[message_id] = [
            reply if isinstance(reply, Message) else Message(wire.encode(reply), reply_to=message)
            for reply in self.meddle(site, request, answer)
        ]
        return [message_id]

    def pull_messages(self, message_ids):
        return [reply for message_id in message_ids for reply in self.waiting.pop(message_id, [])]

    def run(self):
        identity = mock.patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1)
        with identity, mock.patch.object(roster, "time", self):
            fp.flower.server_app(self.job)(self, Context(1, 1, {}, RecordDict(), {}))
        return fp.load(self.job.out)


def run(job, folder, report=False, **behaviour):
    """The result as the run folder has it. The report takes longer than a run, so most tests skip it."""
    grid = FakeGrid(dataclasses.replace(job, out=folder / "run"), folder, **behaviour)
    if report:
        return grid.run(), grid
    with mock.patch("fedpoint.results.folder._page", return_value=b""):
        return grid.run(), grid


def is_round(request, round):
    """Whether this is a training request of the round, counted from 1."""
    return "exchange" in request.header and request.header["round"] == round - 1


def rows(sizes=(40, 25, 33), seed=0, features=4):
    generator = torch.Generator().manual_seed(seed)
    sets = []
    for site, size in enumerate(sizes):
        x = torch.randn(size, features, generator=generator, dtype=torch.float64) + site / 2
        noise = torch.randn(size, generator=generator, dtype=torch.float64)
        sets.append((x, (x[:, 0] - x[:, 1] + noise > 0).long()))
    return sets


TRAIN, TEST = rows(), rows((12, 20, 15), seed=1)


def logistic():
    return fp.Logistic(4, l2=0.1)


def job_of(method, model=logistic, train=TRAIN, test=TEST, rounds=4, deadline=10, **options):
    return fp.flower.Job(
        model=model,
        method=method,
        data=lambda site: train[site["number"]],
        test=test and (lambda site: test[site["number"]]),
        sites=SITES,
        rounds=rounds,
        deadline=deadline,
        **options,
    )


def simulated(method, model=logistic, rounds=4, absent=(), **options):
    """`absent` holds pairs of a round, counted from 1, and a site."""
    mask = torch.ones(rounds, len(SITES), dtype=torch.bool)
    for round, site in absent:
        mask[round - 1, site] = False
    participation = fp.Trace(mask.numpy()) if absent else None
    return fp.simulate(
        model, TRAIN, method, rounds=rounds, test=TEST, participation=participation, device="cpu", **options
    )


def assert_same_model(result, expected):
    torch.testing.assert_close(result.state_dict, expected.state_dict, rtol=0, atol=1e-10)


def drops(result):
    return [tuple(row) for row in result.drops[["round", "client", "reason"]].to_numpy().tolist()]
