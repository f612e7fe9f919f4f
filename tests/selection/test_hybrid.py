import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torchrl.data import OneHot

import trl_modules as tm
from tests.envs import Echo, wrapped
from tests.helpers import assert_frequencies, collect

USES = torch.tensor([[1, 0], [0, 0], [1, 1]])
TYPES, ARGS = spaces.Discrete(3), spaces.Box(-1, 1, (2,))
FLAT = spaces.Dict(action_type=TYPES, action_args=ARGS)


def outputs(rows=6):
    entries = {"logits": torch.randn(rows, 3), "loc": torch.randn(rows, 2)}
    return TensorDict(entries, [rows]).set("scale", torch.rand(rows, 2) + 0.3)


@pytest.mark.parametrize("args_mask", [None, USES])
@pytest.mark.parametrize("spec", [None, OneHot(3)])
def test_joint_terms_count_only_the_arguments_in_use(args_mask, spec):
    selector = tm.HybridSelector(
        tm.SoftmaxSelector(spec=spec),
        tm.GaussianSelector(),
        args_mask=args_mask,
        return_log_prob=True,
    )
    td, other = selector(outputs()), outputs()
    uses = torch.ones(3, 2) if args_mask is None else USES.float()
    types, other_types = (Categorical(logits=x["logits"]) for x in (td, other))
    args, other_args = (Normal(x["loc"], x["scale"]) for x in (td, other))
    kind = td["action", "action_type"]
    kind = kind if spec is None else kind.int().argmax(-1)

    def expected(terms):
        return sum(types.probs[:, t] * (terms * uses[t]).sum(-1) for t in range(3))

    log_prob = types.log_prob(kind) + (args.log_prob(td["action", "action_args"]) * uses[kind]).sum(
        -1
    )
    dist = selector.get_dist(td)
    for value in (td["action_log_prob"], dist.log_prob(td["action"]), selector.log_prob(td)):
        torch.testing.assert_close(value, log_prob)
    torch.testing.assert_close(dist.entropy(), types.entropy() + expected(args.entropy()))
    kl = kl_divergence(types, other_types) + expected(kl_divergence(args, other_args))
    torch.testing.assert_close(kl_divergence(dist, selector.get_dist(other)), kl)
    assert dist.log_prob(dist.sample((4,))).shape == (4, 6)


def test_an_explored_type_is_stored_with_its_own_log_probability():
    td = TensorDict(logits=torch.tensor([1.0, 0.0, 0.0]), action_args=torch.tensor([0.5, 0.7]))
    selector = tm.HybridSelector(tm.EpsGreedySelector(0.0), return_log_prob=True)
    selector.eps = tm.LinearSchedule(0.0, 0.6, 10)
    selector.step(5)
    td = selector(td.expand(20_000).clone())
    probs, kind = torch.tensor([0.8, 0.1, 0.1]), td["action", "action_type"]
    assert_frequencies(kind, probs)
    torch.testing.assert_close(td["action_log_prob"].exp(), probs[kind])
    assert torch.equal(td["action", "action_args"], td["action_args"])


def nested_dict(selector):
    return wrapped(lambda: Echo(spaces.Dict(action=FLAT)), 2)


def flat_dict(selector):
    return wrapped(lambda: Echo(FLAT), 2).append_transform(selector.make_action_transform())


def from_tuple(selector):
    def make():
        env = Echo(spaces.Tuple([TYPES, ARGS]))
        return gym.wrappers.TransformAction(
            env, lambda a: (a["action_type"], a["action_args"]), FLAT
        )

    return wrapped(make, 2).append_transform(selector.make_action_transform())


@pytest.mark.parametrize("make_env", [nested_dict, flat_dict, from_tuple])
@pytest.mark.parametrize("noise", [tm.GaussianNoiseModule, tm.OUNoiseModule])
def test_the_action_reaches_a_gymnasium_env(make_env, noise):
    selector = tm.HybridSelector(tm.EpsGreedySelector(0.5), return_log_prob=True)
    policy = TensorDictSequential(
        TensorDictModule(nn.Linear(3, 3), ["observation"], ["logits"]),
        TensorDictModule(nn.Linear(3, 2), ["observation"], ["action_args"]),
        selector,
        noise(0.5, action_key=("action", "action_args"), spec=FLAT),
    )
    # The env itself asserts that each action is in its space.
    data = collect(make_env(selector), policy)
    assert set(data["action"].keys()) == {"action_type", "action_args"}
    assert (data["action", "action_args"] != data["action_args"]).all()
    assert "action_log_prob" not in data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"args_mask": [1, 0]}, r"args_mask must be a table \[types, args\]"),
        ({"args_mask": USES.T}, r"args_mask has shape \(2, 3\), but there are 3 types and 2 arg"),
        ({"type_selector": tm.SubsetSelector(1)}, "type_selector must be"),
        ({"args_selector": tm.GaussianNoiseModule()}, "follow with a noise module"),
        ({"type_selector": tm.ArgmaxSelector(nvec=[1, 2]), "args_mask": USES}, "one head"),
        ({"args_selector": tm.GaussianSelector("scale", "loc")}, "'loc' must be positive"),
    ],
)
def test_bad_input(arguments, message):
    defaults = {"type_selector": tm.SoftmaxSelector(), "args_selector": tm.GaussianSelector()}
    td = outputs()
    with pytest.raises((ValueError, TypeError), match=message):
        tm.HybridSelector(**defaults | arguments)(td)
    assert "action" not in td
