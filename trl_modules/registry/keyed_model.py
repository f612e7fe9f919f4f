"""A plain network as a keyed module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_modules._core.keys import Key, check_key, read

OUTPUT = "output"


class KeyedModel(TensorDictModuleBase):
    """Calls ``model`` on ``in_key``, and writes whatever it returns under ``out_key``.

    A dict becomes a group, and so does a list, with the entries ``"0"``, ``"1"`` and so on.
    ``mode`` is passed on to a model that takes one, as DI-engine's actor-critics do.
    """

    def __init__(
        self,
        model: nn.Module,
        in_key: Key = "observation",
        out_key: Key = OUTPUT,
        mode: str | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self._options = {} if mode is None else {"mode": mode}
        self.in_keys = [check_key("in_key", in_key)]
        self.out_keys = [check_key("out_key", out_key)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        x = tensordict.get(self.in_keys[0], None)
        if not isinstance(x, TensorDictBase):
            x = read(tensordict, self.in_keys[0], self, "in_key")
        result = self.model(x, **self._options)
        return tensordict.set(self.out_keys[0], self._entry(result, tensordict))

    def _entry(self, value: Any, tensordict: TensorDictBase) -> Tensor | TensorDictBase:
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, Mapping | list | tuple):
            raise TypeError(
                f"{type(self.model).__name__} must return tensors, alone or in dicts and lists, "
                f"but its result holds a {type(value).__name__}. Leave that out."
            )
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        entries = {str(k): self._entry(item, tensordict) for k, item in items if item is not None}
        return TensorDict(entries, tensordict.batch_size, device=tensordict.device)
