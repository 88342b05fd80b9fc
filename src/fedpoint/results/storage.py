"""A run folder on disk: who owns it, its lock, and writes that survive a crash."""

import gc
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedpoint.errors import InputError

type StrPath = str | os.PathLike[str]

FORMAT = 2
CHECKPOINT = "checkpoint.safetensors"
DESCRIPTION = "run.json"
MODEL = "model.safetensors"
DETAILS = "details.safetensors"
HISTORY = "history.csv"
REPORT = "report.html"

_LOCK = ".fedpoint-lock"
_PARTIAL = ".fedpoint-partial"
_COMPLETE = ".fedpoint-complete"


def locate(folder: Path, name: str) -> Path:
    """The newest version of a file, also after a crash that left a finished write half moved into place."""
    waiting = folder / _COMPLETE / name
    return waiting if waiting.exists() else folder / name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a missing or damaged file raises into a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"Cannot read {path}: it is missing, damaged or not from fedpoint ({error})."
        ) from error


def read_description(folder: Path) -> dict[str, Any] | None:
    path = locate(folder, DESCRIPTION)
    if not path.exists():
        return None
    with reading(path):
        return _checked(path, json.loads(path.read_bytes()))


def read_checkpoint_header(folder: Path) -> dict[str, Any] | None:
    path = locate(folder, CHECKPOINT)
    if not path.exists():
        return None
    with reading(path):
        return _checked(path, read_metadata(path))


def read_metadata(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fedpoint"])


def _checked(path: Path, header: dict[str, Any]) -> dict[str, Any]:
    if header["format"] > FORMAT:
        raise InputError(
            f"{path} has format {header['format']}, and this fedpoint reads up to {FORMAT}. Upgrade fedpoint."
        )
    return header | {"run_id": header["run_id"]}


def owner(folder: Path) -> str | None:
    """The id of the run in the folder. Refuses a folder where a run would overwrite unknown files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    description = read_description(folder)
    if description is None:
        strangers = [name for name in (MODEL, DETAILS, HISTORY, REPORT) if (folder / name).exists()]
        if strangers:
            raise InputError(
                f"{folder} holds {', '.join(strangers)}, which a run would overwrite. Choose another folder."
            )
    header = description or read_checkpoint_header(folder)
    return None if header is None else str(header["run_id"])


def read_tensors(path: Path) -> dict[str, Tensor]:
    # Copies, since the tensors are views of a mapped file that a later write replaces.
    with reading(path), safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write tensors of any device and layout. Those that share memory are each stored in full."""
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().to_dense().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone(memory_format=torch.contiguous_format) if storage in storages else tensor
        storages.add(storage)
    save_file(plain, path, metadata)
    # safetensors makes files that only their owner can read, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def raw_bytes(tensor: Tensor) -> Tensor:
    """The bytes of a tensor's values, in order, as uint8 on the CPU."""
    plain = tensor.detach().cpu().to_dense().resolve_conj().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


class Writer:
    """The one writer of a folder. The system releases its lock when the process ends, however it ends."""

    _open: ClassVar[WeakValueDictionary[Path, Writer]] = WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.run_id: str | None = None
        owner(folder)  # Before anything is made in a folder that may be someone else's.
        self._lock = FileLock(self.folder / _LOCK, timeout=0, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._acquire()
            shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)
            self._move_into_place()
        except Timeout:
            raise InputError(
                f"{folder} is in use by a run that is still going, in this process or another. "
                "Let that run end, or choose another folder."
            ) from None
        except OSError as error:
            self._lock.release()
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
        self._open[self.folder] = self

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            gc.collect()  # An abandoned simulation may live on in a reference cycle.
            self._lock.acquire()

    def close(self) -> None:
        if self._lock.is_locked:
            self._open.pop(self.folder, None)
            self._lock.release()

    @classmethod
    @contextmanager
    def for_run(cls, folder: Path, run_id: str) -> Iterator[Writer]:
        """The writer that this run's checkpoint has open, or else a new one."""
        if getattr(cls._open.get(folder.resolve()), "run_id", None) == run_id:
            yield cls._open[folder.resolve()]
            return
        writer = cls(folder)
        try:
            yield writer
        finally:
            writer.close()

    @contextmanager
    def transaction(self, what: str) -> Iterator[Path]:
        """Yield an empty folder. The files written there replace their namesakes, all of them or none.

        One rename marks them complete. From then on `locate` finds them, and the next writer ends the move.
        """
        if not self._lock.is_locked:
            raise InputError(f"Cannot write {what}: {self.folder} has been closed.")
        partial = self.folder / _PARTIAL
        try:
            self._move_into_place()
            partial.mkdir()
            yield partial
            for path in (*partial.iterdir(), partial):
                _flush(path)
            partial.rename(self.folder / _COMPLETE)
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"Could not write {what} to {self.folder}: {error}. What was saved before is intact. "
                "If the disk is full, free some space and try again."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._move_into_place()

    def _move_into_place(self) -> None:
        complete = self.folder / _COMPLETE
        if complete.exists():
            # run.json goes first: it is what marks the other files as a run's.
            for path in sorted(complete.iterdir(), key=lambda path: path.name != DESCRIPTION):
                path.replace(self.folder / path.name)
            complete.rmdir()
            _flush(self.folder)


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON. Arrays become lists, NaN becomes null, and an infinity the text "Infinity"."""
    plain = json.loads(
        json.dumps(value, default=_plain), parse_constant=lambda name: None if name == "NaN" else name
    )
    return json.dumps(plain, indent=indent)


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(
        f"Settings and notes must be JSON values, and a {type(value).__name__} is not: {value!r}."
    )
