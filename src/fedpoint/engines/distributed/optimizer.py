"""`LocalOptimizer`: a local method in your own training loop, with one client per rank."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fedpoint.conditions.compression import Compressor
from fedpoint.engines.distributed.batches import Closure, Loop
from fedpoint.engines.distributed.exchange import Wire
from fedpoint.engines.distributed.flat import Buffers, FlatParameters
from fedpoint.engines.distributed.groups import Group, GroupSteps, read_groups
from fedpoint.engines.distributed.joining import describe_tensors, find_team, start_alike
from fedpoint.engines.distributed.rounds import Rounds
from fedpoint.engines.distributed.saving import RankCheckpoint
from fedpoint.engines.links import Links
from fedpoint.engines.settings import describe
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.numbers import rate_at
from fedpoint.methods.protocol import Setting
from fedpoint.models.layout import named_tensors
from fedpoint.results.storage import StrPath


class LocalOptimizer(torch.optim.Optimizer):
    """Takes the method's local steps with no communication, and synchronizes the ranks after each round.

    All ranks start from rank 0's weights. With no process group, and outside torchrun, it is a single client.

    `params` are parameters or groups, as for any optimizer; a group may set `lr` and `weight_decay`.
    `weight` is this rank's weight in the means. `uplink` compresses updates, with randomness from `seed`.
    `timeout` is the longest wait for another rank in seconds, by default that of the process `group`.

    >>> opt = LocalOptimizer(model, SAVIC(lr=1e-3, local_steps=18))
    >>> for x, y in loader:
    ...     loss(model(x), y).backward()
    ...     opt.step()
    ...     opt.zero_grad()
    >>> opt.finish()
    """

    # GradScaler then calls `step` even after an overflow, which on one rank alone would desynchronize it.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        method: LocalMethod,
        *,
        params: Iterable[Any] | None = None,
        weight: float = 1.0,
        uplink: Compressor | None = None,
        seed: int = 0,
        group: Any = None,
        timeout: float | None = None,
    ) -> None:
        _check(model, method, weight, uplink, seed)
        self.model, self.method = model, method
        defaults = {"lr": rate_at("lr", method.lr, 0), "weight_decay": method.weight_decay}
        super().__init__(read_groups(model, params, method), defaults)
        chosen = [parameter for one in self.param_groups for parameter in one["params"]]
        if not set(map(id, chosen)) <= set(map(id, model.parameters())):
            raise InputError("params holds a tensor that is not a parameter of the model. Register it there.")
        self._trains = [(parameter, parameter.requires_grad) for parameter in chosen]
        flat = FlatParameters(model, chosen)
        team = find_team(flat.y.device, group, timeout)
        self.identity = {"model": describe_tensors(model, chosen), "ranks": team.size}
        self.identity |= describe({"method": method, "uplink": uplink, "seed": seed})
        weights = start_alike(team, model, self.identity, float(weight))
        flat.move_to(flat.layout.flatten(flat.parameters))
        wire = Wire(team, weights, Links(seed, uplink, mirror=method.mirror), method.aggregator, flat.y)
        stepping = GroupSteps(method, flat, self.param_groups)
        self._rounds = Rounds(stepping, Loop(model, flat, Buffers(model, flat.y)), wire)
        self.rank, self.ranks = team.rank, team.size

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return self._rounds.steps

    @property
    def rounds(self) -> int:
        """How many rounds have ended."""
        return self._rounds.round

    @property
    def dropped(self) -> list[tuple[int, int]]:
        """The round, counted from 1, and the rank of each reply that was left out for not being finite."""
        return list(self._rounds.dropped)

    @property
    def diverged(self) -> bool:
        """Whether the latest exchange dropped every reply, so that the model kept its last good weights."""
        return self._rounds.diverged

    @property
    def bytes_up(self) -> int:
        """The size of this rank's replies so far."""
        return self._rounds.wire.bytes_up

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """`torch.optim`'s wrapper takes a tenth of a small model's step, so it runs only if it has work."""
        watched = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: LocalOptimizer, *args: Any, **kwargs: Any) -> Any:
            is_watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd._profiler_enabled()
            )
            return (watched if is_watched else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Closure | None = None) -> Any:
        """One local step on the parameters' gradients. A round's last step also synchronizes.

        `closure` returns the loss on a new batch, and is called where the method needs a fresh statistic or
        curvature. If no backward pass came before, it also gives the step's gradient and the returned loss.
        """
        rounds, overflow = self._rounds, getattr(self, "found_inf", None)
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # `no_grad` would take 3% of a small model's training.
            if rounds.position == 0:
                self._begin_round()
            rounds.stepping.refresh(self.param_groups)
            rounds.loop.offer(closure, getattr(self, "grad_scale", None))
            rounds.step(skip=overflow is not None and bool(overflow))
            return rounds.loop.loss
        finally:
            torch._C._set_grad_enabled(had_grad)
            rounds.loop.offer(None, None)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in `torch.optim`, without the profiler's hooks, which take a tenth of a small model's step."""
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for parameter, _ in self._trains:
            parameter.grad = None

    def _begin_round(self) -> None:
        if any(parameter.requires_grad != trains for parameter, trains in self._trains):
            raise InputError(
                "A parameter was frozen or unfrozen. Call finish(), and make a new LocalOptimizer."
            )
        for group in self.param_groups:
            if group["scheduled"]:
                if "initial_lr" in group:
                    raise InputError("Both a scheduler and the method's function set lr. Use one of them.")
                group["lr"] = rate_at("lr", self.method.lr, self.rounds)

    @torch.no_grad()
    def finish(self) -> None:
        """Call this on each rank when it is out of data. It returns once all have, with the same weights.

        Steps of an unfinished round count. Training may go on afterwards, as after an epoch.
        """
        self._rounds.finish()

    def checkpoint(self, folder: StrPath, **others: Any) -> RankCheckpoint:
        """Continue from the folder's last complete checkpoint, if any. Call it, and `.save()`, on all ranks.

        It holds the model, this optimizer and the `others`: generators, or anything with a `state_dict`.

        >>> checkpoint = opt.checkpoint("runs/model", scheduler=scheduler)
        >>> for step in range(opt.steps, 1000):
        ...     train_one_step()
        ...     if opt.steps % 100 == 0:
        ...         checkpoint.save()
        """
        return RankCheckpoint(folder, self.identity, self._rounds, self.model, self, others)

    def add_param_group(self, param_group: Group) -> None:
        if hasattr(self, "_rounds"):
            raise InputError("The parameters are fixed at construction. Give all groups as params=.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """This rank's state at any step, weights included, as tensors and plain values."""
        return super().state_dict() | {"rounds": self._rounds.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "rounds" not in state_dict:
            raise InputError("This state is not from a LocalOptimizer. Load the model's weights alone.")
        self._rounds.check(state_dict["rounds"])
        super().load_state_dict({name: state_dict[name] for name in ("state", "param_groups")})
        self._rounds.load_state_dict(state_dict["rounds"])


def _check(
    model: nn.Module, method: LocalMethod, weight: float, uplink: Compressor | None, seed: int
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"LocalOptimizer takes the model itself, not a {type(model).__name__}, since it averages the "
            "buffers too. Give parameter groups as params=."
        )
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
        raise InputError("DistributedDataParallel communicates at every step. Pass the model without it.")
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"The model's {name} has no shape yet. Call the model once on a batch first.")
    if not isinstance(method, LocalMethod):
        raise InputError(
            f"LocalOptimizer needs a method with local steps, such as fp.SAVIC(lr=1e-3), not {method!r}."
        )
    if method.local_epochs is not None:
        raise InputError("An optimizer cannot see epochs. Give the method local_steps, not local_epochs.")
    if not isinstance(uplink, Compressor | None):
        raise InputError(f"uplink must be a compressor such as fp.Quantize(bits=8), not {uplink!r}.")
    check_number("weight", weight, least=0)
    check_count("seed", seed, 0)
    method.check(Setting(convex=False, compressed=uplink is not None))
