"""Read the files of a folder or an archive into memory, or download one into the user's cache."""

import hashlib
import http.client
import lzma
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedpoint.errors import InputError

MOST_FILES = 2_000_000
MOST_BYTES = 2**32

type Files = dict[str, bytes]
type _Entries = Iterator[tuple[str, int, Callable[[], bytes]]]
_DAMAGE = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)


def existing(path: str | os.PathLike[str]) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise InputError(f"{found} does not exist.")
    return found


@contextmanager
def reading(name: object, *errors: type[Exception]) -> Iterator[None]:
    """Turn the errors of a damaged file into one that names it."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *errors)
    try:
        yield
    except InputError:
        raise
    except damage as error:
        raise InputError(f"{name} is damaged or cannot be read: {error}") from error


def read_files(path: Path, wanted: Callable[[str], bool]) -> Files:
    """The wanted files by relative path, without hidden ones. Nothing is written to disk."""
    files: Files = {}
    total = 0
    with reading(path, RuntimeError):  # An encrypted zip archive raises a RuntimeError.
        for count, (name, size, read) in enumerate(_entries(path), 1):
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            keep = bool(parts) and not any(map(_is_hidden, parts)) and wanted(parts[-1])
            # Skipping a member of an archive takes as long as reading it.
            total += size if keep or path.is_file() else 0
            if count > MOST_FILES or total > MOST_BYTES:
                raise InputError(
                    f"{path} holds more than {MOST_FILES:,} files or {MOST_BYTES / 2**30:g} GiB, which is "
                    "the limit. Pass larger data to fedpoint as a Dataset."
                )
            if keep:
                files["/".join(parts)] = read()
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _entries(path: Path) -> _Entries:
    if path.is_dir():
        return _folder_entries(path, "", frozenset())
    if tarfile.is_tarfile(path):
        return _tar_entries(path)
    if zipfile.is_zipfile(path):
        return _zip_entries(path)
    raise InputError(f"{path} is not a folder, nor a whole tar or zip archive.")


def _folder_entries(folder: Path, prefix: str, above: frozenset[Path]) -> _Entries:
    if (real := folder.resolve()) in above:  # A link back to a folder that contains it.
        return
    for path in folder.iterdir():
        if _is_hidden(path.name):
            continue
        if path.is_dir():
            yield from _folder_entries(path, f"{prefix}{path.name}/", above | {real})
        else:
            yield prefix + path.name, path.stat().st_size if path.exists() else 0, path.read_bytes


def _tar_entries(path: Path) -> _Entries:
    with tarfile.open(path) as archive:
        for member in archive:
            if not member.isdir():
                yield member.name, member.size, partial(_read_member, archive, member)
        # tarfile takes a damaged or missing header for the end. Reading on also verifies the checksum.
        padding = archive.fileobj.read(2**24) if archive.fileobj else b""
        if not padding or any(padding):
            raise EOFError("the archive breaks off before its end mark")


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    position = archive.fileobj.tell()
    try:
        content = archive.extractfile(member)
    except KeyError:
        content = None
    if content is None:
        raise InputError(f"{member.name} is a link to a file outside the archive. Pack it with tar -h.")
    data = content.read()
    if not member.isfile():  # Following a link moved the position from which the end is checked.
        archive.fileobj.seek(max(position, archive.offset))
    return data


def _zip_entries(path: Path) -> _Entries:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, partial(archive.read, member)


def download(url: str, md5: str, folder: str) -> Path:
    """The cached copy of `url`. A file enters the cache only whole and with the right checksum."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedpoint", folder)
    target = cache / url.rpartition("/")[2]
    if target.exists() and _md5(target) == md5:
        return target
    remedy = "Try again, or fetch the data yourself and give its path."
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
            partial_file = Path(scratch, target.name)
            with urllib.request.urlopen(url, timeout=30) as response, partial_file.open("wb") as file:
                shutil.copyfileobj(response, file)
            if (found := _md5(partial_file)) != md5:
                raise InputError(f"The download of {url} has checksum {found}, not {md5}. {remedy}")
            partial_file.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} into {cache}: {error}. {remedy}") from error
    return target


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
