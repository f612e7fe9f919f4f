"""What ContinualBackprop and ReDo share: watching training passes, and saving their state."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trl_modules.plasticity.reset import UnitReset
from trl_modules.plasticity.taps import Tap, attach_taps


class UnitReplacer:
    """Sums each hidden unit's activations over the training passes between two `step()` calls.

    A subclass adds its own entries to `_states`, one dict a layer, and implements `_choose`.
    """

    def __init__(self, module: nn.Module, optimizer: Optimizer, init: str, init_std: float) -> None:
        self._reset = UnitReset(module, optimizer, init, init_std)
        self._states = []
        for layer in self._reset.layers:
            weight = layer.incoming.weight
            dtype = torch.promote_types(weight.dtype, torch.float32)
            # Counts stay on the CPU, where reading them does not stall a GPU.
            self._states.append(
                {
                    "sums": weight.new_zeros(2, len(weight), dtype=dtype),
                    "rows": torch.tensor(0, device="cpu"),
                }
            )
        self._taps: list[Tap] = attach_taps(self._reset.layers, self._observe)

    @torch.no_grad()
    def step(self) -> int:
        """Call after each optimiser step. Returns how many units it replaced."""
        name = type(self).__name__
        if not self._taps:
            raise ValueError(f"This {name} is closed. Make a new one.")
        if not any(state["rows"] for state in self._states):
            raise ValueError(
                f"{name} has seen no training pass since its last step. Call step() once after "
                "each optimizer.step(). Passes without gradient, under vmap or through a copy "
                "of the network do not count."
            )
        # A pass that overflowed, whose update a GradScaler skips, must not enter the means.
        usable = all(state["sums"].isfinite().all() for state in self._states)
        chosen = []
        for index, state in enumerate(self._states):
            if rows := int(state["rows"]):
                choice = self._choose(index, state["sums"] / rows) if usable else None
                if choice is not None:
                    chosen.append((self._reset.layers[index], *choice))
                state["sums"].zero_()
                state["rows"].zero_()
        return self._reset(chosen) if chosen else 0

    def _choose(self, index: int, means: Tensor) -> tuple[Tensor, Tensor] | None:
        """From a layer's mean `h` and mean `|h|`: the units to replace, and their mean `h`."""
        raise NotImplementedError

    def _observe(self, index: int, activations: Tensor) -> None:
        # Acting, bootstrapping and evaluation carry no graph, and say nothing about training.
        if activations.requires_grad:
            state = self._states[index]
            sums = state["sums"]
            rows = activations.detach().reshape(-1, sums.shape[1]).to(sums.dtype)
            sums += torch.stack([rows.sum(0), rows.abs().sum(0)])
            state["rows"] += len(rows)

    def _entries(self) -> dict[str, Tensor]:
        return {
            f"layer_{index}.{name}": value
            for index, state in enumerate(self._states)
            for name, value in state.items()
        }

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the running state. New weights come from torch's global generator."""
        return {name: value.clone() for name, value in self._entries().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Restores a `state_dict()`. One that does not fit is refused and changes nothing."""
        entries = self._entries()
        hint = f"Load a state that a {type(self).__name__} saved for a network of this shape."
        if missing := [name for name in entries if name not in state_dict]:
            raise KeyError(f"The state lacks {missing}. {hint}")
        if extra := [name for name in state_dict if name not in entries]:
            raise KeyError(f"The state has the unexpected entries {extra}. {hint}")
        for name, value in entries.items():
            saved = state_dict[name]
            if not isinstance(saved, Tensor) or saved.shape != value.shape:
                found = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
                raise ValueError(
                    f"{name!r} must be a tensor of shape {list(value.shape)}, found {found}. {hint}"
                )
        for name, value in entries.items():
            value.copy_(state_dict[name])

    def close(self) -> None:
        """Removes the hooks from the network."""
        while self._taps:
            self._taps.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copied hooks are deaf, so a copy of this object hooks its own copy of the network.
        self.__dict__.update(state)
        if self._taps:
            self.close()
            self._taps = attach_taps(self._reset.layers, self._observe)
