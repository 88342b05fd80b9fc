"""Where a simulation's other ranks come from: torchrun, or worker processes on this machine."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from datetime import timedelta
from typing import Any

import torch

from fedpoint.engines.distributed.team import Launch, LostRank, Team, gloo_team, torchrun_store
from fedpoint.engines.distributed.workers import local_team
from fedpoint.engines.simulator.options import Options
from fedpoint.engines.simulator.sharding import ShardedFederation
from fedpoint.errors import InputError
from fedpoint.results.storage import to_json
lazy from fedpoint.engines.simulator.simulation import Simulation

JOIN_TIMEOUT = timedelta(minutes=2)
ROUND_TIMEOUT = timedelta(minutes=30)
_LEADER_ONLY = ("test", "metrics", "tolerance", "checkpoint", "progress", "device")
_meetings = itertools.count()


@contextmanager
def spread(simulation: Simulation) -> Iterator[Callable[[int], int | None]]:
    """Share the rounds run within the block. Gives `ShardedFederation.agree`."""
    federation = simulation._federation
    assert isinstance(federation, ShardedFederation)
    with ExitStack() as stack:
        if federation.team is None and (launch := simulation.launch) is not None:
            team = _join(launch)
            stack.callback(team.close)
            _start_alike(team, simulation)
            stack.enter_context(federation.working_with(team))
        elif federation.team is None and not simulation._finished:
            team = stack.enter_context(local_team(simulation.workers, _follow, *_orders(simulation)))
            stack.enter_context(federation.working_with(team))
        yield federation.agree


def _join(launch: Launch) -> Team:
    store = torchrun_store(f"simulation {next(_meetings)}")
    store.set(f"here {launch.rank}", "")
    try:
        store.wait([f"here {rank}" for rank in range(launch.size)], JOIN_TIMEOUT)
    except RuntimeError:
        raise LostRank(
            f"Under torchrun, workers= spreads a simulation over all {launch.size} ranks, but not all of "
            f"them began it within {JOIN_TIMEOUT.total_seconds():g} seconds. Run it on every rank, or leave "
            "workers out to run it on this rank alone."
        ) from None
    return gloo_team(store, launch.rank, launch.size, ROUND_TIMEOUT)


def _start_alike(team: Team, simulation: Simulation) -> None:
    """Refuse ranks that describe different runs, and give all the state of rank 0."""
    first, *others = team.gather_json({key: to_json(one) for key, one in simulation._identity().items()})
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            raise InputError(
                f"Ranks 0 and {rank} differ in their {', '.join(differing)}. Give every rank the same "
                "model, clients and settings, and seed whatever draws them."
            )
    state = team.broadcast_state(simulation.state_dict())
    if team.rank:
        simulation.load_state_dict(state)


def _orders(simulation: Simulation) -> tuple[Any, ...]:
    """The arguments of `_follow`."""
    names = [field.name for field in fields(Options) if field.name not in _LEADER_ONLY]
    arguments = {name: getattr(simulation, name) for name in (*names, "clients", "method")}
    device = simulation._assembly.device
    devices = [str(device)]
    if device.type == "cuda" and torch.device(simulation.device or "cuda").index is None:
        count = torch.cuda.device_count()
        devices = [f"cuda:{(device.index + offset) % count}" for offset in range(count)]
    progress = simulation._history.rounds, simulation._guesses.state_dict()
    return simulation._assembly.models, arguments, devices, progress


def _follow(
    rank: int, connect: Callable[[], Team], models: Any, arguments: Any, devices: list[str], progress: Any
) -> None:
    """A worker's life: the same simulation without evaluation, in the rounds that rank 0 asks for."""
    model = models[0] if len(models) == 1 else iter(models).__next__
    simulation = Simulation(model, device=devices[rank % len(devices)], **arguments)
    federation = simulation._federation
    assert isinstance(federation, ShardedFederation)
    done, state = progress
    if callable(simulation.clients) and done > 1:
        simulation._move_to(done - 1)
    simulation._guesses.load_state_dict(state)
    with federation.working_with(connect()):
        while (round := federation.agree()) is not None:
            simulation._train(round)
