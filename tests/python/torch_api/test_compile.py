"""Roundel's calls inside functions and modules that torch compiles."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from support.ranks import on_ranks

backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)


@backends
@on_ranks(2)
def test_collectives_and_their_gradients(rank, size, backend):
    def mixed(x):
        total = hvd.allreduce(x * 2, op=hvd.Sum) + hvd.allgather(x + 1).sum() + hvd.broadcast(x, 1)
        scratch = x.detach() * 3
        hvd.allreduce_(scratch, op=hvd.Max)
        late = hvd.synchronize(hvd.allreduce_async(scratch + 1))
        return total * late + hvd.alltoall(x * 5) + hvd.reducescatter(x.square()).sum()

    compiled = torch.compile(mixed, backend=backend)
    for step in range(3):
        xs = [(torch.tensor([1.0, 2.0]) + rank + step).requires_grad_() for _ in range(2)]
        ours, plain = compiled(xs[0]), mixed(xs[1])
        both = torch.tensor([[1.0, 2.0], [2.0, 3.0]]) + step
        total = 2 * both.sum(0) + (both + 1).sum() + both[1]
        assert_close(ours, total * (3 * both[1] + 1) + 5 * both[:, rank] + both.square().mean(0)[rank])
        ours.sum().backward()
        plain.sum().backward()
        assert_close(xs[0].grad, xs[1].grad)


@backends
@on_ranks(2)
def test_a_whole_step_with_sync_batch_norm_equals_one_process(rank, size, backend):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model = copy.deepcopy(alone)
    model[1] = hvd.SyncBatchNorm(4)
    plain = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.5)
    shared = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))

    def step(model, optimizer, x):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()

    compiled = torch.compile(step, backend=backend)
    for x in torch.randn(3, 8, 3):
        compiled(model, shared, x[rank::2])
        step(alone, plain, x)
    assert_close(model.state_dict(), alone.state_dict())
