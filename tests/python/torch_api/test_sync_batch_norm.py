"""SyncBatchNorm, against torch's batch norm on all ranks' rows."""

import itertools

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from support.ranks import on_ranks

OPTIONS = [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}]


@on_ranks(1, 3)
def test_it_matches_batch_norm_over_all_rows(rank, size):
    torch.manual_seed(0)
    for options, tail in itertools.product(OPTIONS, [(), (2, 3)]):
        synced = hvd.SyncBatchNorm(4, **options).double()
        whole = (nn.BatchNorm2d if tail else nn.BatchNorm1d)(4, **options).double()
        for param in whole.parameters():
            nn.init.normal_(param)
        synced.load_state_dict(whole.state_dict())
        for counts, training in (([3, 1, 2], True), ([2, 0, 5], True), ([2, 2, 1], False)):
            rows = (torch.randn(sum(counts[:size]), 4, *tail, dtype=torch.float64) + 1000).requires_grad_()
            weights = torch.randn_like(rows)
            mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
            my_rows = rows[mine].detach().requires_grad_()
            output, expected = synced.train(training)(my_rows), whole.train(training)(rows)
            output.backward(weights[mine])
            expected.backward(weights)
            torch.testing.assert_close((output, my_rows.grad), (expected[mine], rows.grad[mine]))
            torch.testing.assert_close(synced.state_dict(), whole.state_dict())
            for local, total in zip(synced.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(hvd.allreduce(local.grad, op=hvd.Sum), total.grad)


@on_ranks(2)
def test_half_inputs_a_joined_rank_and_local_evaluation(rank, size):
    layer = hvd.SyncBatchNorm(1, eps=0)
    rows = torch.tensor([[2.0 * rank]], dtype=torch.bfloat16, requires_grad=True)
    output = layer(rows)
    output.sum().backward()
    assert (output.dtype, output.item(), rows.grad.item()) == (torch.bfloat16, 2 * rank - 1, 0)
    if rank == 1:
        assert layer(torch.tensor([[5.0], [9.0]])).tolist() == [[-1], [1]]
        with pytest.raises(ValueError, match="at least 2 values per channel"):
            layer(torch.ones(1, 1))
    hvd.join()
    hvd.shutdown()
    layer.eps = 1e-5
    assert layer.eval()(layer.running_mean[None]).abs() < 1e-6
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        layer(torch.ones(1))
