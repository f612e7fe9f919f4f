"""Several independent discrete choices, with their logits side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl
from torch.nn.functional import pad

from trl_modules._core.specs import check_nvec
from trl_modules.distributions.eps_categorical import EpsCategorical, to_one_hot
from trl_modules.distributions.logits import apply_mask, per_row


class MultiHeadCategorical(Distribution):
    """One `EpsCategorical` a head. Each head explores on its own; their log-probabilities add up.

    Args:
        logits: ``[..., sum(nvec)]``, the heads concatenated.
        nvec: each head's number of actions.
        mask: as wide as the logits.
        eps: as in `EpsCategorical`.
        temperature: as in `EpsCategorical`.
        one_hot: whether an action is the heads' one-hot vectors concatenated, rather than
            ``[..., heads]`` indices.
        validate_args: as in `EpsCategorical`.

    Attributes:
        heads: the heads as one `EpsCategorical` of batch shape ``[..., heads]``, padded with
            forbidden actions.

    Examples:
        >>> dist = MultiHeadCategorical(torch.tensor([0.0, 1.0, 5.0, 0.0, 0.0]), nvec=[2, 3])
        >>> dist.mode
        tensor([1, 0])
    """

    arg_constraints = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        logits: Tensor,
        nvec: Sequence[int] | Tensor,
        mask: Tensor | None = None,
        eps: float | Tensor = 0.0,
        temperature: float | Tensor = 1.0,
        *,
        one_hot: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        self.nvec = check_nvec(nvec)
        self.one_hot = one_hot
        masked = apply_mask(logits, mask)
        if masked.shape[-1] != sum(self.nvec):
            raise ValueError(
                f"logits have {masked.shape[-1]} entries, but nvec={list(self.nvec)} needs "
                f"{sum(self.nvec)}. Concatenate all heads' logits on the last dimension."
            )
        self.heads = EpsCategorical(
            stack_heads(masked, self.nvec),
            eps=per_row("eps", eps, masked, 1.0, validate_args),
            temperature=per_row("temperature", temperature, masked, math.inf, validate_args),
            validate_args=False,
        )
        width = sum(self.nvec) if one_hot else len(self.nvec)
        super().__init__(masked.shape[:-1], torch.Size([width]), validate_args=False)

    @property
    def probs(self) -> Tensor:
        """Each head's probabilities, concatenated."""
        return join_heads(self.heads.probs, self.nvec)

    @property
    def logits(self) -> Tensor:
        """Each head's finite log-probabilities, concatenated."""
        return join_heads(self.heads.logits, self.nvec)

    @property
    def mode(self) -> Tensor:
        """Each head's first best allowed action."""
        return self._encode(self.heads.mode)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode."""
        return self.mode

    # ProbabilisticActor reads these under MEAN and MEDIAN, and needs a legal action.
    mean = median = deterministic_sample

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._encode(self.heads.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"With nvec={list(self.nvec)} and one_hot={self.one_hot}, an action ends in "
                f"{self.event_shape[0]} entries, but this one has shape {tuple(value.shape)}."
            )
        if self.one_hot:
            value = stack_heads(value.float(), self.nvec).argmax(-1)
        return self.heads.log_prob(value).sum(-1)

    def entropy(self) -> Tensor:
        return self.heads.entropy().sum(-1)

    def _encode(self, index: Tensor) -> Tensor:
        return join_heads(to_one_hot(index, max(self.nvec)), self.nvec) if self.one_hot else index


def stack_heads(joined: Tensor, nvec: tuple[int, ...]) -> Tensor:
    """``[..., sum(nvec)]`` as ``[..., heads, max(nvec)]``, padded with ``-inf``."""
    width = max(nvec)
    if min(nvec) == width:
        return joined.unflatten(-1, (len(nvec), width))
    heads = joined.split_with_sizes(nvec, -1)
    return torch.stack([pad(h, (0, width - h.shape[-1]), value=-math.inf) for h in heads], -2)


def join_heads(stacked: Tensor, nvec: tuple[int, ...]) -> Tensor:
    """The inverse of `stack_heads`."""
    return torch.cat([stacked[..., head, :size] for head, size in enumerate(nvec)], -1)


@register_kl(MultiHeadCategorical, MultiHeadCategorical)
def _kl(p: MultiHeadCategorical, q: MultiHeadCategorical) -> Tensor:
    if p.nvec != q.nvec:
        raise ValueError(f"KL needs one action space, but got nvec {p.nvec} and {q.nvec}.")
    return kl_divergence(p.heads, q.heads).sum(-1)
