"""Real processes for these tests. A script defines cases, and each rank reports what they gave it."""

import os
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(HERE.parents[1]),
}
if sys.platform == "linux":
    ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"


@contextmanager
def running(*arguments, **options):
    """A Python process, which ends with the block along with all that it started."""
    command = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(
        command, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for one in (*process.children(recursive=True), process):
                one.kill()
        process.communicate()


def python(*arguments, **options):
    with running(*arguments, **options) as process:
        output, _ = process.communicate(timeout=400)
        assert process.returncode == 0, output
    return output


def torchrun(ranks, *arguments, restarts=0):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    return python(*launcher, *options, *arguments)


def report(cases, folder, rank):
    """Run the cases in turn, and leave their results for `Reports`."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = "result", case()
        except Exception:
            results[name] = "error", traceback.format_exc()
    torch.save(results, Path(folder) / f"report-{rank}.pt")


class Reports:
    """`reports[name]` is each rank's result of that case."""

    def __init__(self, folder):
        self.ranks = [torch.load(path) for path in sorted(folder.glob("report-*.pt"))]

    def __getitem__(self, name):
        for kind, text in (rank[name] for rank in self.ranks):
            assert kind == "result", text
        return [rank[name][1] for rank in self.ranks if rank[name][1] is not None]


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
