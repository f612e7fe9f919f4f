"""DQN on CartPole-v1 across ranks: torchrun --standalone --nproc-per-node 2 distributed_dqn.py

Each rank collects with its own rungs of the Ape-X ladder, and samples its own buffer. Gradients
are averaged, so all ranks hold the same weights. --frames counts the frames of all ranks.
"""

import os

import torch
from common import Run, greedy_returns, gym_envs, make_parser
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP

import trl_modules as tm

GOAL, GAMMA = 475, 0.99
ENVS, FRAMES_PER_BATCH, UPDATES_PER_BATCH, BATCH_SIZE = 8, 256, 128, 64  # each for one rank


def train(args, rank, ranks):
    args.out /= f"rank_{rank}"
    run = Run("distributed_dqn", args, show_bar=rank == 0)
    run.begin(f"rank {rank} of {ranks}")
    own_seed = args.seed * ranks + rank
    torch.manual_seed(own_seed)  # or all ranks would explore alike
    env = gym_envs("CartPole-v1", ENVS, own_seed, args.device)
    test_env = gym_envs("CartPole-v1", 20, own_seed + 1000, args.device)

    # Wrap only the network: DistributedDataParallel copies rank 0's buffers to the other ranks,
    # and the selector keeps this rank's epsilons in buffers.
    q_net = MLP(4, 2, num_cells=[256, 256], activation_class=nn.ReLU, device=args.device)
    learner = DistributedDataParallel(q_net)
    target = tm.TargetNetwork(q_net, period=UPDATES_PER_BATCH)
    rungs = tm.apex_epsilons(ranks * ENVS, alpha=3.0)[rank::ranks]
    policy = TensorDictSequential(
        TensorDictModule(q_net, in_keys=["observation"], out_keys=["logits"]),
        tm.EpsGreedySelector(eps=tm.LinearSchedule(1.0, rungs, 16_000)),
    ).to(args.device)
    optimizer = torch.optim.Adam(q_net.parameters(), lr=2.3e-3, fused=True)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50_000, device=args.device))

    collector = Collector(
        env, policy, frames_per_batch=FRAMES_PER_BATCH, auto_register_policy_transforms=False
    )
    for count, data in enumerate(collector, 1):
        buffer.extend(data.reshape(-1).exclude("logits", "collector"))
        tm.step_schedules(policy, ranks * data.numel())
        run.advance(ranks * data.numel())
        for batch in buffer.sample(BATCH_SIZE * UPDATES_PER_BATCH).split(BATCH_SIZE):
            with torch.no_grad():
                best_next = target(batch["next", "observation"]).amax(-1, keepdim=True)
                goal = batch["next", "reward"] + GAMMA * best_next * ~batch["next", "terminated"]
            value = learner(batch["observation"]).gather(-1, batch["action"].unsqueeze(-1))
            optimizer.zero_grad()
            nn.functional.huber_loss(value, goal).backward()  # this averages across ranks
            nn.utils.clip_grad_norm_(q_net.parameters(), 10.0)
            optimizer.step()
            target.step()
        if count % 4 == 0 or run.frames >= args.frames:
            # All ranks must decide to stop on the same number, or one would wait for ever.
            score = greedy_returns(test_env, policy).mean().to(args.device) / ranks
            distributed.all_reduce(score)
            run.log(greedy_return=score, mean_epsilon=policy[-1].eps.value.mean())
            if score >= GOAL or run.frames >= args.frames:
                break
    collector.shutdown()
    torch.save(policy.state_dict(), run.path(".pt"))
    results = {"greedy_return": score.item(), "frames": run.frames}
    return run.finish(results, "Distributed DQN", ["greedy_return", "mean_epsilon"], {"goal": GOAL})


def main(argv=None):
    parser = make_parser(__doc__, frames=300_000)
    parser.add_argument("--init-method", default="env://", help="where the ranks meet")
    args = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun --standalone --nproc-per-node 2")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if args.device.type == "cuda":
        args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(args.device)
    backend = "nccl" if args.device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, args.init_method, rank=rank, world_size=ranks)
    try:
        return train(args, rank, ranks)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
