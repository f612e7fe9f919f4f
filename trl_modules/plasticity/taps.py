"""Hooks that see a hidden layer's activations in the network itself, never in a copy of it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from trl_modules._core.modes import in_vmap
from trl_modules.plasticity.layers import HiddenLayer

Listener = Callable[[int, Tensor], None]


class Tap:
    """Passes the input of `reader` to `listener`, until `remove()`."""

    def __init__(self, reader: nn.Linear, index: int, listener: Listener) -> None:
        self.listener: Listener | None = listener
        self.index = index
        self.weight = dict(reader.named_parameters()).get("weight")
        self.handle = reader.register_forward_pre_hook(self)

    def __call__(self, reader: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        if self.listener is None:
            self.remove()
        # TorchRL's losses run their target pass through the same module, with other weights.
        elif (self.weight is None or reader.weight is self.weight) and not in_vmap():
            self.listener(self.index, inputs[0])

    def __getstate__(self) -> dict[str, Any]:
        # A copied network gets a deaf hook, which removes itself at the copy's first call.
        return {"listener": None, "handle": self.handle}

    def remove(self) -> None:
        self.handle.remove()


def attach_taps(layers: Sequence[HiddenLayer], listener: Listener) -> list[Tap]:
    """Calls `listener(i, activations)` whenever a linear layer reads `layers[i]`."""
    return [Tap(reader, i, listener) for i, layer in enumerate(layers) for reader in layer.outgoing]
