import pytest
import torch
from tensordict.nn import TensorDictSequential

import trl_modules as tm
from tests.memory.parts import act, assert_close, head, make, make_actor, random_steps, shake


@pytest.mark.parametrize("kind", ["gtrxl", "window"])
@pytest.mark.parametrize("probabilistic", [False, True])
def test_a_fork_follows_the_weights_and_has_its_own_memory(kind, probabilistic):
    memory = make(kind)
    inner = TensorDictSequential(tm.SegmentModule(memory, segment_len=2))
    inner.out_key = "features"
    selector = tm.EpsGreedySelector(tm.LinearSchedule(1.0, 0.0, 10))
    if probabilistic:
        policy = make_actor(inner)
    else:
        policy = TensorDictSequential(inner, head(2, "logits"), selector)
    data = random_steps([[1, 0, 0]] * 2)
    act(policy, data)
    before = memory.memory_state()

    twin = tm.fork(policy)
    shake(policy).double()
    data["observation"] = data["observation"].double()
    found = act(twin, data[:1])["logits"]
    if probabilistic:
        twin.get_dist(data[:1, 0])
    assert_close(memory.memory_state()["slots"].float(), before["slots"], 0)
    assert_close(found, act(policy, data[:1])["logits"])
    assert twin[-1] is policy[-1]
    assert all(a is b for a, b in zip(twin.parameters(), policy.parameters(), strict=True))


def test_only_modules_can_be_forked():
    with pytest.raises(TypeError, match="nn.Module"):
        tm.fork(torch.relu)
