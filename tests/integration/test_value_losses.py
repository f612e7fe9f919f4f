"""Selectors and noise beside TorchRL's DQN, DDPG and TD3 losses, on collected data."""

import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import SerialEnv
from torchrl.modules import MLP, QValueActor, ValueOperator
from torchrl.objectives import DDPGLoss, DQNLoss, SoftUpdate, TD3Loss

import trl_modules as tm
from tests.envs import Corridor, pendulum, wrapped
from tests.helpers import assert_frequencies, collect

KEYS = {"logits_key": "action_value", "action_mask_key": "mask"}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("categorical", [True, False])
def test_the_dqn_target_uses_the_best_allowed_action(double, categorical):
    env = wrapped(Corridor, 3, categorical)
    net = TensorDictModule(nn.Linear(3, 5), ["observation"], ["action_value"])
    policy = TensorDictSequential(net, tm.EpsGreedySelector(0.5, spec=env.action_spec, **KEYS))
    greedy = tm.ArgmaxSelector("chosen_action_value", spec=env.action_spec, **KEYS)
    data = collect(env, policy).reshape(-1)
    loss = DQNLoss(
        TensorDictSequential(net, greedy),
        action_space="categorical" if categorical else "one_hot",
        double_dqn=double,
        reduction="none",
    )
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    old = net.module(data["next", "observation"]).detach()
    nn.init.normal_(net.module.weight)
    new = net.module(data["next", "observation"]).detach()

    expected, forbidden_best = [], 0
    for step, old_q, new_q in zip(data, old, new, strict=True):
        action = step["action"] if categorical else step["action"].argmax()
        assert step["mask"][action]
        allowed, goal = step["next", "mask"].nonzero()[:, 0].tolist(), step["next", "reward"][0]
        if not step["next", "terminated"]:
            goal = goal + 0.9 * old_q[max(allowed, key=(new_q if double else old_q).__getitem__)]
            forbidden_best += int(old_q.argmax()) not in allowed
        expected.append((net.module(step["observation"])[action] - goal) ** 2)
    assert forbidden_best and not data["next", "mask"].any(-1).all()
    torch.testing.assert_close(loss(data)["loss"], torch.stack(expected))


@pytest.mark.parametrize("sequence", [TensorDictSequential, ProbabilisticTensorDictSequential])
@pytest.mark.parametrize("categorical", [True, False])
def test_it_replaces_the_stock_module_after_a_q_value_actor(sequence, categorical):
    env = wrapped(Corridor, 4, categorical)
    spec, net = env.action_spec, nn.Linear(3, 5)
    nn.init.zeros_(net.weight)
    net.bias.data = torch.arange(5.0)
    actor = QValueActor(net, in_keys=["observation"], spec=env.action_spec_unbatched)
    selector = tm.EpsGreedySelector(0.5, logits_key="action_value", spec=spec)
    action = collect(env, sequence(actor, selector), 600)["action"]
    assert_frequencies(action if categorical else action.argmax(-1), [0.1, 0.1, 0.1, 0.1, 0.6])
    assert spec.mask is None


@pytest.mark.parametrize("make_noise", [tm.GaussianNoiseModule, tm.OUNoiseModule])
@pytest.mark.parametrize("loss_class", [DDPGLoss, TD3Loss])
def test_noise_reaches_the_data_and_not_the_loss(make_noise, loss_class):
    env = SerialEnv(2, pendulum)
    net = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
    actor = TensorDictModule(net, ["observation"], ["action"])
    policy = TensorDictSequential(actor, make_noise(0.5, spec=env.action_spec))
    data = collect(env, policy).reshape(-1)
    assert (data["action"] != net(data["observation"])).all() and data["action"].abs().max() <= 2
    gradients = []
    for trained in (actor, policy):
        torch.manual_seed(1)
        critic = ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"])
        loss = loss_class(trained, critic, **({"bounds": (-2, 2)} if loss_class is TD3Loss else {}))
        SoftUpdate(loss, tau=0.1).step()
        gradients.append(torch.autograd.grad(loss(data.clone())["loss_actor"], net[0].weight)[0])
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)
