"""Checkpoints for any engine: saved state, the check that it is the same run, and a tidy Ctrl-C."""

import hashlib
import json
import re
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Self

from torch import Tensor

from fedpoint.errors import InputError
from fedpoint.results import storage

_WORK_PER_SAVE = 40
"""Seconds of work between saves, for each second that a save takes."""
_BYTECODE = sys.implementation.cache_tag


class Checkpoint:
    """A run's saved state in a folder, which it keeps locked until it is closed or collected.

    `identity` holds, as JSON values, every setting and data fingerprint that decides the run's course.
    A folder whose checkpoint has another identity is refused.

        with Checkpoint("runs/first", {"seed": 0, "data": fingerprint([x, y])}) as checkpoint:
            state = checkpoint.load() or start()
            while not finished(state):
                with deferred_interrupt():
                    state = advance(state)
                    if checkpoint.due():
                        checkpoint.save(state)
            checkpoint.save(state)
    """

    def __init__(self, folder: storage.StrPath, identity: Mapping[str, Any]) -> None:
        self.folder = Path(folder).expanduser()
        self._identity = json.loads(storage.to_json(dict(identity)))
        self._writer = storage.Writer(self.folder)
        try:
            self.run_id = self._writer.run_id = self._stored_run_id() or uuid.uuid4().hex
        except BaseException:
            self.close()
            raise
        self._next_save = -float("inf")
        self._due_since: float | None = None

    def _stored_run_id(self) -> str | None:
        owner = storage.owner(self.folder)
        if owner is None:
            return None
        header = storage.read_checkpoint_header(self.folder)
        if header is None or header["run_id"] != owner:
            raise InputError(
                f"{self.folder} holds a finished run with no checkpoint to continue. Choose another folder."
            )
        stored = header.get("identity")
        differences = list(_differences(stored, self._identity, ""))
        if differences and header.get("bytecode") != _BYTECODE:
            differences = list(_differences(_portable(stored), _portable(self._identity), ""))
            if not differences:
                message = (
                    f"{self.folder} was saved under another version of Python or fedpoint, so your own code "
                    "cannot be compared with what it was then. All else is the same, and the run continues."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        if differences:
            raise InputError(
                f"{self.folder} holds a run with other settings or data: {'; '.join(differences)}. "
                "Restore them to continue that run, or choose another folder."
            )
        return owner

    def load(self) -> dict[str, Tensor] | None:
        """The last saved state, on the CPU, or None if there is none yet."""
        path = storage.locate(self._writer.folder, storage.CHECKPOINT)
        return storage.read_tensors(path) if path.exists() else None

    def save(self, state: Mapping[str, Tensor]) -> None:
        """Replace the saved state. After a crash or an OSError the folder holds the old state or the new."""
        start = time.monotonic() if self._due_since is None else self._due_since
        self._due_since = None
        header = {"format": storage.FORMAT, "run_id": self.run_id, "identity": self._identity}
        header["bytecode"] = _BYTECODE
        with self._writer.transaction("the checkpoint") as staging:
            storage.write_tensors(staging / storage.CHECKPOINT, state, {"fedpoint": json.dumps(header)})
        end = time.monotonic()
        self._next_save = end + _WORK_PER_SAVE * (end - start)

    def due(self) -> bool:
        """Whether saving now keeps checkpoints to a few percent of the run's time.

        A save is timed from the call that found it due, so that gathering the state counts too.
        """
        now = time.monotonic()
        self._due_since = now if now >= self._next_save else None
        return self._due_since is not None

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _portable(value: Any, name: str = "") -> Any:
    """An identity without its digests of bytecode, nor the `bias=` that older layers leave unsaid."""
    if isinstance(value, dict):
        return {key: _portable(entry, key) for key, entry in value.items()}
    if isinstance(value, list):
        return [_portable(entry) for entry in value]
    if not isinstance(value, str):
        return value
    if name in ("code", "model's code") and re.fullmatch("[0-9a-f]{8}", value):
        return None
    return re.sub(", bias=(True|False)" if name == "architecture" else ", [0-9a-f]{8}$", "", value)


def _differences(stored: Any, given: Any, path: str) -> Iterator[str]:
    """A setting that is None counts as absent, so a new option does not shut out older checkpoints."""
    if stored == given:
        return
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            inner = f"{path}.{key}" if path else key
            yield from _differences(stored.get(key), given.get(key), inner)
    else:
        before, after = ("absent" if value is None else repr(value) for value in (stored, given))
        yield f"{path} was {_excerpt(before, after)} and is now {_excerpt(after, before)}"


def _excerpt(text: str, other: str, width: int = 120) -> str:
    """The text or, if it is long, its part around the first difference from the other."""
    if len(text) <= width:
        return text
    first = next((i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(other))
    start = max(0, min(first, len(text)) - width // 2)
    return "..." * (start > 0) + text[start : start + width] + "..." * (start + width < len(text))


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A short digest of the tensors' dtypes, shapes and values, whatever their device and strides."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(storage.raw_bytes(tensor).numpy().data)
    return digest.hexdigest()[:16]


class _Deferral:
    """A handler of SIGINT that notes the first signal and passes on the second."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.waiting = not self.waiting
        if not self.waiting:
            self.handler(number, frame)


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends. A second Ctrl-C interrupts at once.

    It does nothing off the main thread, inside another such block, or where Python does not handle Ctrl-C.
    """
    handler = signal.getsignal(signal.SIGINT)
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or not callable(handler) or isinstance(handler, _Deferral):
        yield
        return
    deferral = _Deferral(handler)
    signal.signal(signal.SIGINT, deferral)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if deferral.waiting:
        handler(signal.SIGINT, None)
