"""The backend's collectives give what Gloo's give, and refuse bad input clearly."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

from roundel import HorovodInternalError
from support.backend import on_backend

ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of reduction gives the same bits."""
    drawn = torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed))
    return (drawn + 1j * (drawn % 3)).to(dtype) if dtype.is_complex else drawn.to(dtype)


def every_collective(rank, size, dtype, call):
    """Return what each collective leaves on this rank."""
    warnings.simplefilter("ignore", FutureWarning)
    root = size - 1

    def mine(*shape, seed=0):
        return values(rank + 10 * seed, *shape, dtype=dtype)

    def room(*shape):
        return torch.zeros(shape, dtype=dtype)

    left = {}
    call(dist.all_reduce, left.setdefault("all_reduce", mine(4, 3)))
    call(dist.all_reduce, left.setdefault("all_reduce scalar", mine()))
    call(dist.all_reduce, left.setdefault("all_reduce empty", mine(0, 2)))
    call(dist.all_reduce_coalesced, left.setdefault("all_reduce_coalesced", [mine(3), mine(2, 2)]))
    call(dist.broadcast, left.setdefault("broadcast", mine(4, 3)), root)
    call(dist.all_gather, left.setdefault("all_gather", [room(2, 3) for _ in range(size)]), mine(2, 3))
    call(dist.all_gather_into_tensor, left.setdefault("all_gather_into", room(2 * size, 3)), mine(2, 3))
    nested = left.setdefault("all_gather_coalesced", [[room(3), room(2, 2)] for _ in range(size)])
    call(dist.all_gather_coalesced, nested, [mine(3), mine(2, 2)])
    pieces = [mine(3, seed=i) for i in range(size)]
    call(dist.scatter, left.setdefault("scatter", room(3)), pieces if rank == root else None, root)
    call(dist.all_to_all_single, left.setdefault("all_to_all_single", room(2 * size, 3)), mine(2 * size, 3))
    sent, received = [(rank + to) % 3 for to in range(size)], [(by + rank) % 3 for by in range(size)]
    uneven = left.setdefault("all_to_all_single uneven", room(sum(received), 2))
    call(dist.all_to_all_single, uneven, mine(sum(sent), 2), received, sent)
    if not dtype.is_complex:
        call(dist.reduce, reduced := mine(5), root)
        left["reduce"] = reduced if rank == root else None
        slots = left.setdefault("gather", [room(3) for _ in range(size)] if rank == root else None)
        call(dist.gather, mine(3), slots, root)
        call(dist.reduce_scatter, left.setdefault("reduce_scatter", room(3)), pieces)
        call(
            dist.reduce_scatter_tensor,
            left.setdefault("reduce_scatter_tensor", room(2, 3)),
            mine(2 * size, 3),
        )
    call(dist.barrier)
    return left


def caller(group, manner):
    def call(collective, *args):
        work = collective(*args, group=group, async_op=manner != "blocking")
        if manner == "future" and isinstance(work, dist.Work):
            work = work.get_future()
        if manner != "blocking":
            work.wait()

    return call


@on_backend(1, 2, 3)
def test_every_collective_matches_gloo(rank, size):
    gloo = dist.new_group(backend="gloo")
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64):
        expected = every_collective(rank, size, dtype, caller(gloo, "blocking"))
        for manner in ("blocking", "work", "future"):
            assert_close(every_collective(rank, size, dtype, caller(None, manner)), expected, rtol=0, atol=0)


@on_backend(3)
def test_every_reduction(rank, size):
    gloo = dist.new_group(backend="gloo")
    cases = [
        *itertools.product(ARITHMETIC, [torch.float64, torch.float16, torch.int32, torch.uint8, torch.bool]),
        *itertools.product(BITWISE, [torch.int64, torch.uint8, torch.bool]),
    ]
    for op, dtype in cases:
        ours, theirs = values(rank, size * 4, dtype=dtype), values(rank, size * 4, dtype=dtype)
        share, at_root, kept = torch.empty(4, dtype=dtype), ours.clone(), ours.clone()
        dist.reduce_scatter(share, list(ours.chunk(size)), op)
        dist.reduce(at_root, 1, op)
        dist.all_reduce(ours, op)
        dist.all_reduce(theirs, op, gloo)
        assert_close(
            [ours, share, at_root], [theirs, theirs.chunk(size)[rank], theirs if rank == 1 else kept]
        )

    dist.all_reduce(mean := torch.tensor([rank * 2.0]), ReduceOp.AVG)
    dist.all_reduce(weighted := torch.tensor([2.0]), dist._make_nccl_premul_sum(rank + 0.5))
    assert (mean.item(), weighted.item()) == (2, 9)


@on_backend(3)
def test_uneven_lists(rank, size):
    gathered = [torch.empty(count) for count in range(size)]
    dist.all_gather(gathered, values(rank, rank))
    assert_close(gathered, [values(count, count) for count in range(size)])

    dist.reduce_scatter(share := torch.empty(rank), [values(count, count) for count in range(size)])
    assert_close(share, values(rank, rank) * size)

    received = [torch.empty(by, rank + 1) for by in range(size)]
    dist.all_to_all(received, [values(10 * rank + to, rank, to + 1) for to in range(size)])
    assert_close(received, [values(10 * by + rank, by, rank + 1) for by in range(size)])


