"""Array files as labelled data: NumPy's .npz, MNIST's IDX and CIFAR-10's binary batches."""

import gzip
import io
import math
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.lib import format as npy

from fedpoint.data.files import Files, reading
from fedpoint.data.labels import encode
from fedpoint.data.splits import Splits, check_values, hold_out, standardize
from fedpoint.errors import InputError

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
# Inputs and labels, then the same for testing.
_NPZ_LAYOUTS = (
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("x", "y", "x_test", "y_test"),
    ("images", "labels", "test_images", "test_labels"),
)

Part = tuple[np.ndarray, np.ndarray]


def base_name(name: str) -> str:
    return PurePosixPath(name).name.removesuffix(".gz")


def read_npz(path: Path, seed: int) -> Splits:
    with reading(path, ValueError, RuntimeError), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        layout = next((keys for keys in _NPZ_LAYOUTS if keys[0] in members), _NPZ_LAYOUTS[3])
        keys = layout if members.keys() & layout[2:] else layout[:2]
        if missing := [key for key in keys if key not in members]:
            raise InputError(
                f"{path} has no array {missing[0]!r}, only {list(members)}. Save it as np.savez(path, x=x, "
                "y=y), or with x_train, y_train, x_test and y_test."
            )
        check_values(str(path), sum(_count_values(archive, members[key]) for key in keys[::2]))
        check_values(str(path), sum(_count_values(archive, members[key]) for key in keys[1::2]))
        arrays = [npy.read_array(archive.open(members[key]), allow_pickle=False) for key in keys]
    return _from_parts(list(zip(arrays[::2], arrays[1::2], strict=True)), path, seed)


def _count_values(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} in {archive.filename} holds pickled Python objects, which are never loaded. "
            "Save it with .astype(float), or .astype(str) for labels."
        )
    return math.prod(shape) * math.ceil(dtype.itemsize / 8)


def read_idx(files: Files, source: object, classes: list[str] | None = None) -> Splits:
    arrays = []
    for name, content in _pick(files, IDX_FILES, source):
        with reading(f"{name} in {source}", ValueError):
            # Browsers unpack downloads without always renaming them.
            file = (
                gzip.GzipFile(fileobj=io.BytesIO(content))
                if content[:2] == b"\x1f\x8b"
                else io.BytesIO(content)
            )
            axes = 3 if "idx3" in name else 1
            if file.read(4) != bytes([0, 0, 8, axes]):
                raise ValueError("it does not start like an IDX file of bytes")
            shape = np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
            check_values(name, math.prod(shape))
            arrays.append(np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape))
    return _from_parts([(arrays[0], arrays[1]), (arrays[2], arrays[3])], source, classes=classes)


def read_cifar(files: Files, source: object) -> Splits:
    batches = []
    for name, content in _pick(files, CIFAR_FILES, source):
        with reading(f"{name} in {source}", ValueError):
            batches.append(np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32))
    parts = [
        (rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0]) for rows in (np.vstack(batches[:5]), batches[5])
    ]
    return _from_parts(parts, source, classes=CIFAR_CLASSES)


def _pick(files: Files, names: tuple[str, ...], source: object) -> list[tuple[str, bytes]]:
    picked = [[path for path in sorted(files) if base_name(path) == name] for name in names]
    for name, paths in zip(names, picked, strict=True):
        if not paths:
            raise InputError(f"{source} lacks the file {name}.")
        if len({PurePosixPath(path).parent for path in paths}) > 1:
            raise InputError(f"{source} holds both {paths[0]} and {paths[-1]}. Give the folder of one.")
    return [(paths[0], files[paths[0]]) for paths in picked]


def _from_parts(parts: list[Part], source: object, seed: int = 0, classes: list[str] | None = None) -> Splits:
    """Check and join a training part and, if there is one, a test part."""
    for name, (x, y) in zip(("training", "test"), parts, strict=False):
        _check_part(f"The {name} data of {source}", x, y, like=parts[0])
    x = np.concatenate([x for x, _ in parts])
    labels = np.concatenate([y.ravel() for _, y in parts])
    if classes is None:
        distinct = np.unique(labels)
        classes = (
            distinct.astype(np.int64 if distinct.dtype.kind == "f" else distinct.dtype).astype(str).tolist()
        )
        y = encode("labels", labels, len(x))
    elif (y := labels.astype(np.int64)).max() >= len(classes):
        raise InputError(f"{source} is damaged: it has label {y.max()}, but only {len(classes)} classes.")
    is_test = np.arange(len(x)) >= len(parts[0][0]) if len(parts) > 1 else hold_out(y, seed)
    if x.ndim == 3 and x.dtype == np.uint8:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    return standardize(x[:, None] if x.ndim == 1 else x, y, is_test, classes, axis=-1 if x.ndim == 3 else 1)


def _check_part(what: str, x: np.ndarray, y: np.ndarray, like: Part) -> None:
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise InputError(f"{what} must be rows of numbers, but has type {x.dtype} and shape {x.shape}.")
    if x.shape[1:] != like[0].shape[1:]:
        raise InputError(
            f"{what} has rows of shape {x.shape[1:]}, but training rows are {like[0].shape[1:]}."
        )
    if (x.dtype == np.uint8) != (like[0].dtype == np.uint8) and x.ndim > 2:
        raise InputError(f"{what} has pixels of type {x.dtype}, but training pixels are {like[0].dtype}.")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(f"{what} has {len(x):,} rows but labels of shape {y.shape}. Give one class per row.")
    if (y.dtype.kind in "biuf") != (like[1].dtype.kind in "biuf"):
        raise InputError(f"{what} has labels of type {y.dtype}, but training labels are {like[1].dtype}.")
    if x.dtype.kind == "f" and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise InputError(f"{what} has NaN or infinity in row {finite.argmin()}. Fill it in, or drop the row.")
    if y.dtype.kind == "f" and not (whole := np.isfinite(y) & (y == y.round())).all():
        row = whole.argmin()
        raise InputError(f"{what} has label {y.flat[row]} in row {row}. Classes are whole numbers or text.")
