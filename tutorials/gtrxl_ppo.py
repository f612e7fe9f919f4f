"""PPO with a GTrXL on POPGym's RepeatPreviousHard (recall the 64th last card), beside a GRU."""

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
from torch.optim.lr_scheduler import LinearLR
from torchrl.collectors import Collector
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import trl_modules as tm

TASK = "RepeatPreviousHard"
REWARD_SCALE = 91  # an answer is worth 1/91, which the critic's own errors would drown
WIDTH, HEADS, MEMORY_LEN = 64, 4, 80
ENVS, STEPS, TEST_ENVS = 16, 96, 32  # episodes last 155 steps, so batches start in mid-episode


class WindowMixer(nn.Module):
    """A sequence network for the WindowModule. Each head has a learned score for each distance."""

    def __init__(self, inputs):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(HEADS, MEMORY_LEN))
        self.output = nn.Linear(HEADS * inputs, WIDTH)

    def forward(self, window):
        steps = torch.arange(MEMORY_LEN, device=window.device)
        distance = steps[:, None] - steps
        weights = (10 * self.scores[:, distance]).masked_fill(distance < 0, -torch.inf).softmax(-1)
        return self.output(torch.einsum("hqk,nki->nqhi", weights, window).flatten(2))


def make_memory(kind, inputs):
    keys = {"in_key": "observation", "out_key": "features"}
    if kind == "GRU":
        return tm.RecurrentModule(nn.GRUCell(inputs, WIDTH), **keys)
    if kind == "window":
        shapes = {"window": MEMORY_LEN, "input_shape": inputs, "output_shape": WIDTH}
        return tm.WindowModule(WindowMixer(inputs), **shapes, **keys)
    network = tm.GTrXL(inputs, WIDTH, HEADS, num_layers=1, memory_len=MEMORY_LEN, mlp_dim=WIDTH)
    return tm.TransformerMemoryModule(network, **keys)


def train(run, kind):
    """Returns the last greedy return, and the actor."""
    args = run.args
    run.begin(kind)
    inputs, actions = task_sizes(TASK)
    memory = make_memory(kind, inputs)
    actor = ProbabilisticTensorDictSequential(
        memory,
        TensorDictModule(nn.Linear(WIDTH, actions), in_keys=["features"], out_keys=["logits"]),
        tm.SoftmaxSelector(return_log_prob=True),
    ).to(args.device)
    value_head = TensorDictModule(
        nn.Linear(WIDTH, 1), in_keys=["features"], out_keys=["state_value"]
    ).to(args.device)
    advantage = GAE(gamma=0.5, lmbda=0.95, value_network=TensorDictSequential(memory, value_head))
    loss = ClipPPOLoss(actor, value_head, entropy_coeff=0.01, critic_coeff=0.1)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)
    # Once the answers are right, normalised advantages are only noise: end with small steps.
    cooling = LinearLR(optimizer, 1.0, 0.0, total_iters=args.frames // (ENVS * STEPS))

    env = task_envs(TASK, ENVS, args.seed, args.device, actor)
    test_env = task_envs(TASK, TEST_ENVS, args.seed + 1000, args.device, actor)
    evaluator = tm.fork(actor)  # the same weights with another memory: collection keeps its own
    # Each row gets the steps before it as context, so that every new step can be trained.
    prefix = tm.ContextPrefix(MEMORY_LEN)
    collector = Collector(env, actor, frames_per_batch=ENVS * STEPS, postproc=prefix)
    for data in collector:
        data["next", "reward"] *= REWARD_SCALE
        with torch.no_grad(), set_recurrent_mode(True):
            advantage(data)
        # The prefix is masked: leave it out of the statistics and of the count of frames.
        tm.normalize_advantage(data)
        ppo_update(loss, optimizer, data)  # its minibatches are whole rows
        cooling.step()
        run.advance(int(data["collector", "mask"].sum()))
        score = greedy_returns(test_env, evaluator).mean().item()
        run.log(greedy_return=score)
        if run.frames >= args.frames:
            break
    collector.shutdown()
    return score, evaluator


@torch.no_grad()
def draw_attention(axes, actor, args):
    """Where the trained GTrXL looks during one episode, as the mean of its heads."""
    episode = task_envs(TASK, 1, args.seed + 2000, args.device, actor).rollout(1000, actor)
    attention = actor[0].transformer.attention_by_distance(episode["observation"][0])
    image = axes.imshow(
        attention.mean((1, 2)).T.cpu().numpy(), origin="lower", aspect="auto", cmap="magma"
    )
    axes.set(xlabel="step of the episode", ylabel="steps back")
    axes.figure.colorbar(image, label="attention")


def main(argv=None):
    parser = make_parser(__doc__, frames=46_080)
    parser.add_argument("--window", action="store_true", help="use a WindowModule, not a GTrXL")
    args = parser.parse_args(argv)
    run = Run("gtrxl_ppo", args)
    score, actor = train(run, "window" if args.window else "GTrXL")
    results = {"greedy_return": score, "greedy_return_of_gru": train(run, "GRU")[0]}
    panel = None if args.window else lambda axes: draw_attention(axes, actor, args)
    return run.finish(results, f"PPO on {TASK}", levels={"maximum": 1.0}, extra_panel=panel)


if __name__ == "__main__":
    main()
