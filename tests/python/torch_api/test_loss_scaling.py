"""DistributedOptimizer under a GradScaler."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch import _overlap
from support.ranks import on_ranks
from support.twins import (
    assert_twins,
    both_modes,
    loss_of,
    mean_loss,
    take_step,
    twins,
    use,
)


@both_modes
@on_ranks(2)
def test_clipping_and_grad_scaler(rank, size, mode):
    use(mode)
    model, optimizer, reference, plain = twins()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for step in range(3):
        optimizer.zero_grad()
        overflows = step == 1
        scaler.scale(loss_of(model, rank, step) * (torch.inf if overflows and rank else 1)).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with warnings.catch_warnings(action="error"), optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        if not overflows:
            plain.zero_grad()
            mean_loss(reference, range(size), step).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            plain.step()
    assert scaler.get_scale() == 4
    assert_twins(model, reference)


@both_modes
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_scaler_that_steps_without_synchronize_skips_on_all_ranks(rank, size, mode, unscale_first, fused):
    use(mode)
    _overlap._CAUTIOUS_STEPS = 0
    model, optimizer, reference, plain = twins(
        lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    )
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank, step) * (torch.inf if (step, rank) == (1, 1) else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            take_step(plain, mean_loss(reference, range(size), step))
    assert_twins(model, reference)
    assert scaler.get_scale() == 32768


@both_modes
@on_ranks(2)
def test_loss_scales_agree_in_every_order_of_calls(rank, size, mode):
    """Rank 1 overflows in the second step, and has no gradient in the third."""
    use(mode)
    _overlap._CAUTIOUS_STEPS = 0
    orders = [[], ["unscale"], ["synchronize"], ["synchronize", "unscale"], ["unscale", "synchronize"]]
    for order, op in [*((order, hvd.Average) for order in orders), ([], hvd.Adasum)]:
        weight = nn.Parameter(torch.zeros(2048))
        signs = torch.tensor([1.0, -1.0]).repeat(1024)  # the gradient's sum does not show its scale
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=op)
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2)
        scales = []
        for factor in [1, [1, torch.inf][rank], [1, None][rank], 1]:
            optimizer.zero_grad()
            if factor is not None:
                scaler.scale(weight @ signs * factor).backward()
            for call in order:
                scaler.unscale_(optimizer) if call == "unscale" else optimizer.synchronize()
            with optimizer.skip_synchronize() if "synchronize" in order else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 32, 64]
        torch.testing.assert_close(weight.detach(), signs * (-2.5 if op == hvd.Average else -3))


@on_ranks(2)
def test_gradients_that_were_added_up_at_different_scales_are_refused(rank, size):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    scaler = torch.amp.GradScaler("cpu", init_scale=2 + 2 * rank)
    scaler.scale(weight * 1).backward()
    optimizer.synchronize()
    with (
        pytest.raises(hvd.HorovodInternalError, match=r"loss scale \(2 to 4\)"),
        optimizer.skip_synchronize(),
    ):
        scaler.step(optimizer)