@on_backend(2)
def test_unusual_tensors(rank, size):
    base = values(rank, 4, 6)
    dist.all_reduce(base.T[::2])
    expected = values(rank, 4, 6)
    expected[:, ::2] = (values(0, 4, 6) + values(1, 4, 6))[:, ::2]
    assert_close(base, expected)

    dist.broadcast(expanded := torch.ones(1).expand(3) if rank == 0 else torch.zeros(3), 0)
    dist.broadcast(reshaped := torch.tensor(7.0) if rank == 0 else torch.zeros(1, 1), 0)
    assert (expanded.tolist(), reshaped.item()) == ([1, 1, 1], 7)

    dist.all_gather(
        tiny := [torch.zeros(2, dtype=torch.float8_e4m3fn) for _ in range(2)],
        tiny[0].float().add(rank).to(tiny[0].dtype),
    )
    assert [each.float().tolist() for each in tiny] == [[0, 0], [1, 1]]

    weight = torch.nn.Parameter(torch.full((2,), rank + 1.0))
    loss = (weight * weight).sum()
    dist.all_gather(outputs := [torch.empty(2), torch.empty(2)], weight)
    dist.all_reduce(weight)
    loss.backward()  # a collective does not count as a change that autograd must refuse
    assert weight.tolist() == [3, 3] and not outputs[0].requires_grad

    with torch.inference_mode():
        dist.all_gather(
            outputs := [torch.empty(1), torch.empty(1)], torch.ones(1), async_op=True
        ).get_future().wait()
    assert torch.cat(outputs).tolist() == [1, 1]


@on_backend(3)
def test_sparse_allreduce(rank, size):
    dense = [values(each, 6, 2) * (values(each + 5, 6, 1) > 2) * (each != 1) for each in range(size)]
    mine = dense[rank].to_sparse(1)
    (result,) = dist.all_reduce(mine, async_op=True).get_future().wait()
    assert result.is_coalesced()
    assert_close([result.to_dense(), mine.to_dense()], [sum(dense)] * 2)


@on_backend(3)
def test_objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * each} for each in range(size)]
    dist.gather_object(rank, at_root := [None] * size if rank == 1 else None, 1)
    assert at_root == ([0, 1, 2] if rank == 1 else None)
    dist.broadcast_object_list(shared := [rank, "y" * 100_000 * rank], 2)
    assert shared == [2, "y" * 200_000]
    dist.scatter_object_list(mine := [None], ["a", ("b",), None] if rank == 0 else None)
    assert mine == [["a", ("b",), None][rank]]
    if rank == 0:
        dist.send_object_list([1, "two"], 2)
    elif rank == 2:
        dist.recv_object_list(received := [None, None], 0)
        assert received == [1, "two"]


@on_backend(2)
def test_coalescing_manager(rank, size):
    for device in (None, torch.device("cpu")):
        sums, gathered, shares = [torch.ones(2), torch.ones(3)], torch.empty(2), torch.empty(1)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in sums:
                dist.all_reduce(tensor)
        manager.wait()
        with dist._coalescing_manager(device=device):
            dist.all_gather_into_tensor(gathered, torch.tensor([rank + 1.0]))
        with dist._coalescing_manager(device=device):
            dist.reduce_scatter_tensor(shares, gathered)
        assert torch.cat([*sums, gathered, shares]).tolist() == [2] * 5 + [1, 2, 2 * (rank + 1)]


@on_backend(2)
def test_short_forms_of_the_group_methods(rank, size):
    group, mine = dist.group.WORLD, torch.tensor([rank + 1.0])
    group.allreduce(total := mine.clone()).wait()
    group.allreduce(most := mine.clone(), ReduceOp.MAX).wait()
    group.allreduce([least := mine.clone()], op=ReduceOp.MIN).wait()
    group.broadcast(shared := mine.clone(), root=1).wait()
    group.reduce(reduced := mine.clone(), 1, ReduceOp.SUM).wait()
    group.allgather(everyone := [torch.empty(1), torch.empty(1)], mine).wait()
    group.scatter(part := torch.empty(1), everyone if rank == 1 else [], 1).wait()
    group.barrier().wait()
    found = torch.cat([total, most, least, shared, reduced, *everyone, part]).tolist()
    assert found == [3, 2, 1, 2, 1 + 2 * rank, 1, 2, rank + 1]


@on_backend(2)
def test_bad_input_is_named_and_leaves_the_group_usable(rank, size):
    with pytest.raises(HorovodInternalError, match=r"rank 0: \[2\]; rank 1: \[3\]"):
        dist.all_reduce(torch.ones(2 + rank))
    with pytest.raises(HorovodInternalError, match="rank 0: float32; rank 1: int64"):
        dist.broadcast(torch.tensor([[1.0], [1]][rank]), 0)
    with pytest.raises(HorovodInternalError, match="root rank"):
        dist.reduce(torch.ones(1), rank)
    with pytest.raises(HorovodInternalError, match="rank 0: allreduce; rank 1: barrier"):
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    with pytest.raises(HorovodInternalError, match=f"rank {1 - rank} sent {3 - rank} elements"):
        dist.all_gather([torch.empty(2 + rank)] * 2, torch.ones(2 + rank))
    with pytest.raises(ValueError, match="has 3 tensors, but the group has 2 ranks"):
        dist.all_gather([torch.empty(1)] * 3, torch.ones(1))
    with pytest.raises(ValueError, match="must have 4 elements, not 5"):
        dist.all_gather_into_tensor(torch.empty(5), torch.ones(2))
    with pytest.raises(ValueError, match="3 rows cannot be split equally"):
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
    with pytest.raises(ValueError, match=r"BAND is not defined for torch\.float32"):
        dist.all_reduce(torch.ones(1), ReduceOp.BAND)
    with pytest.raises(ValueError, match="only be reduced with"):
        dist.all_reduce(torch.ones(1).to_sparse(), ReduceOp.MAX)
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        dist.group.WORLD.broadcast(torch.ones(1), 2)
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 2
