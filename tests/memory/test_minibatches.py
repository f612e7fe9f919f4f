import pytest
import torch
from tensordict import TensorDict

import trl_modules as tm


def test_each_row_comes_once_and_whole():
    batch = TensorDict(x=torch.arange(30).view(2, 5, 3), batch_size=[2, 5, 3])
    parts = [part["x"] for part in tm.row_minibatches(batch, 4)]
    assert [len(part) for part in parts] == [3, 3, 2, 2]
    rows = torch.cat(parts).tolist()
    assert rows != sorted(rows) == torch.arange(30).view(10, 3).tolist()
    with pytest.raises(ValueError, match="1 rows, too few for 2"):
        tm.row_minibatches(batch.reshape(-1), 2)


def test_masked_steps_do_not_count_in_the_advantages_statistics():
    batch = TensorDict(advantage=torch.tensor([[[torch.nan], [2.0], [6.0]]]), batch_size=[1, 3])
    batch["collector", "mask"] = torch.tensor([[False, True, True]])
    assert tm.normalize_advantage(batch)["advantage"].flatten().tolist() == [0, -1, 1]
    batch["collector", "mask"].zero_()
    with pytest.raises(ValueError, match="False everywhere"):
        tm.normalize_advantage(batch)
