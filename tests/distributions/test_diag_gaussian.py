import pytest
import torch
from torch.distributions import Independent, Normal, kl_divergence
from torchrl.modules import TanhNormal

from trl_modules._core.constants import Bounds
from trl_modules.distributions.diag_gaussian import DiagGaussian

LOW, HIGH = torch.tensor([[-1.0, 0.1], [3.0, 0.7]], dtype=torch.float64)


def parameters():
    return torch.randn(4, 2, dtype=torch.float64) / 2, torch.rand(4, 2, dtype=torch.float64) + 0.2


def test_the_plain_form_matches_torch():
    first, second = parameters(), parameters()
    ours, theirs = DiagGaussian(*first), Independent(Normal(*first), 1)
    action = ours.sample((3,))
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    expected = kl_divergence(theirs, Independent(Normal(*second), 1))
    torch.testing.assert_close(kl_divergence(ours, DiagGaussian(*second)), expected)


def test_the_squashed_form_matches_torchrl():
    loc, scale = parameters()
    ours = DiagGaussian(loc, scale, Bounds(LOW, HIGH))
    theirs = TanhNormal(loc, scale, low=LOW, high=HIGH)
    action, log_prob = ours.rsample_and_log_prob((3,))
    for value in (log_prob, ours.log_prob(action)):
        torch.testing.assert_close(value, theirs.log_prob(action), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ours.deterministic_sample, theirs.deterministic_sample)


def test_the_squashed_entropy_estimates_the_integral_and_its_gradient():
    both = torch.tensor([0.8, 0.6], dtype=torch.float64, requires_grad=True)
    grid = torch.linspace(-1, 3, 20_001, dtype=torch.float64)[1:-1, None]
    log_density = TanhNormal(both[:1], both[1:], low=-1.0, high=3.0).log_prob(grid)
    exact = -(log_density.exp() * log_density).sum() * 4 / 20_000
    many = DiagGaussian(both[:1].expand(100_000, 1), both[1:], Bounds(-1.0, 3.0))
    estimate = many.entropy().mean()
    assert estimate.item() == pytest.approx(exact.item(), abs=0.01)
    gradients = (torch.autograd.grad(value, both) for value in (estimate, exact))
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_saturated_samples_stay_inside_the_bounds_with_finite_gradients(dtype):
    loc = torch.tensor([[50.0, 50.0], [-50.0, -50.0]], dtype=dtype, requires_grad=True)
    dist = DiagGaussian(loc, torch.ones(2, 2), Bounds(LOW, HIGH))
    action, log_prob = dist.rsample_and_log_prob()
    assert ((action >= LOW.float()) & (action <= HIGH.float())).all()
    total = log_prob.sum() + dist.log_prob(action.detach()).sum()
    assert total.isfinite() and torch.autograd.grad(total, loc)[0].isfinite().all()
