"""The example's transformer on two ranks with a slow link between them. Run as a module, it is one rank."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import fedpoint as fp
from examples.transformer import METHOD, LanguageModel, draw_batch, read_windows

CONTENDERS = ("fedpoint", "PostLocalSGD", "DDP")
TARGET_LOSS = 2.5
ADAM_LR = 3e-3
"""The best for DDP of 1e-3, 3e-3, 6e-3 and 1e-2."""
_MOST_SECONDS = {"fedpoint": 25, "PostLocalSGD": 25, "DDP": 100}
_DDP_CHECKS_EVERY = 10


class Host(NamedTuple):
    prefix: list[str]
    """What runs a command there."""
    interface: str


@contextmanager
def limited_hosts(megabits: int) -> Iterator[list[Host]]:
    """Two new network namespaces that reach only each other. It takes root, `ip` and `tc`."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True, capture_output=True)

    names = [f"fedpoint-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            run(f"ip -n {name} address add 192.0.2.{number}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev wire root tbf rate {megabits}mbit burst 128kb latency 200ms")
        yield [Host(["ip", "netns", "exec", name], "wire") for name in names]


def race(hosts: list[Host], contenders: list[str]) -> list[dict[str, Any]]:
    """Each contender's seconds, steps and bytes until the validation loss is at most the target."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            command = [*host.prefix, sys.executable, "-m", __name__, folder, str(rank), *contenders]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": host.interface}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        if any(process.wait(sum(_MOST_SECONDS.values()) + 90) for process in ranks):
            raise RuntimeError("A rank failed.")
        return json.loads((Path(folder) / "rows.json").read_text())


def _equip(contender: str, model: LanguageModel) -> tuple[torch.nn.Module, torch.optim.Optimizer, int]:
    """The model to call, its optimizer, and the steps after which the ranks have the same weights."""
    if contender == "fedpoint":
        return model, fp.LocalOptimizer(model, METHOD), METHOD.local_steps
    adam = torch.optim.Adam(model.parameters(), ADAM_LR)
    if contender == "DDP":
        # Small buckets let the gradients travel while the backward pass goes on.
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), adam, _DDP_CHECKS_EVERY
    from torch.distributed.optim import PostLocalSGDOptimizer

    averager = PeriodicModelAverager(METHOD.local_steps, warmup_steps=METHOD.local_steps - 1)
    return model, PostLocalSGDOptimizer(adam, averager), METHOD.local_steps


def _train(contender: str, rank: int) -> dict[str, Any]:
    """Start-up and validation are off the clock. Bytes are what this rank wrote to its sockets."""
    torch.manual_seed(0)
    model, (training, validation) = LanguageModel(), read_windows(None)
    own, generator = training.chunk(2)[rank], torch.Generator().manual_seed(rank)
    trained, opt, stretch = _equip(contender, model)
    steps, verdict = 0, torch.tensor([torch.inf, 0.0])
    written = psutil.Process().io_counters().write_chars
    while verdict[0] > TARGET_LOSS and verdict[1] < _MOST_SECONDS[contender]:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(stretch):
            trained(draw_batch(own, generator)).backward()
            opt.step()
            opt.zero_grad()
        verdict[1] += time.perf_counter() - began
        steps += stretch
        with torch.no_grad():
            verdict[0] = model(validation.long())
        dist.all_reduce(verdict, dist.ReduceOp.MAX)
    megabytes = (psutil.Process().io_counters().write_chars - written) / 1e6
    loss, seconds = verdict.tolist()
    return {"contender": contender, "seconds": seconds, "steps": steps, "megabytes": megabytes, "loss": loss}


def _serve(folder: Path, rank: int, contenders: list[str]) -> None:
    if len(cores := sorted(os.sched_getaffinity(0))) > 1:
        os.sched_setaffinity(0, {cores[-1 - rank]})
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    rows = [_train(contender, rank) for contender in contenders]
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
