"""Finds a network's hidden layers by following its data, without running it.

Registration order would be a guess: it pairs a value head with the policy head beside it.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import fx, nn
from torchrl.modules import MLP

from trl_modules.actors.deterministic import DeterministicActor
from trl_modules.actors.gaussian_mlp import GaussianMLP
from trl_modules.networks.agent_mlp import AgentLinear

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)

# Lower-cased class names and function names, for operations that treat each unit on its own.
_ACTIVATIONS = {
    *("relu", "relu6", "leakyrelu", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu"),
    *("mish", "softplus", "softsign", "hardtanh", "hardswish", "tanh", "sigmoid"),
}
_OTHER_PER_UNIT = {
    *("dropout", "identity", "add", "sub", "mul", "truediv", "neg", "clamp", "square", "pow"),
    *("abs", "sin", "hardsigmoid", "logsigmoid", "log_sigmoid", "rrelu", "threshold"),
    *("hardshrink", "softshrink", "tanhshrink"),
}
_SHAPE_QUERIES = {"size", "dim", "shape", "ndim", "dtype", "device"}


@dataclass(eq=False)
class HiddenLayer:
    """The units that one linear layer writes and later ones read.

    Attributes:
        name: the path of `incoming` in the network.
        incoming: the layer whose rows are the units.
        outgoing: the layers whose columns read them. Their input is the units' activation.
        path: what lies between the two: names of per-unit operations, and norm modules.
        obstacle: why a unit cannot be replaced on its own, if it cannot.
    """

    name: str
    incoming: nn.Linear
    outgoing: list[nn.Linear] = field(default_factory=list)
    path: tuple[str | nn.Module, ...] = ()
    obstacle: str | None = None

    @property
    def activation(self) -> str:
        return next((s for s in self.path if isinstance(s, str) and s in _ACTIVATIONS), "identity")

    @property
    def norms(self) -> list[nn.Module]:
        return [step for step in self.path if isinstance(step, nn.Module)]


def find_hidden_layers(module: nn.Module) -> list[HiddenLayer]:
    """Every linear layer of `module` whose output reaches another one, in order of use."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, found {type(module).__name__}.")
    if any(isinstance(child, AgentLinear) for child in module.modules()):
        raise ValueError(
            f"This {type(module).__name__} stacks the layers of several agents, whose units "
            "cannot be told apart. Give each agent a network of its own, without num_agents."
        )
    walk = _Walk(module)
    if isinstance(module, TensorDictModuleBase):
        walk.keyed(module, {})
    else:
        walk.call(module, [_Flow()])
    return [layer for layer in walk.layers.values() if layer in walk.hidden]


@dataclass(frozen=True)
class _Flow:
    """Stands for a tensor: the units of `layer` after `path`, or a blend of the `mixed` layers."""

    layer: HiddenLayer | None = None
    path: tuple[str | nn.Module, ...] = ()
    mixed: frozenset[HiddenLayer] = frozenset()


class _OneLevelTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


