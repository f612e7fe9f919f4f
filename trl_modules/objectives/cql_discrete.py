"""`EnsembleCQLLoss` for discrete actions, on top of `DQNLoss`."""

import warnings
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import DQNLoss

from trl_modules._core.keys import Key, optional_key, read
from trl_modules.critics.ensemble import QEnsemble
from trl_modules.critics.queries import action_indices, pick
from trl_modules.distributions.logits import as_mask
from trl_modules.objectives.cql import EnsembleCQLLoss
from trl_modules.selection.argmax import ArgmaxSelector

_READY = "_member_values_ready"


class DiscreteCQL(EnsembleCQLLoss, DQNLoss):
    """Gives `DQNLoss` the batch once per member, along a new first dimension, and adds the gap."""

    def _init_parent(
        self, actor: None, ensemble: QEnsemble, *, action_mask_key: Key | None = None, **kwargs: Any
    ) -> None:
        network = _GreedyMembers(ensemble, optional_key("action_mask_key", action_mask_key))
        DQNLoss.__init__(self, network, action_space="categorical", **kwargs)
        network.keys = self.tensor_keys  # shared, so that set_keys reaches it

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        self._check_outcomes(tensordict)
        keys, network = self.tensor_keys, self.value_network
        ensemble = network.ensemble
        if keys.action in ensemble.in_keys:
            raise ValueError(
                f"The members read {keys.action!r}, so the actions are continuous. Pass an actor."
            )
        with self.value_network_params.to_module(network, preserve_module_state=False):
            values = ensemble.member_values(tensordict)
        allowed = network.allowed(tensordict, values)
        action = read(tensordict, keys.action, self, "set_keys's action")
        index = action_indices(action, values.shape[1:], keys.action, allowed)

        # DQNLoss writes its errors into an existing priority entry, which is the caller's.
        batch = tensordict.exclude(keys.priority).expand(ensemble.size, *tensordict.batch_size)
        batch.set(keys.action, index.expand(values.shape[:-1]))
        batch.set(keys.action_value, values)
        batch.set(_READY, values)
        loss = DQNLoss.forward(self, batch)["loss"]
        if self.reduction != "sum":
            loss = loss.sum(0) if self.reduction == "none" else loss * ensemble.size
        td_error = batch.get(keys.priority).amax(0).squeeze(-1).sqrt()

        gaps = values - pick(values, index).unsqueeze(-1)
        if allowed is not None:
            # A row with nothing allowed keeps only its data action, whose gap is 0.
            allowed = allowed.scatter(-1, index.unsqueeze(-1), True)
            gaps = torch.where(allowed, gaps, -torch.inf)
        gaps = gaps.logsumexp(-1)
        return self._result(tensordict, {"loss_qvalue": loss}, gaps, td_error)


class _GreedyMembers(TensorDictModuleBase):
    """The value network that `DQNLoss` sees. Its batch is `[members, ...]`, with equal copies."""

    keys: Any

    def __init__(self, ensemble: QEnsemble, mask_key: Key | None) -> None:
        super().__init__()
        self.ensemble, self.mask_key = ensemble, mask_key
        self.greedy = ArgmaxSelector("value", action_mask_key=mask_key and "action_mask")
        self.in_keys = [*ensemble.in_keys, *([mask_key] if mask_key else [])]
        self.out_keys = ["action", "action_value", "chosen_action_value"]

    def allowed(self, states: TensorDictBase, values: torch.Tensor) -> torch.Tensor | None:
        if self.mask_key is None:
            if states.get("action_mask", None) is not None:
                warnings.warn(
                    "EnsembleCQLLoss ignores the entry 'action_mask', so forbidden actions count "
                    "in the targets and the gap. Pass action_mask_key='action_mask' to apply it.",
                    stacklevel=2,
                )
            return None
        mask = read(states, self.mask_key, self.ensemble, "action_mask_key")
        if mask.shape != values.shape[1:]:
            raise ValueError(
                f"The mask {self.mask_key!r} has shape {tuple(mask.shape)}, but the values have "
                f"shape {tuple(values.shape[1:])}. Give one mask entry per action."
            )
        return as_mask(mask)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if _READY in tensordict:  # the current states, whose values the gap needed first
            return tensordict
        states = tensordict[0]
        values = self.ensemble.member_values(states)
        choice = TensorDict(logits=values)
        if (allowed := self.allowed(states, values)) is not None:
            choice.set("action_mask", allowed.expand_as(values))
        self.greedy(choice)
        tensordict.set(self.keys.action, choice["action"])
        tensordict.set(self.keys.action_value, values)
        return tensordict.set(self.keys.value, choice["value"])
