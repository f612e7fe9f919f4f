"""Public names of one area."""

from trl_modules.actors.gaussian_mlp import GaussianMLP
from trl_modules.critics.ensemble import QEnsemble
from trl_modules.critics.queries import predict_value, sample_q_values
from trl_modules.objectives.cql import EnsembleCQLLoss
from trl_modules.objectives.distillation import PolicyDistillationLoss
from trl_modules.plasticity.continual_backprop import ContinualBackprop
from trl_modules.plasticity.metrics import (
    approximate_rank,
    dormant_fraction,
    effective_rank,
    plasticity_metrics,
)
from trl_modules.plasticity.recorder import FeatureRecorder
from trl_modules.plasticity.redo import ReDo
from trl_modules.targets.teacher import TeacherNetwork

__all__ = [
    "ContinualBackprop",
    "EnsembleCQLLoss",
    "FeatureRecorder",
    "GaussianMLP",
    "PolicyDistillationLoss",
    "QEnsemble",
    "ReDo",
    "TeacherNetwork",
    "approximate_rank",
    "dormant_fraction",
    "effective_rank",
    "plasticity_metrics",
    "predict_value",
    "sample_q_values",
]
