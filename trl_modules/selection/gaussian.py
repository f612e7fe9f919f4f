"""The selector for continuous actions."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_modules._core.checks import Probe, first_row
from trl_modules._core.constants import Bounds
from trl_modules._core.keys import Key, check_key, read
from trl_modules._core.modes import exploring
from trl_modules._core.specs import continuous_bounds
from trl_modules.distributions.diag_gaussian import DiagGaussian
from trl_modules.selection.selector import Selector


class GaussianSelector(Selector):
    """A reparameterised sample of a diagonal Gaussian; its centre if not exploring.

    It reads ``loc`` and ``scale``, both ``[..., d]``, and writes the action ``[..., d]``. Without
    ``squash`` the action is never clipped, since its log-probability would then be wrong: let the
    env clip it. When acting, a scale that is not positive raises, and so does NaN.

    Args:
        loc_key: the mean.
        scale_key: the standard deviation. A last dimension of 1 serves all dimensions.
        spec: the action's spec or space, for its width and bounds.
        squash: map the sample into the spec's bounds by tanh; into [-1, 1] without a spec. The
            log-probability includes the Jacobian, and the entropy is a reparameterised estimate.
        deterministic: always take the centre. The scale is then needed only for log-probabilities.
        return_log_prob: whether to write the action's log-probability, ``[...]``.
        action_key: where to write the action.
        log_prob_key: where to write its log-probability; by default with ``_log_prob`` added.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl.data import Bounded
        >>> selector = GaussianSelector(spec=Bounded(0, 4, (2,)), squash=True, deterministic=True)
        >>> selector(TensorDict(loc=torch.tensor([0.0, 50.0])))["action"]
        tensor([2., 4.])
    """

    def __init__(
        self,
        loc_key: Key = "loc",
        scale_key: Key = "scale",
        spec: Any = None,
        squash: bool = False,
        deterministic: bool = False,
        return_log_prob: bool = False,
        *,
        action_key: Key = "action",
        log_prob_key: Key | None = None,
    ) -> None:
        loc_key, scale_key = check_key("loc_key", loc_key), check_key("scale_key", scale_key)
        in_keys = [loc_key] if deterministic and not return_log_prob else [loc_key, scale_key]
        super().__init__(in_keys, action_key, return_log_prob, log_prob_key)
        self.loc_key, self.scale_key = loc_key, scale_key
        self.squash, self.deterministic = squash, deterministic
        low, high = (-1.0, 1.0) if spec is None else continuous_bounds(spec, self.action_key)
        self._bounds = Bounds(low, high, "the spec's bounds")
        width = self._bounds.high.value - self._bounds.low.value
        if squash and not (width.isfinite() & (width > 0)).all():
            raise ValueError(
                f"squash=True needs finite bounds with low below high, but the spec has low="
                f"{self._bounds.low.value.tolist()} and high={self._bounds.high.value.tolist()}. "
                "Pass a bounded spec, or squash=False."
            )

    def get_dist(self, tensordict: TensorDictBase) -> DiagGaussian:
        """The distribution of the action when exploring."""
        return self._dist(tensordict, True)

    def select(
        self, tensordict: TensorDictBase, probes: list[Probe] | None, with_log_prob: bool
    ) -> tuple[Tensor, Tensor | None]:
        action, dist = self.draw(tensordict, probes, with_log_prob)
        # From the action as it is stored, so that a loss finds the very same number.
        return action, dist.log_prob(action) if with_log_prob else None

    def draw(
        self, tensordict: TensorDictBase, probes: list[Probe] | None, with_scale: bool
    ) -> tuple[Tensor, DiagGaussian]:
        """The action, and its distribution. That has the true scale only if it was needed."""
        random = not self.deterministic and exploring()
        dist = self._dist(tensordict, with_scale or not self.deterministic)
        if probes is not None:
            probe = (dist.scale.detach().log() + dist.loc.detach()).sum()
            probes.append((probe, lambda: self._explain(dist)))
        return dist.rsample() if random else dist.deterministic_sample, dist

    def _dist(self, tensordict: TensorDictBase, with_scale: bool) -> DiagGaussian:
        loc = read(tensordict, self.loc_key, self, "loc_key")
        if loc.ndim <= tensordict.ndim or not loc.is_floating_point():
            raise ValueError(
                f"{self.loc_key!r} must be floats of shape [*batch, d], but is {loc.dtype} of "
                f"shape {tuple(loc.shape)} in a batch of shape {tuple(tensordict.shape)}."
            )
        self._bounds.check_fits(loc, self.loc_key)
        scale = read(tensordict, self.scale_key, self, "scale_key") if with_scale else None
        if scale is None:
            scale = torch.ones_like(loc)
        elif scale.shape not in (loc.shape, (*loc.shape[:-1], 1)):
            raise ValueError(
                f"{self.scale_key!r} has shape {tuple(scale.shape)}, but {self.loc_key!r} has "
                f"shape {tuple(loc.shape)}. Give one scale per dimension, or one a row."
            )
        return DiagGaussian(loc, scale, self._bounds if self.squash else None)

    def _explain(self, dist: DiagGaussian) -> None:
        bad = ~(dist.scale.isfinite() & (dist.scale > 0))
        if bad.any():
            raise ValueError(
                f"{self.scale_key!r} must be positive and finite, but holds "
                f"{dist.scale[bad][0].item()} in {first_row(bad.any(-1))}. It is a standard "
                "deviation: pass the network's output through softplus or exp."
            )
        bad = ~dist.loc.isfinite()
        if bad.any():
            raise ValueError(
                f"{self.loc_key!r} holds {dist.loc[bad][0].item()} in {first_row(bad.any(-1))}. "
                "Check the observations and the weights."
            )
