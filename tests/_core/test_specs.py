import math

import pytest
import torch
from gymnasium import spaces
from torchrl import data

from trl_modules._core.specs import continuous_bounds, discrete_layout


@pytest.mark.parametrize(
    ("spec", "layout"),
    [
        (spaces.Discrete(4), ((4,), False, None)),
        (data.Categorical(4, shape=(3, 2)), ((4,), False, None)),
        (data.OneHot(4, shape=(3, 4), dtype=torch.bool), ((4,), False, torch.bool)),
        (spaces.MultiDiscrete([2, 3]), ((2, 3), True, None)),
        (data.MultiCategorical([2, 3]).expand(5, 2), ((2, 3), True, None)),
        (data.MultiOneHot([2, 3], dtype=torch.int64).expand(4, 5), ((2, 3), True, torch.int64)),
        (spaces.MultiBinary(3), ((2, 2, 2), True, None)),
        (data.Composite(action=data.Categorical(4)), ((4,), False, None)),
        (spaces.Dict(action=spaces.Discrete(4)), ((4,), False, None)),
    ],
)
def test_discrete_layouts(spec, layout):
    assert discrete_layout(spec) == layout


@pytest.mark.parametrize(
    ("spec", "low", "high"),
    [
        (spaces.Box(-1, 2, (2,)), [-1, -1], [2, 2]),
        (spaces.Box(0, math.inf, (1,)), [0], [math.inf]),
        (data.Bounded(torch.tensor([0.0, 1.0]), 3, (2,)).expand(4, 5, 2), [0, 1], [3, 3]),
        (
            data.Bounded(0, torch.tensor([[1.0], [2.0]]), (2, 1)).expand(4, 2, 1),
            [[0], [0]],
            [[1], [2]],
        ),
        (data.Unbounded((4, 1)), [-math.inf], [math.inf]),
    ],
)
def test_bounds_lose_only_the_batch_dimensions(spec, low, high):
    assert [bound.tolist() for bound in continuous_bounds(spec)] == [low, high]


@pytest.mark.parametrize(
    ("parse", "spec", "message"),
    [
        (discrete_layout, spaces.Box(0, 1), "must be discrete"),
        (discrete_layout, spaces.Discrete(3, start=1), "start=0"),
        (discrete_layout, spaces.MultiDiscrete([[2, 3], [3, 2]]), "different heads"),
        (discrete_layout, data.Composite(move=data.Categorical(3)), "no leaf for 'action'"),
        (continuous_bounds, spaces.Discrete(3), "must be continuous"),
        (continuous_bounds, data.Bounded(0, 3, (1,), dtype=torch.int64), "must be continuous"),
    ],
)
def test_specs_of_the_wrong_kind(parse, spec, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        parse(spec)
