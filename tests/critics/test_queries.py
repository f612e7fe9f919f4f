import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import one_hot
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor

import trl_modules as tm


class ImageCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten())
        self.head = MLP(8 + 3 + 2, 1, num_cells=[4])

    def forward(self, pixels, state, action):
        return self.head(self.encoder(pixels), state, action)


class GroupCritic(ImageCritic):
    def forward(self, sensors, action):
        return super().forward(sensors["pixels"], sensors["state"], action)


LAYOUTS = {
    "one key": (lambda: MLP(5, 1, num_cells=[4]), ["observation"]),
    "several keys": (ImageCritic, [("sensors", "pixels"), "observation"]),
    "a group": (GroupCritic, ["sensors"]),
}


def continuous(size, layout="one key", **kwargs):
    make, keys = LAYOUTS[layout]
    return tm.QEnsemble.from_factory(make, size, in_keys=[*keys, "action"], out_key="q", **kwargs)


def discrete(size):
    return tm.QEnsemble.from_factory(
        lambda: nn.Linear(3, 4), size, in_keys=["observation"], out_key="q"
    )


def states(*shape):
    sensors = {"pixels": torch.randn(*shape, 1, 4, 4), "state": torch.randn(*shape, 3)}
    return TensorDict(observation=torch.randn(*shape, 3), sensors=sensors, batch_size=shape)


def gaussian_actor(**kwargs):
    return ProbabilisticTensorDictSequential(tm.GaussianMLP(3, 2), tm.GaussianSelector(**kwargs))


def one_value(ensemble, member, row, action):
    inputs = [row[key].unsqueeze(0) for key in ensemble.in_keys[:-1]]
    return ensemble.members[member](*inputs, action.unsqueeze(0)).item()


@pytest.mark.parametrize("size", [1, 2, 10])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_predict_value_is_the_mean_of_all_members(size, layout):
    ensemble = continuous(size, layout, reduction="min", subset_size=1)
    data = states(2, 3).set("action", torch.randn(2, 3, 2))
    values = tm.predict_value(ensemble, data)
    assert values.shape == (2, 3) and "q" not in data
    for index in itertools.product(range(2), range(3)):
        row = data[index]
        mean = sum(one_value(ensemble, m, row, row["action"]) for m in range(size)) / size
        assert values[index].item() == pytest.approx(mean, abs=1e-6)


@settings(max_examples=20)
@given(st.sampled_from([1, 2, 10]), st.sampled_from([(), (1,), (4,), (4, 1), (4, 4), (0,)]))
def test_predict_value_takes_every_form_of_discrete_action(size, shape):
    ensemble, data, index = discrete(size), states(*shape), torch.randint(4, shape)
    mean = sum(member(data["observation"]) for member in ensemble.members) / size
    hot = one_hot(index, 4)
    for action in (index, index.unsqueeze(-1), index.float(), hot, hot.float(), hot.bool()):
        values = tm.predict_value(ensemble, data.set(("my", "action"), action), ("my", "action"))
        torch.testing.assert_close(values, (mean * hot).sum(-1))


@pytest.mark.parametrize("size", [1, 2, 10])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sample_j_of_row_b_is_valued_on_row_bs_value_observation(size, layout):
    actor, ensemble, n = gaussian_actor(), continuous(size, layout), 4
    policy_td, value_td = states(3), states(3)
    rows = []
    actor[0].net.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    torch.manual_seed(1)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        values, log_probs = tm.sample_q_values(actor, ensemble, policy_td, value_td, n)
    assert rows == [3]
    assert (values.shape, log_probs.shape) == ((size, 3, n), (1, 3, n))
    assert set(policy_td.keys()) == set(value_td.keys()) == {"observation", "sensors"}

    torch.manual_seed(1)
    noise, loc = torch.randn(n, 3, 2), actor[0].net(policy_td["observation"])
    for member, b, j in itertools.product(range(size), range(3), range(n)):
        action = loc[b] + noise[j, b]
        expected = one_value(ensemble, member, value_td[b], action)
        assert values[member, b, j].item() == pytest.approx(expected, abs=1e-6)
        torch.testing.assert_close(log_probs[0, b, j], Normal(loc[b], 1.0).log_prob(action).sum())


