"""The built-in names: for each, the stages to build from a model and DI-engine's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn

from trl_modules._core.keys import Key, optional_key, parts, sibling
from trl_modules.memory.base import MemoryModule
from trl_modules.memory.recurrent import RecurrentModule
from trl_modules.memory.segment import SegmentModule
from trl_modules.memory.transformer import TransformerMemoryModule
from trl_modules.memory.window import WindowModule
from trl_modules.noise.gaussian import GaussianNoiseModule
from trl_modules.noise.ou import OUNoiseModule
from trl_modules.registry.keyed_model import OUTPUT, KeyedModel
from trl_modules.registry.unpack import ALLOWED, Unpack
from trl_modules.registry.wrapped import SELECTOR_NAMES, Wrapped, join, selector_setting
from trl_modules.selection.argmax import ArgmaxSelector
from trl_modules.selection.eps_greedy import EpsGreedySelector
from trl_modules.selection.gaussian import GaussianSelector
from trl_modules.selection.hybrid import HybridSelector
from trl_modules.selection.hybrid_distribution import ARGS, TYPE
from trl_modules.selection.selector import Selector
from trl_modules.selection.softmax import SoftmaxSelector
from trl_modules.selection.subset import SubsetSelector
from trl_modules.targets.target_network import TargetNetwork
from trl_modules.targets.teacher import TeacherNetwork

Stages = list[Any]
Options = dict[str, Any]


def base(model: nn.Module, **keys: Any) -> Stages:
    """The stages of ``model``. ``in_key``, ``out_key`` and ``mode`` apply to a plain one."""
    if not (isinstance(model, TensorDictModuleBase) or hasattr(model, "in_keys")):
        return [KeyedModel(model, **keys)]
    if keys:
        raise TypeError(f"This model has its keys already. Leave out {', '.join(keys)}.")
    return list(model) if isinstance(model, Wrapped) else [model]


def _discrete(make: Callable[..., Any], model: nn.Module, **options: Any) -> Stages:
    stages = _unselected(model, options)
    selector, wanted, masks = _over_logits(make, stages, options)
    return [*stages, Unpack(_results(stages), wanted, masks), selector]


def _gaussian(model: nn.Module, **options: Any) -> Stages:
    stages = _unselected(model, options)
    selector = GaussianSelector(**options)
    return [*stages, Unpack(_results(stages), _moments(selector)), selector]


def _hybrid(
    make: Callable[..., Any], gaussian: Options | None, model: nn.Module, **options: Any
) -> Stages:
    stages, noise = _unselected(model, options), []
    outer = _take(options, "args_key", "args_mask", "return_log_prob", "action_key", "log_prob_key")
    group = parts(outer.get("action_key", "action"))
    if (again := stages[-1].__dict__.get("_build_again")) is not None:
        # DI-engine adds the noise first. Here it follows the selector that writes the arguments.
        stages, noise = stages[:-2], [again(action_key=(*group, ARGS))]
    if any("_build_again" in part.__dict__ for stage in stages for part in stage.modules()):
        raise ValueError(
            "The action_noise inside this model would not reach the hybrid action's arguments. "
            "Apply action_noise last."
        )
    args, wanted = None, {"action_args": outer.get("args_key", ARGS)}
    if gaussian is not None:
        own = gaussian | _take(options, "loc_key", "scale_key", "squash", "deterministic")
        args = GaussianSelector(spec=options.get("spec"), action_key=(*group, ARGS), **own)
        wanted = _moments(args, outer.get("return_log_prob", False))
    types, logits, masks = _over_logits(make, stages, options | {"action_key": (*group, TYPE)})
    unpack = Unpack(_results(stages), logits | wanted, masks)
    return [*stages, unpack, HybridSelector(types, args, **outer), *noise]


def _action_noise(
    model: nn.Module,
    noise_type: str = "gauss",
    noise_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Stages:
    stages = _keyed(model, options)
    kind = _choose("noise_type", noise_type, gauss=GaussianNoiseModule, ou=OUNoiseModule)
    options |= noise_kwargs or {}
    _rename(options, noise_range="noise_clip")
    if isinstance(options.get("noise_clip"), Mapping):
        options["noise_clip"] = _pair("noise_range", options["noise_clip"])
    default = None if {"spec", "low", "high"} & options.keys() else {"min": -1.0, "max": 1.0}
    if (bounds := options.pop("action_range", default)) is not None:
        options["low"], options["high"] = _pair("action_range", bounds)
    written = TensorDictSequential(*stages).out_keys
    key = options.pop("action_key", ("action", ARGS) if ("action", ARGS) in written else "action")
    noise = kind(action_key=key, **options)
    if key in written:
        return [*stages, noise]
    noise.__dict__["_build_again"] = partial(kind, **options)
    return [*stages, Unpack(_results(stages), {"action": key}), noise]


def _memory(kind: type, renames: Mapping[str, str], model: nn.Module, **options: Any) -> Stages:
    _rename(options, **renames)
    _take(options, "state_num", "save_prev_state", "batch_size")
    stage, *rest = base(model)
    simple = isinstance(stage, KeyedModel) or type(stage) is TensorDictModule
    if rest or not simple or (len(stage.in_keys), len(stage.out_keys)) != (1, 1):
        raise TypeError(
            f"{kind.__name__} calls the network itself, so it needs a plain nn.Module, but got a "
            f"{type(model).__name__}. Apply this name first, and the others after it."
        )
    keys = {"in_key": stage.in_keys[0], "out_key": stage.out_keys[0]}
    return [kind(stage.model if isinstance(stage, KeyedModel) else stage.module, **keys | options)]


def _segment(model: nn.Module, **options: Any) -> Stages:
    _rename(options, seq_len="segment_len")
    return [SegmentModule(join(_keyed(model, options)), **options)]


def _target(
    model: nn.Module,
    update_type: str | None = None,
    update_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Stages:
    source = join(_keyed(model, options))
    given = dict(update_kwargs or {})
    if update_type is not None:
        name = _choose("update_type", update_type, momentum="theta", assign="freq")
        if given.keys() != {name} and not (options and not given):
            raise ValueError(
                f"update_type={update_type!r} needs update_kwargs={{{name!r}: ...}}, got {given}."
            )
    options |= given
    _rename(options, theta="tau", freq="period")
    return [TargetNetwork(source, **options)]


def _teacher(model: nn.Module, teacher_cfg: Any = None, **options: Any) -> Stages:
    teacher = TeacherNetwork(join(_keyed(model, options)), **options)
    teacher.teacher_cfg = teacher_cfg
    return [teacher]


def _keyed(model: nn.Module, options: Options) -> Stages:
    return base(model, **_take(options, "in_key", "out_key", "mode"))


def _results(stages: Stages) -> list[Key]:
    """The keys of the model's own result. Later stages are wrappers."""
    first = stages[0]
    if isinstance(first, TargetNetwork | SegmentModule):
        return _results(base(first.module))
    if isinstance(first, MemoryModule):
        return [first.out_key]
    keys = [key for key in first.out_keys if parts(key)[0] != "next"]
    return [OUTPUT] if keys[-1:] == [OUTPUT] else keys


