"""Asynchronous calls make progress by themselves, and never hold up their caller."""

import datetime
import threading
import time

import pytest
import torch
import torch.distributed as dist

from roundel import HorovodInternalError
from support.backend import on_backend, run_on_backend

MOMENT = datetime.timedelta(milliseconds=50)


@on_backend(2)
def test_a_call_returns_before_its_peer_makes_it(rank, size):
    total, token = torch.ones(1), torch.ones(1)
    if rank == 1:
        dist.recv(token, 0)
        dist.all_reduce(total)
    else:
        work = dist.all_reduce(total, async_op=True)
        future = work.get_future()
        assert not work.is_completed() and not future.done()
        with pytest.raises(HorovodInternalError, match=r"did not end within 0\.05 s"):
            work.wait(MOMENT)
        dist.send(token, 1)
        assert future.wait()[0] is total and work.is_completed() and work.result()[0] is total
    assert total.item() == 2


def leave_calls_behind(rank, size):
    total = torch.ones(1)
    if rank == 0:
        dist.all_reduce(total, async_op=True)
        dist.recv(total, 1)
    else:
        dist.all_reduce(total)
        dist.send(total * 2, 0)
    dist.all_reduce(total, async_op=True)  # destroying the group finishes this one
    return total


def test_a_call_that_nobody_waits_for_still_runs():
    assert [total.item() for total in run_on_backend(leave_calls_behind, 2)] == [6, 6]


@on_backend(2)
def test_ranks_may_start_and_wait_in_different_orders(rank, size):
    groups = [dist.group.WORLD, dist.new_group()]
    totals = [[torch.full((2,), float(i)) for i in range(20)] for _ in groups]
    works = [
        dist.all_reduce(total, group=groups[which], async_op=True)
        for which in (rank, 1 - rank)
        for total in totals[which]
    ]
    for work in works[:: 1 - 2 * rank]:
        work.wait()
    assert [[total[0].item() for total in each] for each in totals] == [[2 * i for i in range(20)]] * 2


@on_backend(2)
def test_callbacks_may_wait_for_further_collectives(rank, size):
    def double(future, depth):
        later = dist.all_reduce(future.value()[0], async_op=True).get_future()
        return later.then(lambda done: double(done, depth - 1)).wait() if depth else later.wait()

    first = dist.all_reduce(torch.ones(1), async_op=True)
    assert first.get_future().then(lambda done: double(done, 3)).wait()[0].item() == 32


@on_backend(2)
def test_a_future_made_in_backward_does_not_hold_backward_up(rank, size):
    weight, total, futures = torch.ones(1, requires_grad=True), torch.ones(1), []
    weight.register_hook(lambda _: futures.append(dist.all_reduce(total, async_op=True).get_future()))
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    weight.sum().backward()
    if rank == 0:
        dist.send(torch.ones(1), 1)
    assert futures[0].wait()[0].item() == 2


@on_backend(2)
def test_an_error_reaches_the_work_and_its_future(rank, size):
    work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="disagree on the shape"):
        work.get_future().wait()
    with pytest.raises(HorovodInternalError, match="disagree on the shape"):
        work.wait()
    assert not work.is_success()


@on_backend(2, env={"ROUNDEL_TIMEOUT": "2"})
def test_waiting_in_the_background_is_no_deadlock(rank, size):
    total = torch.ones(1)
    if rank == 0:
        work = dist.all_reduce(total, async_op=True)
        time.sleep(5)  # longer than it takes to find a deadlock
        dist.send(torch.ones(1), 1)
        work.wait()
    else:
        dist.recv(torch.empty(1), 0)
        dist.all_reduce(total)
    assert total.item() == 2


@on_backend(2)
def test_destroying_a_group_ends_its_threads(rank, size):
    before = threading.active_count()
    group = dist.new_group()
    dist.barrier(group, async_op=True).get_future().wait()
    unanswered = dist.irecv(torch.empty(1), group=group).get_future()
    assert threading.active_count() >= before + 2
    dist.barrier()
    dist.destroy_process_group(group)
    assert threading.active_count() == before and unanswered.done()
    with pytest.raises(HorovodInternalError, match="has been destroyed"):
        group.barrier()


@on_backend(3)
def test_messages_match_by_source_and_tag(rank, size):
    if rank != 0:
        for tag in (1, 2):
            dist.send(torch.full((2, 3), 10.0 * rank + tag).T, 0, tag=tag)
        return
    dist.recv(first := torch.empty(6), 2, tag=2)
    sources = [dist.recv(torch.empty(6), tag=1) for _ in range(2)]
    (last,) = dist.irecv(torch.zeros(4, 4)[:, ::2], 1, tag=2).get_future().wait()
    assert first.tolist() == [22] * 6 and sorted(sources) == [1, 2]
    assert last.flatten().tolist() == [12] * 6 + [0] * 2


@on_backend(3)
def test_a_ring_of_large_messages(rank, size):
    mine, theirs = torch.full((1 << 21,), rank), torch.empty(1 << 21, dtype=torch.int64)
    after, before = (rank + 1) % size, (rank - 1) % size
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, theirs, before), dist.P2POp(dist.isend, mine, after)]
    ):
        work.wait()
    assert theirs.eq(before).all()

    work = dist.irecv(mine, after)
    dist.isend(theirs, before).wait()
    while not work.is_completed():
        time.sleep(0.01)
    assert mine.eq(rank).all()


@on_backend(2)
def test_messages_that_do_not_come_or_fit(rank, size):
    with pytest.raises(
        HorovodInternalError, match=rf"after 0\.05 s waiting for .* tag 7 from rank {1 - rank}"
    ):
        dist.irecv(torch.empty(1), 1 - rank, tag=7).wait(MOMENT)
    dist.send(torch.ones(3), 1 - rank)
    with pytest.raises(HorovodInternalError, match=f"rank {1 - rank} sent 12 bytes"):
        dist.recv(torch.empty(2), 1 - rank)


@on_backend(3)
def test_monitored_barrier_names_who_is_missing(rank, size):
    dist.group.WORLD.monitored_barrier()
    if rank == 0:
        with pytest.raises(HorovodInternalError, match=r"ranks \[1, 2\] did not reach"):
            dist.group.WORLD.monitored_barrier(MOMENT, wait_all_ranks=True)
    dist.barrier()
