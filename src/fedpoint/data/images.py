"""Image files in a folder for each class, as labelled arrays."""

import io
import unicodedata
from itertools import takewhile

import numpy as np
lazy from PIL import Image, ImageOps, UnidentifiedImageError

from fedpoint.data.files import Files, reading
from fedpoint.data.splits import Splits, check_values, hold_out, standardize
from fedpoint.errors import InputError

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# The last three cannot be read. They are listed so that they are refused, not skipped as stray files.
_SUFFIXES = tuple(
    f".{end}"
    for end in [
        "jpg",
        "jpeg",
        "jfif",
        "png",
        "bmp",
        "gif",
        "ppm",
        "pgm",
        "tif",
        "tiff",
        "webp",
        "avif",
        "heic",
        "heif",
    ]
)
_TRAIN = ("train", "training")
_HELD_OUT = ("test", "testing", "val", "valid", "validation")

_SIZE_OPTION = "as with --image-size 64 or datasets.images(path, size=64)"


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_images(files: Files, source: object, size: int | None, seed: int) -> Splits:
    if not (names := sorted(filter(is_image, files))):
        raise InputError(
            f"{source} holds no images. Expected CLASS/NAME.jpg, or train/CLASS/ and test/CLASS/."
        )
    labelled, held_out = _layout(names, source)
    classes = sorted({label for name, label in labelled.items() if name not in held_out})
    if unknown := set(labelled.values()).difference(classes):
        raise InputError(f"{source} has test images of class {min(unknown)!r}, but no training images of it.")
    number = {label: index for index, label in enumerate(classes)}
    y = np.array([number[label] for label in labelled.values()])
    is_test = np.array([name in held_out for name in labelled]) if held_out else hold_out(y, seed)
    return standardize(_decode(files, list(labelled), size), y, is_test, classes)


def _layout(names: list[str], source: object) -> tuple[dict[str, str], set[str]]:
    """The class of each image to load, and the images that the folders set aside for testing."""
    folders = {name: tuple(unicodedata.normalize("NFC", name).split("/")[:-1]) for name in names}
    levels = zip(*set(folders.values()), strict=False)
    wrappers = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    folders = {name: folder[wrappers:] for name, folder in folders.items()}
    tops = {folder[0].lower() for folder in folders.values() if folder}
    test = next((part for part in _HELD_OUT if part in tops), None) if tops.intersection(_TRAIN) else None
    depth = 1 if test else 0
    labelled, held_out = {}, set()
    for name, folder in folders.items():
        part = folder[0].lower() if folder else None
        if test and part in _HELD_OUT and part != test:
            continue
        if len(folder) <= depth or (test and part not in (*_TRAIN, test)):
            layout = f"train/CLASS/ or {test}/CLASS/" if test else "a folder for each of two classes or more"
            raise InputError(f"{name} in {source} has no class: images belong in {layout}.")
        labelled[name] = folder[depth]
        if test and part == test:
            held_out.add(name)
    return labelled, held_out


def _decode(files: Files, names: list[str], size: int | None) -> np.ndarray:
    """`[images, channels, height, width]`, with one channel only if every image is gray."""
    arrays: list[np.ndarray] = []
    colored = False
    for name in names:
        with reading(name, ValueError, SyntaxError, Image.DecompressionBombError):
            try:
                image = Image.open(io.BytesIO(files[name]), formats=_FORMATS)
            except UnidentifiedImageError:
                raise OSError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
            colored = colored or Image.getmodebase(image.mode) != "L"
            values = len(names) * (3 if colored else 1) * (size**2 if size else image.width * image.height)
            check_values(f"Images like {name}", values, f"Shrink them, {_SIZE_OPTION}.")
            arrays.append(_pixels(image, size))
        if arrays[-1].shape[:2] != arrays[0].shape[:2]:
            first, last = (f"{array.shape[1]} x {array.shape[0]}" for array in (arrays[0], arrays[-1]))
            raise InputError(
                f"{name} is {last} pixels, but {names[0]} is {first}. Give all images one size, "
                f"{_SIZE_OPTION}."
            )
    shape = (len(arrays), 3 if colored else 1, *arrays[0].shape[:2])
    x = np.empty(shape, np.result_type(*{array.dtype for array in arrays}))
    for row, array in enumerate(arrays):
        x[row] = array.transpose(2, 0, 1) if array.ndim == 3 else array
    return x


def _pixels(image: Image.Image, size: int | None) -> np.ndarray:
    """The image as a viewer shows it: upright, on white, from 0 to 255."""
    if "exif" in image.info or image.format != "JPEG":
        ImageOps.exif_transpose(image, in_place=True)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode.startswith(("I", "F")):  # More than 8 bits, which a conversion would clip.
        image = Image.fromarray(np.asarray(image, np.float32) / 257)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            mode
        )
    elif image.mode != mode:
        image = image.convert(mode)
    return np.asarray(ImageOps.fit(image, (size, size)) if size else image)
