import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical, kl_divergence
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor

from tests.helpers import assert_frequencies
from trl_modules import GumbelSoftmax


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("temperature", [0.1, 5.0])
def test_the_choice_follows_the_masked_softmax_at_any_temperature(hard, temperature):
    logits, mask = torch.tensor([0.5, 0.3, 9.0, 0.2]).log(), torch.tensor([1, 1, 0, 1])
    samples = GumbelSoftmax(logits, mask, temperature, hard).sample((20_000,))
    assert_frequencies(samples.argmax(-1), [0.5, 0.3, 0.0, 0.2])
    assert (samples[:, 2] == 0).all()
    torch.testing.assert_close(samples.sum(-1), torch.ones(20_000))


@given(st.integers(0, 1000), st.floats(0.2, 4), st.booleans())
def test_value_and_gradient_equal_the_definition(seed, temperature, hard):
    torch.manual_seed(seed)
    logits, weights = torch.randn(2, 6, 4, dtype=torch.float64)
    logits.requires_grad_()
    torch.manual_seed(seed)
    ours = GumbelSoftmax(logits, temperature=temperature, hard=hard).rsample()
    torch.manual_seed(seed)
    soft = ((logits - (-torch.rand_like(logits).log()).log()) / temperature).softmax(-1)
    if hard:
        assert torch.equal(ours, torch.eye(4, dtype=torch.float64)[soft.argmax(-1)])
    else:
        torch.testing.assert_close(ours, soft)
    gradients = [torch.autograd.grad((x * weights).sum(), logits) for x in (ours, soft)]
    torch.testing.assert_close(*gradients)


def test_the_mode_is_greedy_and_passes_the_softmax_gradient():
    logits = torch.tensor([3.0, 0.0, 0.0], requires_grad=True)
    mode = GumbelSoftmax(logits, torch.tensor([False, True, True])).mode
    assert mode.tolist() == [0, 1, 0]
    mode[2].backward()
    assert logits.grad.tolist() == pytest.approx([0, -0.25, 0.25])


def test_log_prob_entropy_and_kl_are_the_categorical_ones():
    first, second = torch.randn(2, 5, 3)
    dist, plain = GumbelSoftmax(first, temperature=0.3), Categorical(logits=first)
    action = dist.sample((2,))
    torch.testing.assert_close(dist.log_prob(action), plain.log_prob(action.argmax(-1)))
    torch.testing.assert_close(dist.entropy(), plain.entropy())
    expected = kl_divergence(plain, Categorical(logits=second))
    torch.testing.assert_close(kl_divergence(dist, GumbelSoftmax(second)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_masks_and_extremes_stay_finite(dtype):
    inf, big = math.inf, torch.finfo(dtype).max
    rows = [[0, 0, -inf], [-inf, -inf, -inf], [big, -big, 0], [inf, 0, 0]]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    dist = GumbelSoftmax(logits)
    action = dist.rsample()
    assert action.dtype == dtype and action[1:].tolist() == [[1, 0, 0]] * 3
    assert dist.entropy().tolist() == pytest.approx([math.log(2), 0, 0, 0])
    assert dist.log_prob(action).tolist() == pytest.approx([-math.log(2), 0, 0, 0])
    ((action * torch.arange(3)).sum() + dist.entropy().sum()).backward()
    assert logits.grad.isfinite().all() and (logits.grad[:2, 2] == 0).all()


def test_huge_equal_logits_do_not_swallow_the_noise():
    samples = GumbelSoftmax(torch.full((2,), 1e12)).sample((4000,))
    assert_frequencies(samples.argmax(-1), [0.5, 0.5])


@pytest.mark.parametrize("kind", list(ExplorationType))
def test_probabilistic_actor_gets_a_gradient_through_it(kind):
    net = torch.nn.Linear(2, 3)
    module = TensorDictModule(net, ["observation"], ["logits"])
    actor = ProbabilisticActor(module, in_keys=["logits"], distribution_class=GumbelSoftmax)
    with set_exploration_type(kind):
        actor(TensorDict(observation=torch.ones(2)))["action"][0].backward()
    assert net.bias.grad[0] > 0


def test_bad_input():
    with pytest.raises(ValueError, match="temperature is 0"):
        GumbelSoftmax(torch.zeros(3), temperature=0)
    with pytest.raises(ValueError, match="mask has shape"):
        GumbelSoftmax(torch.zeros(3), torch.ones(4))
    with pytest.raises(ValueError, match="one-hot, with 3"):
        GumbelSoftmax(torch.zeros(2, 3)).log_prob(torch.tensor([0, 1]))
