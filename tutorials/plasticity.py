"""Loss of plasticity, and two cures, on a regression task that keeps changing.

A small network learns to imitate a fixed, larger one. Every task redraws 15 of the 20 input
bits and holds them fixed, so the learner faces a new function of the other 5. With plain
backpropagation its units die one by one, until it can no longer beat a constant.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from common import Run, make_parser
from torch import Tensor, nn
from torchrl.modules import MLP

import trl_modules as tm

BITS, FIXED_BITS, TARGET_UNITS = 20, 15, 100
STEPS_PER_TASK = 50
LAST_TASKS = 20

CURES = {
    "backprop": lambda net, optimizer: None,
    "continual_backprop": lambda net, optimizer: tm.ContinualBackprop(
        net, optimizer, replacement_rate=1e-3
    ),
    "redo": lambda net, optimizer: tm.ReDo(net, optimizer, period=100),
}


def tasks(seed: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each task's 32 inputs and their targets. Its own generator gives all learners the same."""
    generator = torch.Generator().manual_seed(seed)

    def bits(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=generator).float()

    weights, readout = 2 * bits(BITS, TARGET_UNITS) - 1, 2 * bits(TARGET_UNITS, 1) - 1
    # A unit fires when more than 70% of the bits are as its weights would have them.
    thresholds = 0.7 * BITS - (weights < 0).sum(0)
    free = torch.tensor(list(itertools.product([0.0, 1.0], repeat=BITS - FIXED_BITS)))
    while True:
        inputs = torch.cat([bits(FIXED_BITS).expand(len(free), -1), free], dim=1)
        targets = (inputs @ weights > thresholds).float() @ readout
        yield inputs.to(device), targets.to(device)


def train(run: Run, cure: str) -> float:
    """Trains one learner. Returns its mean error over the last tasks."""
    args = run.args
    run.begin(cure)
    net = MLP(BITS, 1, num_cells=[16, 16], activation_class=nn.ReLU, device=args.device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    replacer = CURES[cure](net, optimizer)
    history = []
    for inputs, targets in itertools.islice(tasks(args.seed, args.device), args.frames):
        for step in range(STEPS_PER_TASK):
            if step == STEPS_PER_TASK - 1:  # any later, and ReDo would just have reset
                metrics = tm.plasticity_metrics(net, inputs)
            loss = (net(inputs) - targets).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if replacer is not None:
                replacer.step()
        # 1 is the error of the best constant, the targets' mean.
        error = (loss / targets.var(correction=0)).item()
        dormant = sum(metrics[f"plasticity/layer_{i}/dormant_fraction"] for i in (0, 1)) / 2
        history.append([error, dormant, metrics["plasticity/layer_1/effective_rank"]])
        # Tasks differ a lot, so each point is the mean over the latest ones.
        error, dormant, rank = torch.tensor(history[-LAST_TASKS:]).mean(0).tolist()
        run.advance(1)
        run.log(normalised_error=error, dormant_share=dormant, effective_rank=rank)
    return error


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = make_parser(__doc__, frames=120)
    parser.epilog = "Here --frames counts tasks."
    run = Run("plasticity", parser.parse_args(argv), unit="tasks")
    results = {f"{cure}_error": train(run, cure) for cure in CURES}
    panels = ("normalised_error", "dormant_share", "effective_rank")
    return run.finish(results, "Loss of plasticity", panels, {"a constant": 1.0})


if __name__ == "__main__":
    main()
