"""How a module enters the conformance suite.

Each ``cases_<area>.py`` beside this file lists `Case` objects in ``CASES``. An exported
``nn.Module`` that is not a keyed module on batches (a loss, a transform, a plain network) goes in
that file's ``PLAIN`` instead, as a `Plain`, and is held to the rules that apply to it.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Case:
    """One keyed module, and data for it.

    Attributes:
        name: the test id.
        make: ``make(key)`` builds the module, passing every key through ``key``, as in
            ``in_key=key("observation")``. The suite uses that to rename and nest the keys.
        data: ``data(shape, key)`` returns a random float32 TensorDict of that batch shape. For a
            module with memory, that is the first step of an episode, primed entries included.
        explores: whether outputs are random when exploring.
        always_random: whether they are random even when not exploring.
        sequence_under_vmap: whether the module needs sequence mode under ``vmap``.
        rewrites: input keys whose entry (never the tensor itself) the module may replace,
            besides its ``out_keys``.
        wider: outputs that stay float32 for half-precision inputs. Log-probabilities always may.
        shapes: the batch shapes to try.
    """

    name: str
    make: Callable
    data: Callable
    explores: bool = False
    always_random: bool = False
    sequence_under_vmap: bool = False
    rewrites: tuple = ()
    wider: tuple = ()
    shapes: tuple = field(default=((), (3,), (3, 4), (2, 3, 2)))


@dataclass(frozen=True)
class Plain:
    """An ``nn.Module`` that is not keyed.

    Attributes:
        name: the test id.
        make: ``make()`` builds the module.
        use: ``use(module)`` uses it on data drawn from torch's generator, and returns a tensor or
            a TensorDict that depends on its state.
    """

    name: str
    make: Callable
    use: Callable


def collect(attribute):
    files = sorted(Path(__file__).parent.glob("cases_*.py"))
    modules = [importlib.import_module(f"{__package__}.{file.stem}") for file in files]
    return [case for module in modules for case in getattr(module, attribute, [])]
