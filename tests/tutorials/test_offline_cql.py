import gymnasium as gym
import minari
import numpy as np
import offline_cql as tutorial
import pytest
from minari.data_collector import EpisodeBuffer
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tests.helpers import run_tutorial


@pytest.fixture(autouse=True)
def _few_test_envs(monkeypatch):
    monkeypatch.setattr(tutorial, "TEST_ENVS", 2)


def test_a_short_run_stores_its_dataset(tmp_path):
    results, rows = run_tutorial(tutorial.__name__, tmp_path, "--frames", 2, "--episodes", 3)
    assert [row["label"] for row in rows] == ["CQL", "no penalty"]
    buffer = ReplayBuffer(storage=LazyTensorStorage(600))
    buffer.loads(tmp_path / "offline_cql_dataset")
    total = buffer[:]["next", "reward"].sum() / tutorial.REWARD_SCALE
    assert total / 3 == pytest.approx(results["data_return"], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_local_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    episode = EpisodeBuffer(
        observations=np.arange(9, dtype=np.float32).reshape(3, 3) / 10,
        actions=np.ones((2, 1), dtype=np.float32),
        rewards=[-1.0, -2.0],
        terminations=[False, False],
        truncations=[False, True],
    )
    minari.create_dataset_from_buffers("tiny-v0", [episode], gym.make("Pendulum-v1"))
    data, _, _ = tutorial.read_minari("tiny-v0")
    assert data["next", "observation"][:, 0].tolist() == pytest.approx([0.3, 0.6])
    assert (
        data["next", "done"].tolist() == [[False], [True]] and not data["next", "terminated"].any()
    )
    results, _ = run_tutorial(tutorial.__name__, tmp_path, "--frames", 2, "--minari", "tiny-v0")
    assert results["data_return"] == -3
