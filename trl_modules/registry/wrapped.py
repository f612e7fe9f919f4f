"""What `model_wrap` returns: a sequence of stages that passes attributes on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.envs import Compose, Transform
from torchrl.modules import get_primers_from_module

from trl_modules.memory.fork import fork
from trl_modules.memory.recurrent import RecurrentModule
from trl_modules.memory.segment import SegmentModule
from trl_modules.memory.transformer import TransformerMemoryModule
from trl_modules.memory.window import WindowModule
from trl_modules.registry.keyed_model import KeyedModel
from trl_modules.schedules import step_schedules
from trl_modules.targets.target_network import TargetNetwork
from trl_modules.targets.teacher import TeacherNetwork

#: Where each kind of stage keeps the module that it wraps.
_INNER = {
    KeyedModel: "model",
    RecurrentModule: "cell",
    WindowModule: "network",
    TransformerMemoryModule: "transformer",
    SegmentModule: "module",
    TargetNetwork: "module",
    TeacherNetwork: "module",
    TensorDictModule: "module",
}
SELECTOR_NAMES = {"alpha": "temperature", "shot_number": "k"}
# A selector's would skip the stages before it, and read stale logits.
_NEED_ALL_STAGES = ("get_dist", "log_prob")


class Wrapped(TensorDictSequential):
    """A model and its wrappers, as one flat sequence.

    Reading or assigning an unknown attribute reaches the outermost stage that has it, and last
    the model: ``policy.eps = 0.05`` sets the selector's epsilon.
    """

    # TorchRL would otherwise add each primer twice, since this class offers them too.
    _owns_tensordict_primers = True

    def __init__(self, *stages: Any, **kwargs: Any) -> None:
        super().__init__(*stages, **kwargs)
        self._built = True

    def info(self, attribute: str) -> list[str]:
        """The classes of the stages that define ``attribute``, outermost first."""
        return [type(layer).__name__ for layer in self._holders(attribute)]

    def step(self, frames: int = 1) -> None:
        """Advances the schedules by ``frames``, and steps a target network once."""
        targets = [stage for stage in self if isinstance(stage, TargetNetwork)]
        step_schedules(nn.ModuleList(stage for stage in self if stage not in targets), frames)
        for target in targets:
            target.step()

    def fork(self) -> Wrapped:
        """All stages with the same weights, and an empty memory of their own."""
        return fork(self)

    def make_tensordict_primer(self) -> Transform:
        """The env transform that carries the states of all stages."""
        return get_primers_from_module(self.module, warn=False) or Compose()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module" or "_built" not in self.__dict__:
            return super().__getattr__(name)
        if name in self._modules or name in self._buffers or name in self._parameters:
            return super().__getattr__(name)
        if name not in _NEED_ALL_STAGES or len(self) == 1:
            for holder in self._holders(name):
                return getattr(holder, name)
        stages = ", ".join(type(layer).__name__ for layer in _layers(self))
        raise AttributeError(f"This wrapped model has no attribute {name!r}. It is: {stages}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_built" in self.__dict__ and not (name.startswith("_") or _defines(self, name)):
            for known, given in (selector_setting(name, value), (name, value)):
                for holder in self._holders(known):
                    if known == name or isinstance(holder, ProbabilisticTensorDictModule):
                        return setattr(holder, known, given)
        return super().__setattr__(name, value)

    def _holders(self, name: str) -> Iterator[nn.Module]:
        return (layer for layer in _layers(self) if _defines(layer, name))


class WrappedActor(Wrapped, ProbabilisticTensorDictSequential):
    """A `Wrapped` that ends in a selector, so TorchRL's policy-gradient losses can train it."""


def selector_setting(name: str, value: Any) -> tuple[str, Any]:
    """One of DI-engine's arguments of a selector, as ours. Any other is returned as it is."""
    if name == "eps" and isinstance(value, Mapping):
        if set(value) != set(range(len(value))):
            raise ValueError(
                f"eps as a dict needs the env ids 0 to {len(value) - 1}, got {[*value]}."
            )
        value = [value[env] for env in range(len(value))]
    return SELECTOR_NAMES.get(name, name), value


def join(stages: Sequence[Any]) -> Wrapped:
    """The stages as one module."""
    if isinstance(stages[-1], ProbabilisticTensorDictModule):
        return WrappedActor(*stages, return_composite=False)
    return Wrapped(*stages)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The stages from last to first, each followed by what it wraps."""
    if not isinstance(module, Wrapped):
        yield module
    if isinstance(module, TensorDictSequential):
        for stage in reversed(list(module.module.children())):
            yield from _layers(stage)
        return
    name = next((name for kind, name in _INNER.items() if isinstance(module, kind)), "")
    if (inner := module._modules.get(name)) is not None:
        yield from _layers(inner)


def _defines(module: nn.Module, name: str) -> bool:
    """As ``hasattr``, but blind to what a module passes on to another."""
    tables = (module.__dict__, module._modules, module._parameters, module._buffers)
    return hasattr(type(module), name) or any(name in table for table in tables)