def test_discrete_samples_pair_each_value_with_its_log_probability():
    ensemble, data = discrete(1), states(2, 3)
    logits = TensorDictModule(ensemble.members[0], ["observation"], ["logits"])
    actor = ProbabilisticTensorDictSequential(logits, tm.SoftmaxSelector())
    values, log_probs = tm.sample_q_values(actor, ensemble, data, data, 20)
    normaliser = logits(data)["logits"].logsumexp(-1, keepdim=True)
    torch.testing.assert_close(values - normaliser, log_probs)
    assert values.shape == (1, 2, 3, 20) and (values.std(-1) > 0).all()


@pytest.mark.parametrize("detach", [False, True])
def test_detach_cuts_the_actor_off_but_not_the_critics(detach):
    actor, ensemble, data = gaussian_actor(squash=True), continuous(2), states(5)
    values, log_probs = tm.sample_q_values(actor, ensemble, data, data, 3, detach=detach)
    assert log_probs.requires_grad != detach
    values.sum().backward()
    assert all(parameter.grad.any() for parameter in ensemble.parameters())
    assert all((parameter.grad is None) == detach for parameter in actor.parameters())


def test_log_probabilities_stay_exact_where_tanh_saturates():
    actor, data = gaussian_actor(squash=True), states(1)
    nn.init.constant_(actor[0].net[-1].bias, 30.0)
    _, log_probs = tm.sample_q_values(actor, continuous(1), data, data, 50)
    assert (log_probs > 90).all()  # -log(1 - tanh(30) ** 2) is 58.6 in each of two dimensions


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0, 4], "index from 0 to 3, found 4 in row 1"),
        ([-1, 0], "found -1 in row 0"),
        ([0.0, 1.5], "found 1.5 in row 1"),
        ([[1, 0, 0, 0], [1, 1, 0, 0]], "one-hot.*row 1"),
        ([[0, 0, 0, 0], [1, 0, 0, 0]], "one-hot.*row 0"),
        ([[0, 1], [1, 0]], r"found shape \[2, 2\]"),
    ],
)
def test_a_bad_discrete_action_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        tm.predict_value(discrete(2), states(2).set("action", torch.tensor(action)))


def test_other_bad_input_is_named():
    actor, ensemble, data = gaussian_actor(), continuous(2), states(3)
    with pytest.raises(ValueError, match="n must be at least 1"):
        tm.sample_q_values(actor, ensemble, data, data, 0)
    with pytest.raises(ValueError, match=r"batch size \[3\] and value_td has \[1\]"):
        tm.sample_q_values(actor, ensemble, data, data[:1], 2)
    with pytest.raises(TypeError, match="get_dist"):
        tm.sample_q_values(actor[0], ensemble, data, data, 2)
    with pytest.raises(KeyError, match="'observation'"):
        tm.sample_q_values(actor, ensemble, data, data.exclude("observation"), 2)
    per_dimension = ProbabilisticActor(actor[0], ["loc", "scale"], distribution_class=Normal)
    with pytest.raises(ValueError, match="one log-probability a value"):
        tm.sample_q_values(per_dimension, ensemble, data, data, 2)
    data["action"] = data["best"] = torch.randn(3, 2)
    with pytest.raises(ValueError, match="do not read 'best'"):
        tm.predict_value(ensemble, data, "best")
    wide = tm.QEnsemble([MLP(5, 2)], in_keys=["observation", "action"], out_key="q")
    with pytest.raises(ValueError, match=r"must return \[..., 1\]"):
        tm.predict_value(wide, data)
