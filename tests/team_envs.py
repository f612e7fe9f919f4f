"""Real multi-agent envs that several test files use."""

import warnings

import numpy as np
import pytest
from mpe2 import simple_speaker_listener_v4
from pettingzoo.utils import BaseParallelWrapper
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper, StepCounter, TransformedEnv, VmasEnv


def vmas(scenario="simple_speaker_listener", **options):
    env = VmasEnv(scenario, num_envs=2, seed=0, **options)
    return TransformedEnv(env, StepCounter(3))


class OnlyTheLastAction(BaseParallelWrapper):
    """Reports an action mask, as PettingZoo's board games do, and insists on it."""

    def reset(self, seed=None, options=None):
        return self.env.reset(seed, options)[0], self._infos()

    def step(self, actions):
        assert all(action == self.action_space(name).n - 1 for name, action in actions.items())
        return *self.env.step(actions)[:4], self._infos()

    def _infos(self):
        sizes = {name: self.action_space(name).n for name in self.possible_agents}
        return {name: {"action_mask": np.eye(n, dtype=np.int8)[-1]} for name, n in sizes.items()}


def mpe(continuous_actions=False, masked=False, **options):
    raw = simple_speaker_listener_v4.parallel_env(
        continuous_actions=continuous_actions, max_cycles=3
    )
    raw = OnlyTheLastAction(raw) if masked else raw
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PettingZoo in TorchRL is tested using")
        return PettingZooWrapper(raw, seed=0, **options)


every_env = pytest.mark.parametrize(
    "make_env",
    [
        pytest.param(vmas, id="vmas"),
        pytest.param(lambda: vmas(continuous_actions=False), id="vmas-indices"),
        pytest.param(
            lambda: vmas(continuous_actions=False, multidiscrete_actions=True), id="vmas-heads"
        ),
        pytest.param(lambda: vmas("simple_spread"), id="vmas-stacked"),
        pytest.param(
            lambda: vmas("simple_tag", continuous_actions=False, categorical_actions=False),
            id="vmas-stacked-one-hot",
        ),
        pytest.param(lambda: mpe(continuous_actions=True), id="mpe2"),
        pytest.param(lambda: mpe(use_mask=True), id="mpe2-indices"),
        pytest.param(lambda: mpe(categorical_actions=False), id="mpe2-one-hot"),
    ],
)


def collect(env, policy, frames=8):
    collector = Collector(
        env, policy, frames_per_batch=frames, auto_register_policy_transforms=False
    )
    return next(iter(collector))


def assert_legal(env, batch):
    """Every action in ``batch`` has the shape of the env's spec, and lies in it."""
    for key, spec in env.full_action_spec_unbatched.items(True, True):
        assert batch[key].shape == (*batch.shape, *spec.shape)
        assert all(spec.is_in(row.to(spec.dtype)) for row in batch.reshape(-1)[key])
