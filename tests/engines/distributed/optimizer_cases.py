"""What three ranks do with a LocalOptimizer. Run it under torchrun, with a folder for the reports."""

import io
import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from engines.distributed.problems import clients, network, train, weights
from engines.distributed.processes import error_of, report
from torch import nn
from torch.nn.functional import cross_entropy

import fedpoint as fp
from fedpoint.engines.distributed.team import Team

SIZES, ROUNDS = (7, 20, 12), 3
STEPS = {"local_steps": 3, "batch_size": None}
SCALINGS = ("adam", "rmsprop", "adagrad", "adahessian", "oasis", "none")
METHODS = {
    **{
        f"{scaling}-{scope}": fp.SAVIC(lr=0.003, scaling=scaling, scope=scope, **STEPS)
        for scaling in SCALINGS
        for scope in ("global", "local")
    },
    "fresh-squares": fp.SAVIC(lr=0.01, statistic="fresh-squares", weight_decay=0.1, **STEPS),
    "fresh-mean": fp.SAVIC(lr=0.01, statistic="fresh-mean", correct_drift=True, **STEPS),
    "clipped": fp.SAVIC(lr=0.01, clip=0.1, weight_decay=0.1, outer=fp.Nesterov(), **STEPS),
    "certified": fp.SAVIC.certified(lr=0.01, floor=0.1, ceiling=2.0, **STEPS),
    "fedavg": fp.FedAvg(lr=0.1, **STEPS),
    "functions": fp.FedAvg(lr=lambda r: 0.1 * r, local_steps=lambda r: 2 + r, momentum=0.5, batch_size=None),
    "zeroth-order": fp.FedAvg(lr=0.01, gradient=fp.ZerothOrder(2, 0.01), **STEPS),
    "median": fp.FedAvg(lr=0.1, aggregate=fp.Median(), **STEPS),
    "trimmed": fp.FedAvg(lr=0.1, aggregate=fp.TrimmedMean(0.34), **STEPS),
    "clipped-mean": fp.FedAvg(lr=0.1, aggregate=fp.ClippedMean(0.05), **STEPS),
    "diloco": fp.DiLoCo(lr=0.01, weight_decay=0.1, **STEPS),
    **{
        kind.__name__: kind(lr=0.1, **STEPS)
        for kind in (fp.Scaffold, fp.FedProx, fp.FedVARP, fp.FedAdam, fp.FedYogi, fp.FedAdagrad)
    },
}
RUNS = {
    **{name: (method, None, False) for name, method in METHODS.items()},
    **{
        f"{name}, BatchNorm": (METHODS[name], None, True)
        for name in ("adam-global", "fresh-mean", "oasis-local")
    },
    "quantized": (METHODS["adam-global"], fp.Quantize(4), True),
    "top-k": (METHODS["diloco"], fp.TopK(0.2), False),
    "rand-k": (METHODS["FedVARP"], fp.RandK(0.5), False),
    "rounded median": (METHODS["median"], fp.Round(1e-3), False),
}
RANK = int(os.environ.get("RANK", 0))
DATA = clients(SIZES)[RANK]


def simulated_run(name, group):
    if RANK not in range(3 if group is None else 2):
        return None
    method, uplink, norm = RUNS[name]
    model = network(seed=RANK, norm=norm)
    opt = fp.LocalOptimizer(model, method, weight=SIZES[RANK], uplink=uplink, group=group)
    while opt.rounds < ROUNDS:
        train(model, opt, DATA, 1)
    return weights(model), opt.bytes_up


def scalars(**values):
    return nn.ParameterDict(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    )


def unused_parameters(pair):
    if RANK == 2:
        return None
    model = scalars(a=1.0, b=10.0)
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=1), group=pair)
    opt.step()
    # Rank 0 uses only a and arrives at a=1, b=10. Rank 1 uses only b and arrives at a=2, b=20.
    with torch.no_grad():
        model["a"].add_(RANK)
    (0 * model["a"] if RANK == 0 else -10 * model["b"]).backward()
    opt.step()
    return model["a"].item(), model["b"].item()


