"""Reading shards back, in this process or on several ranks."""

import numpy as np
import pyarrow as pa

import roundel


def numbered(start, stop, chunks=None):
    """A table whose `x` follows from its `id`, in chunks of the given sizes."""
    ids = np.arange(start, stop)
    table = pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(np.repeat(ids, 3).astype("f"), 3)})
    if chunks is None:
        return table
    ends = np.cumsum(chunks)
    return pa.concat_tables(table.slice(end - size, size) for size, end in zip(chunks, ends, strict=True))


def whole(data, columns=None, **options):
    """All of `data` as one NumPy batch."""
    shard = data if isinstance(data, roundel.Shard) else roundel.Shard(data)
    (batch,) = shard.loader(shard.num_rows, columns, format="numpy", **options)
    return batch


def as_lists(batch):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}


def ids_by_batch(loader):
    return [batch["id"].tolist() for batch in loader]


def ids_of(loader):
    return flat(ids_by_batch(loader))


def flat(lists):
    return [item for items in lists for item in items]


def on_ranks(size, function):
    """The results of `function(rank)` in a new group."""

    def work():
        from roundel._comm import state

        state.init()
        return function(state.rank())

    return roundel.run(work, num_proc=size)


def error_of(function, *args, **options):
    """The message of the error that the call raises, for a rank to hand back."""
    try:
        function(*args, **options)
    except (ValueError, TypeError, OSError) as error:
        return str(error)
    return None
