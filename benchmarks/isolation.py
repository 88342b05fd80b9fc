"""Run work in a fresh process. Nothing here may import PyTorch, which reads its thread count on import."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}


@contextmanager
def fresh_process(device: str, core: int | None = None) -> Iterator[Executor]:
    """One worker with empty compiler caches. For the CPU it has one thread, on `core` or the last one."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        ProcessPoolExecutor(1, spawn, _prepare, (device, core, caches)) as worker,
    ):
        yield worker


def _prepare(device: str, core: int | None, caches: str) -> None:
    # pfl takes a process of any other name for a DataLoader's worker, and will not train in it.
    multiprocessing.current_process().name = "MainProcess"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", caches)
    os.environ.setdefault("TRITON_CACHE_DIR", caches)
    if device == "cpu":
        os.environ.update(_ONE_THREAD)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0)) if core is None else core})
