"""The table of names, and the two functions that use it."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from torch import nn

from trl_modules.registry.factories import BUILT_IN, base
from trl_modules.registry.wrapped import Wrapped, join

_factories: dict[str, Callable[..., Any]] = dict(BUILT_IN)


def model_wrap(model: nn.Module, name: str | None = None, **kwargs: Any) -> Wrapped:
    """Returns ``model`` inside the wrapper called ``name``. Calls stack.

    The result is a ``TensorDictSequential`` that shares the model's weights; ``"target"`` and
    ``"teacher"`` copy them. Unknown attributes pass on to its stages and to the model, and
    ``.info(attribute)`` names the ones that define an attribute.

    Args:
        model: a keyed module, or a plain one that takes ``"observation"`` and returns a tensor or
            a dict with DI-engine's entries. The result of a plain one goes under ``"output"``.
        name: a built-in name, or one from `register_wrapper`. ``wrapper_name`` means the same.
        **kwargs: the arguments of the module that the name builds, or DI-engine's names for
            them. ``in_key`` and ``out_key`` set the keys of a plain model, and ``mode`` is
            passed to it.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> policy = model_wrap(nn.Identity(), "eps_greedy_sample", eps=0.5)
        >>> policy.eps = 0.0
        >>> policy(TensorDict(observation=torch.tensor([1.0, 3.0, 2.0])))["action"]
        tensor(1)
        >>> policy.info("eps")
        ['EpsGreedySelector']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
    if name is None:
        name = kwargs.pop("wrapper_name", "base")
    if not isinstance(name, str) or name not in _factories:
        nearest = get_close_matches(str(name), _factories, n=3, cutoff=0)
        raise ValueError(
            f"There is no wrapper called {name!r}. The nearest names are {nearest}; "
            "register_wrapper adds others."
        )
    built = _factories[name](model, **kwargs)
    if not isinstance(built, nn.Module) and name not in BUILT_IN:
        raise TypeError(f"The factory of {name!r} must return a module, got {built!r}.")
    return join(base(built) if isinstance(built, nn.Module) else built)


def register_wrapper(
    name: str, factory: Callable[..., nn.Module], *, replace: bool = False
) -> None:
    """Adds ``name`` to those that `model_wrap` knows, in this process.

    Args:
        name: the new name.
        factory: ``factory(model, **kwargs)`` returns a keyed module. It gets the model as it was
            given, and ``model_wrap(model, "base")`` makes sure that it is keyed.
        replace: allow a name that is taken.

    Examples:
        >>> def cold(model):
        ...     return model_wrap(model, "multinomial_sample", temperature=0.25)
        >>> register_wrapper("cold_sample", cold, replace=True)
        >>> float(model_wrap(nn.Linear(4, 2), "cold_sample").temperature)
        0.25
    """
    if not isinstance(name, str) or not callable(factory):
        raise TypeError(
            f"register_wrapper takes a string and a function, got {name!r} and {factory!r}."
        )
    if name in _factories and not replace:
        raise ValueError(f"The name {name!r} is taken. Choose another, or pass replace=True.")
    _factories[name] = factory
