import subprocess
import sys
import time

import checkpoints
import dqn_cartpole as demo
import pytest
import torch

from tests.helpers import run_tutorial


def test_a_killed_run_goes_on_from_its_checkpoint(tmp_path):
    file = tmp_path / "dqn_cartpole.pt"
    command = [sys.executable, demo.__file__, "--out", str(tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not file.exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    before = checkpoints.load_checkpoint(file)
    frames = before["frames"] + demo.FRAMES_PER_BATCH
    _, rows = run_tutorial(demo.__name__, tmp_path, "--resume", "--frames", frames)
    after = checkpoints.load_checkpoint(file)
    assert after["rows"][:-1] == before["rows"] and int(rows[-1]["frames"]) == frames
    assert float(rows[-1]["epsilon"]) == pytest.approx(1 - 0.96 * frames / 8000)
    assert after["target"]["count"] == before["target"]["count"] + demo.UPDATES_PER_BATCH
    assert after["buffer"]["_storage"]["_len"] == frames


def test_a_save_that_fails_leaves_the_last_checkpoint_whole(tmp_path):
    file = tmp_path / "run.pt"
    checkpoints.save_checkpoint(file, {"frames": 1})
    with pytest.raises(AttributeError, match="pickle|local"):
        checkpoints.save_checkpoint(file, {"frames": lambda: 2})
    assert checkpoints.load_checkpoint(file)["frames"] == 1


def test_a_damaged_or_foreign_checkpoint_is_refused_and_kept(tmp_path):
    file = tmp_path / "dqn_cartpole.pt"
    torch.save({"format": 99}, file)
    whole = file.read_bytes()
    for content, message in ((whole, "format 99"), (whole[:100], "not a readable"), (b"", "not a")):
        file.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            demo.main(["--resume", "--out", str(tmp_path)])
        assert file.read_bytes() == content
