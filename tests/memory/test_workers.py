"""The promise across processes and threads. One policy holds every kind of memory."""

import functools

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torchrl.collectors import AsyncBatchedCollector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import ParallelEnv
from torchrl.modules import get_env_transforms_from_module

import trl_modules as tm
from tests.memory import references
from tests.memory.parts import (
    BUFFERED,
    CONTEXT,
    act,
    assert_close,
    limited,
    make,
    make_actor,
    make_collector,
    random_steps,
    shake,
    train,
)


def make_policy(**buffered):
    memories = [
        make(
            kind, out_key=kind, state_key=f"{kind}_state", **(buffered if kind in BUFFERED else {})
        )
        for kind in ("gtrxl", "window", "lstm", "custom")
    ]
    return make_actor(*memories), memories


def make_primed(limit, transforms):
    return limited(limit).append_transform(transforms.clone())


def makers(policy, limits=(7, 30)):
    transforms = get_env_transforms_from_module(policy)
    return [functools.partial(make_primed, limit, transforms) for limit in limits]


def assert_promise(memories, batches):
    """The batches, joined in time, equal the reference, and each is reproduced in training."""
    data = torch.cat(batches, -1)
    for memory in memories:
        assert_close(data[memory.out_key], references.both_sides(memory, data)[0])
        for batch in (batches[-1], batches[-1].reshape(-1)):
            assert_close(train(memory, batch)[memory.out_key], batch[memory.out_key])


def test_parallel_env():
    policy, memories = make_policy()
    collector = make_collector(policy, ParallelEnv(2, makers(policy)), steps=9, total_frames=36)
    try:
        batches = [batch.clone() for batch in collector]
    finally:
        collector.shutdown()
    assert batches[0]["gtrxl_state_place"][0, 0, 0] != batches[0]["gtrxl_state_place"][1, 0, 0]
    assert_promise(memories, batches)


@pytest.mark.filterwarnings("error:This batch does not go on")
def test_multi_sync_collector_keeps_memory_through_weight_updates():
    policy, memories = make_policy()
    # The ring is allocated before the workers get the policy, and must not be shared with them.
    act(policy, random_steps([[1, 0]]))
    untouched = memories[0].memory_state()
    options = {"frames_per_batch": 18, "postproc": tm.ContextPrefix(CONTEXT)}
    collector = MultiSyncCollector(makers(policy), policy, cat_results="stack", **options)
    try:
        batches = iter(collector)
        first = next(batches)[:, CONTEXT:].clone()
        collector.update_policy_weights_()
        assert_promise(memories, [first, next(batches)[:, CONTEXT:].clone()])
        shake(policy)
        collector.update_policy_weights_()
        batch = next(batches).clone()
    finally:
        collector.shutdown()
    again = train(policy, batch)
    for memory in memories:
        assert_close(again[memory.out_key][:, CONTEXT:], batch[memory.out_key][:, CONTEXT:])
    assert_close(memories[0].memory_state(), untouched, 0)


def test_multi_async_collector():
    policy, memories = make_policy()
    collector = MultiAsyncCollector(makers(policy, (50, 50)), policy, frames_per_batch=6)
    try:
        batches = []
        for _, batch in zip(range(8), collector, strict=False):
            batches.append(batch.clone())
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    data = torch.cat(batches)
    # The episodes' labels sort the workers' steps apart.
    data = data[data["lstm_state_place"][:, 0].argsort(stable=True)]
    assert not all(batch["is_init"][0] for batch in batches)
    assert_promise(memories, [data])


def test_async_batched_collector():
    policy, memories = make_policy(stream_key="env_index")
    options = {"frames_per_batch": 60, "total_frames": 60, "max_batch_size": 2}
    collector = AsyncBatchedCollector(
        makers(policy, (5, 7, 30)), policy=policy, backend="threading", **options
    )
    try:
        (data,) = [batch.clone() for batch in collector]
    finally:
        collector.shutdown()
    index = torch.as_tensor(data["env_index"])
    assert len(index.unique()) > 1
    for env in index.unique():
        steps = torch.stack([data[int(i)] for i in (index == env).nonzero()])
        assert_promise(memories, [steps.exclude("env_index", ("next", "env_index"))])


def test_distributed_data_parallel_has_no_memory_to_broadcast(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    policy = TensorDictSequential(*make_policy()[1][:2])
    act(policy, random_steps([[1, 0]]))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert DistributedDataParallel(policy).modules_buffers == []
    finally:
        distributed.destroy_process_group()
    assert policy[0].occupancy().tolist() == [2]
