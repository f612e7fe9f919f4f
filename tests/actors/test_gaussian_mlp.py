import itertools
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential
from torch import nn
from torchrl.envs import GymEnv
from torchrl.modules import IndependentNormal, ProbabilisticActor

import trl_modules as tm

INITS = ["kaiming", "xavier", "lecun", "default", "gaussian"]
GAINS = {nn.ReLU: math.sqrt(2), nn.ELU: math.sqrt(2), nn.Tanh: 5 / 3, nn.Sigmoid: 1.0}


def observations(*shape):
    return TensorDict(observation=3 * torch.randn(*shape, 3), batch_size=shape)


def linears(module):
    return [layer for layer in module.net if isinstance(layer, nn.Linear)]


def assert_uniform(values, bound):
    assert 0.97 * bound < values.abs().max() <= bound
    assert values.var().item() == pytest.approx(bound**2 / 3, rel=5 / math.sqrt(values.numel()))


@pytest.mark.parametrize("activation", GAINS)
@pytest.mark.parametrize("init", INITS)
def test_inits_match_the_table(init, activation):
    module = tm.GaussianMLP(
        100, 200, num_cells=(300,), activation_class=activation, init=init, init_std=0.3
    )
    hidden, last = linears(module)
    for layer, gain in [(hidden, GAINS[activation]), (last, 1.0)]:
        fan_out, fan_in = layer.weight.shape
        if init == "gaussian":
            assert layer.weight.std().item() == pytest.approx(0.3, rel=0.02)
            assert layer.weight.abs().max() > 3 * 0.3  # beyond any uniform of that variance
            assert layer.bias.std().item() == pytest.approx(0.3, rel=0.2)
            continue
        bound = {
            "kaiming": gain * math.sqrt(3 / fan_in),
            "xavier": gain * math.sqrt(6 / (fan_in + fan_out)),
            "lecun": math.sqrt(3 / fan_in),
            "default": 1 / math.sqrt(fan_in),
        }[init]
        assert_uniform(layer.weight, bound)
        if init == "default" and layer is hidden:
            assert_uniform(layer.bias, bound)
        else:
            assert not layer.bias.any()


def test_every_combination_of_options_computes_its_definition():
    data = observations(6)
    options = itertools.product(INITS, GAINS, [True, False], [True, False], [(), (5, 4)])
    for init, activation, bias, output_tanh, num_cells in options:
        module = tm.GaussianMLP(
            3,
            2,
            num_cells=num_cells,
            activation_class=activation,
            init=init,
            bias=bias,
            output_tanh=output_tanh,
            log_std=-1.0,
        )
        layers = linears(module)
        assert [layer.out_features for layer in layers] == [*num_cells, 2]
        assert all((layer.bias is not None) == bias for layer in layers)
        x = data["observation"]
        for layer in layers[:-1]:
            x = activation()(layer(x))
        x = layers[-1](x)
        out = module(data.copy())
        torch.testing.assert_close(out["loc"], x.tanh() if output_tanh else x)
        torch.testing.assert_close(out["scale"], torch.full((6, 2), math.exp(-1)))
        (out["loc"] + out["scale"]).sum().backward()
        assert all(parameter.grad is not None for parameter in module.parameters())


def test_it_gives_one_policy_with_our_selector_and_with_torchrls_actor():
    module = tm.GaussianMLP(3, 1, log_std=-0.5)
    ours = ProbabilisticTensorDictSequential(module, tm.GaussianSelector(return_log_prob=True))
    stock = ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True
    )
    for acting, scoring in [(ours, stock), (stock, ours)]:
        data = GymEnv("Pendulum-v1").rollout(5, acting)
        log_prob = scoring.get_dist(data.select("observation")).log_prob(data["action"])
        torch.testing.assert_close(log_prob, data["action_log_prob"])


def test_stored_parameters_survive_indexing_stacking_and_writing():
    module = tm.GaussianMLP(3, 2, log_std=-0.5)
    with torch.no_grad():
        data = module(observations(4, 5))
        module.log_std += 1  # training goes on, and must not reach what is stored
    moved = torch.stack([data[1], data[3]])[:, 2:].to(torch.float64)
    dist = IndependentNormal(moved["loc"], moved["scale"])
    torch.testing.assert_close(dist.mean.float(), data["loc"][[1, 3], 2:])
    torch.testing.assert_close(dist.stddev.float(), torch.full((2, 3, 2), math.exp(-0.5)))
    data["scale"][0] = 7.0
    assert (data["scale"][1:] < 1).all()


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"init": "he"}, ValueError, "Unknown init 'he'.*'kaiming'"),
        ({"init_std": 0.0}, ValueError, "init_std"),
        ({"num_cells": 64}, TypeError, "num_cells"),
        ({"num_cells": (8, 0)}, ValueError, "num_cells"),
        ({"activation_class": nn.ReLU()}, TypeError, "activation_class"),
        ({"log_std": math.nan}, ValueError, "log_std"),
        ({"scale_key": "loc"}, ValueError, "both 'loc'"),
    ],
)
def test_bad_arguments_are_refused(kwargs, error, message):
    with pytest.raises(error, match=message):
        tm.GaussianMLP(3, 2, **kwargs)


def test_an_observation_of_the_wrong_size_is_named():
    with pytest.raises(ValueError, match=r"'observation' has shape \(5, 3\).*4"):
        tm.GaussianMLP(4, 2)(observations(5))
