"""Replacing hidden units in place, together with their optimiser state."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from trl_modules.networks.init import activation_gain, check_init, init_linear_
from trl_modules.plasticity.layers import HiddenLayer, find_hidden_layers

_MOMENTUM = ("momentum_buffer", "exp_avg")
_SECOND_MOMENT = ("exp_avg_sq", "max_exp_avg_sq")
_FRESH_NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


class UnitReset:
    """Gives chosen units new incoming weights and zero outgoing weights.

    The constructor refuses whatever could make a later call fail halfway.
    """

    def __init__(self, module: nn.Module, optimizer: Optimizer, init: str, init_std: float) -> None:
        check_init(init, init_std)
        if not isinstance(optimizer, SGD | Adam | AdamW):
            raise TypeError(
                f"optimizer must be SGD, Adam or AdamW, found {type(optimizer).__name__}, "
                "whose state the reset does not know how to restart."
            )
        self.layers = find_hidden_layers(module)
        if not self.layers:
            raise ValueError(
                f"{type(module).__name__} has no hidden layer: no nn.Linear in it feeds another. "
                "Pass a network with at least one."
            )
        _check_layers(self.layers, module, optimizer)
        self.optimizer = optimizer
        self.init, self.init_std = init, init_std

    @torch.no_grad()
    def __call__(self, chosen: Sequence[tuple[HiddenLayer, Tensor, Tensor]]) -> int:
        """Replaces the units of each `(layer, indices, their mean activations)`; counts them."""
        # One weight can leave a replaced unit and enter another, so the three passes stay
        # apart: the means need the old weights, and the zeros must outlast the new ones.
        for layer, units, means in chosen:
            for reader in layer.outgoing:
                if reader.bias is not None:
                    reader.bias.add_(reader.weight[:, units].to(means.dtype) @ means)
        for layer, units, _ in chosen:
            gain = activation_gain(layer.activation)
            init_linear_(layer.incoming, self.init, self.init_std, gain=gain, units=units)
            for norm in layer.norms:
                for name, value in _FRESH_NORM.items():
                    if getattr(norm, name, None) is not None:
                        getattr(norm, name)[units] = value
        for layer, units, _ in chosen:
            for reader in layer.outgoing:
                reader.weight[:, units] = 0
        self._restart_optimizer(chosen)
        return sum(len(units) for _, units, _ in chosen)

    def _restart_optimizer(self, chosen: Sequence[tuple[HiddenLayer, Tensor, Tensor]]) -> None:
        writes = []
        for layer, units, _ in chosen:
            for parameter, index in _entries(layer, units):
                for name, moment in self.optimizer.state.get(parameter, {}).items():
                    if name in _MOMENTUM and moment is not None:
                        writes.append((moment, index, 0.0))
                    elif name in _SECOND_MOMENT:
                        # Adam's bias correction has long worn off, so after a zero here the
                        # next steps would be several times too long.
                        writes.append((moment, index, moment.mean()))
        for moment, index, value in writes:
            moment[index] = value


def _entries(layer: HiddenLayer, units: Any) -> Iterator[tuple[Tensor, Any]]:
    """Each parameter that `units` have a part of, with the index of that part."""
    for module in (layer.incoming, *layer.norms):
        for parameter in module.parameters():
            yield parameter, units
    for reader in layer.outgoing:
        yield reader.weight, (slice(None), units)


def _check_layers(layers: list[HiddenLayer], module: nn.Module, optimizer: Optimizer) -> None:
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    names = {parameter: name for name, parameter in module.named_parameters()}
    owners = Counter(p for child in module.modules() for p in child.parameters(recurse=False))
    norm_uses = Counter(norm for layer in layers for norm in layer.norms)
    for layer in layers:
        refusal = f"Cannot replace the units of layer {layer.name!r}"
        if layer.obstacle:
            raise ValueError(
                f"{refusal}: {layer.obstacle}. Pass only a part of the network in which each "
                "nn.Linear feeds the next through activations, dropout or normalisation."
            )
        for linear in (layer.incoming, *layer.outgoing):
            if "weight" not in dict(linear.named_parameters()):
                raise ValueError(
                    f"{refusal}: {type(linear).__name__} computes its weight. Use nn.Linear."
                )
            if nn.parameter.is_lazy(linear.weight):
                raise ValueError(f"{refusal}: the network is still lazy. Call it once first.")
        for part in (layer.incoming, *layer.norms, *layer.outgoing):
            for parameter in part.parameters():
                if owners[parameter] > 1 or norm_uses[part] > 1:
                    raise ValueError(
                        f"{refusal}: {names[parameter]!r} is shared with another layer. Untie it."
                    )
                if parameter not in trained or not parameter.requires_grad:
                    raise ValueError(
                        f"{refusal}: the optimizer does not train {names[parameter]!r}. Pass the "
                        "optimizer that does. SACLoss and TD3Loss train stacked copies of their "
                        "critics, which cannot be reset."
                    )
