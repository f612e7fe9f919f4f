import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.record import CSVLogger

import trl_modules as tm

MEASURES = [tm.dormant_fraction, tm.effective_rank, tm.approximate_rank]


def with_singular_values(values, rows=12):
    values = torch.tensor(values, dtype=torch.float64)
    left = torch.linalg.qr(torch.randn(rows, len(values), dtype=torch.float64)).Q
    right = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    return left @ values.diag() @ right


def test_dormant_fraction_of_a_known_matrix():
    # Mean |h| is 0, 0.5, 2.5 and 5. The layer's mean is 2, so the scores are 0, 0.25, 1.25, 2.5.
    features = torch.tensor([[0.0, 1.0, -2.5, 4.0], [0.0, 0.0, 2.5, 6.0]])
    shares = [tm.dormant_fraction(features, threshold) for threshold in (0, 0.24, 0.25, 2, 3)]
    assert shares == [0.25, 0.25, 0.5, 0.75, 1.0]
    assert tm.dormant_fraction(features.reshape(2, 1, 4).half()) == 0.25


def test_ranks_of_known_matrices():
    features = with_singular_values([2.0, 1.0, 1.0, 0.0])
    assert tm.effective_rank(features) == pytest.approx(2**1.5)  # 1.5 bits of entropy
    shares = (0.5, 4 / 6, 0.7, 5 / 6, 0.99, 1.0)
    assert [tm.approximate_rank(features, share) for share in shares] == [1, 1, 2, 2, 3, 3]
    assert tm.approximate_rank(torch.eye(100).bfloat16()) == 99
    assert [measure(torch.zeros(5, 3)) for measure in MEASURES] == [1.0, 0.0, 0]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.sampled_from([1e-20, 1.0, 1e20]))
def test_ranks_follow_the_singular_values_at_any_scale(values, scale):
    features = with_singular_values(values) * scale
    entropy = -sum(v / sum(values) * math.log(v / sum(values)) for v in values)
    assert tm.effective_rank(features) == pytest.approx(math.exp(entropy))
    squares = sorted((v * v for v in values), reverse=True)
    needed = next(k for k in range(1, 9) if 10 * sum(squares[:k]) >= 9 * sum(squares))
    assert tm.approximate_rank(features, 0.9) == needed


def test_one_call_reports_each_layer_to_a_logger(tmp_path):
    net = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU(), nn.Linear(4, 1))
    net[0].weight.data = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0], [0.0, 0.0]])
    metrics = tm.plasticity_metrics(net, torch.eye(2), prefix="actor")
    assert metrics == {
        "actor/layer_0/dormant_fraction": 0.5,
        "actor/layer_0/effective_rank": pytest.approx(2.0),
        "actor/layer_0/approximate_rank": 2.0,
        "actor/layer_0/weight_magnitude": 0.5,
    }
    CSVLogger("run", log_dir=str(tmp_path)).log_metrics(metrics, step=7)
    (file,) = tmp_path.rglob("*weight_magnitude.csv")
    assert file.read_text().strip() == "7,0.5"


def test_measuring_changes_nothing():
    trunk = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout().eval(), nn.ReLU())
    policy = TensorDictSequential(
        TensorDictModule(trunk, ["observation"], ["hidden"]),
        tm.GaussianMLP(4, 2, in_key="hidden"),
        tm.GaussianSelector(),
    )
    data = TensorDict(observation=torch.randn(20, 3), batch_size=[20])
    state, stream = copy.deepcopy(policy.state_dict()), torch.get_rng_state()
    assert len(tm.plasticity_metrics(policy, data)) == 8
    torch.testing.assert_close(policy.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), stream)
    assert list(data.keys()) == ["observation"]
    assert [stage.training for stage in trunk] == [True, True, False, True]


@pytest.mark.parametrize("measure", MEASURES)
def test_bad_features_are_refused(measure):
    with pytest.raises(TypeError, match="one layer's tensor"):
        measure([torch.ones(2, 2)])
    with pytest.raises(ValueError, match="not empty"):
        measure(torch.ones(0, 2))
    with pytest.raises(ValueError, match="NaN"):
        measure(torch.tensor([[1.0, math.nan]]))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="threshold"):
        tm.dormant_fraction(torch.ones(2, 2), -0.1)
    with pytest.raises(ValueError, match="share"):
        tm.approximate_rank(torch.ones(2, 2), 99)
