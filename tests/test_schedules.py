import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trl_modules as tm


@given(st.floats(-5, 5), st.floats(-5, 5), st.integers(1, 500), st.lists(st.integers(0, 200)))
def test_values_follow_the_definitions(start, end, steps, strides):
    linear, decay = tm.LinearSchedule(start, end, steps), tm.ExponentialSchedule(start, end, steps)
    for frames in strides:
        linear.step(frames)
        decay.step(frames)
    t = sum(strides)
    assert float(linear) == pytest.approx(start + (end - start) * min(t / steps, 1), abs=1e-12)
    assert float(decay) == pytest.approx(end + (start - end) * math.exp(-t / steps), abs=1e-12)


def test_one_frame_still_counts_after_ten_billion():
    schedule = tm.LinearSchedule(0.0, 2e10, 2 * 10**10).half()
    schedule.step(10**10)
    schedule.step()
    assert int(schedule.frames) == 10**10 + 1
    assert float(schedule) == pytest.approx(10**10 + 1, abs=1e-4)


def test_a_saved_schedule_resumes():
    schedule, fresh = tm.LinearSchedule(1.0, 0.0, 100), tm.LinearSchedule(1.0, 0.0, 100)
    schedule.step(50)
    fresh.load_state_dict(schedule.state_dict())
    assert float(fresh) == 0.5
    fresh.step(25)
    assert (float(fresh), float(schedule)) == (0.25, 0.5)


def test_values_per_env_and_a_logged_value_stay_put():
    schedule = tm.LinearSchedule(torch.tensor([1.0, 0.5]), 0.0, 10)
    logged = schedule.value
    schedule.step(5)
    assert (logged.tolist(), schedule.value.tolist()) == ([1.0, 0.5], [0.5, 0.25])


def test_a_shared_schedule_advances_once_from_any_side():
    schedule = tm.LinearSchedule(1.0, 0.0, 100)
    first = tm.EpsGreedySelector(schedule, temperature=schedule)
    policy = nn.ModuleList([first, tm.GaussianNoiseModule(schedule), schedule])
    tm.step_schedules(policy, 10)
    first.step(10)
    schedule.step(5)
    assert [float(s) for s in (first.eps, first.temperature, policy[1].sigma, schedule)] == [
        0.75
    ] * 4


def test_a_copy_keeps_its_own_time():
    schedule = tm.LinearSchedule(1.0, 0.0, 100)
    selector = tm.EpsGreedySelector(schedule)
    twin = copy.deepcopy(selector)
    twin.step(50)
    assert [float(twin.eps), float(selector.eps), float(schedule)] == [0.5, 1.0, 1.0]


def test_assignment_fills_the_same_buffers_and_leaves_the_old_schedule_alone():
    old = tm.LinearSchedule(1.0, 0.0, 100)
    selector, other = tm.EpsGreedySelector(old), tm.EpsGreedySelector(old)
    places = {name: value.data_ptr() for name, value in selector.state_dict().items()}
    selector.eps = 0.05
    old.step(50)
    assert [float(selector.eps), float(other.eps)] == [0.05, 0.5]
    selector.eps = tm.ExponentialSchedule(0.8, 0.0, 10)
    selector.step(10)
    assert float(selector.half().eps) == pytest.approx(0.8 / math.e, abs=1e-15)
    assert int(old.frames) == 50
    assert {name: value.data_ptr() for name, value in selector.state_dict().items()} == places


@pytest.mark.parametrize("built", [0.3, torch.tensor([0.1, 0.2])])
@pytest.mark.parametrize("saved", [0.5, torch.tensor([0.5, 0.25])])
def test_what_was_assigned_loads_into_a_fresh_module(built, saved):
    selector, fresh = tm.EpsGreedySelector(built), tm.EpsGreedySelector(built)
    selector.eps = tm.LinearSchedule(saved, 0.0, 10)
    fresh.load_state_dict(selector.state_dict())
    fresh.step(5)
    assert fresh.eps.value.tolist() == (torch.as_tensor(saved) / 2).tolist()


def test_loading_a_module_moves_the_schedule_that_it_was_built_from():
    saved = tm.EpsGreedySelector(tm.LinearSchedule(1.0, 0.0, 100))
    saved.step(50)
    schedule = tm.LinearSchedule(1.0, 0.0, 100)
    selector = tm.EpsGreedySelector(schedule)
    selector.load_state_dict(saved.state_dict())
    schedule.step(25)
    assert [float(schedule), float(selector.eps)] == [0.25, 0.25]
    selector.load_state_dict(tm.EpsGreedySelector(0.1).state_dict())
    schedule.step(25)
    assert [float(schedule), float(selector.eps)] == [0.0, 0.1]


def test_a_state_for_other_envs_is_refused_by_name():
    selector = tm.EpsGreedySelector(tm.apex_epsilons(4))
    with pytest.raises(RuntimeError, match="eps.start"):
        selector.load_state_dict(tm.EpsGreedySelector(tm.apex_epsilons(8)).state_dict())


def test_a_new_shape_that_could_not_reach_workers_is_refused():
    selector = tm.EpsGreedySelector(0.25).share_memory()
    with pytest.raises(ValueError, match="would not reach them"):
        selector.eps = tm.apex_epsilons(4)
    assert float(selector.eps) == 0.25


def test_the_apex_ladder():
    expected = [0.4 ** (1 + 7 * i / 7) for i in range(8)]
    assert tm.apex_epsilons(8).tolist() == pytest.approx(expected)
    assert tm.apex_epsilons(1).tolist() == pytest.approx([0.4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.LinearSchedule(1, 0, 0), "steps must be positive"),
        (lambda: tm.ExponentialSchedule(1, 0, -3), "decay_steps must be positive"),
        (lambda: tm.LinearSchedule(math.nan, 0, 5), "start must be finite"),
        (lambda: tm.LinearSchedule("1", 0, 5), "start must be a number"),
        (
            lambda: tm.LinearSchedule(torch.ones(2), torch.ones(3), 5),
            r"shape \(2,\) and end \(3,\)",
        ),
        (lambda: tm.LinearSchedule(1, 0, 5).step(-1), "frames must be at least 0"),
        (lambda: tm.LinearSchedule(1, 0, 5).step(0.5), "frames must be a whole number"),
        (lambda: tm.apex_epsilons(0), "n must be at least 1"),
        (lambda: tm.apex_epsilons(4, base=1.5), r"base must be in \[0, 1\]"),
        (lambda: tm.step_schedules(len, 1), "policy must be an nn.Module"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
