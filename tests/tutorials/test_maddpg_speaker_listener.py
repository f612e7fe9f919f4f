import maddpg_speaker_listener as tutorial
import torch

from tests.helpers import run_tutorial


def test_a_short_run_writes_both_curves_and_an_episode(tmp_path):
    results, rows = run_tutorial(tutorial.__name__, tmp_path, "--frames", 800, "--test-rounds", 1)
    assert set(results) == {"greedy_return", "muted_return", "random_return"}
    assert [row["label"] for row in rows] == ["MADDPG", "speaker muted"]
    assert (tmp_path / "maddpg_speaker_listener.gif").read_bytes().startswith(b"GIF8")


def test_muting_removes_the_message_and_nothing_else():
    heard = []
    for muted in (False, True):
        env = tutorial.make_env(2, muted, "cpu")
        env.set_seed(0)
        torch.manual_seed(0)
        steps = env.rollout(3)
        heard.append(steps["next"][tutorial.EARS])
    assert torch.equal(heard[0][..., 8:], steps["speaker", "action"][..., 2:])
    assert torch.equal(heard[1][..., :8], heard[0][..., :8]) and not heard[1][..., 8:].any()
