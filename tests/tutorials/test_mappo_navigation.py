import mappo_navigation as tutorial
import pytest

from tests.helpers import run_tutorial


@pytest.mark.parametrize("dist", ["beta", "gaussian"])
def test_a_short_run(dist, tmp_path, monkeypatch):
    monkeypatch.setattr(tutorial, "STEPS", 10)
    results, rows = run_tutorial(tutorial.__name__, tmp_path, "--frames", 1, "--dist", dist)
    assert set(results) == {"greedy_return", "random_return"}
    assert [row["label"] for row in rows] == [f"MAPPO, {dist}"]