class _Walk:
    """Pushes `_Flow`s through a network as its forward pass would push tensors."""

    def __init__(self, root: nn.Module) -> None:
        self.names = {module: name for name, module in root.named_modules()}
        self.layers: dict[nn.Linear, HiddenLayer] = {}
        self.sources: dict[nn.Linear, HiddenLayer | None] = {}
        self.hidden: set[HiddenLayer] = set()

    def keyed(self, module: TensorDictModuleBase, entries: dict[Any, _Flow]) -> None:
        if isinstance(module, TensorDictSequential):
            stages = module.module
            for stage in stages.values() if isinstance(stages, nn.ModuleDict) else stages:
                self.keyed(stage, entries)
            return
        inputs = [entries.get(key, _Flow()) for key in module.in_keys]
        if isinstance(module, GaussianMLP):
            outputs: Any = (self.call(module.net, inputs), _Flow())
        elif isinstance(module, DeterministicActor):
            encoded = inputs[0] if module.encoder is None else self.call(module.encoder, inputs[:1])
            outputs = self.mix(_flows(self.call(module.mlp, [encoded])), "the action's squashing")
        elif isinstance(module, TensorDictModule) and isinstance(module.module, nn.Module):
            outputs = self.call(module.module, inputs)
        else:
            outputs = self.opaque(module, inputs)
        if not isinstance(outputs, tuple):
            outputs = (outputs,)
        if len(outputs) != len(module.out_keys):
            outputs = (self.mix(_flows(outputs), type(module).__name__),) * len(module.out_keys)
        entries.update(zip(module.out_keys, outputs, strict=True))

    def call(self, module: nn.Module, inputs: Sequence[Any]) -> Any:
        kind = type(module).__name__
        flows = _flows(inputs)
        flow = flows[0] if len(flows) == 1 else None
        if isinstance(module, TensorDictModuleBase):
            self.keyed(module, {})
            return self.mix(flows, kind)
        if isinstance(module, nn.Linear):
            return self.linear(module, flow or self.mix(flows, kind))
        if flow and isinstance(module, NORMS):
            return replace(flow, path=(*flow.path, module))
        if isinstance(module, MLP) or type(module).forward is nn.Sequential.forward:
            result = flow or self.mix(flows, "a concatenation")
            for stage in module:  # type: ignore[attr-defined]
                result = self.call(stage, [result])
            return result
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return self.opaque(module, flows)
        if type(module).__module__.startswith("torch.nn") and not any(module.children()):
            return self.operation(kind, flows)
        return self.custom(module, inputs)

    def linear(self, module: nn.Linear, flow: _Flow) -> _Flow:
        name = self.names[module]
        self.hidden |= flow.mixed
        first = self.sources.setdefault(module, flow.layer)
        for source in (first, flow.layer):
            if source and first is not flow.layer:
                source.obstacle = f"{name!r} reads them, and is also used on another input"
        if source := flow.layer:
            self.hidden.add(source)
            if source.outgoing and source.path != flow.path:
                source.obstacle = "the layers that read them apply different activations"
            else:
                source.path = flow.path
                if module not in source.outgoing:
                    source.outgoing.append(module)
        return _Flow(self.layers.setdefault(module, HiddenLayer(name, module)))

    def operation(self, kind: str, flows: list[_Flow]) -> _Flow:
        name = kind.lower().rstrip("_")
        if name in _SHAPE_QUERIES:
            return _Flow()
        layers = {flow.layer for flow in flows}
        if name in _ACTIVATIONS | _OTHER_PER_UNIT and len(layers) == 1 and None not in layers:
            return replace(flows[-1], path=(*flows[-1].path, name))
        if name == "add":
            kind = "a sum with another tensor, such as a skip connection"
        return self.mix(flows, kind)

    def mix(self, flows: Iterable[_Flow], by: str) -> _Flow:
        mixed: set[HiddenLayer] = set()
        for flow in flows:
            mixed |= flow.mixed
            if flow.layer:
                flow.layer.obstacle = flow.layer.obstacle or f"they pass through {by}"
                mixed.add(flow.layer)
        return _Flow(mixed=frozenset(mixed))

    def opaque(self, module: nn.Module, flows: list[_Flow]) -> _Flow:
        """A module whose wiring is unknown: each child counts as a network of its own."""
        kind = type(module).__name__
        inputs = self.mix(flows, kind)
        outputs = [self.call(child, [inputs]) for child in module.children() if _linears(child)]
        return self.mix([inputs, *_flows(outputs)], kind)

    def custom(self, module: nn.Module, inputs: Sequence[Any]) -> Any:
        try:
            # The tracer stores constants on its root, so it gets a shallow copy.
            graph = _OneLevelTracer().trace(copy.copy(module))
        except Exception as error:
            if _linears(module) < 2:
                return self.opaque(module, _flows(inputs))
            raise ValueError(
                f"Cannot follow the forward() of {type(module).__name__} to find its hidden "
                f"layers ({error}). Pass the MLP inside it, or build that as an nn.Sequential."
            ) from error
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in graph.nodes:
            arguments = [values[source] for source in node.all_input_nodes]
            if node.op == "placeholder":
                values[node] = next(remaining, _Flow())
            elif node.op == "call_module":
                values[node] = self.call(module.get_submodule(node.target), arguments)
            elif node.op == "output":
                return fx.node.map_arg(node.args[0], values.__getitem__)
            else:
                values[node] = self.function(node, arguments)

    def function(self, node: fx.Node, arguments: list[Any]) -> Any:
        name = getattr(node.target, "__name__", str(node.target))
        if name == "getitem" and isinstance(arguments[0], tuple):
            return arguments[0][node.args[1]]  # type: ignore[index]
        if node.op == "get_attr":
            return _Flow()
        return self.operation(str(node.args[1]) if name == "getattr" else name, _flows(arguments))


def _flows(nest: Any) -> list[_Flow]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [flow for item in nest for flow in _flows(item)]
    return [nest] if isinstance(nest, _Flow) else []


def _linears(module: nn.Module) -> int:
    return sum(isinstance(child, nn.Linear) for child in module.modules())
