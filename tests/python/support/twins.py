"""A model with a distributed optimizer, beside a plain copy that sees every rank's batches.

Tests that take `mode` run twice: reducing at the step, and in buckets that start during backward.
"""

import copy

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch import _overlap

both_modes = pytest.mark.parametrize("mode", ["at the step", "overlapped"])


def use(mode):
    if mode == "overlapped":
        _overlap.worthwhile = lambda params, ranks: True
        _overlap.BUCKET_BYTES = 100


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3), nn.Linear(3, 1)).double()


def loss_of(model, rank, step):
    rows = torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * step + rank), dtype=torch.float64)
    return (model(rows) - 1).pow(2).mean()


def mean_loss(model, ranks, step):
    return sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def twins(make=momentum, model=None, **options):
    """Return a model with a distributed optimizer, and a copy with a plain one."""
    model = model or network()
    reference = copy.deepcopy(model)
    return (
        model,
        hvd.DistributedOptimizer(make(model), model.named_parameters(), **options),
        reference,
        make(reference),
    )


def take_step(optimizer, *losses):
    optimizer.zero_grad()
    for loss in losses:
        loss.backward()
    optimizer.step()


def assert_twins(model, reference, **tolerance):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerance)
