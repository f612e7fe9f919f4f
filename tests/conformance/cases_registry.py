import torch
from tensordict import TensorDict
from torch import nn

import trl_modules as tm
from tests.conformance.case import Case


def observations(shape, key):
    return TensorDict({key("observation"): torch.randn(*shape, 3)}, shape)


def by_name(key):
    keys = {"in_key": key("observation"), "out_key": key("output"), "action_key": key("action")}
    eps = tm.LinearSchedule(1.0, 0.3, 40)
    return tm.model_wrap(nn.Linear(3, 5), "eps_greedy_multinomial_sample", eps=eps, **keys)


CASES = [Case("model_wrap", by_name, observations, explores=True)]
