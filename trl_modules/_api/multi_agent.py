"""Public names of one area."""

from trl_modules.actors.deterministic import DeterministicActor
from trl_modules.critics.centralized import CentralizedCritic
from trl_modules.distributions.gumbel_softmax import GumbelSoftmax
from trl_modules.distributions.per_agent import PerAgentDistribution
from trl_modules.distributions.scaled_beta import ScaledBeta
from trl_modules.distributions.team import InvalidActionSpace
from trl_modules.objectives.maddpg import MADDPGLoss
from trl_modules.objectives.make_maddpg import MADDPGTeam, make_maddpg
from trl_modules.selection.per_agent import PerAgentSelector

__all__ = [
    "CentralizedCritic",
    "DeterministicActor",
    "GumbelSoftmax",
    "InvalidActionSpace",
    "MADDPGLoss",
    "MADDPGTeam",
    "PerAgentDistribution",
    "PerAgentSelector",
    "ScaledBeta",
    "make_maddpg",
]
