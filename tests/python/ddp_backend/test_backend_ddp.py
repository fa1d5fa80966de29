"""Training on "roundel" ends with the weights that it gets on Gloo."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from roundel import HorovodInternalError
from support.backend import on_backend, run_on_backend


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.embedding = nn.Embedding(20, 5, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(21, 64), nn.ReLU(), nn.BatchNorm1d(64), nn.Linear(64, 16))
        self.heads = nn.ModuleList([nn.Linear(16, 1), nn.Linear(16, 1)])

    def forward(self, x, ids, heads):
        hidden = self.body(torch.cat([x, self.embedding(ids)], 1))
        return sum(self.heads[head](hidden) for head in heads)


def powersgd(group):
    return powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook


RECIPES = {
    "plain": {},
    "many buckets": {"ddp": {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}},
    "static graph": {"ddp": {"static_graph": True}},
    "unused": {"ddp": {"find_unused_parameters": True}},
    "no_sync": {"accumulate": 2},
    "sparse": {"sparse": True},
    "allreduce hook": {"hook": lambda group: (group, default_hooks.allreduce_hook)},
    "fp16 hook": {"hook": lambda group: (group, default_hooks.fp16_compress_hook)},
    "powersgd hook": {"hook": powersgd},
    "join": {"join": True},
    "join with unused": {"join": True, "ddp": {"find_unused_parameters": True}},
}


def train(rank, group, ddp=(), hook=None, accumulate=1, sparse=False, join=False):
    torch.manual_seed(rank)  # so DDP has to broadcast the first weights
    model = DistributedDataParallel(Model(sparse), process_group=group, **dict(ddp))
    if hook:
        model.register_comm_hook(*hook(group))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with model.join() if join else contextlib.nullcontext():
        for step in range(6 + 2 * rank * join):
            heads = [(step + rank * (step % 3)) % 2] if model.find_unused_parameters else [0, 1]
            is_last = (step + 1) % accumulate == 0
            with contextlib.nullcontext() if is_last else model.no_sync():
                x = torch.randn(8, 16)
                nn.functional.mse_loss(model(x, torch.randint(20, (8,)), heads), x[:, :1]).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
    return model.module.state_dict()


@pytest.mark.parametrize("recipe", RECIPES)
@on_backend(2)
def test_same_weights_as_on_gloo(rank, size, recipe):
    expected = train(rank, dist.new_group(backend="gloo"), **RECIPES[recipe])
    assert_close(train(rank, None, **RECIPES[recipe]), expected, rtol=0, atol=0)


@on_backend(3)
def test_three_ranks_and_a_subgroup(rank, size):
    assert_close(train(rank, None, join=True), train(rank, dist.new_group(backend="gloo"), join=True))
    pairs = [dist.new_group([1, 2], backend=backend) for backend in ("roundel", "gloo")]
    if rank != 0:
        assert_close(*(train(rank, pair) for pair in pairs), rtol=0, atol=0)


@on_backend(2)
def test_a_small_model_needs_no_other_thread(rank, size):
    """This is what makes its step quick."""
    from roundel._distributed import process_group, work

    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    process_group.GRACE_SECONDS = 50  # however slow this machine is
    ran_in = []
    execute = work.Collective.execute
    work.Collective.execute = lambda self: (ran_in.append(os.readlink("/proc/thread-self")), execute(self))
    model(torch.randn(4, 2)).sum().backward()
    assert ran_in[-1] == os.readlink("/proc/thread-self")


@on_backend(2)
def test_backward_may_wait_for_a_peer_that_has_not_reached_its_bucket(rank, size):
    """Rank 0 starts a bucket and then sends. Rank 1 cannot start that bucket until it has received."""
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    for _ in range(2):  # DDP settles on its buckets
        model(torch.ones(1, 4)).sum().backward()
    if rank == 0:
        layers[0].weight.register_hook(lambda _: dist.send(torch.ones(1), 1))
    model.zero_grad()
    output = model(torch.ones(1, 4))
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    (output.sum() * (rank + 1)).backward()
    assert layers[1].bias.grad.tolist() == [1.5] * 4


@on_backend(2)
def test_sharded_optimizer_and_tensors(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import Shard, distribute_tensor

    def weights(group):
        torch.manual_seed(rank)
        model = DistributedDataParallel(nn.Linear(4, 4), process_group=group)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group)
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    assert_close(weights(None), weights(dist.new_group(backend="gloo")), rtol=0, atol=0)
    whole = torch.arange(16.0).view(4, 4)
    sharded = distribute_tensor(whole, init_device_mesh("cpu", (size,)), [Shard(0)])
    assert_close((sharded.T @ sharded).full_tensor(), whole.T @ whole)


def lose_a_peer(rank, size, hooked):
    model = DistributedDataParallel(nn.Linear(2, 2))
    if hooked:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    loss = model(torch.ones(1, 2)).sum()
    dist.barrier()
    if rank == 1:
        dist.recv(torch.empty(1), 0)
        os._exit(1)
    dist.send(torch.ones(1), 1)
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    with pytest.raises(HorovodInternalError) as caught:
        dist.barrier()
    return caught.value.rank


@pytest.mark.parametrize("hooked", [False, True])
def test_a_dead_peer_fails_backward(hooked):
    assert run_on_backend(lose_a_peer, 2, hooked, may_die=[1])[0] == 1
