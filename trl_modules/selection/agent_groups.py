"""The groups of a multi-agent env's action spec: whose action goes under which key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import spaces as gym
from torch import Tensor
from torchrl import data

from trl_modules._core.constants import Bounds
from trl_modules._core.keys import Key, check_key, parts
from trl_modules.distributions.eps_categorical import to_one_hot
from trl_modules.distributions.team import AgentSpace, InvalidActionSpace, agent_space


class ActionLeaf(NamedTuple):
    """One action of a ``Composite`` spec, without the env's batch dimensions."""

    key: Key
    spec: Any
    #: The length of the leading agent dimension, or None if there is none.
    agents: int | None


def action_leaves(spec: data.Composite) -> list[ActionLeaf]:
    """The actions of an env's full action spec, batched or not, in the spec's order."""
    if spec.ndim:
        spec = spec[(0,) * spec.ndim]
    return _leaves(spec, ())


def _leaves(group: Any, path: tuple[str, ...]) -> list[ActionLeaf]:
    if isinstance(group, data.StackedComposite) or group.ndim > 1:
        raise InvalidActionSpace(
            f"The agents in the group {path} cannot be stacked along one dimension, as when their "
            "spaces differ. Give the env a group_map that parts them, such as "
            "MarlGroupMapType.ONE_GROUP_PER_AGENT."
        )
    leaves = []
    for name, spec in group.items():
        if isinstance(spec, data.Composite):
            leaves += _leaves(spec, (*path, name))
        else:
            agents = group.shape[0] if group.ndim else None
            leaves.append(ActionLeaf(check_key("spec", (*path, name)), spec, agents))
    return leaves


class AgentGroup:
    """The agents under one action key, and the form in which the env takes their actions."""

    def __init__(self, key: Key, spaces: list[Any], stacked: bool) -> None:
        self.key, self.group = key, parts(key)[:-1]
        first = spaces[0]
        self.one_hot: torch.dtype | None = first.dtype if isinstance(first, data.OneHot) else None
        self.agents = [_read(space, f"The agent of {key!r}") for space in spaces]
        if len({(agent.nvec, agent.action_size) for agent in self.agents}) > 1:
            raise InvalidActionSpace(
                f"{key!r} stacks agents whose spaces differ: {', '.join(map(str, self.agents))}. "
                "Give each kind of agent a key of its own."
            )
        self.nvec = self.agents[0].nvec
        self.shape = ((len(spaces),) if stacked else ()) + tuple(first.shape)
        self.param_size = sum(agent.param_size for agent in self.agents)
        self.action_size = sum(agent.action_size for agent in self.agents)
        low = [bound for agent in self.agents for bound in agent.low]
        self.bounds = Bounds(low, [bound for agent in self.agents for bound in agent.high])

    def encode(self, action: Tensor) -> Tensor:
        """The group's columns of a team's action, as the env takes them."""
        batch = action.shape[:-1]
        if not self.nvec:
            action = self.bounds.clamp(action)
        elif self.one_hot is None:
            action = action.long()
        else:
            index = action.long().unflatten(-1, (len(self.agents), len(self.nvec)))
            heads = [to_one_hot(index[..., head], n) for head, n in enumerate(self.nvec)]
            action = torch.cat(heads, -1).to(self.one_hot)
        return action.reshape((*batch, *self.shape))


def agent_groups(spec: Any) -> list[AgentGroup]:
    """Reads a ``Composite`` spec, or a mapping from keys to a space or a stacked list of them."""
    if isinstance(spec, data.Composite):
        groups = [
            AgentGroup(key, [leaf[i] for i in range(agents)] if agents else [leaf], bool(agents))
            for key, leaf, agents in action_leaves(spec)
        ]
    else:
        groups = _from_mapping(spec, ())
    if not groups:
        raise ValueError("spec holds no action. Pass the env's full_action_spec.")
    return groups


def _from_mapping(spec: Mapping[Any, Any], path: tuple[str, ...]) -> list[AgentGroup]:
    groups = []
    for name, space in spec.items():
        key = check_key("Each key of spec", (*path, name))
        if isinstance(space, Mapping):
            groups += _from_mapping(space, parts(key))
        elif isinstance(space, list | tuple | gym.Tuple) and len(space):
            groups.append(AgentGroup(key, list(space), stacked=True))
        else:
            groups.append(AgentGroup(key, [space], stacked=False))
    return groups


def _read(space: Any, who: str) -> AgentSpace:
    """As `agent_space`, for a spec that has no batch dimensions."""
    if isinstance(space, data.OneHot) and space.ndim == 1:
        return agent_space(space.to_categorical_spec(), who)
    agent = agent_space(space, who)
    if torch.Size(space.shape).numel() != agent.action_size:
        raise InvalidActionSpace(
            f"{who} has an action of shape {tuple(space.shape)}, but its space is {agent}. Flatten "
            "a continuous action, and declare several choices as MultiCategorical. In a Composite, "
            "give the group the agents' dimension."
        )
    return agent
