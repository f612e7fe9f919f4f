"""The joint distribution of a discrete type and its continuous arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from trl_modules._core.keys import Key, log_prob_key_of
from trl_modules.distributions.diag_gaussian import DiagGaussian

TYPE, ARGS = "action_type", "action_args"


class HybridDistribution(Distribution):
    """What `HybridSelector.get_dist` returns. Its values are TensorDicts of a type and arguments.

    Args:
        types: the distribution of the type.
        args: that of the arguments, or the arguments themselves if they are not drawn.
        args_mask: bool ``[types, args]``, True where a type uses an argument; None if all do.
        action_key: the action's key in a whole batch.
    """

    arg_constraints = {}

    def __init__(
        self, types: Any, args: DiagGaussian | Tensor, args_mask: Tensor | None, action_key: Key
    ) -> None:
        self.types, self.args, self.args_mask, self.action_key = types, args, args_mask, action_key
        super().__init__(types.batch_shape, validate_args=False)

    @property
    def deterministic_sample(self) -> TensorDictBase:
        """The best type, with the arguments' centre."""
        args = self.args if isinstance(self.args, Tensor) else self.args.deterministic_sample
        return TensorDict({TYPE: self.types.mode, ARGS: args}, self.batch_shape)

    mode = deterministic_sample

    def sample(self, sample_shape: Sequence[int] = ()) -> TensorDictBase:
        if isinstance(self.args, Tensor):
            args = self.args.detach().expand(*sample_shape, *self.args.shape)
        else:
            args = self.args.sample(torch.Size(sample_shape))
        entries = {TYPE: self.types.sample(sample_shape), ARGS: args}
        return TensorDict(entries, (*sample_shape, *self.batch_shape))

    def log_prob(self, value: TensorDictBase) -> Any:
        """The joint log-probability of an action. Of a whole batch, it comes in a TensorDict."""
        action_type = value.get(TYPE, None)
        if action_type is None:
            # A2CLoss passes the whole batch, and sums what comes back.
            log_prob = self.log_prob(value[self.action_key])
            return TensorDict({log_prob_key_of(self.action_key): log_prob}, log_prob.shape)
        log_prob = self.types.log_prob(action_type)
        if isinstance(self.args, Tensor):
            return log_prob
        terms = self.args.log_probs(value[ARGS])
        return log_prob + sum_used(terms, self.args_mask, action_type, self.types.event_shape != ())

    def entropy(self) -> Tensor:
        if isinstance(self.args, Tensor):
            return self.types.entropy()
        return self.types.entropy() + self._expected(self.args.entropies())

    def _expected(self, terms: Tensor) -> Tensor:
        """The sum of the arguments' terms, each weighted by the chance that it is used."""
        if self.args_mask is None:
            return terms.sum(-1)
        probs = self.types.probs
        return (terms * (probs @ self.args_mask.to(probs.dtype))).sum(-1)


def sum_used(terms: Tensor, args_mask: Tensor | None, action_type: Tensor, one_hot: bool) -> Tensor:
    """The sum of ``terms`` ``[..., args]`` over the arguments that ``action_type`` uses."""
    if args_mask is None:
        return terms.sum(-1)
    index = action_type.float().argmax(-1) if one_hot else action_type.long()
    used = args_mask.index_select(0, index.reshape(-1)).reshape(*index.shape, -1)
    return torch.where(used, terms, 0.0).sum(-1)


@register_kl(HybridDistribution, HybridDistribution)
def _kl(p: HybridDistribution, q: HybridDistribution) -> Tensor:
    if isinstance(p.args, Tensor) and isinstance(q.args, Tensor):
        return kl_divergence(p.types, q.types)
    if isinstance(p.args, Tensor) or isinstance(q.args, Tensor):
        raise ValueError(
            "KL needs one action space, but only one of these hybrid actions draws its arguments. "
            "Give both selectors an args_selector, or neither."
        )
    return kl_divergence(p.types, q.types) + p._expected(p.args.kls(q.args))
