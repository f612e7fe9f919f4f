import pytest
import torch
from torchrl.envs import check_env_specs

import trl_modules as tm
from tests.envs import Corridor, wrapped


def test_values_are_in_every_step_and_follow_their_schedule():
    setting = tm.PerEnvSetting("eps", tm.LinearSchedule(torch.tensor([1.0, 0.5]), 0.0, 10))
    env = wrapped(Corridor, 2).append_transform(setting)
    check_env_specs(env)
    tm.step_schedules(env, 5)
    data = env.rollout(9, break_when_any_done=False)
    for values in (data["eps"], data["next", "eps"]):
        assert values[..., 0].tolist() == [[0.5] * 9, [0.25] * 9]
    setting.value = 0.125
    assert env.reset()["eps"].tolist() == [[0.125], [0.125]]


def test_one_value_per_env_is_needed():
    with pytest.raises(ValueError, match=r"shape \(3,\), but the env's batch has shape \(2,\)"):
        wrapped(Corridor, 2).append_transform(tm.PerEnvSetting("eps", torch.ones(3))).reset()
