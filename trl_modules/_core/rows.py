"""Flags that hold for whole rows of a tensor with more dimensions."""

import torch
from torch import Tensor


def over_rows(flag: Tensor, like: Tensor) -> Tensor:
    """``flag`` with trailing 1s, so that it lines up with the leading dimensions of ``like``."""
    return flag.reshape(flag.shape + (1,) * (like.ndim - flag.ndim))


def where_rows(flag: Tensor, where_set: Tensor, elsewhere: Tensor) -> Tensor:
    """``torch.where`` for a flag on the leading dimensions."""
    return torch.where(over_rows(flag, where_set), where_set, elsewhere)
