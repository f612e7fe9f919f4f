import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, set_exploration_type

import trl_modules as tm


def zeros(*shape):
    return TensorDict(action=torch.zeros(shape), batch_size=shape[:1])


def test_mean_per_dimension_and_sigma_per_env():
    noise = tm.GaussianNoiseModule(torch.tensor([0.1, 2.0]), mu=[1.0, -1.0, 0.0])
    action = noise(zeros(2, 20_000, 3))["action"]
    standard = (action - torch.tensor([1.0, -1.0, 0.0])) / torch.tensor([0.1, 2.0]).view(2, 1, 1)
    assert standard.mean(1).abs().max() < 0.03 and (standard.std(1) - 1).abs().max() < 0.03


@pytest.mark.parametrize(("clip", "low", "high"), [(0.5, 0.25, 1.0), ((-0.25, 0.125), 0.5, 0.875)])
def test_the_noise_is_clipped_first_and_then_the_action(clip, low, high):
    td = zeros(1000, 1).apply(lambda action: action + 0.75)
    action = tm.GaussianNoiseModule(5.0, noise_clip=clip, spec=Bounded(0, 1, (4, 1)))(td)["action"]
    assert (action.min(), action.max()) == (low, high)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_bounds_per_dimension_hold_in_every_dtype(dtype):
    low, high = torch.tensor([0.1, -0.3]), torch.tensor([0.7, 0.3])
    noise = tm.GaussianNoiseModule(5.0, low=low, high=high).to(dtype)
    action = noise(zeros(1000, 2).to(dtype))["action"].float()
    assert ((low <= action) & (action <= high)).all()
    torch.testing.assert_close((action.amin(0), action.amax(0)), (low, high), atol=5e-3, rtol=0)


def test_an_action_without_a_feature_dimension():
    action = tm.GaussianNoiseModule(torch.tensor([0.0, 1.0]), low=-9.0)(zeros(2))["action"]
    assert action.shape == (2,) and action[0] == 0 != action[1]


def test_only_a_replaced_action_loses_its_log_probability():
    td, noise = zeros(3, 1).set("action_log_prob", torch.zeros(3)), tm.GaussianNoiseModule()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert "action_log_prob" in noise.train()(td) and not td["action"].any()
    with set_exploration_type(ExplorationType.RANDOM):
        assert "action_log_prob" not in noise.eval()(td) and td["action"].all()


@pytest.mark.parametrize("make", [tm.GaussianNoiseModule, tm.OUNoiseModule])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigma": -0.1}, "sigma must be finite and at least 0"),
        ({"low": 1.0, "high": 0.0}, "low must not be above high"),
        ({"low": [0, 0], "high": [1, 1, 1]}, r"low has shape \(2,\) and high \(3,\)"),
        ({"low": 0.0, "spec": spaces.Box(0, 1, (2,))}, "not both"),
        ({"noise_clip": -1.0}, "noise_clip must be at least 0"),
        ({"noise_clip": (1.0, -1.0)}, "In noise_clip, low must not be above high"),
        ({"spec": spaces.Discrete(3)}, "spec must be continuous"),
        ({"high": [1.0, 1.0, 1.0]}, r"does not end in the shape of the action's bounds, \(3,\)"),
        ({"mu": [1.0]}, "does not end in the shape of mu"),
        ({"action_key": "index"}, "needs a float action, but 'index' is torch.int64"),
        ({"sigma_key": "index"}, "sigma, read from 'index', must be finite and at least 0"),
    ],
)
def test_bad_input(make, arguments, message):
    td = zeros(3, 2).set("index", -torch.ones(3, dtype=torch.int64))
    with pytest.raises((ValueError, TypeError), match=message):
        make(**arguments)(td)
    assert not td["action"].any()