def bad_update(uplink):
    model = scalars(a=0.0)
    opt = fp.LocalOptimizer(model, fp.Scaffold(lr=1.0, local_steps=1), uplink=uplink)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (-model["a"] * (1.0, 3.0, torch.nan)[RANK]).backward()
        opt.step()
        state = {name: entry.item() for name, entry in opt.state_dict()["rounds"]["client"].items()}
        first = model["a"].item(), opt.dropped, opt.diverged, state, str(caught[0].message)
        (model["a"] * torch.inf).backward()
        opt.step()
    return first, (model["a"].item(), opt.diverged)


def buffers():
    model = nn.BatchNorm1d(1, momentum=1.0)
    model.register_buffer("unset", torch.tensor(torch.nan))
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("constant", torch.full((1000,), 0.1 + RANK))
    opt = fp.LocalOptimizer(model, fp.FedAdam(server_lr=0.1, local_steps=1))
    for _ in range(3 + RANK):
        model(torch.tensor([[-0.05], [0.05]]) + 5 * RANK).sum().backward()
    opt.step()
    return dict(model.named_buffers()), opt.bytes_up


def buffers_that_move_on_one_rank():
    model = scalars(a=0.0)
    model.register_buffer("first", torch.zeros(1, dtype=torch.float64))
    model.register_buffer("second", torch.zeros(2, dtype=torch.float64))
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=1))
    (-RANK * model["a"]).backward()
    if RANK:
        (model.first if RANK == 1 else model.second).add_(6 * RANK)
    opt.step()
    return model["a"].item(), model.first.tolist(), model.second.tolist(), opt.bytes_up


def collectives():
    """How often a rank waits for the others in the third round."""
    counts, run = [], Team._run
    for model in (network(norm=True), nn.Sequential(network(), fp.MLP(3, 3, 4000).double())):
        opt = fp.LocalOptimizer(model, METHODS["adam-global"])
        train(model, opt, DATA, 6)
        with mock.patch.object(Team, "_run", autospec=True, side_effect=run) as counted:
            train(model, opt, DATA, 3)
        counts.append(counted.call_count)
    return counts


def unequal_data(name):
    model = network(norm=True)
    opt, epochs = fp.LocalOptimizer(model, METHODS[name]), []
    for _ in range(2):
        train(model, opt, DATA, (0, 4, 8)[RANK])
        opt.finish()
        epochs.append(weights(model))
    return torch.stack(epochs), opt.rounds


class Halving(fp.methods.Aggregator):
    def prepare(self, updates):
        return updates.mul_(0.5)


def prepared_once():
    model = scalars(a=0.0)
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=1, aggregate=Halving()))
    if RANK:
        (-model["a"]).backward()
        opt.step()
    opt.finish()
    return model["a"].item()


def last_steps():
    model = scalars(a=0.0)
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=4), weight=(1, 3, 5)[RANK])
    (-model["a"]).backward()
    for _ in range((2, 5, 0)[RANK]):
        opt.step()
    opt.finish()
    return model["a"].item()


def saved_in_mid_round(name):
    def build():
        model = network(norm=True)
        method = type(METHODS[name])(**{"lr": 0.01, "local_steps": 4})
        opt = fp.LocalOptimizer(model, method, uplink=fp.TopK(0.5))
        return model, opt, torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)

    parts, file = build(), io.BytesIO()
    train(*parts[:2], DATA, 6, parts[2])
    torch.save([part.state_dict() for part in parts], file)
    train(*parts[:2], DATA, 6, parts[2])
    straight, (model, opt, scheduler) = weights(parts[0]), build()
    for part, state in zip((model, opt, scheduler), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    course = []
    for _ in range(6):
        train(model, opt, DATA, 1, scheduler)
        course.append((opt.steps, opt.rounds, opt.param_groups[0]["lr"]))
    return straight, weights(model), course


def overflow_on_one_rank():
    model = network().float()
    opt, scaler = fp.LocalOptimizer(model, METHODS["adam-global"]), torch.amp.GradScaler("cpu")
    for step in range(6):
        loss = cross_entropy(model(DATA[0].float()), DATA[1])
        scaler.scale(loss * (torch.inf if step == 0 or (step, RANK) == (4, 1) else 1)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    return weights(model), opt.rounds, opt.dropped


def later_start():
    model = scalars(a=0.0)
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=1, outer=fp.Nesterov(0.5, 0.0)))
    model.load_state_dict({"a": torch.tensor(10.0 + RANK)})
    (-model["a"]).backward()
    opt.step()
    return model["a"].item()


