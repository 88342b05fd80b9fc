"""What Auto and LBFGS share: they probe a convex objective with exact sums, and keep the best point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from fedpoint.data.batches import Sampling
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Batch, Clients, Exchange, Method, Setting, State, Summary, choose

MOST_FAILURES = 12
"""After this many the data has changed, or only rounding is left. The model is then looked at anew."""


class CurvedBatch(Batch, Protocol):
    def hessian_diagonal(self, y: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class ExactMethod(Method):
    """The server asks about one point, the "probe", until every client has answered once.

    With everyone present that takes one round. Absent clients therefore cost rounds but never bend the path.
    "x" is the accepted model, with its "value" and "gradient".

    While the value is unknown, a question also measures the "scaling": the Hessian's diagonal at the
    origin. There it is the same for each class of a softmax, so steps never shift all classes together,
    which only the penalty would undo.
    """

    def answer(self, message: State, state: State, batch: Batch) -> State:
        """The "value" and "gradient" at the message's "x", and more. It replaces entries of `state`."""
        raise NotImplementedError

    def blank_answer(self, x: Tensor) -> State:
        """Zeros in the shape of an answer."""
        return {"value": x.new_zeros(len(x)), "gradient": torch.zeros_like(x)}

    def advance(self, server: State, mean: State) -> State:
        """The server's changes, with the next "probe", from the whole population's mean answer."""
        raise NotImplementedError

    def check(self, setting: Setting) -> None:
        name = type(self).__name__
        if not setting.convex:
            raise InputError(
                f"{name} needs the exact curvature of fp.Logistic, fp.Softmax or fp.Ridge with their own "
                "loss. For any other model or loss, use fp.SAVIC()."
            )
        if setting.noisy or setting.compressed:
            raise InputError(
                f"{name} compares exact losses and gradients, which "
                f"{'noise' if setting.noisy else 'compression'} would spoil. "
                "Use fp.FedGD(), which needs no step size either."
            )
        if setting.asynchronous:
            raise InputError(
                f"{name} needs all clients to answer about the same point, which Buffered clients do not. "
                "Use fp.Cohort or fp.Bernoulli, or else fp.FedGD()."
            )

    def server_state(self, x: Tensor) -> State:
        blank = self.blank_answer(x) | {"diagonal": torch.zeros_like(x)}
        return {f"sum_{name}": entry for name, entry in blank.items()} | {
            "x": x,
            "probe": x.clone(),
            "value": x.new_full((len(x),), torch.inf),
            "gradient": torch.zeros_like(x),
            "scaling": torch.ones_like(x),
            "question": x.new_zeros(len(x)),
            "heard": x.new_zeros(len(x)),
            "failures": x.new_zeros(len(x)),
        }

    def client_state(self, x: Tensor) -> State:
        return {"answered": x.new_full((len(x),), -1.0)}

    def exchanges(self, server: State, round: int) -> Sequence[Exchange]:
        """One for each trial. Absences can leave stacked trials at different kinds of question."""
        kinds = self.questions(server)
        return [
            Exchange(name, trials=None if asks.all() else asks) for name, asks in kinds.items() if asks.any()
        ]

    def questions(self, server: State) -> State:
        """The trials that ask each kind of question."""
        return {"measure": server["value"].isinf(), "probe": ~server["value"].isinf()}

    def send(self, exchange: str, server: State) -> State:
        return {"x": server["probe"]} | {name: server[name] for name in ("question", "heard")}

    def reply(self, exchange: str, message: State, state: State, clients: Clients) -> State:
        (batch,) = clients.batches(Sampling(None, steps=1))
        new, after = state["answered"] != message["question"], state | {"answered": message["question"]}
        reply = self.answer(message, after, batch)
        if exchange == "measure":
            reply["diagonal"] = cast(CurvedBatch, batch).hessian_diagonal(torch.zeros_like(message["x"]))
        state.update(choose(new, after, state))
        zeros = dict.fromkeys(reply, message["x"].new_zeros(()))
        return choose(new, reply, zeros) | {"new": new.to(message["x"].dtype)}

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        share = summary.share[:, 0]
        sums = {
            name: server[name].addcmul(mean, share if mean.ndim == 1 else summary.share)
            for key, mean in summary.mean.items()
            if (name := f"sum_{key}") in server
        }
        heard, slack = server["heard"] + share * summary.mean["new"], torch.finfo(share.dtype).eps ** 0.7
        changed = sums | {"heard": heard}
        complete = (heard - 1).abs() <= slack
        if complete.any():
            mean = {name.removeprefix("sum_"): total for name, total in sums.items()}
            scaling = server["scaling"]
            if "diagonal" in mean:  # An unused feature has no curvature if there is no penalty.
                scaling = mean["diagonal"].where(mean["diagonal"] > 0, scaling)
            moved = self.advance(server | {"scaling": scaling}, mean) | {"scaling": scaling}
            moved["probe"] = moved["probe"].where(moved["probe"].isfinite().all(1, keepdim=True), moved["x"])
            changed |= choose(complete, moved, server)
        # A count that is off, because a transport lost a reply or a client forgot one, starts afresh.
        done = (heard >= 1 - slack) | (share >= 1 - slack)
        cleared = {name: torch.zeros_like(server[name]) for name in server if name.startswith("sum_")}
        cleared |= {"heard": torch.zeros_like(heard), "question": server["question"] + 1}
        return changed | choose(done, cleared, server | changed)


def dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)


def loss_change(server: State, mean: State) -> Tensor:
    """The probe's loss minus the accepted model's, or minus infinity if that is unknown.

    Near the optimum the difference drowns in rounding, but the slopes at both ends still give it.
    """
    move, difference = server["probe"] - server["x"], mean["value"] - server["value"]
    first_slope, last_slope = dot(server["gradient"], move), dot(mean["gradient"], move)
    drowned = difference.abs() <= torch.finfo(move.dtype).eps ** 0.7 * mean["value"].abs()
    # By convexity the change is at most the last slope.
    return torch.where(drowned, (first_slope + last_slope) / 2, difference.minimum(last_slope))


def shortening(slope: Tensor, change: Tensor) -> Tensor:
    """The share of a failed move to try next: the low point of the parabola through what is known."""
    return (slope / (2 * (slope - change))).nan_to_num(0.5).clamp(0.02, 0.5)


def accept(accepted: Tensor, server: State, mean: State) -> State:
    """The model, value and gradient after the probe is judged, and how many probes in a row have failed."""
    taken = {"x": server["probe"], "value": mean["value"], "gradient": mean["gradient"]}
    return choose(accepted, taken, server) | {"failures": (server["failures"] + 1) * ~accepted}
