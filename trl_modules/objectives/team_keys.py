"""Where each agent's reward and flags are, and whether a team's networks fit together."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_modules._core.keys import Key, optional_key, parts
from trl_modules.actors.deterministic import DeterministicActor
from trl_modules.critics.centralized import CentralizedCritic
from trl_modules.memory.place import MASK_KEY

_STEPS = "steps_to_next_obs"


def check_team(actors: Sequence[DeterministicActor], critics: Sequence[CentralizedCritic]) -> None:
    """Raise unless each actor has a critic that reads its action and can be bootstrapped."""
    for name, modules, kind in [
        ("actors", actors, DeterministicActor),
        ("critics", critics, CentralizedCritic),
    ]:
        if isinstance(modules, kind) or not all(isinstance(module, kind) for module in modules):
            raise TypeError(f"{name} must be a list of {kind.__name__}, one per agent or group.")
    if len(actors) != len(critics) or not actors:
        raise ValueError(
            f"Got {len(actors)} actors and {len(critics)} critics. Give one critic for each "
            "actor, in the same order, and at least one of each."
        )
    written = [actor.action_key for actor in actors]
    if len(set(written)) != len(written):
        raise ValueError(f"Two actors write the same action: {written}. Give each an action_key.")
    for i, (actor, critic) in enumerate(zip(actors, critics, strict=True)):
        if actor.action_key not in critic.action_keys:
            raise ValueError(
                f"critics[{i}] does not read {actor.action_key!r}, the action of actors[{i}]. "
                f"Add it to the critic's action_keys, now {critic.action_keys}."
            )
        for key in critic.action_keys:
            if key not in written:
                raise ValueError(
                    f"critics[{i}] reads {key!r}, which no actor writes, so its target has no "
                    f"next action. The actors write {written}: add one, or drop the key."
                )
            width, expected = actors[written.index(key)].out_features, critic.entry(key).width
            if width != expected:
                raise ValueError(
                    f"The actor of {key!r} makes actions of width {width}, but critics[{i}] "
                    f"expects {expected}. Correct its action_sizes."
                )
        agents = critic.entry(actor.action_key).agents
        if agents != (critic.num_agents or 1):
            raise ValueError(
                f"{actor.action_key!r} holds {agents} agents, but critics[{i}] has num_agents="
                f"{critic.num_agents}. Each agent needs its own Q: pass num_agents={agents}."
            )


class TeamKeys:
    """Reads what a team's loss needs beside the networks' inputs, as ``[..., agents]``."""

    def __init__(
        self,
        actors: Sequence[DeterministicActor],
        critics: Sequence[CentralizedCritic],
        reward_keys: Sequence[Key] | None,
        terminated_keys: Sequence[Key] | None,
        valid_keys: Sequence[Key | None] | None,
    ) -> None:
        self.counts = [critic.num_agents or 1 for critic in critics]
        self.rewards = _candidates(actors, reward_keys, "reward")
        self.terminated = _candidates(actors, terminated_keys, "terminated")
        self.valid_keys = _one_each(actors, valid_keys, "valid_keys")
        seen = [key for actor in actors for key in actor.in_keys]
        seen += [key for critic in critics for key in critic.observation_keys]
        keys = [*seen, *(actor.action_key for actor in actors)]
        keys += [("next", *parts(key)) for key in seen]
        keys += [key for options in (*self.rewards, *self.terminated) for key in options]
        keys += [key for key in self.valid_keys if key is not None]
        self.in_keys = list(dict.fromkeys([*keys, MASK_KEY, _STEPS]))

    def outcome(self, td: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return each agent's reward, and whether it terminated."""
        reward = self._gather(td, self.rewards, "reward_keys")
        return reward, self._gather(td, self.terminated, "terminated_keys").bool()

    def steps(self, td: TensorDictBase) -> Tensor | None:
        """Return how many steps each transition spans, ``[..., 1]``, if the data says."""
        steps = td.get(_STEPS, None)
        return None if steps is None else steps.reshape(*td.batch_size, 1)

    def valid(self, td: TensorDictBase) -> Tensor | None:
        """Return which agents count at each step, or None if all do."""
        steps = td.get(MASK_KEY, None)
        if steps is None and not any(self.valid_keys):
            return None
        if steps is None:
            steps = torch.ones((), dtype=torch.bool).expand(td.batch_size)
        flags = [
            None if key is None else _per_agent(td, [key], count, "valid_keys").bool()
            for key, count in zip(self.valid_keys, self.counts, strict=True)
        ]
        device = next((part.device for part in flags if part is not None), steps.device)
        steps = steps.reshape(*td.batch_size, 1).to(device, torch.bool)
        return torch.cat(
            [
                steps.expand(*td.batch_size, count) if part is None else steps & part
                for part, count in zip(flags, self.counts, strict=True)
            ],
            -1,
        )

    def _gather(self, td: TensorDictBase, keys: list[list[Key]], argument: str) -> Tensor:
        pairs = zip(keys, self.counts, strict=True)
        return torch.cat([_per_agent(td, options, n, argument) for options, n in pairs], -1)


def _one_each(actors: Sequence[DeterministicActor], keys: Any, argument: str) -> list[Any]:
    if keys is None:
        return [None] * len(actors)
    # A tuple is a nested key, so only a list can be a list of keys.
    if not isinstance(keys, list) or len(keys) != len(actors):
        raise ValueError(
            f"{argument} must be a list with one key for each of the {len(actors)} actors; "
            f"got {keys!r}."
        )
    return [optional_key(argument, key) for key in keys]


def _candidates(
    actors: Sequence[DeterministicActor], keys: Sequence[Key] | None, name: str
) -> list[list[Key]]:
    """List, for each actor, the keys that may hold `name`, nearest to its action first."""
    result: list[list[Key]] = []
    for actor, key in zip(actors, _one_each(actors, keys, f"{name}_keys"), strict=True):
        group = parts(actor.action_key)[:-1]
        nearest: list[Key] = [("next", *group[:depth], name) for depth in range(len(group), -1, -1)]
        result.append(nearest if key is None else [("next", *parts(key))])
    return result


def _per_agent(td: TensorDictBase, options: list[Key], count: int, argument: str) -> Tensor:
    for key in options:
        value = td.get(key, None)
        if value is None:
            continue
        found = value.shape[td.batch_dims :].numel()
        if found not in (1, count):
            raise ValueError(
                f"{key!r} has shape {tuple(value.shape)} in a batch of {tuple(td.batch_size)}: "
                f"{found} values a step, for {count} agent(s). Name an entry with one value per "
                f"agent, or one for all, in {argument}."
            )
        return value.reshape(*td.batch_size, found).expand(*td.batch_size, count)
    raise KeyError(
        f"The batch has no entry {' or '.join(map(repr, options))}. Name the right one in "
        f"{argument}."
    )
