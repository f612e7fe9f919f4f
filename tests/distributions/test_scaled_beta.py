import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributions import kl_divergence
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor

from trl_modules import ScaledBeta, set_value_checks

concentrations = st.floats(0.6, 30)
TWO = torch.tensor([2.0])


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_beta_two_two_on_minus_two_to_two():
    assert ScaledBeta(TWO, TWO, -2, 2).log_prob(torch.zeros(1)) == pytest.approx(-0.9808, abs=1e-4)


@given(concentrations, concentrations, st.floats(-5, 5), st.floats(0.1, 9), st.floats(0.01, 0.99))
def test_it_equals_scipy_with_bounds_per_dimension(a, b, low, width, share):
    dist = ScaledBeta(double(a, 2), double(b, 3), [low, 0], [low + width, 4])
    first, second = stats.beta(a, b, low, width), stats.beta(2, 3, 0, 4)
    x = low + share * width
    assert dist.log_prob(double(x, 1)) == pytest.approx(first.logpdf(x) + second.logpdf(1))
    assert dist.entropy() == pytest.approx(first.entropy() + second.entropy())
    assert dist.deterministic_sample.tolist() == pytest.approx([first.mean(), second.mean()])
    assert dist.variance.tolist() == pytest.approx([first.var(), second.var()])


def test_kl_equals_the_integral():
    p, q = stats.beta(2, 5, -1, 4), stats.beta(3, 1.5, -1, 4)
    expected, _ = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -1, 3)
    ours = [ScaledBeta(double(a, a), double(b, b), -1, 3) for a, b in [(2, 5), (3, 1.5)]]
    assert kl_divergence(*ours) == pytest.approx(2 * expected)


def test_samples_follow_the_distribution_and_carry_its_gradient():
    a = double(2).requires_grad_()
    samples = ScaledBeta(a, double(5), -1, 3).rsample((20_000,))
    assert stats.kstest(samples.detach()[:, 0], stats.beta(2, 5, -1, 4).cdf).pvalue > 1e-3
    samples.mean().backward()
    assert a.grad.item() == pytest.approx(4 * 5 / 7**2, rel=0.03)


@pytest.mark.parametrize(
    ("a", "b", "mode"), [(3, 2, 2), (1, 1, 1.5), (1, 4, 0), (4, 0.5, 3), (0.9, 0.5, 3), (0.5, 1, 0)]
)
def test_the_mode(a, b, mode):
    assert ScaledBeta(double(a), double(b), 0, 3).mode.item() == pytest.approx(mode)


def test_from_logits_takes_one_plus_softplus_of_each_half():
    dist = ScaledBeta.from_logits(torch.tensor([0.0, -200.0, 30.0, 0.0]), -1, 1)
    assert dist.concentration1.tolist() == pytest.approx([1 + math.log(2), 1])
    assert dist.concentration0.tolist() == pytest.approx([31, 1 + math.log(2)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_extreme_logits_stay_inside_and_finite(dtype):
    values = torch.tensor([-6e4, -20.0, 0.0, 20.0, 6e4], dtype=dtype)
    logits = torch.cartesian_prod(values, values).requires_grad_()
    dist = ScaledBeta.from_logits(logits, -0.3, 0.3)
    samples = dist.sample((50,))
    assert samples.dtype == dtype
    assert samples.double().abs().max() <= (0.3 if dtype != torch.float32 else 0.3 + 2e-8)
    ends = torch.tensor([-0.3, 0.3], dtype=dtype).view(2, 1, 1)
    results = [dist.log_prob(samples), dist.log_prob(ends), dist.entropy()]
    assert all(result.isfinite().all() for result in results)
    sum(result.mean() for result in results).backward()
    assert logits.grad.isfinite().all()


def test_a_narrow_beta_is_exact_in_float32():
    dist = ScaledBeta(torch.tensor([3e5]), torch.tensor([1e5]), 0, 1)
    exact = stats.beta(3e5, 1e5)
    assert dist.log_prob(torch.tensor([0.75])).item() == pytest.approx(exact.logpdf(0.75))
    assert dist.entropy().item() == pytest.approx(exact.entropy())
    assert ScaledBeta.from_logits(torch.tensor([math.inf, 3e38]), 0, 1).entropy().isfinite()


def test_tiny_concentrations_put_samples_at_the_ends():
    samples = ScaledBeta(torch.tensor([3e-4]), torch.tensor([1e-4]), 0, 1).sample((4000,))
    assert (samples > 0.99).float().mean() == pytest.approx(0.75, abs=0.03)
    assert (samples < 0.01).float().mean() == pytest.approx(0.25, abs=0.03)


def test_log_prob_is_minus_infinity_beyond_the_bounds():
    log_prob = ScaledBeta(TWO, TWO, -2, 2).log_prob(torch.tensor([[-2.01], [2.01]]))
    assert log_prob.tolist() == [-math.inf, -math.inf]


@pytest.mark.parametrize("kind", list(ExplorationType))
def test_probabilistic_actor_accepts_it(kind):
    keys = ["concentration1", "concentration0"]
    actor = ProbabilisticActor(
        TensorDictModule(lambda x: (x + 2, x + 3), ["observation"], keys),
        in_keys=keys,
        distribution_class=ScaledBeta,
        distribution_kwargs={"low": 4.0, "high": 5.0},
        return_log_prob=True,
    )
    with set_exploration_type(kind):
        td = actor(TensorDict(observation=torch.rand(6, 2), batch_size=[6]))
    assert td["action_log_prob"].shape == (6,)
    assert ((td["action"] > 4) & (td["action"] < 5)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ScaledBeta(TWO.repeat(3), TWO, [0, 0], 1), r"low has shape \(2,\).*3 bounds"),
        (lambda: ScaledBeta(TWO.repeat(3), TWO, 0, [1]), r"high has shape \(1,\)"),
        (lambda: ScaledBeta(TWO, TWO, 0, math.inf), "finite bounds"),
        (lambda: ScaledBeta(TWO, TWO, 1, 1), "low < high"),
        (lambda: ScaledBeta(TWO, -TWO, 0, 1), "from_logits"),
        (lambda: ScaledBeta(TWO * math.nan, TWO, 0, 1), "NaN"),
        (lambda: ScaledBeta(TWO[0], TWO[0], 0, 1), "last dimension"),
        (lambda: ScaledBeta(TWO.repeat(2), TWO.repeat(3), 0, 1), "concentration0"),
        (lambda: ScaledBeta.from_logits(torch.zeros(3), 0, 1), "even"),
        (lambda: ScaledBeta(TWO, TWO, 0, 1).log_prob(torch.zeros(2)), "must be 1"),
        (lambda: kl_divergence(*(ScaledBeta(TWO, TWO, 0, h) for h in (1, 2))), "same dimensions"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_switch_turns_value_checks_off():
    with set_value_checks(False):
        assert ScaledBeta(TWO * math.nan, TWO, 0, 1).entropy().isnan()
