"""Public names of one area."""

from trl_modules._core.modes import set_value_checks
from trl_modules.distributions.eps_categorical import EpsCategorical
from trl_modules.distributions.multi_head_categorical import MultiHeadCategorical
from trl_modules.distributions.plackett_luce import PlackettLuce
from trl_modules.noise.gaussian import GaussianNoiseModule
from trl_modules.noise.ou import OUNoiseModule
from trl_modules.schedules import (
    ExponentialSchedule,
    LinearSchedule,
    apex_epsilons,
    step_schedules,
)
from trl_modules.selection.argmax import ArgmaxSelector
from trl_modules.selection.eps_greedy import EpsGreedySelector
from trl_modules.selection.gaussian import GaussianSelector
from trl_modules.selection.hybrid import HybridSelector
from trl_modules.selection.per_env_setting import PerEnvSetting
from trl_modules.selection.softmax import SoftmaxSelector
from trl_modules.selection.subset import SubsetSelector
from trl_modules.targets.target_network import TargetNetwork

__all__ = [
    "ArgmaxSelector",
    "EpsCategorical",
    "EpsGreedySelector",
    "ExponentialSchedule",
    "GaussianNoiseModule",
    "GaussianSelector",
    "HybridSelector",
    "LinearSchedule",
    "MultiHeadCategorical",
    "OUNoiseModule",
    "PerEnvSetting",
    "PlackettLuce",
    "SoftmaxSelector",
    "SubsetSelector",
    "TargetNetwork",
    "apex_epsilons",
    "set_value_checks",
    "step_schedules",
]
