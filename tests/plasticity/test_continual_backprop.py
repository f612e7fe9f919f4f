import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrl.modules import MLP

import trl_modules as tm


def still(net, **kwargs):
    """A replacer whose optimiser moves nothing, so that every change is a replacement."""
    return tm.ContinualBackprop(net, torch.optim.SGD(net.parameters(), lr=0.0), **kwargs)


def replaced_units(net, replacer, x):
    before = net[0].weight.detach().clone()
    net(x)
    count = replacer.step()
    units = (net[0].weight != before).any(1).nonzero().flatten().tolist()
    assert len(units) == count
    return units


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = MLP(3, 4, num_cells=[4], activate_last_layer=True)
        self.policy, self.value = nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.trunk(x)
        return torch.cat([self.policy(hidden), self.value(hidden)], -1)


def test_replacing_units_with_constant_activations_leaves_the_output_unchanged():
    net, x = TwoHeads().double(), torch.randn(32, 3).double()
    with torch.no_grad():
        for layer, unit in [(net.trunk[0], 1), (net.trunk[2], 3)]:
            layer.weight[unit], layer.bias[unit] = 0.0, -1e-3
    before = net(x).detach()
    replacer = still(net, replacement_rate=0.25, maturity=2)
    counts = []
    for _ in range(3):
        net(x)
        counts.append(replacer.step())
    assert counts == [0, 0, 2]
    assert net.trunk[0].weight[1].all() and not net.value.weight[:, 3].any()
    torch.testing.assert_close(net(x), before, rtol=0, atol=1e-12)


@settings(max_examples=15)
@given(st.sampled_from([0.03, 0.11, 0.47]), st.integers(0, 6), st.sampled_from([0.0, 0.5, 0.99]))
def test_it_replaces_the_mature_units_that_the_definition_picks(rate, maturity, decay):
    torch.manual_seed(0)
    net = MLP(3, 2, num_cells=[6]).double()
    replacer = still(net, replacement_rate=rate, maturity=maturity, decay=decay)
    histories, owed = [[] for _ in range(6)], 0.0

    def utility(unit):
        weights = [decay**k for k in reversed(range(len(histories[unit])))]
        return sum(w * u for w, u in zip(weights, histories[unit], strict=True)) / sum(weights)

    for _ in range(30):
        nn.init.normal_(net[2].weight)
        x = torch.randn(5, 3).double()
        hidden = net[0](x).tanh()
        for unit, history in enumerate(histories):
            history.append(
                (net[2].weight[:, unit].abs().mean() * hidden[:, unit].abs().mean()).item()
            )
        mature = [unit for unit in range(6) if len(histories[unit]) > maturity]
        count, owed = divmod(owed + rate * len(mature), 1)
        expected = sorted(sorted(mature, key=utility)[: int(count)])
        assert replaced_units(net, replacer, x) == expected
        for unit in expected:
            histories[unit] = []


def test_young_units_are_never_replaced_though_their_utility_is_zero():
    net = MLP(3, 1, num_cells=[8])
    replacer = still(net, replacement_rate=0.5, maturity=10)
    born, ages = [0] * 8, []
    for step in range(1, 60):
        for unit in replaced_units(net, replacer, torch.randn(4, 3)):
            ages.append(step - born[unit])
            born[unit] = step
    assert len(ages) > 20 and min(ages) == 11


def test_the_long_run_count_matches_the_rate():
    net, x = MLP(3, 1, num_cells=[30, 50]), torch.randn(4, 3)
    replacer = still(net, replacement_rate=1e-3, maturity=0)
    total = 0
    for _ in range(1010):
        net(x)
        total += replacer.step()
    assert total == 30 + 50  # 30.3 and 50.5, though no single step owes a whole unit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_networks_without_biases_work(dtype):
    net = tm.GaussianMLP(3, 1, num_cells=(4,), bias=False).net.to(dtype)
    replacer = still(net, replacement_rate=0.25, maturity=0)
    assert len(replaced_units(net, replacer, torch.randn(4, 3).to(dtype))) == 1
    assert net[0].weight.dtype == dtype
    assert replacer.state_dict()["layer_0.utility"].dtype == torch.float32


@pytest.mark.parametrize(
    "kwargs", [{"replacement_rate": 2}, {"maturity": -1}, {"decay": 1.0}, {"decay": -0.1}]
)
def test_bad_arguments_are_refused(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        still(MLP(3, 1), **kwargs)
