"""Each fast route over packed sequences against its plain twin: PyTorch's cell, step by step."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trl_modules.networks import products
from trl_modules.networks.recurrent_layer import Layer

CELLS = {
    "LSTM": nn.LSTMCell,
    "GRU": nn.GRUCell,
    "RNN_TANH": nn.RNNCell,
    "RNN_RELU": lambda *sizes, bias: nn.RNNCell(*sizes, bias=bias, nonlinearity="relu"),
}
ROUTES = [(mode, route) for mode in CELLS for route in ("run_fused", "run_plain")]
ROUTES += [("LSTM", "run_by_hand"), ("GRU", "run_by_hand")]


def build(mode, sizes, bias=True):
    cell = CELLS[mode](3, 4, bias=bias).double()
    layer = Layer(mode, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    x = torch.randn(sum(sizes), 3, dtype=torch.double, requires_grad=True)
    state = [
        torch.randn(sizes[0], 4).double().requires_grad_() for _ in range(1 + (mode == "LSTM"))
    ]
    return cell, layer, x, state


def step_by_step(cell, x, state, sizes):
    steps = []
    for rows in x.split(sizes):
        old = tuple(tensor[: len(rows)] for tensor in state)
        state = cell(rows, old) if len(old) == 2 else (cell(rows, old[0]),)
        steps.append(state)
    return [torch.cat(column) for column in zip(*steps, strict=True)]


@pytest.mark.parametrize(("mode", "route"), ROUTES)
@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.booleans())
def test_values_and_gradients(mode, route, sizes, bias):
    sizes = sorted(sizes, reverse=True)
    cell, layer, x, state = build(mode, sizes, bias)
    found, expected = getattr(layer, route)(x, state, sizes), step_by_step(cell, x, state, sizes)
    torch.testing.assert_close(found, expected)
    inputs, seeds = [x, *state, *cell.parameters()], [torch.randn_like(t) for t in found]
    for used in (slice(1), slice(-1, None), slice(None)):
        gradients = [
            torch.autograd.grad(each[used], inputs, seeds[used], retain_graph=True)
            for each in (found, expected)
        ]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_second_derivatives(mode):
    cell, layer, x, state = build(mode, [3, 2, 2])

    def curvature(outputs):
        (slope,) = torch.autograd.grad(outputs[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(cell.parameters()))

    found = curvature(layer.run_by_hand(x, state, [3, 2, 2]))
    torch.testing.assert_close(found, curvature(step_by_step(cell, x, state, [3, 2, 2])))


@pytest.mark.parametrize("mode", CELLS)
def test_the_step_for_vmap(mode):
    cell, layer, x, state = build(mode, [5])
    torch.testing.assert_close(layer.plain_step(x, state), step_by_step(cell, x, state, [5]))


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [[128] * 3, [128, 100, 70]])
def test_the_routes_for_large_float32_batches(mode, bias, sizes):
    cell = CELLS[mode](96, 64, bias=bias)
    layer = Layer(mode, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    x = torch.randn(sum(sizes), 96, requires_grad=True)
    state = [torch.randn(128, 64, requires_grad=True) for _ in range(1 + (mode == "LSTM"))]
    found, expected = layer.run(x, state, sizes), step_by_step(cell, x, state, sizes)
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        assert products.is_large(x[:128], cell.weight_ih)
        torch.testing.assert_close(layer.step(x[:128], state), [t[:128] for t in expected])
        torch.testing.assert_close(layer.run(x, state, sizes), expected)
    inputs, seeds = [x, *state, *cell.parameters()], [torch.randn_like(t) for t in found]
    for used in (slice(1), slice(None)):
        gradients = [
            torch.autograd.grad(each[used], inputs, seeds[used], retain_graph=True)
            for each in (found, expected)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_second_derivatives_where_one_pass_feeds_the_next():
    cell, layer, x, state = build("LSTM", [3, 3])

    def curvature(run):
        middle = [tensor[3:] for tensor in run(x, state, [3, 3])]
        loss = run(x, middle, [3, 3])[0].square().sum()
        (slope,) = torch.autograd.grad(loss, cell.weight_hh, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), cell.weight_ih)

    plain = curvature(lambda *arguments: step_by_step(cell, *arguments))
    torch.testing.assert_close(curvature(layer.run_by_hand), plain)
