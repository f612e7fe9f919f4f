"""The rules that hold for every public module, checked on each."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

import trl_modules as tm
from tests.conformance.case import collect

CASES, PLAIN = collect("CASES"), collect("PLAIN")
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_plain = pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
GREEDY = [ExplorationType[name] for name in ("DETERMINISTIC", "MODE", "MEAN", "MEDIAN")]
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def same(name):
    return name


def nested(name):
    return ("group", f"my_{name}")


def build(case, key=same, seed=0):
    torch.manual_seed(seed)
    return case.make(key)


def batch(case, shape=(3,), key=same):
    torch.manual_seed(1)
    return case.data(shape, key)


def run(module, data, kind=ExplorationType.RANDOM, seed=2):
    """The outputs that the module declares and writes."""
    torch.manual_seed(seed)
    with set_exploration_type(kind), torch.no_grad():
        out = module(data.clone())
    return out.select(*module.out_keys)


def floats(data):
    return {key: value for key, value in data.items(True, True) if value.is_floating_point()}


def cast(data, dtype):
    return data.apply(lambda value: value.to(dtype) if value.is_floating_point() else value)


def assert_same(actual, expected, **tolerance):
    def without_ids(data):
        # An episode's id only has to be unique.
        if isinstance(data, torch.Tensor):
            return data
        return {k: v for k, v in data.items(True, True) if "place" not in str(k)}

    torch.testing.assert_close(without_ids(actual), without_ids(expected), **tolerance)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_every_exported_module_has_a_case():
    exported = [getattr(tm, name) for name in tm.__all__]
    classes = {cls for cls in exported if isinstance(cls, type) and issubclass(cls, nn.Module)}
    built = [case.make(same) for case in CASES] + [case.make() for case in PLAIN]
    assert classes - {cls for module in built for cls in type(module).__mro__} == set()


@every_case
@pytest.mark.parametrize("key", [same, nested])
def test_keys_are_complete_on_any_batch_shape(case, key):
    for shape in case.shapes:
        module, data = build(case, key), batch(case, shape, key)
        assert isinstance(module, TensorDictModuleBase)
        declared = data.select(*module.in_keys, strict=False)
        out = run(module, declared)
        assert out.batch_size == shape
        assert_same(out, run(build(case, key), data))
        written = build(case, key)(declared.clone()).exclude(*module.in_keys, *module.out_keys)
        assert list(written.keys(True, True)) == []


@every_case
def test_a_missing_input_is_named(case):
    module = build(case, nested)
    first = module.in_keys[0]
    with pytest.raises(KeyError, match=first if isinstance(first, str) else first[-1]):
        module(batch(case, key=nested).exclude(first))


@every_case
def test_inputs_are_left_alone(case):
    module, data = build(case), batch(case)
    given = dict(data.items(True, True))
    before = {key: value.clone() for key, value in given.items()}
    state = copy.deepcopy(module.state_dict())
    module(data)
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    kept = data.exclude(*module.out_keys, *case.rewrites)
    assert all(value is given[key] for key, value in kept.items(True, True))


@every_case
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_dtype_and_device_are_kept(case, dtype, device):
    data = cast(batch(case), dtype)
    outputs = {}
    for kind in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC):
        outputs[kind] = out = run(build(case).to(device, dtype), data.to(device), kind)
        assert all(value.device.type == device for value in out.values(True, True))
        for key, value in floats(out).items():
            wide = "log_prob" in str(key) or key in case.wider
            assert value.dtype == (torch.promote_types(dtype, torch.float32) if wide else dtype)
            assert value.isfinite().all()
    if not case.always_random:
        # The same rounded weights and inputs, in float64.
        exact = run(build(case).to(dtype).double(), cast(data, torch.float64), GREEDY[0])
        greedy = cast(outputs[GREEDY[0]].cpu(), torch.float64)
        tolerance = max(30 * torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(floats(greedy), floats(exact), atol=tolerance, rtol=tolerance)


@every_case
def test_exploration_follows_the_exploration_type_only(case):
    data = batch(case, (64,))
    explored = run(build(case), data)
    assert_same(run(build(case), data, None), explored)
    assert_same(run(build(case).eval(), data), explored)
    if case.always_random:
        return
    greedy = run(build(case), data, GREEDY[0])
    for seed, kind in enumerate(GREEDY):
        assert_same(run(build(case).train(), data, kind, seed), greedy)
    with pytest.raises(AssertionError) if case.explores else nullcontext():
        assert_same(explored, greedy)


@pytest.mark.parametrize("case", [c for c in CASES if c.explores], ids=lambda case: case.name)
def test_rows_draw_on_their_own_and_repeat_under_a_seed(case):
    data = batch(case, (1, 1)).expand(16, 16).clone()
    out = run(build(case), data)
    assert any((value != value[:1]).any() for value in out.values(True, True))
    assert any((value != value[:, :1]).any() for value in out.values(True, True))
    assert_same(run(build(case), data), out, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        assert_same(run(build(case), data, seed=3), out)


def by_deepcopy(module, fresh):
    return copy.deepcopy(module)


def by_pickle(module, fresh):
    return pickle.loads(pickle.dumps(module))


def by_state_dict(module, fresh):
    fresh.load_state_dict(through_a_file(module.state_dict()))
    return fresh


def by_weight_update(module, fresh):
    # What a collector does to its copy of the policy.
    TensorDict.from_module(fresh).data.update_(TensorDict.from_module(module).data)
    return fresh


COPIES = pytest.mark.parametrize(
    "copier", [by_deepcopy, by_pickle, by_state_dict, by_weight_update]
)


@every_case
@COPIES
def test_a_copy_acts_the_same(case, copier):
    module, data = build(case), batch(case, (16,))
    tm.step_schedules(module, 30)
    twin = copier(module, build(case, seed=5))
    assert_same(run(twin, data), run(module, data))


@every_plain
@COPIES
def test_a_copy_of_a_plain_module_works_the_same(case, copier):
    module = case.make()
    tm.step_schedules(module, 30)
    twin = copier(module, case.make())
    results = []
    for each in (module, twin):
        torch.manual_seed(1)
        results.append(case.use(each.to("cpu")))
    assert_same(*results)


@every_case
def test_vmap_gives_the_plain_result(case):
    data = batch(case, (2, 3, 4))
    for kind in (ExplorationType.RANDOM, GREEDY[0]):
        module = build(case)
        with set_recurrent_mode(case.sequence_under_vmap or None), set_exploration_type(kind):
            mapped = torch.vmap(module, randomness="different")(data.clone())
            plain = build(case)(data.clone())
        assert mapped.select(*module.out_keys).batch_size == data.batch_size
    if not case.always_random:
        assert_same(mapped.select(*module.out_keys), plain.select(*module.out_keys))
