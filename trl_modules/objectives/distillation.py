"""Teaching one policy the action distribution of another."""

import warnings
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence
from torchrl.modules import TanhNormal
from torchrl.objectives import LossModule

from trl_modules._core.constants import Bounds
from trl_modules._core.keys import Key
from trl_modules._core.modes import value_checks_on
from trl_modules.critics.queries import check_actor
from trl_modules.distributions.diag_gaussian import DiagGaussian
from trl_modules.distributions.eps_categorical import EpsCategorical
from trl_modules.distributions.multi_head_categorical import MultiHeadCategorical
from trl_modules.distributions.per_agent import PerAgentDistribution
from trl_modules.distributions.plackett_luce import PlackettLuce
from trl_modules.objectives.checked import check_reduction
from trl_modules.selection.hybrid_distribution import HybridDistribution
from trl_modules.targets.teacher import TeacherNetwork


class PolicyDistillationLoss(LossModule):
    """The exact KL from the teacher's action distribution to the student's.

    Both policies run on the batch, which needs their inputs and no action, and is left alone.
    The result holds `"loss_distillation"`. Steps that are False in `("collector", "mask")` do
    not count. A greedy teacher gives the cross-entropy to its action.

    Args:
        student: a policy with `get_dist`: discrete, Gaussian or hybrid. It is trained in place.
        teacher: a `TeacherNetwork` around such a policy, or the policy, which is then copied.
            A teacher with memory that acted beside the student starts from its stored state.
        reduction: `"mean"`, `"sum"` or `"none"`, over rows and agents.

    Examples:
        >>> import trl_modules as tm
        >>> from tensordict.nn import ProbabilisticTensorDictSequential as Policy
        >>> teacher = Policy(tm.GaussianMLP(3, 2, num_cells=(64, 64)), tm.GaussianSelector())
        >>> student = Policy(tm.GaussianMLP(3, 2, num_cells=(8,)), tm.GaussianSelector())
        >>> loss = PolicyDistillationLoss(student, teacher)
        >>> batch = TensorDict(observation=torch.randn(32, 3), batch_size=[32])
        >>> loss(batch)["loss_distillation"].backward()
        >>> [policy[0].log_std.grad is None for policy in (student, teacher)]
        [False, True]
    """

    out_keys = ["loss_distillation"]

    def __init__(
        self,
        student: TensorDictModuleBase,
        teacher: TensorDictModuleBase,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_actor("student", student)
        if isinstance(teacher, TensorDictSequential) and len(teacher) == 1:  # from model_wrap
            teacher = teacher[0] if isinstance(teacher[0], TeacherNetwork) else teacher
        check_actor("teacher", teacher.module if isinstance(teacher, TeacherNetwork) else teacher)
        self.student = student
        self.teacher = teacher if isinstance(teacher, TeacherNetwork) else TeacherNetwork(teacher)
        self.reduction = check_reduction(reduction)

    @property
    def functional(self) -> bool:
        return False

    @property
    def in_keys(self) -> list[Key]:
        return list(dict.fromkeys([*self.student.in_keys, *self.teacher.in_keys]))

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        kl = _kl(self.teacher.get_dist(tensordict), self.student.get_dist(tensordict.copy()))
        return TensorDict(loss_distillation=self._reduce_loss(kl, tensordict))


def _kl(teacher: Any, student: Any) -> Tensor:
    if isinstance(teacher, CompositeDistribution) and isinstance(student, CompositeDistribution):
        if teacher.dists.keys() != student.dists.keys():
            raise _mismatch(f"their parts are {list(teacher.dists)} and {list(student.dists)}")
        return torch.stack([_kl(p, student.dists[key]) for key, p in teacher.dists.items()]).sum(0)
    teacher, student = _comparable(teacher), _comparable(student)
    if teacher.batch_shape != student.batch_shape:
        raise _mismatch(f"their shapes are {_shape(teacher)} and {_shape(student)}")
    try:
        kl = kl_divergence(teacher, student)
    except NotImplementedError:
        raise _mismatch(f"no KL is defined from {_shape(teacher)} to {_shape(student)}") from None
    except (ValueError, RuntimeError) as error:
        raise _mismatch(f"they give {_shape(teacher)} and {_shape(student)} ({error})") from None
    if isinstance(teacher, HybridDistribution):
        _check_arguments(teacher, student)
        teacher, student = teacher.types, student.types
    if value_checks_on() and _rules_out(student, teacher):
        raise ValueError(
            "The teacher takes actions that the student's mask forbids, so the KL is "
            "infinite. Give both selectors the same action_mask_key."
        )
    return kl


def _rules_out(student: Any, teacher: Any) -> bool:
    """Whether the student forbids an action that the teacher can take."""
    if isinstance(teacher, PerAgentDistribution):
        return student.rules_out(teacher)
    if isinstance(teacher, MultiHeadCategorical):
        teacher, student = teacher.heads, student.heads
    if not isinstance(teacher, EpsCategorical | PlackettLuce):
        return False
    possible = teacher.allowed if isinstance(teacher, PlackettLuce) else teacher.probs > 0
    return bool((possible & ~student.allowed & student.allowed.any(-1, keepdim=True)).any())


def _comparable(dist: Any) -> Distribution:
    """TorchRL's Gaussians and categoricals as ours, whose KLs know of masks and bounds."""
    if isinstance(dist, TanhNormal):
        return DiagGaussian(dist.loc, dist.scale, Bounds(dist.low, dist.high))
    base = dist.base_dist if isinstance(dist, Independent) else dist
    if isinstance(base, Normal):
        return DiagGaussian(base.loc, base.scale)
    if isinstance(dist, Categorical):
        return EpsCategorical(dist.logits)
    return dist


def _check_arguments(teacher: HybridDistribution, student: HybridDistribution) -> None:
    ours, theirs = student.args_mask, teacher.args_mask
    if ours is None or theirs is None:
        same = ours is theirs
    else:
        same = not value_checks_on() or torch.equal(ours, theirs)
    if not same:
        raise _mismatch("their args_mask tables differ")
    if isinstance(student.args, Tensor):
        warnings.warn(
            "These hybrid policies do not draw their arguments, so only the type is distilled. "
            "Give both an args_selector to distil the arguments too.",
            stacklevel=2,
        )


def _shape(dist: Distribution) -> str:
    return f"{type(dist).__name__}{[*dist.batch_shape, *dist.event_shape]}"


def _mismatch(found: str) -> ValueError:
    return ValueError(
        f"The teacher and the student have different action spaces: {found}. "
        "Build both for the same spec, with selectors of one family."
    )
