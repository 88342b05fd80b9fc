"""The networks that federated benchmarks commonly train. They are plain modules that return logits."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from fedpoint.errors import InputError, check_count


class MLP(nn.Module):
    """Dense layers with ReLU between them, on flattened input. `MLP(784, 10, hidden=(64,))` is 784-64-10."""

    def __init__(self, features: int, classes: int, hidden: int | Sequence[int] = (200,)) -> None:
        super().__init__()
        widths = [features, *([hidden] if isinstance(hidden, int) else hidden)]
        check_count("features", features)
        check_count("classes", classes)
        for width in widths[1:]:
            check_count("Each hidden width", width)
        self.layers = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(widths):
            self.layers.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.layers.append(nn.Linear(widths[-1], classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class CNN(nn.Module):
    """conv3x3(32), conv3x3(64), max pool 2, dense 128, dense `classes`, with ReLU and Xavier weights.

    `shape` is one image's (channels, height, width). `dropout` adds 0.25 after the pool and 0.5 after the
    dense layer, which gives the network of pfl-research's CIFAR-10 benchmark.
    """

    def __init__(self, shape: Sequence[int], classes: int = 10, dropout: bool = False) -> None:
        super().__init__()
        if len(shape) != 3 or min(shape[1:]) < 6:
            raise InputError(
                f"CNN needs images of shape (channels, height, width), 6 x 6 or larger, not {tuple(shape)}. "
                "For other data use MLP."
            )
        check_count("classes", classes)
        channels, height, width = shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            *([nn.Dropout(0.25)] if dropout else []),
            nn.Flatten(),
            nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
            nn.ReLU(),
            *([nn.Dropout(0.5)] if dropout else []),
            nn.Linear(128, classes),
        )
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class ResNet18(nn.Module):
    """ResNet-18 (He et al., 2016) for small images: the stem is one 3x3 convolution, with no max pool."""

    def __init__(self, classes: int = 10, channels: int = 3) -> None:
        super().__init__()
        check_count("classes", classes)
        check_count("channels", channels)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = _normalized_convolution(channels, widths[0], size=3, stride=1)
        self.blocks = nn.Sequential(*(_ResidualBlock(*pair) for pair in pairwise(widths)))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


class _ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut. A block that widens also halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        widens = outputs != inputs
        self.first = _normalized_convolution(inputs, outputs, size=3, stride=2 if widens else 1)
        self.second = _normalized_convolution(outputs, outputs, size=3, stride=1)
        self.shortcut = (
            _normalized_convolution(inputs, outputs, size=1, stride=2) if widens else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _normalized_convolution(inputs: int, outputs: int, *, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
