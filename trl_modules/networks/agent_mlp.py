"""An MLP for one agent, or separate MLPs for a stacked group that run as one."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from trl_modules._core.checks import check_int


class AgentLinear(nn.Module):
    """One linear layer per agent: ``[..., agents, in] -> [..., agents, out]``."""

    def __init__(self, num_agents: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_agents, out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(num_agents, out_features))
        # Agent by agent: on the 3-d tensor, PyTorch would take the fans of a convolution.
        for weight in self.weight.data:
            nn.init.xavier_uniform_(weight)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
        y = torch.baddbmm(self.bias.unsqueeze(1), rows, self.weight.mT)
        return y.transpose(0, 1).reshape(*x.shape[:-1], y.shape[-1])

    def extra_repr(self) -> str:
        agents, out_features, in_features = self.weight.shape
        return f"num_agents={agents}, in_features={in_features}, out_features={out_features}"


class AgentLayerNorm(nn.Module):
    """One layer normalisation per agent, on ``[..., agents, features]``."""

    def __init__(self, num_agents: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_agents, features))
        self.bias = nn.Parameter(torch.zeros(num_agents, features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, nn.functional.layer_norm(x, x.shape[-1:]), self.weight)


def agent_mlp(
    in_features: int,
    out_features: int,
    num_cells: Sequence[int],
    activation_class: Callable[[], nn.Module],
    *,
    layer_norm: bool = False,
    num_agents: int | None = None,
) -> nn.Sequential:
    """Build an MLP with Xavier-uniform weights and zero biases; one per agent with `num_agents`."""
    if not isinstance(num_cells, Sequence):
        raise TypeError(f"num_cells lists the hidden widths, such as (64, 64); got {num_cells!r}.")
    widths = [check_int("in_features", in_features)]
    widths += [check_int("each entry of num_cells", width) for width in num_cells]
    num_agents = None if num_agents is None else check_int("num_agents", num_agents)

    def linear(fan_in: int, fan_out: int) -> nn.Module:
        if num_agents is not None:
            return AgentLinear(num_agents, fan_in, fan_out)
        layer = nn.Linear(fan_in, fan_out)
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
        return layer

    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers.append(linear(fan_in, fan_out))
        if layer_norm and num_agents is not None:
            layers.append(AgentLayerNorm(num_agents, fan_out))
        elif layer_norm:
            layers.append(nn.LayerNorm(fan_out))
        layers.append(activation_class())
    return nn.Sequential(*layers, linear(widths[-1], out_features))
