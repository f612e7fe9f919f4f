"""The distributions of agents with equal spaces, from their parameters ``[..., agents, width]``.

An agent's width is a handful of numbers, too few for a CPU's vector units. So these classes copy
the parameters once into a layout where that dimension is the outermost, and then avoid kernels,
such as ``log_softmax``, that would copy them back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from trl_modules.distributions.eps_categorical import EpsCategorical
from trl_modules.distributions.logits import LOG_ZERO
from trl_modules.distributions.multi_head_categorical import stack_heads
from trl_modules.distributions.scaled_beta import ScaledBeta

#: Within this bound on a log-std, the ratio of two variances is finite in float32.
MAX_LOG_STD = 20.0
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG2_E = math.log2(math.e)


def planar(x: Tensor) -> Tensor:
    """``x``, stored with its last dimension outermost."""
    return x.movedim(-1, 0).contiguous().movedim(0, -1)


class GaussianBlock:
    """Diagonal Gaussians, from means and then log-stds."""

    def __init__(self, params: Tensor) -> None:
        self.mode, log_std = planar(params).chunk(2, -1)
        self.mean = self.mode
        self.log_std = log_std.clamp(-MAX_LOG_STD, MAX_LOG_STD)
        self.log_normaliser = self.log_std.sum(-1) + log_std.shape[-1] * _HALF_LOG_2PI

    def probe(self) -> Tensor:
        return self.mean.sum() + self.log_normaliser.sum()

    def rsample(self, sample_shape: Sequence[int]) -> Tensor:
        mean = self.mean
        noise = torch.randn((*sample_shape, *mean.shape), dtype=mean.dtype, device=mean.device)
        return torch.addcmul(mean, noise, self.log_std.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        distance = (self.mean - planar(value)) * (self.log_std * -_LOG2_E).exp2()
        return (distance * distance).sum(-1) * -0.5 - self.log_normaliser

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
        return self.beta.log_prob(planar(value))

    def entropy(self) -> Tensor:
        return self.beta.entropy()

    def kl(self, other: BetaBlock) -> Tensor:
        return kl_divergence(self.beta, other.beta)


class CategoricalBlock:
    """`MultiHeadCategorical` at epsilon 0 and temperature 1, from masked logits."""

    def __init__(self, masked: Tensor, nvec: tuple[int, ...]) -> None:
        largest = torch.finfo(masked.dtype).max
        self.masked = planar(stack_heads(masked, nvec)).clamp(max=largest)
        best = self.masked.detach().amax(-1, keepdim=True).clamp(min=-largest)
        self.gap = (self.masked - best).clamp(min=LOG_ZERO)
        # `exp2` is several times faster than `exp` on the CPU.
        self.weights = (self.gap * _LOG2_E).exp2()
        total = self.weights.sum(-1)
        #: 1 for a head that allows something, whose best action weighs 1; otherwise 0.
        self.live = total.detach().clamp(max=1.0)
        self.total = total + (1 - self.live)
        self.log_total = self.total.log()

    @property
    def mode(self) -> Tensor:
        return self.masked.argmax(-1)

    mean = mode

    def probe(self) -> Tensor:
        return self.live.amin().log() if self.live.numel() else self.live.sum()

    def rsample(self, sample_shape: Sequence[int]) -> Tensor:
        return EpsCategorical(self.masked.detach().contiguous()).sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        gap, index = self.gap, value.long()
        if index.shape != gap.shape[:-1]:
            shape = torch.broadcast_shapes(index.shape, gap.shape[:-1])
            gap, index = gap.expand(*shape, gap.shape[-1]), index.expand(shape)
        chosen = gap.movedim(-1, 0).gather(0, index.unsqueeze(0)).squeeze(0)
        return _over_heads((chosen - self.log_total) * self.live)

    def entropy(self) -> Tensor:
        return _over_heads(self.log_total - (self.weights * self.gap).sum(-1) / self.total)

    def kl(self, other: CategoricalBlock) -> Tensor:
        expected = (self.weights * (self.gap - other.gap)).sum(-1) / self.total
        return _over_heads((expected + other.log_total - self.log_total) * self.live * other.live)


def _over_heads(x: Tensor) -> Tensor:
    return x.squeeze(-1) if x.shape[-1] == 1 else x.sum(-1)
