"""Fused Adam's shorter step, against torch's own."""

import copy
import functools
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn, optim

import roundel.torch as hvd
from roundel._frameworks.torch import optimizers
from roundel.torch import _fused
from support.ranks import on_ranks

pytestmark = pytest.mark.oldest

SETTINGS = [
    (optim.Adam, {}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.9), "eps": 1e-3}),
    (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.AdamW, {"maximize": True, "lr": torch.tensor(0.02)}),
    (optim.AdamW, {"betas": (torch.tensor(0.8), torch.tensor(0.95))}),
]


def trained(kind=optim.Adam, settings=(), step=lambda each: each.step(), prepare=lambda each: each):
    """The groups differ in dtype and rate, and one weight has a gradient only in some steps."""
    torch.manual_seed(0)
    first = [nn.Parameter(torch.randn(37, 5)), nn.Parameter(torch.randn(3, dtype=torch.float64))]
    second = [nn.Parameter(torch.randn(4, 9).t()), nn.Parameter(torch.randn(2))]
    groups = [{"params": first}, {"params": second, "lr": 0.3}]
    optimizer = prepare(kind(groups, fused=True, **copy.deepcopy(dict(settings))))
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for i in range(8):
        optimizer.zero_grad()
        sum(each.sin().sum() for each in [*first, *second][: 4 if i in (3, 4, 6) else 3]).backward()
        step(optimizer)
        scheduler.step()
    return first + second, optimizer.state_dict()["state"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_it_gives_torchs_bits_and_leaves_a_weights_first_step_to_torch(kind, settings):
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # which wraps parts of Adam, for good
    taken = []

    def step(optimizer):
        taken.append(_fused.try_step(optimizer, kind))
        if not taken[-1]:
            optimizer.step()

    assert_same(trained(kind, settings, step), trained(kind, settings))
    assert taken == [False, True, True, False, True, True, True, True]


@on_ranks(1, 2)
def test_a_distributed_optimizer_has_those_bits(rank, size):
    for kind, settings in SETTINGS:
        assert_same(trained(kind, settings, prepare=hvd.DistributedOptimizer), trained(kind, settings))


def halve(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.5)


def then_halving(step):
    @functools.wraps(step)
    def both(optimizer):
        step(optimizer)
        halve(optimizer)

    return both


def hooked(optimizer):
    optimizer.register_step_post_hook(halve)
    return optimizer


def with_own_step(optimizer):
    optimizer.step = types.MethodType(then_halving(type(optimizer).step), optimizer)
    return optimizer


def with_scale(optimizer):
    optimizer.grad_scale = torch.tensor(1e6)
    return optimizer


@pytest.mark.parametrize("prepare", [hooked, with_own_step, with_scale])
def test_the_programs_additions_run_at_every_step_of_a_fit(prepare):
    assert_same(trained(step=optimizers.step, prepare=prepare), trained(prepare=prepare))


def test_a_patch_of_the_class_runs_at_every_step():
    with mock.patch.object(optim.Adam, "step", then_halving(optim.Adam.step)):
        assert_same(trained(step=optimizers.step), trained())


def test_a_compiled_step_counts_as_the_programs_own():
    optimizer = optim.Adam([nn.Parameter(torch.ones(2))], fused=True)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert optimizers.has_own_step(optimizer)


def test_a_patch_of_the_function_runs_at_every_step():
    module = sys.modules["torch.optim.adam"]

    def slower(*args, lr, adam=module.adam, **others):
        adam(*args, lr=lr / 2, **others)

    with mock.patch.object(module, "adam", slower):
        assert_same(trained(step=optimizers.step), trained())


def test_in_a_fit_an_optimizers_own_zero_grad_may_change_the_weights():
    class Clamping(optim.SGD):
        def zero_grad(self):
            weight.clamp_(-1, 1)

    weight = nn.Parameter(torch.tensor([3.0, 0.5]))
    optimizers.drop_gradients(Clamping([weight]))
    assert weight.tolist() == [1, 0.5]


def test_a_profile_shows_every_step():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trained(step=optimizers.step)
    assert [event.name for event in profile.events()].count("Optimizer.step#Adam.step") == 8


def test_a_new_scheduler_sees_that_a_step_was_taken():
    (weight := nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    (optimizer := optim.Adam([weight], 0.5, fused=True)).step()
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizers.step(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert weight.tolist() == pytest.approx([0, 0], abs=1e-5)
