import csv
import os
import subprocess
import sys

import distributed_dqn as tutorial
import pytest
import torch

import trl_modules as tm


def test_two_ranks_keep_equal_weights_and_their_own_epsilons(tmp_path):
    # The ranks meet through files, since a TCP store would listen on every interface.
    launcher = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'launcher'}"]
    flags = ["--frames=1024", f"--out={tmp_path}", f"--init-method=file://{tmp_path / 'ranks'}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, tutorial.__file__, *flags],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        check=True,
        timeout=240,
    )
    files = [tmp_path / f"rank_{rank}" / "distributed_dqn.pt" for rank in range(2)]
    states = [torch.load(file, weights_only=True) for file in files]
    weights = [{k: v for k, v in state.items() if k.startswith("module.0")} for state in states]
    assert len(weights[0]) == 6
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    ladder = tm.apex_epsilons(16, alpha=3.0).double()
    for rank, state in enumerate(states):
        expected = 1 + (ladder[rank::2] - 1) * 1024 / 16_000
        torch.testing.assert_close(state["module.1.eps.current"], expected)
        with files[rank].with_suffix(".csv").open() as table:
            assert [row["frames"] for row in csv.DictReader(table)] == ["1024"]


def test_without_torchrun_it_says_how_to_start(monkeypatch, capsys):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(SystemExit):
        tutorial.main([])
    assert "start this script with torchrun" in capsys.readouterr().err
