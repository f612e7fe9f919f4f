"""Conservative Q-learning (Kumar et al.): the public loss, and the weight of its penalty."""

import math
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_modules._core.checks import check_number
from trl_modules._core.keys import Key, parts, read
from trl_modules.critics.ensemble import QEnsemble
from trl_modules.objectives.checked import ShapeCheckedLoss, check_reduction

_MAX_LOG_MULTIPLIER = math.log(1e6)


class EnsembleCQLLoss(ShapeCheckedLoss):
    """CQL for any number of critics, and any action bounds.

    With an actor it is a `SACLoss`, and each member's *gap* is
    `logsumexp(Q(s, a) - log density(a)) - Q(s, data action)` over `num_samples` actions each
    from pi(s), pi(s') and the uniform on the spec's bounds. With `actor=None` it is a `DQNLoss`
    in which each member bootstraps from its own target, and the gap is
    `logsumexp(Q(s, allowed actions)) - Q(s, data action)`.

    The members are trained in place, all of them, whatever the ensemble's reduction and subset.
    The batch is left alone. `set_keys`, `make_value_estimator`, `SoftUpdate`, loss masks and
    priority weights work as in the parent loss.

    The result holds `"loss_qvalue"` and `"loss_cql"`, both summed over members, and
    `"cql_weight"`; with an actor also `"loss_actor"`, `"loss_alpha"`, `"alpha"` and
    `"entropy"`. Minimise the sum of the `"loss_*"` entries.

    Args:
        actor: a policy with `get_dist` and reparameterised samples, or `None` for discrete actions.
        ensemble: the critics.
        weight: multiplies the gap. At 0 the gap is not computed.
        lagrange: also learn a multiplier on `weight`, through `"loss_lagrange"`. It starts at 1,
            and grows while the mean of `weight * gap` is above `threshold`.
        threshold: see `lagrange`.
        return_td_error: add `"td_error"` to the result, the largest absolute error of any member
            in each row, for a prioritised buffer.
        **kwargs: With an actor: `spec` (the actor's own by default), `num_samples=10`,
            `entropy_backup=True` (SAC's entropy bonus in the TD target), `max_backup=False` (back
            up each member's best of `num_samples` next actions, without the bonus), and
            `SACLoss`'s options. Without: `action_mask_key=None`, and `DQNLoss`'s options.

    Examples:
        >>> from torchrl.objectives import SoftUpdate
        >>> ensemble = QEnsemble.from_factory(
        ...     lambda: nn.Linear(4, 3), 5, in_keys=["observation"], out_key="action_value"
        ... )
        >>> loss = EnsembleCQLLoss(None, ensemble, weight=1.0)
        >>> updater = SoftUpdate(loss, tau=0.005)
        >>> done = torch.zeros(2, 1, dtype=torch.bool)
        >>> after = {"observation": torch.randn(2, 4), "reward": torch.ones(2, 1), "done": done}
        >>> batch = TensorDict(
        ...     observation=torch.randn(2, 4), action=[2, 0], next=after, batch_size=[2]
        ... )
        >>> sorted(loss(batch).keys())
        ['cql_weight', 'loss_cql', 'loss_qvalue']
    """

    _base_out_keys: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # As with pathlib.Path, the arguments choose the subclass, so that each kind of action
        # inherits from the TorchRL loss that it extends.
        if cls is EnsembleCQLLoss:
            from trl_modules.objectives.cql_continuous import ContinuousCQL
            from trl_modules.objectives.cql_discrete import DiscreteCQL

            actor = args[0] if args else kwargs.get("actor")
            return super().__new__(DiscreteCQL if actor is None else ContinuousCQL)
        return super().__new__(cls)

    def __init__(
        self,
        actor: TensorDictModuleBase | None,
        ensemble: QEnsemble,
        *,
        weight: float = 5.0,
        lagrange: bool = False,
        threshold: float = 10.0,
        return_td_error: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(ensemble, QEnsemble):
            raise TypeError(
                f"ensemble must be a QEnsemble, found {type(ensemble).__name__}. Wrap the critics "
                "in QEnsemble(members, in_keys=..., out_key=...)."
            )
        weight = check_number("weight", weight, 0.0)
        threshold = check_number("threshold", threshold)
        if lagrange and weight == 0:
            raise ValueError("With lagrange=True, weight must be above 0: it is multiplied.")
        check_reduction(kwargs.get("reduction") or "mean")
        self._init_parent(actor, ensemble, **kwargs)
        self.weight, self.threshold, self.return_td_error = weight, threshold, return_td_error
        like = next(self.parameters())
        self.log_multiplier = (
            nn.Parameter(torch.zeros((), device=like.device)) if lagrange else None
        )
        # TorchRL builds this lazily, which would make state_dict()'s keys depend on past calls.
        self.make_value_estimator(device=like.device)

    def _init_parent(self, actor: Any, ensemble: QEnsemble, **kwargs: Any) -> None:
        raise NotImplementedError

    @property
    def out_keys(self) -> list[Key]:
        keys: list[Key] = [*self._base_out_keys, "loss_qvalue", "loss_cql", "cql_weight"]
        if self.log_multiplier is not None:
            keys.append("loss_lagrange")
        return [*keys, "td_error"] if self.return_td_error else keys

    def _check_outcomes(self, batch: TensorDictBase) -> None:
        """Refuses a reward or a flag that is missing, or that would broadcast across rows."""
        for name in ("reward", "done"):
            key = ("next", *parts(getattr(self.tensor_keys, name)))
            shape = read(batch, key, self, f"set_keys's {name}").shape
            if len(shape) <= batch.ndim or shape[-1] != 1:
                raise ValueError(
                    f"{key!r} has shape {tuple(shape)}, but must be [*batch, 1]. Unsqueeze it."
                )

    def _result(
        self, batch: TensorDictBase, entries: dict[str, Tensor], gaps: Tensor, td_error: Tensor
    ) -> TensorDict:
        """Adds to the parent's `entries` the terms that follow from `gaps` `[members, ...]`."""
        weight = gaps.new_tensor(self.weight)
        if self.log_multiplier is not None:
            # Clamping the value and not the parameter would leave it without gradient for good.
            self.log_multiplier.data.clamp_(-_MAX_LOG_MULTIPLIER, _MAX_LOG_MULTIPLIER)
            multiplier = self.log_multiplier.exp()
            excess = self.weight * gaps.detach().mean(0) - self.threshold
            entries["loss_lagrange"] = self._over_batch(-multiplier * excess, batch)
            weight = weight * multiplier.detach()
        entries["loss_cql"] = self._over_batch(weight * gaps.sum(0), batch)
        entries["cql_weight"] = weight
        if self.return_td_error:
            entries["td_error"] = td_error
        return TensorDict(entries)

    def _over_batch(self, loss: Tensor, batch: TensorDictBase) -> Tensor:
        return self._reduce_loss(loss, batch, weights=self._maybe_get_priority_weight(batch))
