"""The base of all selectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule, dispatch
from torch import Tensor
from torch.distributions import Distribution

from trl_modules._core.checks import Probe, all_clear
from trl_modules._core.keys import Key, check_key, log_prob_key_of, optional_key
from trl_modules._core.modes import in_loss, value_checks_on
from trl_modules.tunable import TunableModule


class Selector(ProbabilisticTensorDictModule, TunableModule):
    """The last stage of a policy: it turns network outputs into an action.

    A subclass gives `get_dist`, which ignores the exploration type, and `select`, which follows it.

    Args:
        in_keys: the entries that it reads.
        action_key: the entry that it writes.
        return_log_prob: whether to write the action's log-probability too.
        log_prob_key: where to; by default the action's key with ``_log_prob`` added.
    """

    def __init__(
        self,
        in_keys: Sequence[Key],
        action_key: Key,
        return_log_prob: bool = False,
        log_prob_key: Key | None = None,
    ) -> None:
        action_key = check_key("action_key", action_key)
        log_prob_key = optional_key("log_prob_key", log_prob_key) or log_prob_key_of(action_key)
        if action_key in in_keys:
            raise ValueError(
                f"action_key is {action_key!r}, which this selector also reads. "
                "Write the action under a key of its own."
            )
        super().__init__(
            list(dict.fromkeys(in_keys)),
            [action_key],
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=return_log_prob,
            log_prob_key=log_prob_key,
        )
        self.action_key = action_key
        self._action_log_prob_key = log_prob_key

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        """The distribution of the action when exploring."""
        raise NotImplementedError

    def select(
        self, tensordict: TensorDictBase, probes: list[Probe] | None, with_log_prob: bool
    ) -> tuple[Any, Tensor | None]:
        """Returns the action and, on request, its log-probability. It writes nothing.

        ``probes`` is None when values are not to be checked. Otherwise it lists the checks that
        are still to be read. A selector adds its own; if it reads them, it empties the list.
        """
        raise NotImplementedError

    @dispatch(auto_batch_size=False)
    def forward(
        self,
        tensordict: TensorDictBase,
        tensordict_out: TensorDictBase | None = None,
        _requires_sample: bool = True,
    ) -> TensorDictBase:
        # `_requires_sample` is False after a module that writes an action, such as QValueActor.
        # A selector is there to replace that action.
        probes: list[Probe] | None = [] if value_checks_on() and not in_loss() else None
        action, log_prob = self.select(tensordict, probes, self.return_log_prob)
        if probes:
            all_clear(probes)
        out = tensordict if tensordict_out is None else tensordict_out
        self._write(tensordict, out, action)
        if log_prob is not None:
            out.set(self._action_log_prob_key, log_prob)
        return out

    def _write(self, source: TensorDictBase, out: TensorDictBase, action: Any) -> None:
        out.set(self.action_key, action)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={s.value.tolist()}" for name, s in self.named_children())
        return f"{type(self).__name__}(in_keys={self.in_keys}, out_keys={self.out_keys}{settings})"
