"""Reading flags under ``vmap``, where Python may not look at a batched tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trl_modules._core.modes import in_vmap


class _InAnyCopy(torch.autograd.Function):
    """The identity, whose ``vmap`` rule ORs over the mapped dimension and so un-batches."""

    @staticmethod
    def forward(flags: Tensor) -> Tensor:
        return flags.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None], flags: Tensor) -> tuple[Tensor, None]:
        (dim,) = in_dims
        return _InAnyCopy.apply(flags if dim is None else flags.any(dim)), None


def in_any_copy(flags: Tensor) -> Tensor:
    """Return ``flags`` as a plain tensor: under ``vmap``, True where any mapped copy is.

    GAE maps one call over the root and the ``"next"`` side. Planning for the union of the two
    keeps shapes the same in both, and lets checks see both.
    """
    return _InAnyCopy.apply(flags) if in_vmap() else flags


def anywhere(flags: Tensor) -> bool:
    """Return whether any flag is set, in any copy that ``vmap`` maps over."""
    return bool(in_any_copy(flags.any()))
