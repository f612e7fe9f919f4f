"""What modules need to know about an action space, from a TorchRL spec or a Gymnasium space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor
from torchrl import data

from trl_modules._core.checks import check_int
from trl_modules._core.keys import Key, parts


class DiscreteLayout(NamedTuple):
    """How a discrete action is written."""

    nvec: tuple[int, ...]
    #: Whether the action has a heads dimension, even of size 1.
    multi: bool
    #: The dtype of a one-hot action, or None for indices.
    one_hot: torch.dtype | None = None


def leaf_spec(spec: Any, key: Key) -> Any:
    """``spec`` itself, or the part for ``key`` of a ``Composite`` spec or a ``Dict`` space."""
    if not isinstance(spec, data.Composite | spaces.Dict):
        return spec
    path = parts(key)
    for start in range(len(path)):
        part = spec
        for name in path[start:]:
            if not isinstance(part, data.Composite | spaces.Dict) or name not in list(part.keys()):
                break
            part = part[name]
        else:
            if not isinstance(part, data.Composite | spaces.Dict):
                return part
    raise KeyError(
        f"spec has no leaf for {key!r}; its entries are {list(spec.keys())}. "
        "Pass the action's own spec, or set the action's key to match."
    )


def check_nvec(nvec: Sequence[int] | Tensor) -> tuple[int, ...]:
    """Returns the number of actions of each head as a tuple."""
    sizes: Any = nvec.tolist() if hasattr(nvec, "tolist") else nvec
    if not isinstance(sizes, list | tuple) or not sizes:
        raise ValueError(f"nvec must list each head's number of actions, as [3, 4]; got {nvec!r}.")
    return tuple(check_int("each entry of nvec", size) for size in sizes)


def discrete_layout(spec: Any, key: Key = "action") -> DiscreteLayout:
    """The layout of a categorical, one-hot or multi-discrete spec or space."""
    spec = leaf_spec(spec, key)
    if isinstance(spec, spaces.Discrete | spaces.MultiDiscrete):
        if torch.as_tensor(spec.start).any():
            raise ValueError(
                f"spec is {spec}, but actions are indices from 0. Use a space with start=0, "
                "and add the offset in the env."
            )
        if isinstance(spec, spaces.Discrete):
            return DiscreteLayout((int(spec.n),), multi=False)
        return DiscreteLayout(_one_row(spec.nvec), multi=True)
    if isinstance(spec, data.MultiOneHot):
        return DiscreteLayout(_one_row(spec.nvec), True, spec.dtype)
    if isinstance(spec, data.OneHot):
        return DiscreteLayout((int(spec.n),), False, spec.dtype)
    if isinstance(spec, data.MultiCategorical):
        return DiscreteLayout(_one_row(spec.nvec), multi=True)
    if isinstance(spec, data.Binary | spaces.MultiBinary):
        return DiscreteLayout((2,) * int(spec.shape[-1]), multi=True)
    if isinstance(spec, data.Categorical):
        return DiscreteLayout((int(spec.n),), multi=False)
    raise TypeError(
        f"spec must be discrete, got {type(spec).__name__}. Pass a Categorical, OneHot, "
        "MultiCategorical or MultiOneHot spec, or a Discrete or MultiDiscrete space."
    )


def continuous_bounds(spec: Any, key: Key = "action") -> tuple[Tensor, Tensor]:
    """A continuous spec's ``low`` and ``high``, as float64 copies on the CPU.

    Unbounded dimensions are infinite. Leading dimensions along which the bounds repeat, as in
    a batched spec, are dropped, so that the bounds fit any batch. The last one always stays.
    """
    spec = leaf_spec(spec, key)
    if isinstance(spec, spaces.Box):
        low, high = torch.tensor(spec.low), torch.tensor(spec.high)
    elif isinstance(spec, data.Bounded):
        low, high = (bound.expand(spec.shape) for bound in (spec.low, spec.high))
    elif isinstance(spec, data.Unbounded):
        high = torch.full(spec.shape, torch.finfo().max).to(spec.dtype)
        high = high.fill_(torch.inf) if high.is_floating_point() else high
        low = -high
    else:
        raise TypeError(
            f"spec must be continuous, got {type(spec).__name__}. "
            "Pass a Bounded or Unbounded spec, or a Box space."
        )
    if not low.is_floating_point():
        raise TypeError(f"spec must be continuous, but its dtype is {low.dtype}. Use a float spec.")
    # TorchRL writes an infinite bound as the dtype's largest number.
    largest = torch.finfo(low.dtype).max
    low = low.detach().cpu().double().masked_fill(low.cpu() <= -largest, -torch.inf)
    high = high.detach().cpu().double().masked_fill(high.cpu() >= largest, torch.inf)
    while low.ndim > 1 and (low == low[0]).all() and (high == high[0]).all():
        low, high = low[0], high[0]
    return low.clone(), high.clone()


def _one_row(nvec: Any) -> tuple[int, ...]:
    rows = torch.atleast_1d(torch.as_tensor(nvec))
    rows = rows.reshape(-1, rows.shape[-1])
    if (rows != rows[0]).any():
        raise ValueError(
            f"spec has different heads in different rows: {rows.tolist()}. "
            "Use the largest heads for all rows, and mask the rest."
        )
    return check_nvec(rows[0])
