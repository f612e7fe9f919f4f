"""Every acting module in TorchRL's multi-process collectors. Memory is in tests/memory."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import GymWrapper, TransformedEnv
from torchrl.modules import get_env_transforms_from_module

import trl_modules as tm
from tests.envs import Echo

FRAMES = 40
DRAWN = ["action", "softmax", "subset", "gaussian", "noisy", "ou", "team", "gumbel", "by_name"]
DRAWN += [("hybrid", "action_type"), ("hybrid", "action_args")]


class Still(Echo):
    """It always shows the same, so workers differ only by what their policies draw."""

    def observe(self):
        return {"observation": torch.ones(3).numpy(), "mask": torch.ones(5).char().numpy()}


def make_policy():
    def fading():
        return tm.LinearSchedule(1.0, 0.0, 1000)

    def head(width, out_key):
        return TensorDictModule(nn.Linear(3, width), ["observation"], [out_key])

    five = gym.spaces.Discrete(5)
    members = [nn.Linear(3, 5) for _ in range(2)]
    return TensorDictSequential(
        tm.QEnsemble(members, in_keys=["observation"], out_key="logits"),
        tm.GaussianMLP(3, 2),
        tm.TeacherNetwork(tm.GaussianMLP(3, 2)),
        tm.SegmentModule(head(2, "noisy"), segment_len=2),
        head(2, "ou"),
        tm.ArgmaxSelector(action_key="argmax"),
        tm.EpsGreedySelector(fading()),
        tm.SoftmaxSelector(fading(), action_key="softmax"),
        tm.SubsetSelector(2, fading(), action_key="subset"),
        tm.GaussianSelector(action_key="gaussian"),
        tm.HybridSelector(
            tm.EpsGreedySelector(fading()), tm.GaussianSelector(), action_key="hybrid"
        ),
        tm.GaussianNoiseModule(fading(), action_key="noisy"),
        tm.OUNoiseModule(fading(), action_key="ou", action_shape=2),
        tm.PerAgentSelector({"team": five}, action_key="joint"),
        tm.DeterministicActor(3, five, num_cells=(4,), action_key="gumbel"),
        tm.model_wrap(
            head(5, "q"), "eps_greedy_sample", eps=1.0, logits_key="q", action_key="by_name"
        ),
    )


def make_env():
    env = GymWrapper(Still(gym.spaces.Discrete(5)), categorical_action_encoding=True)
    return TransformedEnv(env, get_env_transforms_from_module(make_policy()))


def from_each_worker(batches, skip):
    """Two batches that were begun after this call. Asynchronous workers run ahead."""
    for _ in range(skip):
        next(batches)
    first = next(batches).clone()
    return first if first.ndim == 2 else torch.stack([first, next(batches).clone()])


@pytest.mark.parametrize("synchronous", [True, False])
def test_workers_draw_apart_and_follow_schedules_settings_and_weights(synchronous):
    policy = make_policy()
    if synchronous:
        options = {"frames_per_batch": 2 * FRAMES, "cat_results": "stack"}
        collector = MultiSyncCollector([make_env] * 2, policy, **options)
    else:
        collector = MultiAsyncCollector([make_env] * 2, policy, frames_per_batch=FRAMES)
    skip = 0 if synchronous else 4
    try:
        collector.set_seed(0)
        batches = iter(collector)
        data = from_each_worker(batches, 0)
        # Workers that drew alike would send the same batch, sooner or later.
        seen = data if synchronous else torch.cat([data, from_each_worker(batches, 0)])
        for key in DRAWN:
            assert len(seen[key].flatten(1).unique(dim=0)) == len(seen), key

        tm.step_schedules(policy, 1000)
        policy[-1].eps = 0.0
        data = from_each_worker(batches, skip)
        best = data["logits"].argmax(-1)
        for key in ("argmax", "action", "softmax", ("hybrid", "action_type")):
            assert torch.equal(data[key], best), key
        assert torch.equal(data["subset"], data["logits"].topk(2).indices)
        assert torch.equal(data["by_name"], data["q"].argmax(-1))
        torch.testing.assert_close(data["noisy"], policy[3].module.module(data["observation"]))
        torch.testing.assert_close(data["ou"], policy[4].module(data["observation"]))

        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.add_(torch.randn_like(parameter))
        collector.update_policy_weights_()
        data = from_each_worker(batches, skip)
        again = policy(data.clone())
        for key in ("logits", "loc", "scale", "noisy", "ou", "q", "action", ("teacher", "loc")):
            torch.testing.assert_close(data[key], again[key])
    finally:
        collector.shutdown()
