import math

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.distributions import Normal
from torchrl.data import Bounded, Unbounded

import trl_modules as tm


def test_samples_are_reparameterised_and_have_the_normal_density():
    loc, scale = (torch.tensor(x, requires_grad=True) for x in ([1.0, -2.0], [0.5, 3.0]))
    td = TensorDict(loc=loc, scale=scale).expand(20_000)
    action = tm.GaussianSelector(return_log_prob=True)(td)["action"]
    noise = ((action - loc) / scale).detach()
    assert noise.mean(0).abs().max() < 0.03 and (noise.T.cov() - torch.eye(2)).abs().max() < 0.05
    torch.testing.assert_close(td["action_log_prob"], Normal(loc, scale).log_prob(action).sum(-1))
    gradients = torch.autograd.grad(action.mean(0).sum(), [loc, scale])
    torch.testing.assert_close(gradients, (torch.ones(2), noise.mean(0)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("spec", [spaces.Box(1, 5, (1,)), Bounded(1, 5, (8, 1))])
def test_squashing_includes_the_jacobian(spec):
    selector = tm.GaussianSelector(spec=spec, squash=True, deterministic=True, return_log_prob=True)
    td = selector(TensorDict(loc=torch.zeros(3, 1), scale=torch.ones(3, 1), batch_size=[3]))
    assert td["action"].tolist() == [[3.0]] * 3
    assert td["action_log_prob"].exp().tolist() == pytest.approx([0.5 / (2 * math.pi) ** 0.5] * 3)


def test_a_deterministic_selector_needs_no_scale_and_copies_the_mean():
    td = tm.GaussianSelector(deterministic=True)(TensorDict(loc=torch.ones(2)))
    td["action"].zero_()
    assert td["loc"].tolist() == [1, 1]


@pytest.mark.parametrize("spec", [Unbounded(2), spaces.Box(0, math.inf, (2,)), spaces.Box(1, 1)])
def test_squashing_needs_room_between_finite_bounds(spec):
    with pytest.raises(ValueError, match="squash=True needs finite bounds"):
        tm.GaussianSelector(spec=spec, squash=True)


@pytest.mark.parametrize(
    ("loc", "scale", "message"),
    [
        ([0.0, 0.0], [1.0, 0.0], "'scale' must be positive and finite, but holds 0.0"),
        ([0.0, 0.0], [1.0, -2.0], "holds -2.0"),
        ([0.0, math.nan], [1.0, 1.0], "'loc' holds nan"),
        ([0.0, 0.0], [1.0, 1.0, 1.0], r"'scale' has shape \(3,\)"),
        ([0.0], [1.0], r"does not end in the shape of the spec's bounds, \(2,\)"),
    ],
)
def test_bad_data(loc, scale, message):
    td = TensorDict(loc=torch.tensor(loc), scale=torch.tensor(scale))
    with pytest.raises(ValueError, match=message):
        tm.GaussianSelector(spec=Unbounded(2))(td)
    assert "action" not in td