def mismatches():
    odd, frozen = RANK == 1, network()
    frozen[0].bias.requires_grad_(not odd)
    attempts = {
        "shape": (nn.Linear(*((2, 3) if odd else (3, 2)), bias=False), fp.FedAvg()),
        "frozen": (frozen, fp.FedAvg()),
        "method": (network(), fp.FedAvg(local_steps=3 + odd)),
    }
    return {name: error_of(fp.LocalOptimizer, *arguments) for name, arguments in attempts.items()}


def traffic():
    """The bytes that this process writes to its sockets in local steps, and in a whole round."""
    written = {}
    for name, uplink in {"plain": None, "quantized": fp.Quantize(2)}.items():
        model = nn.Linear(500, 500)
        opt = fp.LocalOptimizer(model, fp.FedAvg(local_steps=5), uplink=uplink)
        model(torch.ones(500)).square().sum().backward()
        dist.barrier()
        counts = [psutil.Process().io_counters().write_chars]
        for steps in (4, 1):
            for _ in range(steps):
                opt.step()
            counts.append(psutil.Process().io_counters().write_chars)
        written[name] = counts[1] - counts[0], counts[2] - counts[0]
    return written


def checkpoints(folder):
    def run(folder, lengths, saves):
        model = network(norm=True)
        opt = fp.LocalOptimizer(model, METHODS["diloco"])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(opt, [2, 6])
        checkpoint, start = opt.checkpoint(folder, scheduler=scheduler), opt.steps
        while opt.steps < lengths[RANK]:
            train(model, opt, DATA, 1, scheduler)
            if opt.steps in saves:
                checkpoint.save()
        opt.finish()
        return start, weights(model)

    def lose(slot):
        if RANK == 1:
            (folder / f"rank-1-{slot}" / "checkpoint.safetensors").unlink()

    results = [run(folder, (8, 4, 8), (2, 5)), run(folder, (8, 4, 8), ())]
    lose("a")
    results.append(run(folder, (8, 4, 8), ()))
    lose("b")
    return results, error_of(run, folder, (8, 4, 8), ())


def lonely_save(folder):
    model = network()
    opt = fp.LocalOptimizer(model, METHODS["fedavg"])
    checkpoint = opt.checkpoint(folder)
    return error_of(checkpoint.save) if RANK == 0 else error_of(train, model, opt, DATA, 3)


def hung_rank():
    model = network()
    dist.barrier()
    opt = fp.LocalOptimizer(model, METHODS["fedavg"], timeout=3)
    began, error = time.monotonic(), None
    if RANK != 2:
        error = error_of(train, model, opt, DATA, 3), time.monotonic() - began, weights(model)
    dist.barrier()
    return error


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    pair = dist.new_group([0, 1])
    cases = {
        **{f"{name}, 3": partial(simulated_run, name, None) for name in RUNS},
        **{f"{name}, 2": partial(simulated_run, name, pair) for name in RUNS},
        "unused": partial(unused_parameters, pair),
        "bad": partial(bad_update, None),
        "bad, compressed": partial(bad_update, fp.TopK(1.0)),
        **{
            f"unequal {name}": partial(unequal_data, name)
            for name in ("adam-global", "oasis-global", "median")
        },
        **{
            f"saved {name}": partial(saved_in_mid_round, name)
            for name in ("adam-global", "diloco", "Scaffold")
        },
        "checkpoints": partial(checkpoints, folder / "saves"),
        "lonely save": partial(lonely_save, folder / "lonely"),
    }
    plain = [buffers, buffers_that_move_on_one_rank, collectives, last_steps, overflow_on_one_rank]
    plain += [prepared_once, later_start, mismatches, traffic, hung_rank]
    report(cases | {case.__name__: case for case in plain}, folder, RANK)
    dist.destroy_process_group()
