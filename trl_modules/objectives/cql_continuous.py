"""`EnsembleCQLLoss` for continuous actions, on top of `SACLoss`."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives import SACLoss, distance_loss

from trl_modules._core.checks import check_int
from trl_modules._core.constants import Bounds
from trl_modules._core.keys import Key, detach_entries, parts
from trl_modules._core.specs import continuous_bounds
from trl_modules.critics.ensemble import QEnsemble
from trl_modules.critics.queries import (
    check_actor,
    check_log_probs,
    draw_actions,
    given_action_values,
    stored_action_values,
)
from trl_modules.objectives.cql import EnsembleCQLLoss


class ContinuousCQL(EnsembleCQLLoss, SACLoss):
    """Takes the temperature, keys, targets and value estimators from `SACLoss`.

    Its critic and actor terms are SAC's, but run on the members themselves, and share one pass
    of the actor on s and one on s' with the conservative term.
    """

    _base_out_keys = ("loss_actor", "loss_alpha", "alpha", "entropy")

    def _init_parent(
        self,
        actor: Any,
        ensemble: QEnsemble,
        *,
        spec: Any = None,
        num_samples: int = 10,
        entropy_backup: bool = True,
        max_backup: bool = False,
        target_entropy: float | str = "auto",
        **kwargs: Any,
    ) -> None:
        check_actor("actor", actor)
        action_key = actor.dist_sample_keys[0]
        if action_key not in ensemble.in_keys:
            raise ValueError(
                f"The actor writes {action_key!r}, which is not among the ensemble's in_keys "
                f"{ensemble.in_keys}. Add it there, or pass actor=None for discrete actions."
            )
        for name in ("value_network", "num_qvalue_nets", "skip_done_states", "action_spec"):
            if name in kwargs:
                raise TypeError(f"EnsembleCQLLoss does not take SACLoss's {name}. Leave it out.")
        spec = getattr(actor, "spec", None) if spec is None else spec
        if spec is None:
            raise ValueError(
                "The uniform samples need the actions' bounds. Pass spec=env.action_spec."
            )
        low, high = continuous_bounds(spec, action_key)
        if not ((high - low).isfinite() & (low < high)).all():
            raise ValueError(
                f"The uniform samples need finite bounds with low < high, but the spec has "
                f"low={low.tolist()} and high={high.tolist()}. Pass a bounded spec."
            )
        SACLoss.__init__(
            self,
            actor,
            ensemble,
            num_qvalue_nets=ensemble.size,
            target_entropy=-float(low.shape[-1]) if target_entropy == "auto" else target_entropy,
            scalar_output_mode="exclude",
            **kwargs,
        )
        self.num_samples = check_int("num_samples", num_samples)
        self.entropy_backup, self.max_backup = entropy_backup, max_backup
        self.bounds = Bounds(low, high, "the spec's bounds")

    def convert_to_functional(
        self, module: Any, module_name: str, expand_dim: int | None = None, **kwargs: Any
    ) -> None:
        """Registers the members' own weights, where `SACLoss` would train stacked copies."""
        super().convert_to_functional(module, module_name, **kwargs)

    def _make_vmap(self) -> None:
        """The members run in a loop, so there is nothing to vectorise."""

    @property
    def in_keys(self) -> list[Key]:
        keys = self.tensor_keys
        inputs = [*self.actor_network.in_keys, *self.qvalue_network.in_keys]
        after = [key for key in inputs if key != keys.action]
        after += [keys.reward, keys.done, keys.terminated]
        return list(dict.fromkeys([*inputs, *(("next", *parts(key)) for key in after)]))

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        self._check_outcomes(tensordict)
        policy, next_policy = self._policy(tensordict), self._next_policy(tensordict)
        loss_qvalue, critics = self.qvalue_v2_loss(tensordict, next_policy)
        loss_actor, actor = self.actor_loss(tensordict, policy)
        values = critics["values"]
        if self.weight:
            gaps = self._soft_maximum(tensordict, policy, next_policy) - values
        else:
            gaps = torch.zeros_like(values)
        entries = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self._over_batch(self.alpha_loss(actor["log_prob"]), tensordict),
            "alpha": self._alpha,
            "entropy": self._reduce_loss(-actor["log_prob"], tensordict, reduction="mean"),
        }
        return self._result(tensordict, entries, gaps, critics["td_error"])

    def actor_loss(
        self, tensordict: TensorDictBase, policy: Distribution | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`alpha * log pi - min Q`, which reaches no critic."""
        actions, log_probs = draw_actions(policy or self._policy(tensordict), 1)
        # Not SACLoss's cache of these, which a copied loss would never refresh.
        values = self._values(self.qvalue_network_params.data, tensordict, actions)
        check_log_probs(log_probs, values)
        loss = (self._alpha * log_probs - values.amin(0)).squeeze(0)
        return self._over_batch(loss, tensordict), {"log_prob": log_probs.detach().squeeze(0)}

    def qvalue_v2_loss(
        self, tensordict: TensorDictBase, next_policy: Distribution | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Every member's TD error against the lowest target value."""
        with torch.no_grad():
            actions, log_probs = draw_actions(
                next_policy or self._next_policy(tensordict),
                self.num_samples if self.max_backup else 1,
            )
            values = self._values(self.target_qvalue_network_params, tensordict["next"], actions)
            check_log_probs(log_probs, values)
            if self.entropy_backup and not self.max_backup:
                values = values - self._alpha * log_probs
            next_value = values.amax(1).amin(0).unsqueeze(-1)
            target = self.value_estimator.value_estimate(tensordict.copy(), next_value=next_value)
            target = target.squeeze(-1)
        with self.qvalue_network_params.to_module(self.qvalue_network, preserve_module_state=False):
            key = self.tensor_keys.action
            values = stored_action_values(
                self.qvalue_network, detach_entries(tensordict, [key]), key
            )
        loss = distance_loss(values, target.expand_as(values), self.loss_function).sum(0)
        td_error = (values.detach() - target).abs().amax(0)
        return self._over_batch(loss, tensordict), {"td_error": td_error, "values": values}

    def _soft_maximum(
        self, tensordict: TensorDictBase, policy: Distribution, next_policy: Distribution
    ) -> Tensor:
        with torch.no_grad():
            here, log_here = draw_actions(policy, self.num_samples)
            after, log_after = draw_actions(next_policy, self.num_samples)
            self.bounds.check_fits(here[0], self.tensor_keys.action)
            low, high = self.bounds.low.like(here), self.bounds.high.like(here)
            uniform = torch.lerp(low, high, torch.rand_like(here))
            log_widths = (high - low).to(log_here.dtype).log().expand_as(here)
            log_uniform = -log_widths.flatten(log_here.ndim).sum(-1)
        values = self._values(self.qvalue_network_params, tensordict, here, after, uniform)
        return (values - torch.cat([log_here, log_after, log_uniform])).logsumexp(1)

    def _policy(self, tensordict: TensorDictBase) -> Distribution:
        with self.actor_network_params.to_module(self.actor_network, preserve_module_state=False):
            return self.actor_network.get_dist(tensordict.copy())

    @torch.no_grad()
    def _next_policy(self, tensordict: TensorDictBase) -> Distribution:
        return self._policy(tensordict["next"])

    def _values(self, params: TensorDictBase, states: TensorDictBase, *actions: Tensor) -> Tensor:
        ensemble, key = self.qvalue_network, self.tensor_keys.action
        with params.to_module(ensemble, preserve_module_state=False):
            # A pass for each group is faster than one for all, whose activations outgrow the cache.
            return torch.cat([given_action_values(ensemble, states, a, key) for a in actions], 1)
