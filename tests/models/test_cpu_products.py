"""Large float32 products through oneDNN, against PyTorch's own in float64."""

import copy

import pytest
import torch
from small_federations import assert_same_weights, plain_fedavg, seeded, trace_at_once
from torch import nn
from torch.autograd import forward_ad

import fedpoint as fp
from fedpoint.models import cpu_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Take oneDNN on any processor and for small sizes, and count how often."""
    seen, real = [], cpu_products._by_onednn
    monkeypatch.setattr(cpu_products, "BLAS_IS_NARROW", True)
    monkeypatch.setattr(cpu_products, "has_small_kernels", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(cpu_products, "_FEWEST_MULTIPLICATIONS", 2**12)
    monkeypatch.setattr(cpu_products, "_by_onednn", lambda *factors: seen.append(1) or real(*factors))
    return seen


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def layers(bias=True):
    own = seeded(lambda: nn.Linear(24, 16, bias))
    reference = copy.deepcopy(own).double()
    cpu_products.quicken_dense_layers([own])
    return own, reference


@pytest.mark.parametrize(
    "arrange", [lambda m: m[:, :24], lambda m: m[:24].T, lambda m: m[:1, :24].expand(48, -1)]
)
def test_factors_may_have_any_layout(arrange, calls):
    first, second = seeded(lambda: torch.randn(2, 48, 48))
    left, right, bias = arrange(first), arrange(second).T, first[:, 0]
    assert_near(cpu_products.product(left, right, bias), left.double() @ right.double() + bias)
    assert len(calls) == 1


@pytest.mark.filterwarnings("error")
def test_a_stack_of_small_products_keeps_an_overflow_to_its_lane():
    left, right = seeded(lambda: torch.randn(2, 9, 40, 40))
    left[0] = 3e38
    found = cpu_products.stacked_product(left[:, :20], right.mT)
    assert not found[0].isfinite().all()
    assert_near(found[1:], left[1:, :20].double() @ right[1:].mT.double())


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("lanes", [(), (3,)])
def test_a_product_lands_in_its_target_and_nowhere_else(lanes, add):
    shapes = (5, 64 * 100), (10, 64), (10, 100 * 3)
    memory, slopes, x = seeded(lambda: [torch.randn(*lanes, *shape) for shape in shapes])
    target = memory[..., 1:4, :].view(*lanes, 64, 300)
    expected = memory.double()
    expected[..., 1:4, :].view_as(target).mul_(add).add_(slopes.double().mT @ x.double())
    if not add:
        target.fill_(torch.nan)
    assert cpu_products.multiply_into(target, slopes.mT, x, add)
    assert_near(memory, expected)
    assert not lanes or not cpu_products.multiply_into(target.mT, x.mT, slopes, add)


@pytest.mark.parametrize("bias", [True, False])
def test_a_dense_layer_keeps_its_first_and_second_derivatives(bias, calls):
    def derivatives(layer):
        x = seeded(lambda: torch.randn(3, 5, 24)).to(layer.weight.dtype).requires_grad_()
        inputs = [x, *layer.parameters()]
        first = torch.autograd.grad(layer(x).relu_().square().mean(), inputs)
        slopes = torch.autograd.grad(layer(x).tanh().mean(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)

    assert_near(*map(derivatives, layers(bias)))
    assert len(calls) >= 3


def test_transforms_and_other_precisions_keep_the_plain_layer(calls):
    (own, reference), x = layers(), seeded(lambda: torch.randn(2, 32, 24))
    assert_near(torch.vmap(own)(x), reference(x.double()))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(own(forward_ad.make_dual(x, x))).tangent
    assert_near(tangent, x.double() @ reference.weight.T)
    with torch.autocast("cpu", torch.bfloat16):
        assert own(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        own(x.mT)
    assert not calls


@pytest.mark.parametrize("mode", ["sequential", "stacked"])
@pytest.mark.parametrize("compile", [False, None])
def test_a_run_matches_a_plain_loop_and_leaves_the_result_plain(mode, compile, calls, monkeypatch):
    def build():
        frozen = nn.Linear(64, 64).requires_grad_(False)
        return nn.Sequential(frozen, nn.Tanh(), nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 3))

    clients = seeded(lambda: [(torch.randn(20, 64), torch.randint(3, (20,))) for _ in range(3)])
    trace_at_once(monkeypatch)
    method = fp.FedAvg(lr=0.1, local_steps=2, batch_size=None)
    result = fp.simulate(seeded(build), clients, method, rounds=2, mode=mode, compile=compile)
    assert bool(calls) == ((mode, compile) != ("stacked", False))
    assert_same_weights(result.model, plain_fedavg(seeded(build), clients, rounds=2, lr=0.1, steps=2), 1e-6)
    assert not any("forward" in vars(part) for part in result.model.modules())