def _unselected(model: nn.Module, options: Options) -> Stages:
    """The stages, less a selector at their end: a second one takes its place."""
    stages = _keyed(model, options)
    return stages[:-2] if len(stages) > 2 and isinstance(stages[-1], Selector) else stages


def _over_logits(
    make: Callable[..., Any], stages: Stages, options: Options
) -> tuple[Any, Options, list[Key]]:
    """The selector, what to unpack for it, and the keys of the data's masks."""
    _rename(options, **SELECTOR_NAMES)
    options = dict(selector_setting(*option) for option in options.items())
    logits = options.get("logits_key", "logits")
    near = [*stages[0].in_keys[:1], *(logits if isinstance(logits, list) else [logits])]
    masks = list(dict.fromkeys(sibling(key, "action_mask") for key in near))
    if "action_mask_key" in options:
        given = optional_key("action_mask_key", options.pop("action_mask_key"))
        masks = [] if given is None else [given]
    return make(action_mask_key=ALLOWED, **options), {"logits": logits}, masks


def _moments(selector: GaussianSelector, with_scale: bool = False) -> Options:
    scale = with_scale or selector.scale_key in selector.in_keys
    return {"loc": selector.loc_key} | ({"scale": selector.scale_key} if scale else {})


def _take(options: Options, *names: str) -> Options:
    return {name: options.pop(name) for name in names if name in options}


def _rename(options: Options, **names: str) -> None:
    for theirs, ours in names.items():
        if theirs in options and ours in options:
            raise TypeError(f"{theirs} and {ours} are two names for one argument. Pass only one.")
        if theirs in options:
            options[ours] = options.pop(theirs)


def _choose(argument: str, name: str, **choices: Any) -> Any:
    if name not in choices:
        raise ValueError(f"Unknown {argument} {name!r}. Use {' or '.join(map(repr, choices))}.")
    return choices[name]


def _pair(argument: str, bounds: Any) -> tuple[Any, Any]:
    if not isinstance(bounds, Mapping) or set(bounds) != {"min", "max"}:
        raise ValueError(f"{argument} must be {{'min': ..., 'max': ...}}, got {bounds!r}.")
    return bounds["min"], bounds["max"]


_eps_softmax = partial(EpsGreedySelector, temperature=1.0)

BUILT_IN: dict[str, Callable[..., Stages]] = {
    "base": base,
    "argmax_sample": partial(_discrete, ArgmaxSelector),
    "multinomial_sample": partial(_discrete, SoftmaxSelector),
    "eps_greedy_sample": partial(_discrete, EpsGreedySelector),
    "eps_greedy_multinomial_sample": partial(_discrete, _eps_softmax),
    "deterministic_sample": partial(_gaussian, deterministic=True),
    "reparam_sample": _gaussian,
    "hybrid_argmax_sample": partial(_hybrid, ArgmaxSelector, None),
    "hybrid_eps_greedy_sample": partial(_hybrid, EpsGreedySelector, None),
    "hybrid_eps_greedy_multinomial_sample": partial(_hybrid, _eps_softmax, None),
    "hybrid_reparam_multinomial_sample": partial(_hybrid, SoftmaxSelector, {}),
    "hybrid_deterministic_argmax_sample": partial(_hybrid, ArgmaxSelector, {"deterministic": True}),
    "combination_argmax_sample": partial(_discrete, partial(SubsetSelector, temperature=0.0)),
    "combination_multinomial_sample": partial(_discrete, SubsetSelector),
    "action_noise": _action_noise,
    "hidden_state": partial(_memory, RecurrentModule, {"init_fn": "initial_state"}),
    "transformer_input": partial(_memory, WindowModule, {"seq_len": "window"}),
    "transformer_segment": _segment,
    "transformer_memory": partial(_memory, TransformerMemoryModule, {}),
    "target": _target,
    "teacher": _teacher,
}
