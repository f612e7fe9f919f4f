"""A diagonal Gaussian, plain or squashed into bounds, whose terms are also given per dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl
from torch.nn.functional import softplus

from trl_modules._core.checks import at_least_float32
from trl_modules._core.constants import Bounds
from trl_modules._core.modes import value_checks_on

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class DiagGaussian(Distribution):
    """``N(loc, scale)`` over the last dimension; with ``bounds``, mapped into them by tanh.

    It agrees with TorchRL's ``IndependentNormal`` and ``TanhNormal``. It adds what hybrid actions
    and PPO need: terms per dimension, and an entropy and a KL for the squashed form. Samples have
    ``loc``'s dtype; all other results are at least float32.
    """

    arg_constraints = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, bounds: Bounds | None = None) -> None:
        self.dtype = loc.dtype
        self.loc = at_least_float32(loc)
        self.scale = scale.to(self.loc.dtype).expand_as(loc)
        self.bounds = bounds
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        """The centre: ``loc``, squashed if there are bounds."""
        return self._to_action(self.loc)

    mode = mean = median = deterministic_sample

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._to_action(self._draw(sample_shape))

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability, which stays exact where tanh saturates. For SAC."""
        raw = self._draw(sample_shape)
        return self._to_action(raw), self._log_densities(raw).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_probs(value).sum(-1)

    def entropy(self) -> Tensor:
        return self.entropies().sum(-1)

    def log_probs(self, value: Tensor) -> Tensor:
        """The log-density of each dimension."""
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"The action has shape {tuple(value.shape)}, but loc has shape "
                f"{tuple(self.loc.shape)}. Their last dimensions must be equal."
            )
        raw = value.to(self.loc.dtype)
        if self.bounds is not None:
            middle, reach = _middle_and_reach(self.bounds, raw)
            edge = 1 - torch.finfo(raw.dtype).eps
            raw = ((raw - middle) / reach).clamp(-edge, edge).atanh()
        return self._log_densities(raw)

    def entropies(self) -> Tensor:
        """Each dimension's entropy. Squashed, the Jacobian's share is a one-sample estimate."""
        plain = self.scale.log() + (0.5 + _HALF_LOG_2PI)
        if self.bounds is None:
            return plain
        return plain + _log_jacobians(self.bounds, self._draw(()))

    def kls(self, other: DiagGaussian) -> Tensor:
        """The KL to ``other`` in each dimension. A shared squashing leaves it unchanged."""
        if self.event_shape != other.event_shape or not _same(self.bounds, other.bounds):
            raise ValueError(
                "KL needs one action space, but these Gaussians differ in their bounds or in their "
                f"width ({self.event_shape[0]} and {other.event_shape[0]})."
            )
        ratio, shift = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return 0.5 * (ratio.square() + shift.square() - 1) - ratio.log()

    def _draw(self, sample_shape: Sequence[int]) -> Tensor:
        noise = torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape).contiguous())
        return torch.addcmul(self.loc, self.scale, noise)

    def _to_action(self, raw: Tensor) -> Tensor:
        if self.bounds is None:
            # A copy, so that changing the action in place cannot change `loc`.
            return raw.to(self.dtype, copy=raw is self.loc)
        middle, reach = _middle_and_reach(self.bounds, raw)
        return self.bounds.clamp(torch.addcmul(middle, reach, raw.tanh()).to(self.dtype))

    def _log_densities(self, raw: Tensor) -> Tensor:
        plain = -0.5 * ((raw - self.loc) / self.scale).square() - self.scale.log() - _HALF_LOG_2PI
        return plain if self.bounds is None else plain - _log_jacobians(self.bounds, raw)


def _middle_and_reach(bounds: Bounds, data: Tensor) -> tuple[Tensor, Tensor]:
    low, high = bounds.low.like(data), bounds.high.like(data)
    return (high + low) / 2, (high - low) / 2


def _log_jacobians(bounds: Bounds, raw: Tensor) -> Tensor:
    # log(1 - tanh(x) ** 2), in a form that does not cancel
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return log_slope + _middle_and_reach(bounds, raw)[1].log()


def _same(a: Bounds | None, b: Bounds | None) -> bool:
    if a is None or b is None or a is b:
        return a is b
    if not value_checks_on():
        return True
    return bool((a.low.value == b.low.value).all() and (a.high.value == b.high.value).all())


@register_kl(DiagGaussian, DiagGaussian)
def _kl(p: DiagGaussian, q: DiagGaussian) -> Tensor:
    return p.kls(q).sum(-1)
