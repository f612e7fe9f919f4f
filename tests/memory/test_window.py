import pytest
import torch
from torch import nn

import trl_modules as tm
from tests.memory.parts import act, assert_close, random_steps, train

KEYS = {"in_key": "observation", "out_key": "features"}
SIZES = {"window": 3, "input_shape": 4, "output_shape": 4}


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class AddMask(nn.Module):
    def forward(self, window, valid):
        return window + 100 * valid


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_windows_are_oldest_first_and_padded_at_the_end(dtype):
    extras = {"pass_mask": True, "window_key": "window", "all_outputs_key": "all"}
    module = tm.WindowModule(AddMask(), window=3, input_shape=(), output_shape=(), **KEYS, **extras)
    data = random_steps([[1, 0, 0, 0, 0, 0, 1]]).set(
        "observation", torch.arange(1, 8)[None].to(dtype)
    )
    windows = [[1, 0, 0], [1, 2, 0], [1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5, 6], [7, 0, 0]]
    acted = act(module, data)
    for result, start in ((acted, 0), (train(module, data), 0), (train(module, acted[:, 2:]), 2)):
        assert result["window"].dtype == dtype
        assert result["window"][0].tolist() == windows[start:]
        assert result["all"][0, -1].tolist() == [107, 0, 0]
        assert result["features"][0].tolist() == list(range(101 + start, 108))


@pytest.mark.parametrize("training", [True, False])
def test_a_causal_transformer_encoder_as_it_is(training):
    network = encoder(batch_first=True).train(training)
    module = tm.WindowModule(network, causal=True, **SIZES, **KEYS)
    data = random_steps([[1] + [0] * 7] * 2)
    expected = []
    for t in range(8):
        recent = data["observation"][:, max(0, t - 2) : t + 1]
        mask = nn.Transformer.generate_square_subsequent_mask(recent.shape[1])
        expected.append(network(recent, mask)[:, -1])
    acted = act(module, data)
    assert_close(acted["features"], torch.stack(expected, 1))
    assert_close(train(module, acted[:, 3:])["features"], acted["features"][:, 3:])


def test_a_window_of_one_needs_no_context():
    module = tm.WindowModule(nn.Linear(4, 4), **{**SIZES, "window": 1}, **KEYS)
    data = act(module, random_steps([[1, 0, 0, 0]]))[:, 2:]
    nn.init.ones_(module.network.bias)
    assert_close(train(module, data)["features"], module.network(data["observation"]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="window must be at least 1"):
        tm.WindowModule(nn.Identity(), **{**SIZES, "window": 0}, **KEYS)
    with pytest.raises(ValueError, match="batch_first=True"):
        tm.WindowModule(encoder(), **SIZES, **KEYS)
    with pytest.raises(ValueError, match="causal=True alone"):
        tm.WindowModule(encoder(batch_first=True), pass_mask=True, **SIZES, **KEYS)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\).*output_shape"):
        tm.WindowModule(nn.Linear(4, 5), **SIZES, **KEYS)(random_steps([1, 1]))
