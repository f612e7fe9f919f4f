import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

from tests.helpers import assert_frequencies
from trl_modules import MultiHeadCategorical


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 99))
def test_it_is_the_sum_of_its_heads(nvec, seed):
    torch.manual_seed(seed)
    logits, eps = torch.randn(2, 3, sum(nvec), dtype=torch.float64), torch.rand(3).double()
    p, q = (MultiHeadCategorical(x, nvec, eps=eps, temperature=0.5) for x in logits)
    ps, qs = (
        [
            Categorical((1 - eps[:, None]) * (2 * head).softmax(-1) + eps[:, None] / head.shape[-1])
            for head in x.split(nvec, -1)
        ]
        for x in logits
    )
    action = p.sample((2,))
    close = torch.testing.assert_close
    close(p.log_prob(action), sum(h.log_prob(action[..., i]) for i, h in enumerate(ps)))
    close(p.entropy(), sum(head.entropy() for head in ps))
    close(kl_divergence(p, q), sum(map(kl_divergence, ps, qs)))
    close(p.probs, torch.cat([head.probs for head in ps], -1))
    close(p.mode, torch.stack([h.argmax(-1) for h in logits[0].split(nvec, -1)], -1))


def test_each_head_tosses_its_own_coin():
    mask = torch.tensor([1, 1, 1, 1, 0])
    dist = MultiHeadCategorical(torch.tensor([1.0, 0, 1, 0, 9]), [2, 3], mask, 0.5, 0.0)
    first, second = dist.sample((20_000,)).unbind(-1)
    assert_frequencies(3 * first + second, [9 / 16, 3 / 16, 0, 3 / 16, 1 / 16, 0])


def test_one_hot_heads_are_concatenated():
    dist = MultiHeadCategorical(torch.tensor([0.2, 0.8, 0.5, 0.3, 0.2]).log(), [2, 3], one_hot=True)
    assert dist.mode.tolist() == [0, 1, 1, 0, 0]
    assert dist.log_prob(dist.mode).exp().item() == pytest.approx(0.4)


def test_widths_must_fit():
    with pytest.raises(ValueError, match=r"4 entries, but nvec=\[2, 3\] needs 5"):
        MultiHeadCategorical(torch.zeros(4), [2, 3])
    with pytest.raises(ValueError, match="ends in 2 entries"):
        MultiHeadCategorical(torch.zeros(5), [2, 3]).log_prob(torch.zeros(1))
