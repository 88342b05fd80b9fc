"""Classification data, standardized and ready to train on.

train, test, classes = fp.datasets.load("digits")
clients = fp.partition(train, 10, fp.Dirichlet(0.3))
"""

import os
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from fedpoint.data.arrays import CIFAR_FILES, IDX_FILES, base_name, read_cifar, read_idx, read_npz
from fedpoint.data.files import download, existing, read_files
from fedpoint.data.images import is_image, read_images
from fedpoint.data.splits import Splits, hold_out, standardize
from fedpoint.errors import InputError, check_count

__all__ = ["NAMES", "Splits", "cifar10", "digits", "fashion_mnist", "images", "load", "npz"]

type Location = str | os.PathLike[str]

NAMES = ("digits", "fashion-mnist", "cifar10")

_DIGITS = "sklearn/datasets/data/digits.csv.gz"
_FASHION_INSTALLED = Path("/usr/share/datasets/fashion-mnist")
_FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_FASHION_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_CIFAR_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
_CIFAR_PICKLE = "data_batch_1"


def load(name_or_path: Location, seed: int = 0, *, size: int | None = None) -> Splits:
    """One of `NAMES`, or a path that one of the loaders here reads. `seed` picks a missing test part.

    With `size`, it is a folder or an archive of images, which are scaled as `images` scales them.
    """
    if size is not None:
        if name_or_path in NAMES or Path(name_or_path).suffix.lower() == ".npz":
            raise InputError(f"Only image files can be given another size, and {name_or_path} holds arrays.")
        return images(name_or_path, seed, size=size)
    if isinstance(name_or_path, str):
        match name_or_path.lower().replace("-", "").replace("_", ""):
            case "digits":
                return digits(seed)
            case "fashionmnist":
                return fashion_mnist()
            case "cifar10":
                return cifar10()
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise InputError(f"{path} is neither an existing path nor one of {', '.join(NAMES)}.")
    return npz(path, seed) if path.suffix.lower() == ".npz" else _read_folder_or_archive(path, seed)


def digits(seed: int = 0) -> Splits:
    """scikit-learn's 1,797 handwritten digits, as 1 x 8 x 8 images. Needs no download."""
    # Importing scikit-learn for its loader would take a second.
    table = np.loadtxt(str(distribution("scikit-learn").locate_file(_DIGITS)), delimiter=",")
    x, y = table[:, :-1], table[:, -1].astype(np.int64)
    return standardize(x.reshape(-1, 1, 8, 8), y, hold_out(y, seed), list("0123456789"))


def fashion_mnist(path: Location | None = None) -> Splits:
    """Fashion-MNIST from a folder of its four IDX files. Default: Debian's copy, or else a download."""
    if path is None and (_FASHION_INSTALLED / f"{IDX_FILES[0]}.gz").exists():
        path = _FASHION_INSTALLED
    if path is None:
        for name, md5 in zip(IDX_FILES, _FASHION_MD5, strict=True):
            folder = download(f"{_FASHION_URL}/{name}.gz", md5, "fashion-mnist").parent
    else:
        folder = existing(path)
    files = read_files(folder, lambda name: base_name(name) in IDX_FILES)
    return read_idx(files, folder, _FASHION_CLASSES.split(","))


def cifar10(path: Location | None = None) -> Splits:
    """CIFAR-10 from its binary version or from image folders, packed or not. Default: a download."""
    return _read_folder_or_archive(
        download(_CIFAR_URL, _CIFAR_MD5, "cifar10") if path is None else existing(path)
    )


def images(path: Location, seed: int = 0, *, size: int | None = None) -> Splits:
    """A folder, tar or zip archive of `CLASS/NAME.jpg`, or of `train/CLASS/...` and `test/CLASS/...`.

    `size` scales each image and crops its middle to a square of that many pixels.
    """
    if size is not None:
        check_count("size", size)
    return read_images(read_files(existing(path), is_image), path, size, seed)


def npz(path: Location, seed: int = 0) -> Splits:
    """A NumPy archive with arrays `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`."""
    return read_npz(existing(path), seed)


def _read_folder_or_archive(path: Path, seed: int = 0) -> Splits:
    known = {*IDX_FILES, *CIFAR_FILES, _CIFAR_PICKLE}
    files = read_files(path, lambda name: is_image(name) or base_name(name) in known)
    found = {base_name(name) for name in files if not is_image(name)}
    if found.intersection(CIFAR_FILES):
        return read_cifar(files, path)
    if found.intersection(IDX_FILES):
        return read_idx(files, path)
    if found:
        raise InputError(f"{path} is CIFAR-10's pickled version, which is never loaded. Use {_CIFAR_URL}.")
    return read_images(files, path, None, seed)
