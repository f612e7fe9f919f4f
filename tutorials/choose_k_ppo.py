"""PPO choosing 4 of 24 items for a customer, while some items are out of stock."""

import gymnasium as gym
import numpy as np
import torch
from common import Run, gym_envs, make_parser
from ppo import train_ppo
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ValueOperator

import trl_modules as tm

ITEMS, K, TASTES = 24, 4, 6
CATALOGUE = np.random.default_rng(0).normal(size=(ITEMS, TASTES)).astype(np.float32) / TASTES**0.5


class Shop(gym.Env):
    """Each step brings a new customer and new stock. The reward is the offer's total appeal."""

    observation_space = gym.spaces.Dict(
        taste=gym.spaces.Box(-np.inf, np.inf, (TASTES,)), in_stock=gym.spaces.MultiBinary(ITEMS)
    )
    action_space = gym.spaces.MultiDiscrete([ITEMS] * K)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.next_customer(), {}

    def step(self, action):
        legal = len(set(action)) == K and self.in_stock[action].all()
        reward = float((CATALOGUE[action] @ self.taste).sum()) if legal else -100.0
        return self.next_customer(), reward, False, False, {}

    def next_customer(self):
        self.taste = self.np_random.normal(size=TASTES).astype(np.float32)
        count = self.np_random.integers(2 * K, ITEMS + 1)
        self.in_stock = (self.np_random.permutation(ITEMS) < count).astype(np.int8)
        return {"taste": self.taste, "in_stock": self.in_stock}


def main(argv=None):
    args = make_parser(__doc__, frames=61_440).parse_args(argv)
    run = Run("choose_k_ppo", args)
    env = gym_envs(Shop, 32, args.seed, args.device)
    test_env = gym_envs(Shop, 100, args.seed + 1000, args.device)

    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(MLP(TASTES, ITEMS, num_cells=[64]), ["taste"], ["logits"]),
        tm.SubsetSelector(K, action_mask_key="in_stock", return_log_prob=True),
    ).to(args.device)
    critic = ValueOperator(MLP(TASTES, 1, num_cells=[64], device=args.device), in_keys=["taste"])

    @torch.no_grad()
    def evaluate():
        """How far the greedy offers go from a random offer's reward (0) to the best one's (1)."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            data = test_env.rollout(10, actor).cpu()
        appeal = data["taste"] @ torch.from_numpy(CATALOGUE).T
        in_stock = data["in_stock"].bool()
        best = appeal.masked_fill(~in_stock, -torch.inf).topk(K).values.sum(-1).mean()
        random = (K * (appeal * in_stock).sum(-1) / in_stock.sum(-1)).mean()
        return {
            "share_of_best": ((data["next", "reward"].mean() - random) / (best - random)).item()
        }

    run.begin("PPO")
    # An offer does not affect the next customer, so there is nothing to discount.
    results = train_ppo(run, env, actor, critic, evaluate, gamma=0.0, lr=3e-3, evaluate_every=2)
    return run.finish(results, f"Choosing {K} of {ITEMS}", ["share_of_best"], {"goal": 0.9})


if __name__ == "__main__":
    main()
