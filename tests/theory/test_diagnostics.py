import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedpoint as fp


@pytest.mark.parametrize("theta", [0.5, 2])
def test_it_recovers_the_tail_of_known_noise(theta):
    """At weight 0 with every feature 1, a row's gradient is minus its target."""
    rng = np.random.default_rng(0)
    y = rng.weibull(1 / theta, 20_000) * rng.choice([-1, 1], 20_000)
    noise = fp.gradient_noise(fp.Ridge(1, bias=False), (np.ones((len(y), 1)), y), batch_size=1, samples=2000)
    low, high = noise.fit.theta_interval
    assert low < theta < high
    assert noise.fit.estimated


def test_its_variance_is_that_of_sampling_without_replacement():
    y = np.arange(10.0)
    noise = fp.gradient_noise(fp.Ridge(1, bias=False), (np.ones((10, 1)), y), batch_size=5, samples=2000)
    assert np.mean(noise.norms**2) == pytest.approx(y.var() / 5 * 5 / 9, rel=0.1)


def test_a_network_and_the_global_generator_are_left_alone():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    data = torch.utils.data.TensorDataset(torch.randn(50, 3), torch.arange(50) % 2)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, again, other = (
        fp.gradient_noise(model, data, batch_size=8, samples=30, seed=s) for s in (0, 0, 1)
    )
    assert first.norms.tolist() == again.norms.tolist() != other.norms.tolist()
    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (ax,) = first.plot().axes
    assert "not a guarantee" in ax.get_title()
    assert ax.lines[0].get_xdata()[0] == first.norms.max()


@pytest.mark.parametrize(
    ("settings", "cause"), [({"batch_size": 5}, "Lower batch_size"), ({"samples": 3}, "20")]
)
def test_bad_input_names_its_cause(settings, cause):
    with pytest.raises(fp.InputError, match=cause):
        fp.gradient_noise(fp.Ridge(1), (np.ones((5, 1)), np.ones(5)), **settings)
