"""What the argmax, softmax and epsilon-greedy selectors share."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_modules._core.checks import Probe, all_clear, at_least_float32, first_row
from trl_modules._core.constants import Constant
from trl_modules._core.keys import Key, check_key
from trl_modules._core.modes import exploring, in_loss, values_readable
from trl_modules._core.specs import check_nvec, discrete_layout
from trl_modules.distributions.draw import draw, forbid
from trl_modules.distributions.eps_categorical import EpsCategorical, to_one_hot
from trl_modules.distributions.multi_head_categorical import (
    MultiHeadCategorical,
    join_heads,
    stack_heads,
)
from trl_modules.selection.masked_logits import MaskedLogits, fallback_indices, not_done, refuse_nan
from trl_modules.selection.selector import Selector

Heads = tuple[int, ...] | None


class DiscreteSelector(Selector):
    """The base of `ArgmaxSelector`, `SoftmaxSelector` and `EpsGreedySelector`.

    It reads logits ``[..., actions]`` and writes int64 indices ``[...]``, or ``[..., heads]``.
    When acting, NaN logits raise. So does a row with nothing allowed, unless its ``"done"`` is
    True or there is a ``fallback_action``.

    Args:
        logits_key: the logits or Q-values. A list of keys gives one head each.
        action_key: where to write the action.
        action_mask_key: True or non-zero where an action is allowed; one key, or one per head.
        spec: the action's spec or space. A one-hot spec makes actions one-hot, and a
            multi-discrete one splits the logits into heads.
        nvec: each head's number of actions, where there is no ``spec``.
        return_log_prob: whether to write the action's log-probability under `get_dist`, ``[...]``.
        log_prob_key: where to; by default the action's key with ``_log_prob`` added.
        fallback_action: the index for a row with nothing allowed; one, or one per head.
    """

    #: False for a selector that never draws.
    _draws = True

    def __init__(
        self,
        *,
        logits_key: Key | list[Key] = "logits",
        action_key: Key = "action",
        action_mask_key: Key | list[Key] | None = None,
        spec: Any = None,
        nvec: Sequence[int] | None = None,
        return_log_prob: bool = False,
        log_prob_key: Key | None = None,
        fallback_action: int | Sequence[int] | None = None,
    ) -> None:
        inputs = MaskedLogits(logits_key, action_mask_key)
        super().__init__(inputs.in_keys, action_key, return_log_prob, log_prob_key)
        self._inputs = inputs
        self.nvec: Heads = None if nvec is None else check_nvec(nvec)
        self._width = None if self.nvec is None else sum(self.nvec)
        self._one_hot = None
        if spec is not None:
            layout = discrete_layout(spec, check_key("action_key", action_key))
            if self.nvec not in (None, layout.nvec):
                raise ValueError(
                    f"nvec is {nvec}, but the spec's heads are {list(layout.nvec)}. Pass only one."
                )
            self.nvec = layout.nvec if layout.multi else self.nvec
            self._width, self._one_hot = sum(layout.nvec), layout.one_hot
        self._fallback_indices = fallback_indices(fallback_action)
        self._fallback = None
        if self._fallback_indices is not None:
            self._fallback = Constant(torch.tensor(self._fallback_indices).unsqueeze(-1))
            if self._width is not None:
                self._check_fallback(self.nvec or (self._width,))

    def get_dist(self, tensordict: TensorDictBase) -> EpsCategorical | MultiHeadCategorical:
        """The distribution of the action when exploring, epsilon included."""
        logits, mask, nvec = self.read_logits(tensordict)
        eps, temperature = self._settings(tensordict, at_least_float32(logits), None)
        greedy = not isinstance(temperature, Tensor) and temperature == 0
        if greedy and logits.requires_grad and in_loss() and values_readable():
            warnings.warn(
                f"{type(self).__name__} has temperature 0, so a policy-gradient loss cannot train "
                "the network before it. Use a selector with temperature > 0.",
                stacklevel=2,
            )
        one_hot = self._one_hot is not None
        if nvec is None:
            return EpsCategorical(
                logits, mask, eps, temperature, one_hot=one_hot, validate_args=False
            )
        return MultiHeadCategorical(
            logits, nvec, mask, eps, temperature, one_hot=one_hot, validate_args=False
        )

    def select(
        self, tensordict: TensorDictBase, probes: list[Probe] | None, with_log_prob: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits, mask, nvec = self.read_logits(tensordict)
        index, log_prob = self._choose(tensordict, logits, mask, nvec, probes, with_log_prob)
        return self._encode(index, logits, nvec), log_prob

    def _settings(
        self, tensordict: TensorDictBase, logits: Tensor, probes: list[Probe] | None
    ) -> tuple[float | Tensor, float | Tensor]:
        """Epsilon and the temperature, for these rows."""
        return 0.0, 0.0

    def read_logits(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor | None, Heads]:
        """The logits, their bool mask, and the heads' widths if the action has heads."""
        logits, mask, widths = self._inputs.read(tensordict, self)
        nvec, width = self.nvec, self._width
        if width is not None and (
            logits.shape[-1] != width or widths not in (None, nvec or (width,))
        ):
            raise ValueError(
                f"{self._inputs.name} has {list(widths) if widths else logits.shape[-1]} entries a "
                f"row, but the spec or nvec needs {list(nvec) if nvec else width}. "
                "Make the network's last layer that wide."
            )
        if width is None:
            nvec = widths
            if self._fallback is not None:
                self._check_fallback(nvec or logits.shape[-1:])
        return logits, mask, nvec

    def _choose(
        self,
        tensordict: TensorDictBase,
        logits: Tensor,
        mask: Tensor | None,
        nvec: Heads,
        probes: list[Probe] | None,
        with_log_prob: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The index ``[..., 1]`` or ``[..., heads, 1]``, and on request its log-probability."""
        logits = at_least_float32(logits)
        random = self._draws and exploring()
        eps: float | Tensor = 0.0
        temperature: float | Tensor = 0.0
        if random or with_log_prob:
            eps, temperature = self._settings(tensordict, logits, probes)
            if nvec is not None:
                eps, temperature = _over_heads(eps), _over_heads(temperature)

        index = log_prob = None
        if probes is not None:
            # Acting: one check shows that every row has a finite best, and then few kernels do.
            masked = logits.detach() if logits.requires_grad else logits
            masked = masked if mask is None else forbid(masked, mask)
            masked = masked if nvec is None else stack_heads(masked, nvec)
            best, index = (masked.amax(-1, True), None) if random else masked.max(-1, True)
            probes.append((best.sum(), lambda: self._explain(best, nvec, tensordict)))
            if not all_clear(probes):
                index = None
            elif random:
                fast = with_log_prob and not _needs_grad(logits, eps, temperature)
                index, log_prob = draw(masked, best, _detach(eps), _detach(temperature), fast)
            probes.clear()
        if index is not None and (log_prob is not None or not with_log_prob):
            if log_prob is not None:
                log_prob = log_prob.squeeze(-1) if nvec is None else log_prob.sum((-2, -1))
            return index, log_prob

        masked = logits if mask is None else torch.where(mask, logits, -torch.inf)
        masked = masked if nvec is None else stack_heads(masked, nvec)
        dist = EpsCategorical(masked, None, eps, temperature, validate_args=False)
        if index is None:
            index = (dist.sample() if random else dist.mode).unsqueeze(-1)
            if self._fallback is not None:
                fallback = self._fallback.like(index)
                fallback = fallback[0] if nvec is None else fallback
                index = torch.where(dist.allowed.any(-1, keepdim=True), index, fallback)
        if with_log_prob:
            log_prob = dist.log_prob(index.squeeze(-1))
            log_prob = log_prob if nvec is None else log_prob.sum(-1)
        return index, log_prob

    def _encode(self, index: Tensor, logits: Tensor, nvec: Heads) -> Tensor:
        action = index.squeeze(-1)
        if self._one_hot is None:
            return action
        if nvec is None:
            return to_one_hot(action, logits.shape[-1]).to(self._one_hot)
        return join_heads(to_one_hot(action, max(nvec)), nvec).to(self._one_hot)

    def _explain(self, best: Tensor, nvec: Heads, tensordict: TensorDictBase) -> None:
        best = best if nvec is None else best.squeeze(-1)
        refuse_nan(self._inputs.logits_keys, best.isnan().any(-1))
        if self._fallback is not None:
            return
        empty = not_done(self._inputs.logits_keys[0], (best == -torch.inf).any(-1), tensordict)
        if empty.any():
            raise ValueError(
                f"No action is allowed in {first_row(empty)} of {self._inputs.name}"
                f"{'' if nvec is None else ', in at least one head'}. Allow at least one in the "
                "mask (True means allowed), or pass fallback_action."
            )

    def _check_fallback(self, sizes: Sequence[int]) -> None:
        indices = self._fallback_indices or []
        each = indices * len(sizes) if len(indices) == 1 else indices
        if len(each) != len(sizes) or any(i >= n for i, n in zip(each, sizes, strict=True)):
            raise ValueError(
                f"fallback_action is {indices}, but the heads have {list(sizes)} actions. "
                "Give an index below that, for all heads or for each."
            )


def _over_heads(value: float | Tensor) -> float | Tensor:
    return value.unsqueeze(-1) if isinstance(value, Tensor) else value


def _detach(value: float | Tensor) -> float | Tensor:
    return value.detach() if isinstance(value, Tensor) else value


def _needs_grad(*values: float | Tensor) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)
