"""Worker processes on this machine. Run as a program, this module is one of them.

They are new interpreters: a fork would inherit PyTorch's threads in a broken state, and multiprocessing's
spawn would run the user's script again. Their task comes through a pipe, whose closing ends them.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from fedpoint.engines.distributed import copying
from fedpoint.engines.distributed.team import LostRank, Team, gloo_team

# A dead process is noticed at once, and a live one may be waiting for someone at a notebook.
_PATIENCE = timedelta(days=20)
_LENGTH_BYTES = 8


@contextmanager
def local_team(size: int, task: Callable[..., None], *arguments: Any) -> Iterator[Team]:
    """This process as rank 0, and others that call `task(rank, connect, *arguments)`.

    `connect()` gives them their team. PyTorch's threads are split among all, and an error in one of the
    others is raised here.
    """
    threads = torch.get_num_threads()
    share = max(1, threads // size)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedpoint-")))
        processes = [stack.enter_context(_started(folder, rank, size, share)) for rank in range(1, size)]
        _hand_over(processes, (task, arguments))
        store = _store(folder)
        torch.set_num_threads(share)
        stack.callback(torch.set_num_threads, threads)
        try:
            while not store.check([f"ready {rank}" for rank in range(1, size)]):
                if any(process.poll() is not None for process in processes):
                    raise LostRank("A worker ended before it could start.")
                time.sleep(0.01)
            yield gloo_team(store, 0, size, _PATIENCE, loopback=True)
        except LostRank:
            if (cause := _cause(store, processes)) is None:
                raise
            raise cause from None


def _store(folder: Path) -> dist.Store:
    return dist.FileStore(str(folder / "store"), -1)


@contextmanager
def _started(folder: Path, rank: int, size: int, threads: int) -> Iterator[subprocess.Popen[bytes]]:
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-P", "-u", "-m", __name__, str(folder), str(rank), str(size), str(threads)]
    # A session of its own keeps Ctrl-C for the parent, which may want to finish the round.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def _hand_over(processes: list[subprocess.Popen[bytes]], work: Any) -> None:
    settings = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    payload = copying.pack((settings, work))
    for process in processes:
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # The wait for it to be ready reports that.
            process.stdin.write(payload.tell().to_bytes(_LENGTH_BYTES))
            process.stdin.write(payload.getbuffer())
            process.stdin.flush()


def _cause(store: dist.Store, processes: list[subprocess.Popen[bytes]]) -> BaseException | None:
    """Why a worker was lost. The first to fail leaves its error just after it drops its connections."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        if store.check(["error"]):
            return cloudpickle.loads(store.get("error"))
        for rank, process in enumerate(processes, 1):
            if process.poll() and not store.check(["error"]):
                return LostRank(
                    f"Worker {rank} ended with status {process.returncode}. If the system ended it for "
                    "lack of memory, use fewer workers: each holds a copy of the data."
                )
        time.sleep(0.01)
    return None


def _portable(error: Exception, rank: int) -> bytes:
    note = f"In worker {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    try:
        cloudpickle.loads(payload := cloudpickle.dumps(error))
    except Exception:
        return cloudpickle.dumps(RuntimeError(note))
    return payload


def _serve(folder: Path, rank: int, size: int, threads: int) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    def connect() -> Team:
        store.set(f"ready {rank}", "")
        return gloo_team(store, rank, size, _PATIENCE, loopback=True)

    torch.set_num_threads(threads)
    store, pipe = _store(folder), sys.stdin.buffer
    payload = io.BytesIO(pipe.read(int.from_bytes(pipe.read(_LENGTH_BYTES))))
    watcher = threading.Thread(target=end_with_parent)
    watcher.start()
    try:
        (dtype, precision), (task, arguments) = copying.unpack(payload)
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)
        task(rank, connect, *arguments)
    except LostRank:
        pass
    except Exception as error:
        with suppress(RuntimeError):  # The folder has gone with the parent.
            store.compare_set("error", "", _portable(error, rank))  # type: ignore[arg-type]
    except BaseException:
        os._exit(1)
    watcher.join()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), *map(int, sys.argv[2:]))
