"""TensorDict modules that turn a network into a TorchRL policy."""

from trl_modules._api import acting, learning, multi_agent
from trl_modules._api import memory as _memory
from trl_modules._api.acting import *  # noqa: F403
from trl_modules._api.learning import *  # noqa: F403
from trl_modules._api.memory import *  # noqa: F403
from trl_modules._api.multi_agent import *  # noqa: F403

__all__ = [*acting.__all__, *_memory.__all__, *learning.__all__, *multi_agent.__all__]
