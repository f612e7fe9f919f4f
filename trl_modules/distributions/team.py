"""A team's action spaces, and where each agent sits in the concatenated logits and actions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from math import isfinite
from typing import Any, NamedTuple

import torch
from gymnasium import spaces as gym
from torch import Tensor
from torchrl import data

from trl_modules._core.constants import Constant
from trl_modules._core.specs import continuous_bounds, discrete_layout

_CONTINUOUS = (gym.Box, data.Bounded, data.Unbounded)
_DISCRETE = (
    gym.Discrete,
    gym.MultiDiscrete,
    gym.MultiBinary,
    data.Categorical,
    data.OneHot,
)


class InvalidActionSpace(ValueError):
    """An agent's action space is of a kind that has no distribution here.

    Examples:
        >>> import trl_modules as tm
        >>> tm.PerAgentDistribution.param_size([gym.Text(5)])  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        trl_modules.distributions.team.InvalidActionSpace: Agent 0 has the action space Text(...
    """


class AgentSpace(NamedTuple):
    """One agent's action space: the sizes of its heads, or its bounds."""

    nvec: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def param_size(self) -> int:
        return sum(self.nvec) + 2 * len(self.low)

    @property
    def action_size(self) -> int:
        return len(self.nvec) + len(self.low)

    def __str__(self) -> str:
        if not self.nvec:
            return f"Box({len(self.low)})"
        return f"Discrete({self.nvec[0]})" if len(self.nvec) == 1 else f"MultiDiscrete{self.nvec}"


def is_continuous(space: Any) -> bool:
    """Whether ``space`` is continuous rather than discrete. Raises if it is neither."""
    if not isinstance(space, _CONTINUOUS + _DISCRETE):
        raise _invalid("The agent", space)
    if isinstance(space, gym.Box) and len(space.shape) > 1:
        raise _invalid("The agent", space, "Flatten it to one dimension.")
    return isinstance(space, _CONTINUOUS)


def agent_space(space: Any, who: str) -> AgentSpace:
    """Reads one agent's Gymnasium space or TorchRL spec. A spec may be batched."""
    fields = _quick_fields(space)
    if fields is not None:
        return AgentSpace(*fields)
    if isinstance(space, data.OneHot):
        raise _invalid(who, space, "Actions are indices: pass space.to_categorical_spec().")
    if not isinstance(space, _CONTINUOUS + _DISCRETE) or isinstance(
        space, gym.MultiBinary | data.Binary
    ):
        raise _invalid(who, space)
    if isinstance(space, gym.Space) and len(space.shape or ()) > 1:
        raise _invalid(who, space, "Flatten it to one dimension.")
    try:
        if not isinstance(space, _CONTINUOUS):
            return AgentSpace(discrete_layout(space).nvec)
        low, high = map(torch.atleast_1d, continuous_bounds(space))
    except (TypeError, ValueError) as error:
        raise _invalid(who, space, f"Its {error}") from None
    if low.ndim > 1:
        raise _invalid(who, space, "Its bounds differ by row: pass one agent's space.")
    return AgentSpace((), tuple(low.tolist()), tuple(high.tolist()))


def _quick_fields(space: Any) -> tuple | None:
    """The fields of `AgentSpace` for the common spaces, read without making a tensor."""
    kind = type(space)
    if kind is gym.Discrete and not space.start:
        return (int(space.n),), (), ()
    if kind is gym.Box and space.low.ndim == 1 and space.low.dtype.kind == "f":
        return (), tuple(space.low.tolist()), tuple(space.high.tolist())
    return space if kind is AgentSpace else None


def _invalid(
    who: str, space: Any, fix: str = "Use a Box, a Discrete or a MultiDiscrete, or such a spec."
) -> InvalidActionSpace:
    shown = " ".join(repr(space).split())
    return InvalidActionSpace(f"{who} has the action space {shown}, which is not supported. {fix}")


class Columns:
    """Some columns of a last dimension; a view where they are adjacent."""

    def __init__(self, columns: Sequence[int]) -> None:
        self.start, self.count = columns[0], len(columns)
        adjacent = list(columns) == list(range(self.start, self.start + self.count))
        self.index = None if adjacent else Constant(torch.tensor(columns))

    def of(self, x: Tensor) -> Tensor:
        if self.index is not None:
            return x.index_select(-1, self.index.like(x.new_empty(0, dtype=torch.long)))
        return x if x.shape[-1] == self.count else x.narrow(-1, self.start, self.count)


class Block:
    """The agents whose spaces have one shape, and so share every tensor operation."""

    def __init__(self, team: TeamLayout, agents: list[int]) -> None:
        members = [team.agents[i] for i in agents]
        self.nvec = members[0].nvec
        self.param_shape = (len(agents), members[0].param_size)
        self.action_shape = (len(agents), members[0].action_size)
        self.params = Columns(_spans(team.param_starts, agents))
        self.actions = Columns(_spans(team.action_starts, agents))
        self.low = Constant(torch.tensor([m.low for m in members], dtype=torch.float64))
        self.high = Constant(torch.tensor([m.high for m in members], dtype=torch.float64))
        self.last_choice = Constant(torch.tensor([n - 1 for n in self.nvec] * len(agents)))


class TeamLayout:
    """A team's spaces, read once and sorted into blocks."""

    def __init__(self, agents: tuple[AgentSpace, ...]) -> None:
        self.agents = agents
        self.param_starts = [0, *accumulate(agent.param_size for agent in agents)]
        self.action_starts = [0, *accumulate(agent.action_size for agent in agents)]
        self.param_size, self.action_size = self.param_starts[-1], self.action_starts[-1]
        self.most_choices = max(max(agent.nvec, default=0) for agent in agents)
        self.has_box = any(agent.low for agent in agents)
        self.unfit_for_beta = [i for i, agent in enumerate(agents) if not _bounded(agent)]
        alike: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for i, agent in enumerate(agents):
            alike.setdefault((agent.nvec, len(agent.low)), []).append(i)
        self.blocks = [Block(self, members) for members in alike.values()]
        order = [i for members in alike.values() for i in members]
        self._agent_order = _inverse(order)
        self._action_order = _inverse(_spans(self.action_starts, order))

    def join_agents(self, values: list[Tensor]) -> Tensor:
        """Each block's ``[..., agents]`` as one tensor, in the team's order."""
        return values[0] if len(values) == 1 else self._agent_order.of(torch.cat(values, -1))

    def join_actions(self, actions: list[Tensor]) -> Tensor:
        """Each block's ``[..., agents, width]`` as one flat action, in the team's order."""
        flat = [action.flatten(-2) for action in actions]
        return flat[0] if len(flat) == 1 else self._action_order.of(torch.cat(flat, -1))

    def check_beta(self) -> None:
        """Raises unless every continuous agent is bounded."""
        if self.unfit_for_beta:
            i = self.unfit_for_beta[0]
            raise InvalidActionSpace(
                f"use_beta=True needs finite bounds with low < high, but agent {i} has low="
                f"{list(self.agents[i].low)} and high={list(self.agents[i].high)}. Bound its "
                "space, or pass use_beta=False."
            )

    def misfit(self, name: str, found: Tensor, size: str) -> ValueError:
        """The error for a tensor whose width is not the team's ``size``, an attribute's name."""
        needs, first = [], 0
        for (text, width), run in groupby(self.agents, lambda a: (str(a), getattr(a, size))):
            last = first + len(list(run)) - 1
            who = f"agent {first}" if last == first else f"each of agents {first} to {last}"
            needs.append(f"{width} for {who}, {text}")
            first = last + 1
        return ValueError(
            f"{name} has shape {tuple(found.shape)}, but its last dimension must be "
            f"{getattr(self, size)}: {'; '.join(needs)}. Concatenate them in that order."
        )


def team_layout(spaces: Sequence[Any] | TeamLayout) -> TeamLayout:
    """The layout of a list of spaces. Equal teams share one."""
    if isinstance(spaces, TeamLayout):
        return spaces
    if not isinstance(spaces, Sequence) or isinstance(spaces, str) or not len(spaces):
        raise TypeError(f"spaces must be a list with one action space per agent, got {spaces!r}.")
    spaces = list(spaces)
    fields = list(map(_quick_fields, spaces))
    if None in fields:
        read: dict[int, AgentSpace] = {}
        for i, space in enumerate(spaces):
            if id(space) not in read:
                read[id(space)] = agent_space(space, f"Agent {i}")
        fields = [read[id(space)] for space in spaces]
    return _cached_layout(tuple(fields))


@lru_cache(maxsize=64)
def _cached_layout(fields: tuple[tuple, ...]) -> TeamLayout:
    agents = tuple(AgentSpace(*each) for each in fields)
    for i, agent in enumerate(agents):
        if not agent.action_size:
            raise _invalid(f"Agent {i}", "Box(0)", "Leave out an agent that has no action.")
    # The layout outlives this call, and tensors made in inference mode cannot be used in training.
    with torch.inference_mode(False):
        return TeamLayout(agents)


def _bounded(agent: AgentSpace) -> bool:
    pairs = zip(agent.low, agent.high, strict=True)
    # Gymnasium envs often write "unbounded" as the largest float32.
    return all(isfinite(high - low) and 0 < high - low < 3e38 for low, high in pairs)


def _spans(starts: list[int], agents: list[int]) -> list[int]:
    return [column for i in agents for column in range(starts[i], starts[i + 1])]


def _inverse(order: list[int]) -> Columns:
    return Columns(sorted(range(len(order)), key=order.__getitem__))
