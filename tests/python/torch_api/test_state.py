"""Broadcasting weights and optimizer state."""

import copy

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from support.ranks import on_ranks


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
    model.register_buffer("mask", torch.rand(9) > 0.5)
    return model


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(36.0).view(2, 2, 3, 3)).pow(3).sum().backward()
        optimizer.step()


@on_ranks(2)
def test_parameters_in_every_kind_of_container(rank, size):
    for container in (
        lambda model: dict(sorted(model.state_dict().items(), reverse=bool(rank))),
        lambda model: [*model.named_parameters(), *model.named_buffers()],
        lambda model: (each for each in [*model.parameters(), *model.buffers()]),
    ):
        model = network(rank)
        model[1].num_batches_tracked += 1 - rank
        assert hvd.broadcast_parameters(container(model), root_rank=1) is None
        torch.testing.assert_close(model.state_dict(), network(1).state_dict(), rtol=0, atol=0)
    hvd.broadcast_parameters({}, 0)
    for bad in (model, "text", 1, torch.ones(2), [1], {"step": 1}):
        with pytest.raises(ValueError, match="params"):
            hvd.broadcast_parameters(bad, 0)


OPTIMIZERS = {
    torch.optim.SGD: {"momentum": 0.5, "nesterov": True},
    torch.optim.Adam: {"betas": (0.5, 0.6), "amsgrad": True},
    torch.optim.AdamW: {"fused": True},
    torch.optim.Adagrad: {},
    torch.optim.ASGD: {},
    torch.optim.NAdam: {},
    torch.optim.RMSprop: {"centered": True},
}


@pytest.mark.parametrize(("root_steps", "other_steps"), [(2, 0), (2, 1), (0, 1), (0, 0)])
@on_ranks(2)
def test_optimizer_state_becomes_the_roots_with_no_side_effect(rank, size, root_steps, other_steps):
    for kind, options in OPTIMIZERS.items():
        roots_model, model = network(0), network(0)
        roots = kind(roots_model.parameters(), lr=0.01, weight_decay=0.1, **options)
        train(roots_model, roots, root_steps)
        optimizer = (
            kind(model.parameters(), lr=0.01, weight_decay=0.1, **options)
            if rank
            else kind(model.parameters(), lr=0.3)
        )
        train(model, optimizer, root_steps if rank else other_steps)
        optimizer.zero_grad()
        groups, weights = list(optimizer.param_groups), copy.deepcopy(model.state_dict())

        hvd.broadcast_optimizer_state(hvd.DistributedOptimizer(optimizer) if root_steps else optimizer, 1)
        assert optimizer.param_groups[0] is groups[0]
        assert optimizer.state_dict()["param_groups"] == roots.state_dict()["param_groups"]
        torch.testing.assert_close(
            optimizer.state_dict()["state"], roots.state_dict()["state"], rtol=0, atol=0
        )
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        assert all(param.grad is None for param in model.parameters())

        hvd.broadcast_parameters(model.state_dict(), 1)
        train(model, optimizer, 1)
        train(roots_model, roots, 1)
        torch.testing.assert_close(model.state_dict(), roots_model.state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_sparse_state_and_a_learning_rate_that_is_a_tensor(rank, size):
    table = nn.Embedding(3, 2, sparse=True)
    rate = torch.tensor(rank + 1.0)
    optimizer = torch.optim.SGD(table.parameters(), lr=rate, momentum=0.5)
    if rank == 0:
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 0, model=table)
    assert optimizer.state[table.weight]["momentum_buffer"].to_dense().tolist() == [[0, 0], [1, 1], [0, 0]]
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 1


@on_ranks(2)
def test_optimizers_that_cannot_be_broadcast_raise_on_every_rank(rank, size):
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(network(0).parameters()), 0)
    optimizer = torch.optim.SGD(nn.Linear(2 + rank, 1).parameters(), lr=1 + rank)
    with pytest.raises(
        hvd.HorovodInternalError, match=r"rank 0: \[1, 2\] in group 0; rank 1: \[1, 3\] in group 0"
    ):
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert optimizer.param_groups[0]["lr"] == 1 + rank


@on_ranks(2)
def test_many_groups_expanded_buffers_and_names_that_differ(rank, size):
    groups = [{"params": [nn.Parameter(torch.ones(2)) for _ in range(10)], "lr": rank + i} for i in range(30)]
    optimizer = torch.optim.SGD(groups)
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert [group["lr"] for group in optimizer.param_groups] == list(range(1, 31))

    expanded = (torch.arange(2) + rank).expand(3, 2)
    hvd.broadcast_parameters([expanded], 1)
    assert expanded.tolist() == [[1, 2]] * 3

    state = {name: torch.tensor(rank) for name in ["ab", "ac"][rank]}
    with pytest.raises(hvd.HorovodInternalError, match=r"parameter names \(rank 0: 'b'; rank 1: 'c'\)"):
        hvd.broadcast_parameters(state, 0)
    assert state["a"] == rank
