"""PPO with a RecurrentModule on a POPGym task, beside the same agent without memory."""

import torch
from common import Run, greedy_returns, make_parser
from popgym_tasks import task_envs, task_sizes
from ppo import ppo_update
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import trl_modules as tm

WIDTH, ENVS, STEPS, TEST_ENVS = 64, 32, 32, 64
# For each task: the discount, the learning rate, and the greedy return at which to stop.
SETTINGS = {"RepeatPreviousEasy": (0.5, 3e-3, 0.98), "PositionOnlyCartPoleEasy": (0.98, 3e-3, 0.95)}


class MinimalGatedCell(nn.Module):
    """A cell of our own, with a single gate. Any module (x, state) -> (y, state) will do."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(2 * width, width)
        self.candidate = nn.Linear(2 * width, width)

    def forward(self, x, state):
        gate = self.gate(torch.cat([x, state], -1)).sigmoid()
        candidate = self.candidate(torch.cat([x, gate * state], -1)).tanh()
        state = state + gate * (candidate - state)
        return state, state


def make_core(kind):
    """The stage from "embedding" to "features"."""
    if kind == "no memory":
        layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        return TensorDictModule(layer, in_keys=["embedding"], out_keys=["features"])
    keys = {"in_key": "embedding", "out_key": "features"}
    if kind == "custom":
        return tm.RecurrentModule(MinimalGatedCell(WIDTH), initial_state=torch.zeros(WIDTH), **keys)
    return tm.RecurrentModule({"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](WIDTH, WIDTH), **keys)


def train(run, kind, frames):
    """Trains until the goal or for ``frames``, and returns the last greedy return."""
    args = run.args
    run.begin(kind, frames)
    gamma, lr, goal = SETTINGS[args.task]
    inputs, actions = task_sizes(args.task)
    encoder = nn.Sequential(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH))
    trunk = TensorDictSequential(
        TensorDictModule(encoder, in_keys=["observation"], out_keys=["embedding"]), make_core(kind)
    )
    actor = ProbabilisticTensorDictSequential(
        trunk,
        TensorDictModule(nn.Linear(WIDTH, actions), in_keys=["features"], out_keys=["logits"]),
        tm.SoftmaxSelector(return_log_prob=True),
    ).to(args.device)
    # The critic shares the actor's memory. One with a memory of its own would have to act too.
    value_head = TensorDictModule(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)),
        in_keys=["features"],
        out_keys=["state_value"],
    ).to(args.device)
    advantage = GAE(gamma=gamma, lmbda=0.95, value_network=TensorDictSequential(trunk, value_head))
    loss = ClipPPOLoss(actor, value_head, entropy_coeff=0.01, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr=lr, fused=True)

    env = task_envs(args.task, ENVS, args.seed, args.device, actor)
    # The state travels with the data, so the same module can act in a second env.
    test_env = task_envs(args.task, TEST_ENVS, args.seed + 1000, args.device, actor)
    collector = Collector(env, actor, frames_per_batch=ENVS * STEPS)
    for count, data in enumerate(collector, 1):
        with torch.no_grad():
            advantage(data)
        # Rows start in mid-episode and hold resets. The loss runs them from their stored states.
        ppo_update(loss, optimizer, data)
        run.advance(data.numel())
        if count % 4 == 0 or run.frames >= frames:
            score = greedy_returns(test_env, actor).mean().item()
            run.log(greedy_return=score)
            if score >= goal or run.frames >= frames:
                break
    collector.shutdown()
    return score


def main(argv=None):
    parser = make_parser(__doc__, frames=300_000)
    parser.add_argument("--cell", choices=["gru", "lstm", "custom"], default="gru", help="the cell")
    parser.add_argument("--task", choices=SETTINGS, default="RepeatPreviousEasy", help="the task")
    args = parser.parse_args(argv)
    run = Run("recurrent_ppo", args)
    results = {"greedy_return": train(run, args.cell, args.frames), "frames": run.frames}
    results["greedy_return_without_memory"] = train(run, "no memory", run.frames)
    return run.finish(results, f"Recurrent PPO on {args.task}", levels={"maximum": 1.0})


if __name__ == "__main__":
    main()
