import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import kl_divergence

from tests.helpers import assert_frequencies
from trl_modules import EpsCategorical

INF = math.inf


def reference(logits, mask, eps, temperature):
    """The definition, on Python floats."""
    allowed = [i for i, value in enumerate(logits) if mask[i] and value != -INF]
    best = max((logits[i] for i in allowed), default=0)
    weights = {
        i: math.exp((logits[i] - best) / temperature) if temperature else float(logits[i] == best)
        for i in allowed
    }
    total = sum(weights.values())
    return [
        (1 - eps) * weights[i] / total + eps / len(allowed) if i in weights else 0.0
        for i in range(len(logits))
    ]


logit = st.one_of(st.integers(-2, 2).map(float), st.floats(-20, 20), st.just(-INF))
rows = st.lists(st.tuples(logit, st.booleans()), min_size=1, max_size=6)
epsilons = st.sampled_from([0.0, 0.1, 0.5, 1.0])
temperatures = st.sampled_from([0.0, 0.3, 1.0, 4.0])


@given(rows, epsilons, temperatures, st.booleans())
def test_probabilities_and_entropy_follow_the_definition(row, eps, temperature, as_tensors):
    logits, mask = zip(*row, strict=True)
    expected = reference(logits, mask, eps, temperature)
    settings = torch.tensor([eps, temperature], dtype=torch.float64)
    dist = EpsCategorical(
        torch.tensor(logits, dtype=torch.float64),
        torch.tensor(mask),
        *(settings if as_tensors else (eps, temperature)),
    )
    assert dist.probs.tolist() == pytest.approx(expected, abs=1e-12)
    assert all(p == 0 for p, q in zip(dist.probs, expected, strict=True) if q == 0)
    assert dist.entropy().item() == pytest.approx(-sum(p * math.log(p) for p in expected if p))
    if any(expected):
        every = dist.log_prob(torch.arange(len(row))).exp()
        assert every.tolist() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float32])
def test_epsilon_spreads_over_allowed_actions_only(dtype):
    mask = torch.tensor([0, 1, 2]).to(dtype)
    dist = EpsCategorical(torch.tensor([3.0, 2.0, 1.0]), mask, eps=0.1, temperature=0.0)
    assert dist.probs.tolist() == pytest.approx([0, 0.95, 0.05])


@pytest.mark.parametrize("eps", [0.0, 0.3, 1.0, torch.tensor(0.3)])
@pytest.mark.parametrize("temperature", [0.0, 0.7, torch.tensor(0.0), torch.tensor(0.7)])
def test_sampled_frequencies(eps, temperature):
    logits, mask = [5.0, 1.0, -INF, 1.0, 0.0, 9.0], [0, 1, 1, 1, 1, 0]
    dist = EpsCategorical(torch.tensor(logits), torch.tensor(mask), eps, temperature)
    assert_frequencies(
        dist.sample((20_000,)), reference(logits, mask, float(eps), float(temperature))
    )
    assert dist.mode == dist.deterministic_sample == 1


def test_a_minus_inf_logit_is_forbidden():
    logits = torch.tensor([0.0, 0.0, -INF], requires_grad=True)
    entropy = EpsCategorical(logits).entropy()
    assert entropy.item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(entropy, logits)[0].tolist() == pytest.approx([0, 0, 0], abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("eps", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("temperature", [1e-3, 1.0, torch.tensor([0.0, 1.0, 1.0, 0.0])])
def test_extreme_rows_stay_finite(dtype, eps, temperature):
    big = torch.finfo(dtype).max
    values = [[big, -big, 0], [-big, -big, -INF], [-INF, -INF, -INF], [INF, 0, -INF]]
    logits = torch.tensor(values, dtype=dtype, requires_grad=True)
    dist, other = EpsCategorical(logits, None, eps, temperature), EpsCategorical(logits.flip(-1))
    results = [
        dist.log_prob(dist.sample()),
        dist.entropy(),
        kl_divergence(dist, other),
        dist.logits,
    ]
    assert all(result.isfinite().all() for result in results)
    assert torch.autograd.grad(results[0].sum() + results[1].sum(), logits)[0].isfinite().all()
    assert (results[0][2], results[1][2], results[2][2]) == (0, 0, 0)


def test_kl_and_gradients_match_torch():
    logits = torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True)
    ours = [EpsCategorical(row, eps=0.2, temperature=2.0) for row in logits]
    torchs = [torch.distributions.Categorical(0.8 * (row / 2).softmax(-1) + 0.04) for row in logits]
    values = [kl_divergence(p, q) + p.entropy() for p, q in (ours, torchs)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), logits)[0] for value in values))


def test_a_first_call_without_gradient_does_not_cut_later_ones():
    dist = EpsCategorical(torch.randn(3, requires_grad=True))
    with torch.no_grad():
        dist.entropy()
    assert dist.log_prob(torch.tensor(0)).requires_grad


def test_settings_line_up_with_the_leading_dimensions():
    logits = torch.tensor([1.0, 0.0]).expand(2, 2, 2)
    dist = EpsCategorical(logits, eps=torch.tensor([0.0, 1.0]), temperature=0.0)
    assert dist.probs[..., 1].tolist() == [[0, 0], [0.5, 0.5]]
    assert dist.log_prob(torch.zeros(7, 1, 1, dtype=torch.int64)).shape == (7, 2, 2)


def test_one_hot_actions():
    dist = EpsCategorical(torch.tensor([[0.25, 0.75]]).log(), one_hot=True)
    assert dist.mode.tolist() == [[0, 1]]
    assert dist.sample((3,)).sum(-1).tolist() == [[1]] * 3
    assert dist.log_prob(torch.tensor([[True, False]])).exp().item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": 1.5}, r"eps must be in \[0, 1\], got 1.5"),
        ({"eps": torch.tensor([0.5, -0.5])}, r"eps must be in \[0, 1\], got -0.5"),
        ({"temperature": -1}, "temperature must be finite and at least 0"),
        ({"eps": torch.zeros(3)}, r"eps has shape \(3,\)"),
        ({"mask": torch.ones(2, 1)}, r"mask has shape \(2, 1\), but logits have shape \(2, 3\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        EpsCategorical(torch.zeros(2, 3), **arguments)
