"""Gradients through the collectives, against one process that holds every rank's tensors."""

import pytest
import torch

import roundel.torch as hvd
from support.ranks import on_ranks


def check(rank, inputs, distributed, reference, scale=1.0):
    """`reference` maps all ranks' inputs to their outputs. The true gradient is multiplied by `scale`."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    outputs = reference(inputs)
    weights = [torch.randn_like(output) for output in outputs]
    (expected,) = torch.autograd.grad(
        outputs, inputs[rank], weights, allow_unused=True, materialize_grads=True
    )
    output = distributed(inputs[rank])
    torch.testing.assert_close(output, outputs[rank])
    output.backward(weights[rank])
    torch.testing.assert_close(inputs[rank].grad, expected * scale)


def tensors(*row_counts):
    torch.manual_seed(0)
    return [torch.randn(rows, 2, dtype=torch.float64) for rows in row_counts]


@pytest.mark.parametrize("prescale", [1, -2])
@on_ranks(3)
def test_allreduce(rank, size, prescale):
    inputs = tensors(4, 4, 4)
    inputs[1][0] = inputs[0][0]  # ties
    inputs[0][1] = inputs[0][2] = inputs[1][2] = 0  # one zero factor, and two
    for op, reduce in {
        hvd.Sum: torch.sum,
        hvd.Average: torch.mean,
        hvd.Min: torch.amin,
        hvd.Max: torch.amax,
        hvd.Product: torch.prod,
    }.items():
        check(
            rank,
            inputs,
            lambda x, op=op: hvd.allreduce(x, op=op, prescale_factor=prescale, postscale_factor=3),
            lambda xs, reduce=reduce: [3 * reduce(prescale * torch.stack(xs), 0)] * size,
        )


@on_ranks(3)
def test_collectives_that_move_rows(rank, size):
    check(rank, tensors(2, 0, 3), hvd.allgather, lambda xs: [torch.cat(xs)] * size, 1 / size)
    check(rank, tensors(2, 2, 2), lambda x: hvd.broadcast(x, 1, "b"), lambda xs: [xs[1] * 1] * size, 1 / size)
    check(rank, tensors(3, 3, 3), hvd.alltoall, lambda xs: list(torch.stack(xs, 1)))
    splits = [[1, 0, 2], [0, 1, 1], [2, 2, 0]]
    check(
        rank,
        tensors(4, 2, 4),
        lambda x: hvd.alltoall(x, splits[rank])[0],
        lambda xs: [
            torch.cat([x[: sum(s)].split(s)[to] for x, s in zip(xs, splits, strict=True)])
            for to in range(size)
        ],
    )
    for op, reduce in ((hvd.Sum, torch.sum), (hvd.Average, torch.mean)):
        check(
            rank,
            tensors(4, 4, 4),
            lambda x, op=op: hvd.reducescatter(x, op=op, prescale_factor=2, postscale_factor=3),
            lambda xs, reduce=reduce: (6 * reduce(torch.stack(xs), 0)).tensor_split(size),
            size,
        )


@on_ranks(2)
def test_groups_give_each_tensor_its_own_gradient(rank, size):
    for grouped, single in (
        (hvd.grouped_allreduce, hvd.allreduce),
        (hvd.grouped_allgather, hvd.allgather),
        (hvd.grouped_reducescatter, hvd.reducescatter),
    ):
        extra = rank * (single is hvd.allgather)
        a, b = (each.requires_grad_() for each in tensors(2 + extra, 4 - extra))
        first, whole, second = grouped([a, torch.arange(2), b])
        assert not whole.requires_grad
        together = torch.autograd.grad((first**2).sum() + (second**3).sum() * rank, [a, b])
        apart = torch.autograd.grad((single(a) ** 2).sum() + (single(b) ** 3).sum() * rank, [a, b])
        torch.testing.assert_close(together, apart)


@on_ranks(3, init=False)
def test_gradients_stay_within_a_process_set(rank, size):
    pair = hvd.ProcessSet([0, 2])
    hvd.init(process_sets=[pair])
    if pair.included():
        me = pair.rank()
        check(
            me,
            tensors(1, 2),
            lambda x: hvd.allgather(x, process_set=pair),
            lambda xs: [torch.cat(xs)] * 2,
            0.5,
        )
        check(
            me,
            tensors(1, 1),
            lambda x: hvd.broadcast(x, 2, process_set=pair),
            lambda xs: [xs[1] * 1] * 2,
            0.5,
        )


@on_ranks(2)
def test_only_blocking_out_of_place_forms_are_recorded(rank, size):
    x = torch.ones(2, requires_grad=True)
    hvd.allreduce(x, op=hvd.Sum).sum().backward()  # this gradient is not contiguous
    hvd.allgather(x).mul_(2).sum().backward()
    hvd.allreduce(x, compression=hvd.Compression.fp16).sum().backward()
    assert x.grad.tolist() == [2 + 2 + 1] * 2
    assert not hvd.synchronize(hvd.allreduce_async(x)).requires_grad
    assert hvd.allreduce_(x).grad_fn is None
    with torch.no_grad():
        assert not hvd.allreduce(x).requires_grad


@on_ranks(2)
def test_second_derivatives(rank, size):
    x = torch.tensor(rank + 1.0, requires_grad=True)
    (slope,) = torch.autograd.grad(hvd.allreduce(x, op=hvd.Sum) ** 3, x, create_graph=True)
    assert (slope, torch.autograd.grad(slope, x)[0]) == (2 * 3 * 3**2, 2 * 2 * 6 * 3)
