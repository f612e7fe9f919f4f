"""Step time, process memory and stored bytes of a GTrXL policy, over one very long episode."""

from __future__ import annotations

import argparse
import resource
import statistics
import time

import torch
from rows_recurrent import opening
from rows_transformer import make_module
from torchrl.envs.utils import step_mdp


@torch.no_grad()
def stored_bytes(memory_len: int) -> int:
    """What one collected step holds for memory's sake: all but the module's input and output."""
    module = make_module(memory_len, "cpu")
    step = module(opening(module, 1, "cpu")).exclude("x", "y", "is_init")
    return sum(value.nbytes for value in step.values(True, True))


@torch.no_grad()
def main(argv: list[str] | None = None) -> list[tuple[int, float, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="the episode's length")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for memory_len in (64, 1024):
        print(f"Stored with each step at memory_len {memory_len}: {stored_bytes(memory_len)} bytes")
    module, report = make_module(64, "cpu"), []
    data = opening(module, 1, "cpu")
    going_on = ~data["is_init"]
    for _ in range(10):
        times = []
        for _ in range(max(args.steps // 10, 1)):
            data["x"], start = torch.randn_like(data["x"]), time.process_time()
            module(data)
            times.append(time.process_time() - start)
            data = step_mdp(data).set("is_init", going_on)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        report.append((len(times) * (len(report) + 1), statistics.median(times) * 1e6, peak))
        print("To step {:,}: {:.0f} µs a step, {:.1f} MB at the peak".format(*report[-1]))
    return report


if __name__ == "__main__":
    main()
