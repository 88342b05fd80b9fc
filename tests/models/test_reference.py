import pytest
import torch
from torch import nn

import fedpoint as fp


@pytest.mark.parametrize(
    ("make", "shape", "parameters"),
    [
        (lambda: fp.MLP(784, 10), (1, 28, 28), 785 * 200 + 201 * 10),
        (lambda: fp.MLP(5, 10, hidden=(4, 3)), (5,), 6 * 4 + 5 * 3 + 4 * 10),
        (lambda: fp.MLP(5, 10, hidden=()), (5,), 60),
        (lambda: fp.CNN((1, 28, 28)), (1, 28, 28), 320 + 18_496 + 9_217 * 128 + 1_290),
        (lambda: fp.CNN((3, 32, 32), dropout=True), (3, 32, 32), 896 + 18_496 + 12_545 * 128 + 1_290),
        (lambda: fp.CNN((1, 7, 9)), (1, 7, 9), 320 + 18_496 + 129 * 128 + 1_290),
        (fp.ResNet18, (3, 8, 8), 11_173_962),
    ],
)
def test_sizes(make, shape, parameters):
    model = make()
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model(torch.zeros(2, *shape)).shape == (2, 10)


def test_dropout_is_optional():
    def rates(model):
        return [layer.p for layer in model.modules() if isinstance(layer, nn.Dropout)]

    assert rates(fp.CNN((1, 8, 8))) == []
    assert rates(fp.CNN((1, 8, 8), dropout=True)) == [0.25, 0.5]


def test_resnet_reduces_32_pixels_to_4():
    model = fp.ResNet18(channels=1)
    assert model.blocks(model.stem(torch.zeros(1, 1, 32, 32))).shape == (1, 512, 4, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fp.CNN((64,)), "use MLP"),
        (lambda: fp.CNN((1, 5, 5)), "6 x 6"),
        (lambda: fp.MLP(4, 2, hidden=(0,)), "hidden width"),
        (lambda: fp.ResNet18(classes=0), "classes"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(fp.InputError, match=message):
        make()
