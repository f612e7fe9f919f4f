import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import MultiOneHot

import trl_modules as tm
from tests.conformance.case import Case, Plain


def masked_logits(shape, key):
    mask = torch.rand(*shape, 5) < 0.7
    mask[..., 0::3] = True
    entries = {"logits": torch.randn(*shape, 5), "mask": mask, "eps": 0.3 + torch.rand(shape) / 2}
    return TensorDict({key(name): value for name, value in entries.items()}, shape)


def keys(key):
    return {
        "logits_key": key("logits"),
        "action_key": key("action"),
        "action_mask_key": key("mask"),
        "return_log_prob": True,
    }


CASES = [
    Case("argmax", lambda key: tm.ArgmaxSelector(key("value"), **keys(key)), masked_logits),
    Case(
        "softmax",
        lambda key: tm.SoftmaxSelector(tm.ExponentialSchedule(3.0, 0.5, 20), **keys(key)),
        masked_logits,
        explores=True,
    ),
    Case(
        "eps_greedy",
        lambda key: tm.EpsGreedySelector(tm.LinearSchedule(1.0, 0.3, 40), **keys(key)),
        masked_logits,
        explores=True,
    ),
    Case(
        "eps_softmax_heads_one_hot",
        lambda key: tm.EpsGreedySelector(
            temperature=0.5, eps_key=key("eps"), spec=MultiOneHot([2, 3]), **keys(key)
        ),
        masked_logits,
        explores=True,
    ),
]


def used_target(target):
    return target(torch.randn(4, 3))


PLAIN = [
    Plain("linear_schedule", lambda: tm.LinearSchedule(1.0, 0.0, 100), lambda s: s.value),
    Plain("exponential_schedule", lambda: tm.ExponentialSchedule(1.0, 0.0, 100), lambda s: s.value),
    Plain("target_network", lambda: tm.TargetNetwork(nn.Linear(3, 2), tau=0.1), used_target),
]
