"""The fused kernel takes the same step as the parts that it stands for."""

import pytest
import torch

import fedpoint as fp
from fedpoint.methods.fused import FusedAdam

# With a floor of 1e-8, the shared momentum of a unit that is dead at one client would magnify all rounding.
LOCAL = {"scope": "local", "additive_floor": True, "floor": 1e-3, "local_steps": 3}


@pytest.mark.parametrize("hidden", [3, 601])
@pytest.mark.parametrize(
    ("method", "fuses"),
    [
        (fp.DiLoCo(lr=0.01, local_steps=3), True),
        (fp.DiLoCo(lr=lambda round: 0.01 * round, weight_decay=0.5, beta1=0, local_epochs=1), True),
        (fp.DiLoCo(lr=0.01, beta2=0, eps=0.1, clip=0.1, local_steps=3), True),
        (fp.SAVIC(scaling="adam", weight_decay=0.1, **LOCAL), True),
        (fp.SAVIC(scaling="rmsprop", **LOCAL), True),
        (fp.SAVIC(scaling="adagrad", **LOCAL), False),
        (fp.SAVIC(scaling="adahessian", **LOCAL), False),
        (fp.SAVIC(heavy_ball=True, **LOCAL), False),
        (fp.SAVIC(correct_drift=True, **LOCAL), False),
        (fp.SAVIC(scope="local", local_steps=3), False),
    ],
)
def test_it_matches_the_parts(method, fuses, hidden, monkeypatch):
    torch.manual_seed(0)
    model, calls, kernel = fp.MLP(5, 2, hidden).double(), [], torch._fused_adamw_
    clients = [(torch.randn(size, 5).double(), torch.randint(2, (size,))) for size in (70, 40, 40, 9)]

    def run():
        result = fp.simulate(model, clients, method, rounds=4, participation=fp.Cohort(3), device="cpu")
        return result.model.state_dict()

    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(kernel(*a, **k)))
    fused = run()
    assert bool(calls) == fuses
    monkeypatch.setattr(FusedAdam, "of", lambda parts: None)
    torch.testing.assert_close(fused, run(), atol=1e-11, rtol=0)
