"""The benchmarks' data: real images, decoded once for all processes, and seeded synthetic sets."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import interpolate

import fedpoint as fp

Pair = tuple[Tensor, Tensor]
TEST_ROWS = 2000


class Images(NamedTuple):
    """Where the image sets are. None lets `fp.datasets` find or download one."""

    fashion: Path | None
    cifar: Path | None
    scratch: Path

    def load(self, name: str) -> tuple[Pair, Pair]:
        decoded = self.scratch / f"{name}.safetensors"
        if not decoded.exists():
            data = (
                fp.datasets.cifar10(self.cifar)
                if name == "cifar"
                else fp.datasets.fashion_mnist(self.fashion)
            )
            save_file(dict(zip("abcd", (*data.train, *data.test), strict=True)), decoded)
        # A copy, so that no contender's clock covers paging the file in.
        x, y, x_test, y_test = (part.clone() for _, part in sorted(load_file(decoded).items()))
        return (x, y), (x_test, y_test)


@lru_cache(maxsize=1)
def clusters(rows: int, shape: Sequence[int], classes: int = 10) -> tuple[Pair, Pair]:
    """Overlapping Gaussian classes, as training and test data."""
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, *shape, generator=random)
    centres *= (2 * classes / centres[0].numel()) ** 0.5
    y = torch.randint(classes, (rows + TEST_ROWS,), generator=random)
    x = torch.randn(len(y), *shape, generator=random).add_(centres[y])
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


def correlated(rows: int, features: int, classes: int) -> tuple[Pair, Pair]:
    """`clusters` in float64, mixed so that a few directions hold most of the variance, as in photographs."""
    mixing = torch.linalg.qr(torch.randn(features, features, generator=torch.Generator().manual_seed(0))).Q
    spread = torch.arange(1, features + 1) ** -0.6
    mixing *= spread[:, None] / spread.square().mean().sqrt()
    train, test = (((x @ mixing).double(), y) for x, y in clusters(rows, (features,), classes))
    return train, test


def blotches(rows: int) -> tuple[Pair, Pair]:
    """`clusters` as 3 x 16 x 16 images of squares, which survive pooling."""
    train, test = ((interpolate(x, scale_factor=4), y) for x, y in clusters(rows, (3, 4, 4)))
    return train, test


def sentences(rows: int, length: int, vocabulary: int, classes: int) -> tuple[Pair, Pair]:
    """Token ids from a range that shifts with the class, as training and test data."""
    random = torch.Generator().manual_seed(0)
    y = torch.randint(classes, (rows + TEST_ROWS,), generator=random)
    x = torch.randint(vocabulary // 2, (len(y), length), generator=random)
    x += y[:, None] * (vocabulary // 2 // classes)
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])
