"""Small CQL losses and batches for them."""

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential
from torchrl.data import Bounded
from torchrl.modules import MLP
from torchrl.objectives import SoftUpdate

import trl_modules as tm

LOW, HIGH = torch.tensor([-3.0, 0.5]), torch.tensor([1.0, 1.0])
SPEC = Bounded(LOW, HIGH)


def actor(spec=SPEC):
    selector = tm.GaussianSelector(spec=spec, squash=True)
    return ProbabilisticTensorDictSequential(tm.GaussianMLP(3, 2, num_cells=(8,)), selector)


def ensemble(size, discrete=False):
    shape, keys = ((3, 4), ["observation"]) if discrete else ((5, 1), ["observation", "action"])
    return tm.QEnsemble.from_factory(
        lambda: MLP(*shape, num_cells=[8]), size, in_keys=keys, out_key="q"
    )


def with_targets_apart(loss):
    """Moves the targets off the weights, the same way for stacked and for separate members."""
    SoftUpdate(loss, tau=0.1)
    for weight in target_weights(loss):
        weight.data *= 0.5
    return loss


def target_weights(loss):
    (params,) = [child for name, child in loss.named_children() if name.startswith("target_")]
    return list(params.values(True, True))


def make_loss(discrete, size=2, **kwargs):
    critics = ensemble(size, discrete)
    if discrete:
        loss = tm.EnsembleCQLLoss(None, critics, **kwargs)
    else:
        loss = tm.EnsembleCQLLoss(actor(), critics, spec=SPEC, **kwargs)
    return with_targets_apart(loss), critics


def transitions(discrete, *shape):
    done = torch.rand(*shape, 1) < 0.5
    after = {
        "observation": torch.randn(*shape, 3),
        "reward": torch.randn(*shape, 1),
        "done": done,
        "terminated": done & (torch.rand(*shape, 1) < 0.5),
    }
    action = torch.randint(4, shape) if discrete else SPEC.rand(shape)
    return TensorDict(
        observation=torch.randn(*shape, 3), action=action, next=after, batch_size=shape
    )


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def total(terms):
    return sum(value for name, value in terms.items() if name.startswith("loss_"))
