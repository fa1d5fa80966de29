"""Collectives on Python objects."""

import threading

import pytest

import roundel.numpy as hvd
from support.ranks import on_ranks


@on_ranks(1, 3)
def test_ranks_may_pass_objects_of_different_types(rank, size):
    root = size - 1
    offset = 10 * rank
    mine = {"add": lambda x: x + offset} if rank == root else None
    received = hvd.broadcast_object(mine, root)
    assert received["add"](1) == 1 + 10 * root
    assert (received is mine) == (rank == root)
    assert hvd.broadcast_object(rank, name="named") == 0
    objects = [None, "text", {"a": b"x" * 1_000_000}][:size]
    assert hvd.allgather_object(objects[rank]) == hvd.allgather_object(objects[rank], name="named") == objects


@on_ranks(2)
def test_an_object_that_cannot_be_pickled_raises_everywhere(rank, size):
    for collective in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(hvd.HorovodInternalError if rank else TypeError, match="pickle"):
            collective(None if rank else threading.Lock())
    with pytest.raises(ValueError, match="root_rank must be a rank, not None"):
        hvd.broadcast_object(1, None)
    assert hvd.allgather_object(rank) == [0, 1]


@pytest.mark.exhaustive
@on_ranks(2)
def test_an_object_may_exceed_two_gibibytes(rank, size):
    length = 2**31 + 5
    received = hvd.broadcast_object(None if rank else bytes(length - 1) + b"z")
    assert (len(received), received[-1:]) == (length, b"z")
