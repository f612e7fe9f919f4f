import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import trl_modules as tm
from tests.memory import references
from tests.memory.parts import act, assert_close, collect, make, make_actor, random_steps, train

KEYS = {"in_key": "observation", "out_key": "features"}


class MovingAverage(nn.Module):
    """The smallest module that follows the protocol: the mean of what it may attend to."""

    input_dim = embed_dim = num_layers = 1
    memory_len = 2

    def forward(self, x, context):
        weights = context.mask / context.mask.sum(-1, keepdim=True)
        return weights @ context.extend(0, x)


def test_a_transformer_of_ones_own():
    module = tm.TransformerMemoryModule(MovingAverage(), **KEYS)
    data = random_steps([[1, 0, 0, 0, 0, 1, 0]])
    data["observation"] = torch.tensor([1.0, 3, 5, 7, 9, 20, 40]).view(1, 7, 1)
    for result in (act(module, data), train(module, data)):
        assert_close(result["features"].flatten(), torch.tensor([1.0, 2, 3, 5, 7, 20, 30]))


@pytest.mark.parametrize("run", [act, train])
def test_breaking_the_protocol(run):
    data = random_steps([[1]], inputs=1)
    network = MovingAverage()
    network.num_layers = 2
    with pytest.raises(ValueError, match="context.extend.*each of its 2 layers"):
        run(tm.TransformerMemoryModule(network, **KEYS), data)
    network.num_layers, network.output_dim = 1, 3
    with pytest.raises(ValueError, match="output_dim"):
        run(tm.TransformerMemoryModule(network, **KEYS), data)
    with pytest.raises(TypeError, match="lacks.*memory_len"):
        tm.TransformerMemoryModule(nn.Linear(1, 1), **KEYS)


def test_gradient_stops_at_the_stored_memory():
    module = make("gtrxl").double()
    data = act(module, random_steps([[1] + [0] * 11], dtype=torch.double))[0]
    ours = train(module, data[4:])["features"][3:]
    plain = references.gtrxl(module.transformer, data["observation"], lambda t: 7)[7:]
    weights = list(module.parameters())
    assert_close(*(torch.autograd.grad(y.square().sum(), weights) for y in (ours, plain)), 1e-10)


def test_a_step_projects_one_token_however_long_the_memory_is():
    def work(memory_len):
        module = tm.TransformerMemoryModule(tm.GTrXL(4, 64, 2, 1, memory_len), **KEYS)
        data = random_steps([[1] + [0] * 41])
        before = act(module, data[:, :-1])
        with FlopCounterMode(display=False) as counter:
            act(module, data[:, -1:], before[:, -1])
        return counter.get_total_flops()

    # A further slot costs each head three dot products. Projecting it would cost 64 times two.
    assert work(40) - work(8) == 32 * 2 * 3 * (2 * 64)


@pytest.mark.parametrize("memory_len", [2, 256])
def test_a_collected_step_stores_under_4_kb(memory_len):
    module = tm.TransformerMemoryModule(tm.GTrXL(4, 128, 4, 3, memory_len), **KEYS)
    actor = make_actor(module)
    actor[1].module = nn.Linear(128, 2)
    data = collect(actor, steps=2)
    keys = [module.state_key, module.place_key, *module.carry.out_keys, ("next", "features")]
    assert sum(data[key].nbytes for key in keys) / data.numel() == 3648
