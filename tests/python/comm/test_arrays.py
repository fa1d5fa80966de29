"""What is particular to NumPy arrays."""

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
