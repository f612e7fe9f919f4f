"""Copies of a policy that share its weights but not its memory."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def fork(policy: M) -> M:
    """Return a policy with the very same weights and schedules, and an empty memory of its own.

    A window or transformer memory follows one set of envs. Use a fork for each further set, such
    as an evaluation env. Only the modules that hold such a memory, and the containers above
    them, are copied. All others are shared, so the fork follows every later change to them.

    Examples:
        >>> import trl_modules as tm
        >>> network = tm.GTrXL(3, 8, num_heads=2, num_layers=1, memory_len=4)
        >>> policy = tm.TransformerMemoryModule(network, in_key="observation", out_key="features")
        >>> evaluator = tm.fork(policy)
        >>> evaluator is policy, evaluator.transformer is network
        (False, True)
    """
    if not isinstance(policy, nn.Module):
        raise TypeError(f"fork takes an nn.Module, got {type(policy).__name__}.")
    return _fork(policy, {})


def _fork(module: Any, done: dict[int, Any]) -> Any:
    if id(module) in done:
        return done[id(module)]
    if not any(hasattr(type(child), "_with_own_memory") for child in module.modules()):
        return module
    twin = done[id(module)] = copy.copy(module)
    # A shallow copy shares the dicts of parameters and buffers, so `.to()` reaches both.
    twin.__dict__["_modules"] = type(module._modules)(
        (name, child if child is None else _fork(child, done))
        for name, child in module._modules.items()
    )
    # Containers may keep their children in further attributes, or cache slices of themselves.
    for name, value in module.__dict__.items():
        if isinstance(value, nn.Module) and name != "_modules":
            twin.__dict__[name] = _fork(value, done)
    if hasattr(type(twin), "_with_own_memory"):
        twin._with_own_memory()
    return twin
