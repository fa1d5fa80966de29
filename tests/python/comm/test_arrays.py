"""What is particular to NumPy arrays."""

import inspect
import pickle

import numpy as np
import pytest

import roundel.numpy as hvd
from support.ranks import on_ranks


@on_ranks(2)
def test_any_layout_and_byte_order_gives_the_same_values(rank, size):
    base = np.arange(12.0).reshape(3, 4)
    # Each rank lays the same values out in its own way.
    layouts = [base.copy(), np.asfortranarray(base), base.astype(">f8"), np.repeat(base, 2, 1)[:, ::2]]
    for mine in np.roll(np.arange(4), rank):
        array = layouts[mine]
        assert (hvd.allreduce(array, op=hvd.Sum) == 2 * base).all()
        assert (hvd.allgather(array) == np.vstack([base, base])).all()
        assert hvd.allreduce_(array, op=hvd.Sum) is array
        assert (array == 2 * base).all()
    assert hvd.allreduce(np.float32(rank)) == 0.5
    assert hvd.allreduce(np.array(rank), op=hvd.Max).shape == ()
    gathered = hvd.allgather(np.broadcast_to(np.int8(rank), 2))
    gathered += 1
    assert gathered.tolist() == [1, 1, 2, 2]


@on_ranks(1)
def test_what_is_no_array_of_numbers_is_refused(rank, size):
    for array in (np.array(["a"]), np.array([None]), np.zeros(1, "M8[s]"), np.zeros(1, np.longdouble)):
        with pytest.raises(ValueError, match="do not support the dtype"):
            hvd.allreduce(array)
    for other in (1.5, [1], (0, 11, (1,))):
        for collective in (hvd.allreduce, hvd.allreduce_, hvd.allgather):
            with pytest.raises(TypeError, match="torch tensors or NumPy arrays"):
                collective(other)
    frozen = np.ones(1)
    frozen.flags.writeable = False
    assert hvd.allreduce(frozen) == 1
    for collective in (hvd.allreduce_, hvd.allreduce_async_):
        with pytest.raises(ValueError, match="writable"):
            collective(frozen)


@on_ranks(2)
def test_a_pair_trades_large_parts_of_unequal_sizes(rank, size):
    for rows in ([70_001, 65_536], [65_536, 300_007], [229_376, 229_376]):
        parts = [np.arange(count, dtype=np.float32) + owner for owner, count in enumerate(rows)]
        assert np.array_equal(hvd.allgather(parts[rank]), np.concatenate(parts))
        whole = np.arange(sum(rows), dtype=np.float32)
        assert np.array_equal(hvd.allreduce(whole, op=hvd.Sum), 2 * whole)  # on the same trays
        share = np.array_split(whole, 2)[rank]
        assert np.array_equal(hvd.reducescatter(whole * (rank + 1), op=hvd.Sum), 3 * share)
        sent = [np.split(whole + owner, [rows[owner]]) for owner in range(2)]
        received, _ = hvd.alltoall(whole + rank, [len(each) for each in sent[rank]])
        assert np.array_equal(received, np.concatenate([own[rank] for own in sent]))


@on_ranks(2)
def test_allreduce_in_place_is_a_function_like_the_others(rank, size):
    assert pickle.loads(pickle.dumps(hvd.allreduce_)) is hvd.allreduce_
    assert list(inspect.signature(hvd.allreduce_).parameters)[:3] == ["tensor", "average", "name"]
    for keywords, expected in (({}, 1.5), ({"op": hvd.Sum}, 3), ({"op": hvd.Max}, 2), ({"name": "a"}, 1.5)):
        values = np.array([rank + 1.0])
        assert hvd.allreduce_(values, **keywords) is values and values == expected
    values.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        hvd.allreduce_(values)
    with pytest.raises(hvd.HorovodInternalError, match="disagree on the op"):
        hvd.allreduce_(np.zeros(1), op=[hvd.Sum, hvd.Average][rank])
