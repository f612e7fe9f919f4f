import pytest
import torch
from torch import nn

import trl_modules as tm


def network():
    """On positive inputs its units give 0, 0.01, and about 0.2, 1 and 2."""
    net = nn.Sequential(nn.Linear(1, 5), nn.ReLU(), nn.Linear(5, 2))
    net[0].weight.data = torch.tensor([[-1.0], [0.0], [0.2], [1.0], [2.0]])
    net[0].bias.data = torch.tensor([0.0, 0.01, 0.0, 0.0, 0.0])
    return net


@pytest.mark.parametrize(("threshold", "dormant"), [(0.0, 1), (0.025, 2)])
def test_dormant_units_are_replaced_once_a_period_without_changing_the_output(threshold, dormant):
    net, x = network(), 0.5 + torch.rand(20, 1)
    before = net(x).detach()
    replacer = tm.ReDo(net, torch.optim.Adam(net.parameters()), threshold=threshold, period=3)
    counts = []
    for _ in range(3):
        net(x)
        counts.append(replacer.step())
    assert counts == [0, 0, dormant]
    assert (net[2].weight == 0).all(0).tolist() == [unit < dormant for unit in range(5)]
    torch.testing.assert_close(net(x), before)


def test_a_healthy_layer_is_left_alone():
    net = network()
    replacer = tm.ReDo(net, torch.optim.Adam(net.parameters()), threshold=0.0, period=1)
    # Gradients are accumulated over two passes, and the first unit fires in one of them.
    net(-torch.ones(3, 1))
    net(torch.ones(3, 1))
    assert replacer.step() == 0
    assert net[2].weight.all()


@pytest.mark.parametrize("kwargs", [{"threshold": -1}, {"period": 0}])
def test_bad_arguments_are_refused(kwargs):
    net = network()
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        tm.ReDo(net, torch.optim.Adam(net.parameters()), **kwargs)
