"""Steps without torch's wrappers, against torch's own, by hand and as a fit takes them."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import roundel.torch as hvd
from roundel._frameworks.torch import optimizers
from support.ranks import on_ranks

pytestmark = pytest.mark.oldest

MOMENTUM = functools.partial(optim.SGD, momentum=0.5)


class Halving(optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.mul_(0.5)
        return "halved"


def trained(way, kind=MOMENTUM, prepare=lambda _: None):
    weight = nn.Parameter(torch.linspace(-1, 2, 7))
    optimizer = kind([weight], 0.1)
    prepare(optimizer := hvd.DistributedOptimizer(optimizer) if way == "by hand" else optimizer)
    for _ in range(3):
        optimizers.drop_gradients(optimizer) if way == "fit" else optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizers.step(optimizer) if way == "fit" else optimizer.step()
    return weight.tolist()


def assert_as_torch(**options):
    assert trained("by hand", **options) == trained("fit", **options) == trained("torch", **options)


def doubling(optimizer, *_):
    optimizer.param_groups[0]["params"][0].grad.mul_(2)


@on_ranks(1, 2)
def test_every_optimizer_has_torchs_bits(rank, size):
    for kind in (MOMENTUM, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.ASGD, Halving):
        assert_as_torch(kind=kind)
    assert hvd.DistributedOptimizer(Halving([nn.Parameter(torch.ones(1))])).step() == "halved"


@on_ranks(2)
def test_hooks_and_patches_run(rank, size):
    def keeping_half(optimizer):
        if (grad := optimizer.param_groups[0]["params"][0].grad) is not None:
            optimizer.param_groups[0]["params"][0].grad = grad / 2

    assert_as_torch(prepare=lambda optimizer: optimizer.register_step_pre_hook(doubling))
    with register_optimizer_step_pre_hook(doubling):
        assert_as_torch()
    with mock.patch.object(optim.Optimizer, "zero_grad", keeping_half):
        assert_as_torch()


@on_ranks(1)
def test_a_profile_shows_every_call(rank, size):
    for way in ("by hand", "fit"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trained(way)
        names = [event.name.partition("#")[0] for event in profile.events()]
        assert (names.count("Optimizer.step"), names.count("Optimizer.zero_grad")) == (3, 3)


def test_a_fit_calls_the_methods_that_an_optimizer_has_taken_from_another():
    def borrow(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        optimizer.step = optim.Adam([weight], 0.3).step
        optimizer.zero_grad = optim.SGD([nn.Parameter(torch.ones(1))]).zero_grad

    assert trained("fit", prepare=borrow) == trained("torch", prepare=borrow)


@on_ranks(1)
def test_a_compiled_step_has_the_graph_of_torchs(rank, size):
    def sizes_of_graphs(wrap):
        torch.compiler.reset()
        (weight := nn.Parameter(torch.ones(2))).grad = torch.ones(2)
        optimizer, sizes = wrap(optim.SGD([weight], 0.1)), []
        torch.compile(lambda: optimizer.step(), backend=lambda g, _: sizes.append(len(g.graph.nodes)) or g)()
        return sizes

    assert sizes_of_graphs(hvd.DistributedOptimizer) == sizes_of_graphs(lambda each: each) != []
