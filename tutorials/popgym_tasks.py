"""POPGym's memory tasks as TorchRL envs."""

import gymnasium as gym
import numpy as np
from common import gym_envs
from popgym.envs.position_only_cartpole import PositionOnlyCartPoleEasy
from popgym.envs.repeat_previous import RepeatPreviousEasy, RepeatPreviousHard
from torchrl.modules import get_env_transforms_from_module

TASKS = {
    task.__name__: task
    for task in (RepeatPreviousEasy, RepeatPreviousHard, PositionOnlyCartPoleEasy)
}


def make_task(task):
    """One env, with float observations: a card's suit becomes one-hot."""
    env = gym.wrappers.FlattenObservation(TASKS[task]())
    return gym.wrappers.DtypeObservation(env, np.float32)


def task_sizes(task):
    """The width of an observation, and the number of actions."""
    env = make_task(task)
    return env.observation_space.shape[0], int(env.action_space.n)


def task_envs(task, count, seed, device, policy):
    """``count`` envs with what ``policy`` needs: an InitTracker, and the primer of each memory."""
    env = gym_envs(lambda: make_task(task), count, seed, device)
    return env.append_transform(get_env_transforms_from_module(policy))
