"""Whether torch.compile's Inductor backend pays. It needs a C++ compiler."""

from __future__ import annotations

import time
from functools import partial

import torch
from harness import median_times
from rows_acting import EPS_GREEDY, SOFTMAX, masked_batch
from rows_recurrent import KEYS, make_cell, opening, second_step
from run import header, line, took
from tensordict import TensorDict

import trl_modules as tm

CPU = torch.device("cpu")


def cases():
    for rows, actions in ((16, 18), (1024, 512)):
        data = masked_batch(rows, actions, CPU)
        yield f"masked epsilon-greedy, {rows:,} x {actions}", EPS_GREEDY(), data
        yield f"masked softmax, {rows:,} x {actions}", SOFTMAX(), data
    zeros = torch.zeros(16, 6)
    data = TensorDict(action=zeros, ou_state=zeros, is_init=zeros[:, :1].bool(), batch_size=[16])
    yield "OU noise, 16 x 6", tm.OUNoiseModule(low=-1.0, high=1.0), data
    module = tm.RecurrentModule(make_cell("LSTM", CPU), **KEYS)
    yield "LSTM step, 16 rows, width 128", module, second_step(module, opening(module, 16, CPU))


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    print(header("work", "eager", "Inductor", "eager / Inductor", "to compile"))
    for name, module, data in cases():
        torch.compiler.reset()
        works = [partial(m, data.copy()) for m in (module, torch.compile(module, fullgraph=True))]
        start = time.perf_counter()
        works[1]()
        wait = time.perf_counter() - start
        eager, compiled = median_times(works, CPU)
        print(line(name, took(eager), took(compiled), f"{eager / compiled:.2f}", f"{wait:.0f} s"))


if __name__ == "__main__":
    main()
