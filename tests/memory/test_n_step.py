"""With n-step returns, "next" is several steps on, and its memory must be that step's."""

import pytest
import torch
from torchrl.data import MultiStep
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import DQNLoss, SoftUpdate

import trl_modules as tm
from tests.memory import references
from tests.memory.parts import CONTEXT, KINDS, RECURRENT, assert_close, collected, q_network, shake


def three_step(kind):
    """The batch, and the right features of each step and of its "next"."""
    actor, data = collected(kind)
    data["right"], data["next", "right"] = references.both_sides(actor[0], data)
    # Whole episodes of at least 8 steps, so that each has its context on the "next" side too.
    end = int(data["is_init"][2].nonzero()[-1, 0])
    return actor[0], MultiStep(0.9, 3)(data[2:, :end])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("burn_in", [False, True])
@pytest.mark.filterwarnings("error:.*too short")
def test_dqn_targets(kind, burn_in):
    memory, data = three_step(kind)
    data = tm.BurnIn(memory, CONTEXT)(data[:, 2:]) if burn_in else data
    network = q_network(memory)
    loss = DQNLoss(network, action_space="categorical", reduction="none")
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    found, head = loss(data.clone())["loss"], network[1].module
    value = head(data["right"]).gather(-1, data["action"][..., None])[..., 0]
    later = head(data["next", "right"]).amax(-1) * ~data["next", "terminated"][..., 0]
    goal = data["next", "reward"][..., 0] + 0.9 ** data["steps_to_next_obs"] * later
    checked = data.get(("collector", "mask"), torch.ones(data.shape, dtype=torch.bool))
    assert_close(found[checked], (value - goal).square()[checked], 1e-4)


def test_a_transformer_warns_of_a_next_side_that_is_shorter_than_its_context():
    actor, data = collected("gtrxl")
    after = MultiStep(0.9, 3)(data[2:, :4])["next"]
    with pytest.warns(UserWarning, match="too short"), set_recurrent_mode(True):
        actor[0](after)


@pytest.mark.parametrize("kind", RECURRENT)
def test_burn_in_refreshes_the_root_as_for_one_step_and_leaves_next_alone(kind):
    actor, plain = collected(kind)
    data = MultiStep(0.9, 3)(plain.clone())[1:, 2:]
    burn_in = tm.BurnIn(shake(actor)[0], 2)
    burnt, expected = burn_in(data), burn_in(plain[1:, 2:])
    for key, next_key in zip(actor[0].carry.keys, actor[0].carry.next_keys, strict=True):
        assert_close(burnt[key], expected[key])
        assert torch.equal(burnt[next_key], data[next_key])
    assert any((burnt[key] != data[key]).any() for key in actor[0].carry.keys)
