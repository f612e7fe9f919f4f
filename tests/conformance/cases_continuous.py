import torch
from tensordict import TensorDict
from torchrl.data import Bounded

import trl_modules as tm
from tests.conformance.case import Case, Plain

SPEC = Bounded(torch.tensor([-1.0, 0.1]), torch.tensor([2.0, 0.7]))


def outputs(shape, key):
    mask = torch.rand(*shape, 5) < 0.7
    mask[..., :3] = True
    entries = {
        "logits": torch.randn(*shape, 5),
        "mask": mask,
        "loc": torch.randn(*shape, 2) / 2,
        "scale": 0.5 + torch.rand(*shape, 2),
    }
    return TensorDict({key(name): value for name, value in entries.items()}, shape)


def actions(shape, key):
    entries = {
        key("action"): SPEC.rand(shape),
        key("state"): torch.randn(*shape, 2) / 10,
        key("sigma"): torch.rand(shape) + 0.1,
        key("is_init"): torch.rand(*shape, 1) < 0.5,
    }
    return TensorDict(entries, shape)


def gaussian(key, **kwargs):
    return tm.GaussianSelector(key("loc"), key("scale"), SPEC, action_key=key("action"), **kwargs)


def masked(key):
    return {"logits_key": key("logits"), "action_mask_key": key("mask")}


def hybrid(key):
    return tm.HybridSelector(
        tm.EpsGreedySelector(tm.LinearSchedule(1.0, 0.2, 50), 1.0, **masked(key)),
        gaussian(key, squash=True),
        args_mask=[[1, 0], [0, 1], [1, 1], [0, 0], [1, 0]],
        return_log_prob=True,
        action_key=key("action"),
    )


def hybrid_passed_through(key):
    types = tm.SoftmaxSelector(**masked(key))
    return tm.HybridSelector(types, args_key=key("loc"), action_key=key("action"))


def subset(key):
    schedule = tm.LinearSchedule(3.0, 1.0, 50)
    return tm.SubsetSelector(
        2, schedule, action_key=key("action"), return_log_prob=True, **masked(key)
    )


def gaussian_noise(key):
    return tm.GaussianNoiseModule(
        sigma_key=key("sigma"), action_key=key("action"), spec=SPEC, noise_clip=0.5
    )


def ou_noise(key):
    return tm.OUNoiseModule(
        tm.LinearSchedule(1.0, 0.1, 50),
        action_key=key("action"),
        state_key=key("state"),
        init_key=key("is_init"),
        spec=SPEC,
    )


OU_STATE = ("next", "state")
CASES = [
    Case("gaussian", lambda key: gaussian(key, return_log_prob=True), outputs, explores=True),
    Case(
        "squashed_gaussian",
        lambda key: gaussian(key, squash=True, return_log_prob=True),
        outputs,
        explores=True,
    ),
    Case("deterministic_gaussian", lambda key: gaussian(key, deterministic=True), outputs),
    Case("hybrid", hybrid, outputs, explores=True),
    Case("hybrid_passed_through", hybrid_passed_through, outputs, explores=True),
    Case("subset", subset, outputs, explores=True),
    Case("gaussian_noise", gaussian_noise, actions, explores=True),
    Case("ou_noise", ou_noise, actions, explores=True, rewrites=("state",), wider=(OU_STATE,)),
]

PLAIN = [
    Plain(
        "per_env_setting",
        lambda: tm.PerEnvSetting("eps", tm.LinearSchedule(torch.rand(3), 0.0, 100)),
        lambda transform: transform(TensorDict({}, [3])),
    )
]
