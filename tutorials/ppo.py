"""The minibatch update that the PPO tutorials share."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import nn


def ppo_update(
    loss: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: TensorDictBase,
    *,
    epochs: int = 4,
    minibatches: int = 4,
    max_grad_norm: float = 0.5,
    after_step: Callable[[], object] | None = None,
) -> None:
    """Trains on shuffled pieces of ``data``'s first dimension. It must hold advantages already.

    Pass flattened data for a policy without memory, and ``[rows, time]`` for one with memory.
    ``after_step`` is called after each optimiser step.
    """
    for _ in range(epochs):
        for rows in torch.randperm(len(data)).chunk(minibatches):
            terms = loss(data[rows])
            optimizer.zero_grad()
            sum(value for name, value in terms.items() if name.startswith("loss_")).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), max_grad_norm)
            optimizer.step()
            if after_step is not None:
                after_step()
