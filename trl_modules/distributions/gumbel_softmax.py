"""One-hot samples that pass a gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from trl_modules.distributions.eps_categorical import EpsCategorical, to_one_hot
from trl_modules.distributions.logits import LOG_ZERO, apply_mask, gaps, per_row, tempered


class GumbelSoftmax(Distribution):
    """A categorical distribution whose one-hot samples have a straight-through gradient.

    ``rsample`` adds Gumbel noise to the logits. Its value is the one-hot of the largest, and its
    gradient is that of their softmax at ``temperature``. At any temperature the chosen action
    follows ``softmax(logits)`` over the allowed actions. ``log_prob``, ``entropy`` and KL are
    those of that choice, also with ``hard=False``, where a sample stands for its largest entry.

    Args:
        logits: ``[..., actions]``. ``-inf`` forbids an action.
        mask: True or non-zero where an action is allowed; it broadcasts to the logits.
        temperature: a positive number, or a tensor lined up with the leading batch dimensions.
        hard: False makes the softmax itself the sample.
        validate_args: False skips the check on the values of a ``temperature`` tensor.

    Examples:
        >>> logits = torch.zeros(3, requires_grad=True)
        >>> action = GumbelSoftmax(logits, mask=torch.tensor([0, 1, 0])).rsample()
        >>> action.tolist(), action.requires_grad
        ([0.0, 1.0, 0.0], True)
    """

    arg_constraints = {}
    has_rsample = True

    def __init__(
        self,
        logits: Tensor,
        mask: Tensor | None = None,
        temperature: float | Tensor = 1.0,
        hard: bool = True,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._masked = masked = apply_mask(logits, mask)
        self.temperature = per_row("temperature", temperature, masked, math.inf, validate_args)
        if not isinstance(self.temperature, Tensor) and self.temperature == 0:
            raise ValueError("temperature is 0, which passes no gradient. Use a positive one.")
        self.hard = hard
        self._dtype = logits.dtype if logits.is_floating_point() else masked.dtype
        self._choice = EpsCategorical(masked, one_hot=True)
        super().__init__(masked.shape[:-1], masked.shape[-1:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.one_hot if self.hard else constraints.simplex

    @property
    def probs(self) -> Tensor:
        """The probabilities, ``[..., actions]``."""
        return self._choice.probs

    @property
    def logits(self) -> Tensor:
        """Finite, normalised log-probabilities, ``[..., actions]``."""
        return self._choice.logits

    @property
    def mode(self) -> Tensor:
        """The one-hot of the first best allowed action, with the gradient of the softmax.

        TorchRL's DDPG and TD3 losses run the actor without exploring, and need that gradient.
        """
        return self._relax(self._masked, hard=True)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode."""
        return self.mode

    # ProbabilisticActor reads these under MEAN and MEDIAN, and needs a legal action.
    mean = median = deterministic_sample

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        allowed = self._choice.allowed
        # Relative to the best, or huge logits would swallow the noise.
        scores = torch.where(allowed, gaps(self._masked, allowed), -torch.inf)
        uniform = torch.rand(
            (*sample_shape, *scores.shape), dtype=scores.dtype, device=scores.device
        )
        gumbel = -(-uniform.clamp(min=torch.finfo(scores.dtype).tiny).log()).log()
        return self._relax(scores + gumbel, self.hard)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"The action has shape {tuple(value.shape)}, but must be one-hot, with "
                f"{self.event_shape[0]} entries in its last dimension."
            )
        return self._choice.log_prob(value)

    def entropy(self) -> Tensor:
        return self._choice.entropy()

    def _relax(self, scores: Tensor, hard: bool) -> Tensor:
        one_hot = to_one_hot(scores.argmax(-1), scores.shape[-1]).to(self._dtype)
        if hard and not torch.is_grad_enabled():
            return one_hot
        allowed = self._choice.allowed
        cooled = tempered(gaps(scores, allowed), self.temperature)
        soft = torch.where(allowed, cooled, 2 * LOG_ZERO).softmax(-1).to(self._dtype)
        # The difference comes first, so that the value is exactly one-hot.
        return one_hot + (soft - soft.detach()) if hard else soft


@register_kl(GumbelSoftmax, GumbelSoftmax)
def _kl(p: GumbelSoftmax, q: GumbelSoftmax) -> Tensor:
    return kl_divergence(p._choice, q._choice)
