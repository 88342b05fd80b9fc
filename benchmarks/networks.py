"""Small models of the kinds that stack less easily than dense layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

VOCABULARY, LENGTH, CLASSES, WIDTH = 400, 24, 4, 48


class Transformer(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(LENGTH, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(x) + self.positions).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.recurrence = kind(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrence(self.tokens(x))[0].mean(1))


class Cells(nn.Module):
    """A recurrence written step by step, with a weight-normalized head."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.cell = nn.Embedding(VOCABULARY, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, CLASSES))

    def forward(self, x: Tensor) -> Tensor:
        state = None
        for token in self.tokens(x).unbind(1):
            state = self.cell(token, state)
        return self.head(state)


class Branching(nn.Module):
    """A 20-32-10 network that branches on its data, so it can be neither stacked nor traced."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(20, 32), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.hidden(x).relu()
        return self.head(hidden / 2 if hidden.max() > 50 else hidden)


def bag_of_words(words: int = 50_000) -> nn.Module:
    """A batch touches under 1% of its table."""
    return nn.Sequential(nn.EmbeddingBag(words, 32, sparse=True), nn.Linear(32, CLASSES))


def dense_bag_of_words() -> nn.Module:
    """A table of middling size, with PyTorch's default dense gradient."""
    return nn.Sequential(nn.EmbeddingBag(10_000, 32), nn.Linear(32, CLASSES))


def normalized_cnn(normalization: Callable[[int], nn.Module]) -> nn.Module:
    """For 3 x 16 x 16 images."""
    layers = []
    for inputs, outputs in ((3, 16), (16, 32)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            normalization(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


class Adapted(nn.Module):
    """A frozen dense layer beside a trainable one of low rank."""

    def __init__(self, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.kaiming_normal_(self.frozen.weight)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return (self.frozen(x) + self.up(self.down(x))).relu()


def adapted_backbone() -> nn.Module:
    return nn.Sequential(Adapted(784, 512), Adapted(512, 512), Adapted(512, 512), nn.Linear(512, 10))
