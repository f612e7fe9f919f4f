"""Which row of the memory each entry of a partial or reordered batch belongs to."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor

from trl_modules._core.keys import Key, read


def read_streams(tensordict: TensorDictBase, key: Key, lead: torch.Size, reader: object) -> Tensor:
    """Return one distinct row index for each cell of ``lead``, flattened.

    The entry holds one index per env, as a tensor or as the non-tensor data that
    ``AsyncBatchedCollector`` sends. The agents of env ``i`` get consecutive rows.
    """
    value = tensordict.get(key, None)
    if value is not None and is_non_tensor(value):
        index = torch.as_tensor(value.tolist())
    else:
        index = read(tensordict, key, reader, "stream_key")
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"{key!r} must hold integer env indices, but its dtype is {index.dtype}.")
    shape = index.shape if index.shape == lead[: index.ndim] else index.squeeze(-1).shape
    if shape != lead[: len(shape)] or len(shape) < tensordict.ndim:
        raise ValueError(
            f"{key!r} has shape {tuple(index.shape)}, but the batch has shape {tuple(lead)}. "
            "Give one index per env."
        )
    indices = index.flatten().tolist()
    if min(indices) < 0:
        raise ValueError(f"{key!r} holds the negative index {min(indices)}. Number envs from 0.")
    if len(set(indices)) < len(indices):
        twice = next(i for i in indices if indices.count(i) > 1)
        raise ValueError(
            f"{key!r} holds the index {twice} more than once, but an env takes one step a call. "
            "Give each env its own index."
        )
    agents = lead[len(shape) :].numel()
    return (torch.tensor(indices)[:, None] * agents + torch.arange(agents)).flatten()
