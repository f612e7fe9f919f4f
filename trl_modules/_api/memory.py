"""Public names of one area."""

from trl_modules.memory.burn_in import BurnIn
from trl_modules.memory.context_prefix import ContextPrefix
from trl_modules.memory.fork import fork
from trl_modules.memory.minibatches import normalize_advantage, row_minibatches
from trl_modules.memory.recurrent import RecurrentModule
from trl_modules.memory.segment import SegmentModule
from trl_modules.memory.transformer import TransformerMemoryModule
from trl_modules.memory.window import WindowModule
from trl_modules.networks.context import AttentionContext, MemoryTransformer
from trl_modules.networks.gtrxl import GTrXL

__all__ = [
    "AttentionContext",
    "BurnIn",
    "ContextPrefix",
    "GTrXL",
    "MemoryTransformer",
    "RecurrentModule",
    "SegmentModule",
    "TransformerMemoryModule",
    "WindowModule",
    "fork",
    "normalize_advantage",
    "row_minibatches",
]
