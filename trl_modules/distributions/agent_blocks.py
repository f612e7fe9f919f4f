"""The distributions of agents with equal spaces, from their parameters ``[..., agents, width]``.

An agent's width is a handful of numbers, too few for a CPU's vector units. So these classes copy
the parameters once into a layout where that dimension is the outermost, and then avoid kernels,
such as ``log_softmax``, that would copy them back. They work in place on that copy, since for a
large batch fresh memory costs more than the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from trl_modules._core.checks import at_least_float32
from trl_modules._core.modes import values_readable
from trl_modules.distributions.draw import draw
from trl_modules.distributions.logits import LOG_ZERO
from trl_modules.distributions.multi_head_categorical import stack_heads
from trl_modules.distributions.scaled_beta import ScaledBeta

#: Within this bound on a log-std, the ratio of two variances is finite in float32.
MAX_LOG_STD = 20.0
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG2_E = math.log2(math.e)


def planar(x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """A clamped copy of ``x`` that is stored with its last dimension outermost."""
    x = x.movedim(-1, 0)
    if (x.requires_grad and torch.is_grad_enabled()) or not values_readable():
        return x.contiguous().clamp(low, high).movedim(0, -1)
    # Twice as fast as a copy on the CPU, but `out=` allows no gradient and no vmap.
    return torch.clamp(x, low, high, out=x.new_empty(x.shape)).movedim(0, -1)


class GaussianBlock:
    """Diagonal Gaussians, from means and then log-stds."""

    def __init__(self, params: Tensor) -> None:
        mean, log_std = params.chunk(2, -1)
        self.mean = self.mode = planar(mean)
        self.log_std = planar(log_std, -MAX_LOG_STD, MAX_LOG_STD)
        self.log_normaliser = self.log_std.sum(-1).add_(log_std.shape[-1] * _HALF_LOG_2PI)

    def probe(self) -> Tensor:
        return self.mean.sum() + self.log_normaliser.sum()

    def rsample(self, sample_shape: Sequence[int]) -> Tensor:
        mean = self.mean
        noise = torch.randn((*sample_shape, *mean.shape), dtype=mean.dtype, device=mean.device)
        return torch.addcmul(mean, noise, self.log_std.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        value = planar(at_least_float32(value))
        distance = (self.mean - value).mul_((self.log_std * -_LOG2_E).exp2_())
        return distance.pow_(2).sum(-1).mul_(-0.5).sub_(self.log_normaliser)

    def entropy(self) -> Tensor:
        return self.log_normaliser + 0.5 * self.mean.shape[-1]

    def kl(self, other: GaussianBlock) -> Tensor:
        log_ratio = 2 * (self.log_std - other.log_std)
        distance = (self.mean - other.mean) / other.log_std.exp()
        return 0.5 * (log_ratio.expm1() - log_ratio + distance.square()).sum(-1)


class BetaBlock:
    """Betas on each agent's own bounds."""

    def __init__(self, params: Tensor, low: Tensor, high: Tensor) -> None:
        self.beta = ScaledBeta.from_logits(planar(params), low, high, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.beta.mode

    @property
    def mean(self) -> Tensor:
        return self.beta.mean

    def probe(self) -> Tensor:
        return (self.beta.concentration1 + self.beta.concentration0).sum()

    def rsample(self, sample_shape: Sequence[int]) -> Tensor:
        return self.beta.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.beta.log_prob(value)

    def entropy(self) -> Tensor:
        return self.beta.entropy()

    def kl(self, other: BetaBlock) -> Tensor:
        return kl_divergence(self.beta, other.beta)


class CategoricalBlock:
    """`MultiHeadCategorical` at epsilon 0 and temperature 1, from masked logits.

    It counts in bits, since ``exp2`` is three times faster than ``exp`` on the CPU.
    """

    def __init__(self, masked: Tensor, nvec: tuple[int, ...]) -> None:
        largest = torch.finfo(masked.dtype).max
        gap = planar(stack_heads(masked, nvec), high=largest)
        best = gap.detach().amax(-1, keepdim=True).clamp_min_(-largest)
        self.gap = gap.sub_(best).mul_(_LOG2_E).clamp_min_(LOG_ZERO * _LOG2_E)
        self.weights = self.gap.exp2()
        total = self.weights.sum(-1)
        #: 1 for a head that allows something, whose best action weighs 1; otherwise 0.
        self.live = total.detach().clamp(max=1.0)
        self.total = total + (1 - self.live)
        self.log_total = self.total.log2()

    @property
    def forbidden(self) -> Tensor:
        return (self.gap <= LOG_ZERO * _LOG2_E) & (self.live > 0).unsqueeze(-1)

    @property
    def mode(self) -> Tensor:
        return self.gap.argmax(-1)

    mean = mode

    def probe(self) -> Tensor:
        return self.live.amin().log() if self.live.numel() else self.live.sum()

    def rsample(self, sample_shape: Sequence[int]) -> Tensor:
        gap = (self.gap.detach() / _LOG2_E).expand(*sample_shape, *self.gap.shape).contiguous()
        index, _ = draw(gap, gap.new_zeros((*gap.shape[:-1], 1)), 0.0, 1.0)
        return index.squeeze(-1) * (self.live > 0)

    def log_prob(self, value: Tensor) -> Tensor:
        gap, index = self.gap, value.long()
        if index.shape != gap.shape[:-1]:
            shape = torch.broadcast_shapes(index.shape, gap.shape[:-1])
            gap, index = gap.expand(*shape, gap.shape[-1]), index.expand(shape)
        chosen = gap.movedim(-1, 0).gather(0, index.unsqueeze(0)).squeeze(0)
        return _nats(chosen.sub_(self.log_total).mul_(self.live))

    def entropy(self) -> Tensor:
        return _nats(
            self.log_total.addcdiv((self.weights * self.gap).sum(-1), self.total, value=-1)
        )

    def kl(self, other: CategoricalBlock) -> Tensor:
        expected = (self.weights * (self.gap - other.gap)).sum(-1) / self.total
        return _nats((expected + other.log_total - self.log_total) * self.live * other.live)


def _nats(bits: Tensor) -> Tensor:
    """The sum over heads of a fresh tensor of bits."""
    return (bits.squeeze(-1) if bits.shape[-1] == 1 else bits.sum(-1)).mul_(1 / _LOG2_E)
