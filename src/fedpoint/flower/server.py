"""A run on the server, from the sites' introductions to the run folder."""

import torch
from flwr.serverapp import Grid

from fedpoint.engines.checkpoints import Checkpoint
from fedpoint.errors import InputError, check_count
from fedpoint.flower.faults import Fault
from fedpoint.flower.job import BaseJob, Json
from fedpoint.flower.ledger import Ledger
from fedpoint.flower.membership import Membership
from fedpoint.flower.outcome import conclude, whose_rows
from fedpoint.flower.roster import Replies, Roster, log, named
from fedpoint.flower.rounds import Rounds, new_header
from fedpoint.flower.shapes import require_finite, require_shapes
from fedpoint.flower.wire import Packet
from fedpoint.models.layout import trainable_layout
from fedpoint.report.words import upper_bound
from fedpoint.results.result import Result


def serve(job: BaseJob, grid: Grid) -> Result:
    roster = Roster(job, grid)
    with Checkpoint(job.out, job.identity()) as checkpoint:
        state = checkpoint.load()
        ledger = _begin(job, roster, checkpoint.run_id) if state is None else Ledger.from_state_dict(state)
        if ledger.round > job.rounds:
            raise InputError(
                f"{job.out} holds {ledger.round} rounds, more than rounds={job.rounds}. "
                "Ask for at least as many, or choose another folder."
            )
        rounds, stop = Rounds(job, roster, checkpoint.run_id, ledger), None
        _check(rounds)
        # Sites keep their state back to the start of the present round only, so every round is saved.
        checkpoint.save(ledger.state_dict())
        while ledger.round < job.rounds and (stop := rounds.advance()) is None:
            checkpoint.save(ledger.state_dict())
            row = ledger.history[-1]
            heard = f"{row['clients'] - row['dropped']} of {row['clients']} sites"
            log.info("Round %d: training loss %.6g, from %s.", ledger.round, row["train_loss"], heard)
        result = conclude(rounds, stop)
        result.save(job.out)
    bound = "" if result.certificate is None else f" Certificate: {upper_bound(result.certificate)}."
    log.info("Stopped after %d rounds (%s).%s", result.rounds, result.stopped, bound)
    if partial := whose_rows(rounds):
        log.warning("%s", partial)
    log.info("Report: %s", checkpoint.folder.resolve() / "report.html")
    return result


def _begin(job: BaseJob, roster: Roster, run_id: str) -> Ledger:
    """The objective is that of all sites' rows, so the first round waits for all to introduce themselves."""

    def read(packet: Packet) -> Json:
        introduction: Json = packet.header["introduction"]
        check_count("rows", introduction["rows"])
        if introduction["rows"] >= 2**53:
            raise Fault("malformed")
        job.check_introduction(introduction)
        return introduction

    replies = roster.ask("The start", lambda site: (Packet(new_header(site)), read), len(job.sites))
    introductions = list(_from_all(job, replies).values())
    terms = job.agree(introductions)
    setting = job.engine_options().setting(terms["convex"], len(job.sites))
    job.method.check(setting._replace(partial=job.needed < len(job.sites)))
    model = job.start(terms)
    start = trainable_layout(model).read(model)[None]
    history = [dict.fromkeys(("clients", "dropped", "bytes_up", "bytes_down", "seconds"), 0.0)]
    rows = [introduction["rows"] for introduction in introductions]
    ledger = Ledger(terms, rows, start, {}, [None] * len(rows), history, Membership(list(range(len(rows)))))
    rounds = Rounds(job, roster, run_id, ledger)
    if job.method.needs_constants and terms["convex"]:
        terms["constants"] = [_largest_smoothness(rounds), rounds.strong_convexity]
        rounds = Rounds(job, roster, run_id, ledger)
    buffers = {name: rounds.layouts[name].read(model)[None] for name in rounds.buffer_names}
    ledger.server = rounds.method.server_state(start.clone()) | buffers
    return ledger


def _largest_smoothness(rounds: Rounds) -> float:
    def read(packet: Packet) -> float:
        require_shapes(packet.tensors, {"smoothness": torch.zeros(1, dtype=torch.float64)})
        require_finite(packet.tensors)
        return float(packet.tensors["smoothness"])

    replies = rounds.roster.ask(
        "The start",
        lambda site: (Packet(rounds.header(site) | {"smoothness": True}), read),
        len(rounds.job.sites),
    )
    return max(_from_all(rounds.job, replies).values())


def _from_all(job: BaseJob, replies: Replies) -> dict:
    if replies.faults:
        raise InputError(f"The run cannot start: {named(job.sites, replies.faults)}.")
    return replies.answers


def _check(rounds: Rounds) -> None:
    if rounds.job.tolerance is not None and not rounds.strong_convexity:
        raise InputError(
            "tolerance needs a certificate, and so fp.Logistic, fp.Softmax or fp.Ridge with l2 above 0 and "
            "their own loss. Leave tolerance out."
        )
