"""The Triton kernels against PyTorch's layers in float64. Triton's interpreter runs them without a GPU."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpoint.models import derivatives, rewrites, tracing
from fedpoint.models.objective import Objective

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.fixture
def exact_convolutions():
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    yield
    convolutions.fp32_precision = before


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def convolution_errors(channels, outputs, side, taps, window, dtype):
    from fedpoint.models.kernels.convolution import convolve

    generator = torch.Generator().manual_seed(0)
    shapes = (3, 5, channels, side, side + 1), (3, outputs, channels, *taps), (3, outputs)
    inputs = [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found = convolve(*inputs, window, False)
    lanes = zip(*doubles, strict=True)
    expected = torch.stack([functional.conv2d(*lane, window[:2], window[2:4], window[4:]) for lane in lanes])
    slopes = torch.randn(found.shape, generator=generator).to(found)
    gradients = (
        torch.autograd.grad(found, inputs, slopes),
        torch.autograd.grad(expected, doubles, slopes.double()),
    )
    return [error(found.detach(), expected.detach()), *map(error, *gradients, strict=True)]


@pytest.mark.parametrize(
    "case",
    [
        (3, 32, 9, (3, 3), [1, 1, 0, 0, 1, 1]),
        (32, 80, 7, (3, 3), [2, 2, 1, 1, 1, 1]),
        (6, 5, 11, (5, 2), [1, 3, 2, 0, 1, 2]),
        (16, 16, 4, (1, 1), [2, 2, 0, 0, 1, 1]),
    ],
)
def test_convolution_and_its_gradients(case, exact_convolutions):
    assert max(convolution_errors(*case, torch.float32)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 10), (torch.bfloat16, 7)])
def test_convolution_on_tensor_cores_is_as_exact_as_their_format(dtype, bits):
    assert max(convolution_errors(32, 64, 14, (3, 3), [1, 1, 1, 1, 1, 1], dtype)) < 2**-bits


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(10, 1100, 130), (1, 70, 1901)])
def test_thin_products(rows, inputs, outputs):
    from fedpoint.models.kernels.products import multiply_into, thin_product

    torch.manual_seed(0)
    shapes = (2, rows, inputs), (2, outputs, inputs), (2, rows, outputs)
    x, weight, slopes = (torch.randn(shape, device=DEVICE) for shape in shapes)
    assert error(thin_product(x, weight.mT), x.double() @ weight.double().mT) < 1e-6
    assert error(thin_product(slopes, weight), slopes.double() @ weight.double()) < 1e-6
    for add in (True, False):
        expected = slopes.double().mT @ x.double() + add * weight
        multiply_into(weight, slopes.mT, x, add)
        assert error(weight, expected) < 1e-6


def test_a_wrong_update_is_refused_before_its_first_use(monkeypatch):
    from fedpoint.models.kernels import products

    check = products.check_against_pytorch.__wrapped__
    check(torch.device(DEVICE))
    monkeypatch.setattr(
        products, "multiply_into", lambda target, left, right, add: target.copy_(left @ right)
    )
    with pytest.raises(RuntimeError, match="differs from PyTorch's"):
        check(torch.device(DEVICE))


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(2, 4, 1).requires_grad_(False)
        self.first, self.second = nn.Conv2d(4, 8, 3, padding="same"), nn.Conv2d(8, 6, 3, bias=False)
        self.head = nn.Linear(6 * 3 * 3, 4)

    def forward(self, x):
        x = functional.relu(self.second(self.first(self.frozen(x)).relu_()))
        return self.head(functional.max_pool2d(x, 2).view(len(x), -1))


def test_fused_graph_gives_the_gradients_of_the_plain_model(exact_convolutions):
    from fedpoint.models.kernels import layers

    torch.manual_seed(0)
    objective = Objective(Viewing(), None, None, (None, None), DEVICE, False)
    function, layout = derivatives.stacked(objective), objective.layout
    parameters = layout.views(0.3 * torch.randn(5, layout.size, device=DEVICE))
    leaves = [torch.randn(5, 3, 2, 9, 9, device=DEVICE), torch.randint(4, (5, 3), device=DEVICE)]
    arguments = torch.ones(5, device=DEVICE), parameters, [], leaves
    examples = [tracing._resized(layout, arguments, width) for width in (2, 3)]
    traces = [tracing._trace(function, one, layers.REPLACEMENTS, layers.fuse_relus) for one in examples]
    module = rewrites.for_any_width(traces, (2, 3))
    assert "relu" not in module.code
    assert module.code.count("aten.threshold_backward") == 1
    expected = derivatives.loss_and_gradients(function, *arguments)
    assert max(map(error, tracing._call(module.forward, *arguments), expected, strict=True)) < 1e-5
