"""The MADDPG loss: decentralised actors, each trained through its own centralised critic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import ValueEstimators, distance_loss

from trl_modules._core.checks import at_least_float32, check_number
from trl_modules._core.keys import Key, detach_entries
from trl_modules.actors.deterministic import DeterministicActor
from trl_modules.critics.centralized import CentralizedCritic
from trl_modules.objectives.checked import ShapeCheckedLoss, check_reduction
from trl_modules.objectives.team_keys import TeamKeys, check_team


class MADDPGLoss(ShapeCheckedLoss):
    """MADDPG (Lowe et al., 2017), or MATD3 with twin critics and `target_noise`.

    ``actors[i]`` and ``critics[i]`` belong to one agent, or to one stacked group whose critic
    has a network per agent. For agent ``j``:

    - the value loss is the distance from ``Q_j(o, a)`` to
      ``r_j + gamma * (1 - terminated_j) * Q'_j(o', a')``, where ``a'`` comes from all target
      actors and ``Q'_j`` is the target critic, or the lower of its twins;
    - the actor loss is ``-Q_j(o, a)``, with ``a_j`` recomputed and all other actions as stored.
      Its gradient reaches no teammate's actor and no critic.

    Both are averaged over the batch and summed over agents, so an agent's gradient does not
    depend on the size of the team. Steps that are False in ``("collector", "mask")`` are
    skipped, and ``"steps_to_next_obs"``, from TorchRL's multi-step transforms, sets the discount.
    Give those ``done_keys=["done"]``, or they leave ``"terminated"`` at the first step's value.

    Args:
        actors: one `DeterministicActor` per agent or group.
        critics: one `CentralizedCritic` for each actor, in the same order.
        gamma: the discount.
        reward_keys: for each actor, its reward under ``"next"``: ``[..., agents, 1]``, or
            ``[..., 1]`` for one that the group shares. By default the ``"reward"`` nearest to
            the actor's action: in its group, or else further up.
        terminated_keys: the same, for ``"terminated"``. Truncated steps bootstrap.
        valid_keys: for each actor, None or a flag per agent that is False where the agent is
            absent, such as PettingZoo's ``(group, "mask")``.
        loss_function: ``"l2"``, ``"l1"`` or ``"smooth_l1"``.
        target_noise: standard deviation of the noise on continuous target actions, in the
            action's units. Above 0, discrete target actions are sampled instead of greedy.
        target_noise_clip: the bound on that noise.
        logit_penalty: weight of the actors' mean squared logit in their loss. About 1e-3 keeps
            the sigmoid and the softmax from saturating, where their gradient dies.
        reduction: ``"mean"`` or ``"sum"`` over the batch; ``"none"`` gives ``[..., agents]``.

    The result holds ``"loss_actor"`` and ``"loss_value"``, and, without gradient and shaped
    ``[..., agents]``, ``"pred_value"``, ``"target_value"`` and ``"td_error"``.

    Examples:
        >>> from gymnasium.spaces import Box, Discrete
        >>> from torchrl.objectives import SoftUpdate
        >>> seen = [("a", "observation"), ("b", "observation")]
        >>> taken = [("a", "action"), ("b", "action")]
        >>> actors = [
        ...     DeterministicActor(4, space, in_key=in_key, action_key=action_key)
        ...     for space, in_key, action_key in zip([Box(-1, 1, (2,)), Discrete(3)], seen, taken)
        ... ]
        >>> critics = [
        ...     CentralizedCritic([4, 4], [2, 3], observation_keys=seen, action_keys=taken)
        ...     for _ in actors
        ... ]
        >>> loss = MADDPGLoss(actors, critics)
        >>> updater = SoftUpdate(loss, tau=0.01)
        >>> td = TensorDict({key: torch.randn(8, 4) for key in seen}, [8])
        >>> td["next"] = td.clone().set("reward", torch.ones(8, 1))
        >>> td["next", "terminated"] = torch.zeros(8, 1, dtype=torch.bool)
        >>> with torch.no_grad():
        ...     td = actors[1](actors[0](td))
        >>> loss(td)["td_error"].shape
        torch.Size([8, 2])
    """

    @dataclass
    class _AcceptedKeys:
        """Empty: the keys come from the actors, the critics and the constructor."""

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.TD0

    actor_network: nn.ModuleList
    actor_network_params: TensorDictParams
    target_actor_network_params: TensorDictParams
    critic_network: nn.ModuleList
    critic_network_params: TensorDictParams
    target_critic_network_params: TensorDictParams

    def __init__(
        self,
        actors: Sequence[DeterministicActor],
        critics: Sequence[CentralizedCritic],
        *,
        gamma: float = 0.99,
        reward_keys: list[Key] | None = None,
        terminated_keys: list[Key] | None = None,
        valid_keys: list[Key | None] | None = None,
        loss_function: str = "l2",
        target_noise: float = 0.0,
        target_noise_clip: float = 0.5,
        logit_penalty: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_team(actors, critics)
        if loss_function not in (choices := ("l2", "l1", "smooth_l1")):
            raise ValueError(f"loss_function must be one of {choices}; got {loss_function!r}.")
        self.make_value_estimator(gamma=gamma)
        self.loss_function = loss_function
        self.target_noise = check_number("target_noise", target_noise, 0.0)
        self.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0.0)
        self.logit_penalty = check_number("logit_penalty", logit_penalty, 0.0)
        self.reduction = check_reduction(reduction)
        self._team = TeamKeys(actors, critics, reward_keys, terminated_keys, valid_keys)
        self.in_keys = self._team.in_keys
        self.out_keys = ["loss_actor", "loss_value", "pred_value", "target_value", "td_error"]
        networks = {"actor": nn.ModuleList(actors), "critic": nn.ModuleList(critics)}
        for name, network in networks.items():
            self.convert_to_functional(network, f"{name}_network", create_target_params=True)
        self._encoder_buffers = [
            key
            for key, value in self.actor_network_params.items(True, True)
            if key[1] == "encoder" and not isinstance(value, nn.Parameter)
        ]

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: Any
    ) -> "MADDPGLoss":
        """Set ``gamma`` in TorchRL's usual way. The target is always the one-step TD target."""
        if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma"}:
            raise ValueError(
                f"MADDPGLoss takes only ValueEstimators.TD0 and gamma; got {value_type} with "
                f"{hyperparams}. For n-step targets, add TorchRL's MultiStepTransform with "
                "done_keys=['done']."
            )
        if "gamma" in hyperparams:
            self.gamma = check_number("gamma", hyperparams["gamma"], 0.0, 1.0)
        return self

    def actor_parameters(self) -> list[nn.Parameter]:
        """List the trainable parameters of all actors, for an optimiser of their own."""
        return _trainable(self.actor_network_params.values(True, True))

    def critic_parameters(self) -> list[nn.Parameter]:
        """List the trainable parameters of all critics, for an optimiser of their own."""
        return _trainable(self.critic_network_params.values(True, True))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Compute both losses on a batch of transitions."""
        loss_value, details = self.loss_value(tensordict)
        loss_actor, _ = self.loss_actor(tensordict)
        return TensorDict({"loss_actor": loss_actor, "loss_value": loss_value, **details})

    def loss_actor(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actors' loss alone, as delayed policy updates need, and no details."""
        tensordict, losses = self._as_stored(tensordict), []
        with (
            self.actor_network_params.to_module(self.actor_network, preserve_module_state=False),
            self.critic_network_params.data.to_module(
                self.critic_network, preserve_module_state=False
            ),
        ):
            for actor, critic in self._pairs():
                logits = actor.logits(tensordict)
                action = actor.act(logits, tensordict, sample=True)
                loss = -critic.value_of_deviation(tensordict, actor.action_key, action)
                if self.logit_penalty:
                    loss = loss + self.logit_penalty * logits.square().mean(-1).reshape(loss.shape)
                losses.append(loss)
        return self._reduce(torch.cat(losses, -1), tensordict), {}

    def loss_value(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the critics' loss alone, and the predictions, targets and errors behind it."""
        tensordict, target = self._as_stored(tensordict), self._target(tensordict)
        if (valid := self._team.valid(tensordict)) is not None:
            # An absent agent's reward may be NaN, which masking the loss would not keep out.
            target = torch.where(valid | target.isfinite(), target, 0.0)
        with self.critic_network_params.to_module(self.critic_network, preserve_module_state=False):
            twins = [critic.values(tensordict) for _, critic in self._pairs()]
        losses = []
        for values, wanted in zip(twins, target.split(self._team.counts, -1), strict=True):
            values = values.to(wanted.dtype)
            distances = distance_loss(values, wanted.expand_as(values), self.loss_function)
            losses.append(distances.sum(0))
        value = torch.cat([values[0].detach() for values in twins], -1)
        details = {"pred_value": value, "target_value": target, "td_error": (value - target).abs()}
        return self._reduce(torch.cat(losses, -1), tensordict), details

    @torch.no_grad()
    def _target(self, tensordict: TensorDictBase) -> Tensor:
        reward, terminated = self._team.outcome(tensordict)
        following = tensordict.get("next")
        # TorchRL's updaters skip buffers, so an encoder's running statistics would go stale.
        for key in self._encoder_buffers:
            self.target_actor_network_params[key].copy_(self.actor_network_params[key])
        smooth = self.target_noise > 0
        with (
            self.target_actor_network_params.to_module(
                self.actor_network, preserve_module_state=False
            ),
            self.target_critic_network_params.to_module(
                self.critic_network, preserve_module_state=False
            ),
        ):
            actions = {}
            for actor, _ in self._pairs():
                action = actor.act(actor.logits(following), following, sample=smooth)
                if smooth and not actor.discrete:
                    noise = self.target_noise * torch.randn_like(action)
                    clip = self.target_noise_clip
                    action = actor.clamp(action + noise.clamp(-clip, clip))
                actions[actor.action_key] = action
            values = [critic.values(following, actions).amin(0) for _, critic in self._pairs()]
        # In bfloat16, a discount of 0.999 would round to 1.
        value = at_least_float32(torch.cat(values, -1))
        steps = self._team.steps(tensordict)
        discount = self.gamma if steps is None else self.gamma ** steps.to(value.dtype)
        # Not a product with the flag: a terminal observation may hold NaN.
        return reward.to(value.dtype) + torch.where(terminated, 0.0, discount * value)

    def _as_stored(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Actions from a rollout outside ``no_grad`` would lead gradient into their actors."""
        return detach_entries(tensordict, [actor.action_key for actor, _ in self._pairs()])

    def _pairs(self) -> Iterable[tuple[Any, Any]]:
        return zip(self.actor_network, self.critic_network, strict=True)

    def _reduce(self, loss: Tensor, tensordict: TensorDictBase) -> Tensor:
        valid = self._team.valid(tensordict)
        if valid is not None:
            loss = torch.where(valid, loss, 0.0)
        if self.reduction == "none":
            return loss
        if self.reduction == "sum":
            return loss.sum()
        rows = loss.reshape(-1, loss.shape[-1])
        if valid is None:
            return rows.mean(0).sum()
        return (rows / valid.reshape(rows.shape).sum(0).clamp_min(1)).sum()


def _trainable(tensors: Iterable[Tensor]) -> list[nn.Parameter]:
    # Through a dict, so that a weight that two networks share is listed once.
    return list({t: None for t in tensors if isinstance(t, nn.Parameter) and t.requires_grad})
