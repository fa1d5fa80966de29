"""Sending record batches between ranks, in rounds of bounded size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from roundel import _core
from roundel._comm.calls import Call, Kind, run
from roundel._data.reservoir import compact
from roundel._data.spill import deserialize, serialize

Parcel = tuple[int, int, pa.RecordBatch]  # the rank that it is for, a tag, and the rows

_TAG_BYTES = 8


def trade(
    world: _core.ProcessSet, rounds: Iterable[Sequence[Parcel]]
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield what the ranks send to this one, with its tag, and each sender's in order. Collective."""
    rounds = iter(rounds)
    while True:
        parcels = next(rounds, None)
        if not run(Call(Kind.ALLREDUCE, [np.array([parcels is not None], np.int32)]), world).tensors[0][0]:
            return
        by_rank: list[list[np.ndarray]] = [[] for _ in world.ranks]
        for target, tag, batch in parcels or ():
            if target == world.index:
                yield tag, batch
            else:
                pieces = tag.to_bytes(_TAG_BYTES, "little"), serialize(compact(batch))
                by_rank[target] += [np.frombuffer(each, np.uint8) for each in pieces]
        sizes = [sum(map(len, own)) for own in by_rank]
        outgoing = np.concatenate([np.empty(0, np.uint8), *(each for own in by_rank for each in own)])
        del parcels, by_rank
        (incoming,), _ = run(Call(Kind.ALLTOALL, [outgoing], splits=sizes), world)
        stream = pa.BufferReader(pa.py_buffer(incoming))
        while stream.tell() < len(incoming):
            yield int.from_bytes(stream.read(_TAG_BYTES), "little"), deserialize(stream)
