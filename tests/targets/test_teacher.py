import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import GRUModule, get_env_transforms_from_module

import trl_modules as tm


def policy(width=4, **kwargs):
    net = nn.Sequential(
        nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2)
    )
    logits = TensorDictModule(net, ["observation"], ["logits"])
    return TensorDictSequential(logits, tm.EpsGreedySelector(**{"eps": 0.0, **kwargs}))


def observations():
    return TensorDict(observation=torch.randn(8, 3), batch_size=[8])


def test_it_writes_under_its_prefix_and_leaves_the_students_entries_alone():
    source, data = policy(), policy()(observations())
    students = dict(data.items())
    tm.TeacherNetwork(source, prefix=("old", "one"))(data)
    assert all(data[key] is value for key, value in students.items())
    expected = source.eval()(data.select("observation")).exclude("observation")
    torch.testing.assert_close(data["old", "one"].to_dict(), expected.to_dict())


def test_an_input_that_the_teacher_rewrites_is_not_rewritten_for_the_student():
    module = TensorDictModule(lambda x: 2 * x, ["observation"], ["observation"])
    data = observations()
    before = data["observation"].clone()
    tm.TeacherNetwork(module)(data)
    assert torch.equal(data["observation"], before)
    assert torch.equal(data["teacher", "observation"], 2 * before)


def test_it_gets_no_gradient_and_stays_in_eval_mode_with_its_schedules_still():
    source = policy(eps=tm.LinearSchedule(1.0, 0.0, 100))
    source[1].step(25)
    teacher = tm.TeacherNetwork(source)
    state = copy.deepcopy(teacher.module[0].state_dict())
    parent = TensorDictSequential(teacher, source).train()
    tm.step_schedules(parent, 50)
    data = observations()
    data["observation"].requires_grad_()
    parent(data)
    assert not data["teacher", "logits"].requires_grad and data["logits"].requires_grad
    assert not any(p.requires_grad for p in teacher.parameters())
    assert not any(m.training for m in teacher.modules()) and source[0].training
    assert (float(teacher.module[1].eps), float(source[1].eps)) == (0.75, 0.25)
    torch.testing.assert_close(teacher.module[0].state_dict(), state)


def test_it_loads_a_checkpoint_from_a_file_or_a_dict(tmp_path):
    trained, data = policy().eval(), observations()
    torch.save(trained.state_dict(), tmp_path / "teacher.pt")
    for checkpoint in (tmp_path / "teacher.pt", trained.state_dict()):
        teacher = tm.TeacherNetwork(policy(), checkpoint=checkpoint)
        torch.testing.assert_close(teacher(data)["teacher", "logits"], trained(data)["logits"])


def test_a_checkpoint_that_does_not_fit_is_refused_by_name_and_changes_nothing():
    teacher = tm.TeacherNetwork(policy())
    state = copy.deepcopy(teacher.state_dict())
    with pytest.raises(ValueError, match="(?s)does not fit.*module.0.module.0.weight"):
        teacher.load_checkpoint(policy(width=5).state_dict())
    torch.testing.assert_close(teacher.state_dict(), state)


def test_a_plain_or_lazy_module_is_refused():
    with pytest.raises(TypeError, match="TensorDictModule"):
        tm.TeacherNetwork(nn.Linear(3, 2))
    with pytest.raises(ValueError, match="lazy"):
        tm.TeacherNetwork(TensorDictModule(nn.LazyLinear(2), ["observation"], ["logits"]))


def test_a_teacher_without_memory_runs_in_a_collector_beside_a_student_with_memory():
    teacher = tm.TeacherNetwork(tm.GaussianMLP(3, 1))
    both = TensorDictSequential(teacher, GRUModule(3, 1, in_key="observation", out_key="action"))
    env = GymEnv("Pendulum-v1").append_transform(get_env_transforms_from_module(both))
    (data,) = Collector(env, both, frames_per_batch=5, total_frames=5)
    torch.testing.assert_close(data["teacher", "loc"], teacher.module.net(data["observation"]))


KEYS = {"in_key": "observation", "out_key": "features"}
MEMORIES = {
    "ours": lambda width: tm.RecurrentModule(nn.LSTMCell(4, width), **KEYS),
    "stock": lambda width: GRUModule(4, width, **KEYS),
}


@pytest.mark.parametrize("kind", MEMORIES)
def test_a_teachers_memory_stays_apart_from_a_students_under_the_same_keys(kind):
    source, student = MEMORIES[kind](6), MEMORIES[kind](5)
    head = TensorDictModule(nn.Linear(5, 2), ["features"], ["logits"])
    both = TensorDictSequential(student, tm.TeacherNetwork(source), head, tm.SoftmaxSelector())
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
    env = env.append_transform(get_env_transforms_from_module(both))
    env.set_seed(0)
    data = torch.cat(list(Collector(env, both, frames_per_batch=40, total_frames=120)), 1)
    assert data["is_init"][:, 1:].any(1).all()

    for module, key in [(source, ("teacher", "features")), (student, "features")]:
        for row in data:
            for step in row:
                if step["is_init"]:
                    state = None
                if kind == "ours":
                    state = module.cell(step["observation"], state)
                    features = state[0]
                else:
                    (features,), state = module.gru(step["observation"].unsqueeze(0), state)
                torch.testing.assert_close(step[key], features)
