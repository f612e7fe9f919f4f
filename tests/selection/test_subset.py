import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

import trl_modules as tm
from tests.helpers import assert_frequencies


@pytest.mark.parametrize("checks", [True, False])
def test_frequencies_and_log_probabilities(checks):
    logits = torch.tensor([0.5, 0.3, 0.2, 9.0]).log()
    td = TensorDict(logits=logits, mask=torch.tensor([1, 1, 1, 0])).expand(20_000).clone()
    with tm.set_value_checks(checks):
        tm.SubsetSelector(2, action_mask_key="mask", return_log_prob=True)(td)
    probs = torch.tensor([0, 0.3, 0.2, 0.15 / 0.7, 0, 0.06 / 0.7, 0.125, 0.075, 0])
    which = td["action"] @ torch.tensor([3, 1])
    assert_frequencies(which, probs)
    torch.testing.assert_close(td["action_log_prob"].exp(), probs[which])


def test_the_top_k_and_a_new_k():
    td, selector = TensorDict(logits=torch.tensor([1.0, 4.0, 2.0, 3.0])), tm.SubsetSelector(1)
    selector.k = 3
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert selector(td)["action"].tolist() == [1, 3, 2]
    selector.k, selector.temperature = 4, 0.0
    assert selector(td)["action"].tolist() == [1, 3, 2, 0]


def test_too_few_items_are_an_error_unless_the_row_is_done():
    weights = torch.tensor([[1.0, 1, 1, 1], [0, 10, 3, 0], [0, 0, 0, 0]])
    td = TensorDict(logits=weights.log(), batch_size=[3])
    for selector in (tm.SubsetSelector(3), tm.SubsetSelector(3, fallback_action=[3, 2, 1])):
        with pytest.raises(ValueError, match="k is 3, but only 2 items are allowed in row 1"):
            selector(td)
    assert selector(td[::2])["action"][1].tolist() == [3, 2, 1]
    td["done"] = torch.tensor([[False], [True], [True]])
    assert tm.SubsetSelector(3, return_log_prob=True)(td)["action_log_prob"].isfinite().all()


def test_bad_input():
    with pytest.raises(ValueError, match="k must be at least 1, got 0"):
        tm.SubsetSelector(0)
    selector = tm.SubsetSelector(3)
    with pytest.raises(TypeError, match="k must be a whole number"):
        selector.k = 1.5
    with pytest.raises(ValueError, match="k is 3, but there are only 2 items"):
        selector(TensorDict(logits=torch.zeros(2)))
    with pytest.raises(ValueError, match="holds NaN"):
        selector(TensorDict(logits=torch.tensor([0, 1, 2, 3, math.nan])))
