"""Limited-memory BFGS on the pooled objective."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpoint.errors import check_count
from fedpoint.methods.exact import MOST_FAILURES, ExactMethod, accept, dot, loss_change, shortening
from fedpoint.methods.protocol import Batch, State, Summary, choose

_SUFFICIENT_DECREASE = 1e-4


@dataclass(frozen=True, kw_only=True)
class LBFGS(ExactMethod):
    """Quasi-Newton steps for the built-in convex models, with no step size to tune.

    In a round, each client makes one pass over its rows and sends its loss and gradient. The server probes
    `x - H gradient`, where `H` is the inverse of the Hessian's diagonal, corrected by the last `memory`
    steps. If the loss does not fall, the next round probes a shorter step.

    >>> simulate(Logistic(30), clients, LBFGS(), rounds=500, tolerance=1e-6)
    """

    memory: int = 100

    def __post_init__(self) -> None:
        check_count("memory", self.memory)

    def server_state(self, x: Tensor) -> State:
        pairs = {name: x.new_zeros(len(x), self.memory, x.shape[1]) for name in ("moves", "gradient_changes")}
        return super().server_state(x) | pairs

    def answer(self, message: State, state: State, batch: Batch) -> State:
        # The engine reports the mean loss anyway. Only when some clients were counted before is that no use.
        x, heard = message["x"], message["heard"]
        value = batch.losses([x])[0] if heard.any() else torch.zeros_like(heard)
        return {"value": value, "gradient": batch.gradient(x)}

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        summary.mean["value"] = summary.mean["value"].where(server["heard"] > 0, summary.mean["loss"])
        return super().update(exchange, server, summary)

    def advance(self, server: State, mean: State) -> State:
        move, gradient_change = server["probe"] - server["x"], mean["gradient"] - server["gradient"]
        slope, change = dot(server["gradient"], move), loss_change(server, mean)
        accepted = change <= _SUFFICIENT_DECREASE * slope
        changed = accept(accepted, server, mean)

        curved = dot(move, gradient_change) > torch.finfo(move.dtype).eps ** 0.5 * slope.abs()
        pairs = {
            name: torch.cat([server[name][:, 1:], newest[:, None]], 1)
            for name, newest in (("moves", move), ("gradient_changes", gradient_change))
        }
        pairs = choose(accepted & curved, pairs, server)
        direction = _inverse_hessian_times(changed["gradient"], server["scaling"], **pairs)
        fraction = shortening(slope, change)
        changed["probe"] = changed["x"] + torch.where(accepted[:, None], -direction, fraction[:, None] * move)

        stuck = (changed["failures"] >= MOST_FAILURES) | ~(dot(changed["gradient"], direction) >= 0)
        changed |= pairs
        if stuck.any():
            anew = {name: torch.zeros_like(entry) for name, entry in pairs.items()}
            anew |= {"probe": changed["x"], "value": torch.full_like(change, torch.inf)}
            changed |= choose(stuck, anew, changed)
        return changed


def _inverse_hessian_times(
    vector: Tensor, scaling: Tensor, moves: Tensor, gradient_changes: Tensor
) -> Tensor:
    """The two-loop recursion as two triangular solves. Pairs come oldest first, empty ones as zeros."""
    products = (moves @ gradient_changes.mT).triu_()
    curvatures, newest = products.diagonal(0, 1, 2), gradient_changes[:, -1]
    size = torch.where(curvatures[:, -1] > 0, curvatures[:, -1] / dot(newest, newest / scaling), 1)
    curvatures.masked_fill_(curvatures <= 0, 1)
    first = torch.linalg.solve_triangular(products, moves @ vector[..., None], upper=True)
    scaled = (vector[..., None] - gradient_changes.mT @ first) * (size[:, None] / scaling)[..., None]
    remainder = curvatures[..., None] * first - gradient_changes @ scaled
    return (scaled + moves.mT @ torch.linalg.solve_triangular(products.mT, remainder, upper=False))[..., 0]
