"""Dealing rows to virtual workers by their values, so that neither their order nor their ranks matter.

All rows are sorted by their lots (see lottery.py), and each virtual worker takes an even, consecutive range.
Lots are uniform, so one histogram of their top bits says in which bins a range lies. A rank is sent those
bins whole, and sorts them a chunk at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from roundel._comm import collectives
from roundel._comm.process_sets import global_process_set, native_of
from roundel._core import data as core
from roundel._data.contents import Contents
from roundel._data.identity import leaves_to_hash, values_of
from roundel._data.leaves import Leaf
from roundel._data.lottery import Lottery, Words
from roundel._data.memory import piece_bytes, release_unused
from roundel._data.reservoir import Piece, Reservoir, cut, size_of
from roundel._data.schema import conform
from roundel._data.shard import Shard, shard_of
from roundel._data.trade import Parcel, trade

_BINS = 1 << 16
_QUICK_BYTES = 32 << 20  # that are sorted at a time, while that makes few pieces
_MOST_BYTES = 1 << 30  # Arrow's offsets have 31 bits


class _Chunk(NamedTuple):
    rank: int
    start: int  # in the order of all rows
    stop: int


def shares(total: int, parts: int) -> list[int]:
    """Return sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def ranges_of(sizes: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def deal(shard: Shard, workers: int, columns: Sequence[str], seed: int) -> Shard:
    """Return the rows of this rank's even share of the virtual workers, one after another. Collective.

    No piece has rows of two of them. The given shard is used up.
    """
    contents = shard._contents
    peers, total = contents.peers, shard.total_rows
    sample = contents.any_row().take([0])
    contents.reservoir.make_room(contents.reservoir.resident)
    lottery, leaves = Lottery(contents), leaves_to_hash(contents, columns)
    peers.run(lottery.deal_lots(leaves, seed))

    histogram = np.zeros(_BINS + 1, np.int64)
    for lots in lottery.runs():
        histogram[1:] += np.bincount(_bins(lots), minlength=_BINS)
    histogram[0] = sum(piece.size for piece in contents.pieces) or sum(map(size_of, contents.batches()))
    histogram = collectives.allreduce(histogram, op=collectives.Sum)
    all_bytes, histogram[0] = int(histogram[0]) + 8 * total, 0
    firsts = histogram.cumsum()

    # Each run gives a piece to each chunk. Sizes that grow as the root of the bytes keep the pieces few.
    own_bytes = all_bytes // peers.size
    budget = min(max(own_bytes // 64, _QUICK_BYTES), contents.limit // 8)
    rows = max(min(max(budget, math.isqrt(own_bytes << 12)), _MOST_BYTES) * total // all_bytes, 1)
    ranges, by_rank = ranges_of(shares(total, workers)), ranges_of(shares(workers, peers.size))
    chunks = [
        _Chunk(rank, start, min(start + rows, ranges[worker].stop))
        for rank, own in enumerate(by_rank)
        for worker in own
        for start in ranges[worker][::rows]
    ]
    lowest = firsts.searchsorted([chunk.start for chunk in chunks], "right") - 1
    beyond = firsts.searchsorted([chunk.stop for chunk in chunks], "left")

    def rounds() -> Iterator[list[Parcel]]:
        for run in _runs(contents, lottery, rows):
            bins = _bins(run.column(-1).to_numpy())
            run, order = run.combine_chunks(), bins.argsort(kind="stable")
            starts, stops = (bins[order].searchsorted(ends).tolist() for ends in (lowest, beyond))
            spans = enumerate(zip(starts, stops, strict=True))
            yield [
                (chunks[i].rank, i, _taken(run, order[start:stop]))
                for i, (start, stop) in spans
                if stop > start
            ]

    reservoir, arrived = Reservoir(contents.limit // 2), dict[int, list[Piece]]()
    for index, batch in trade(native_of(global_process_set), rounds()):
        arrived.setdefault(index, []).append(reservoir.keep(batch))
    pieces: list[Piece] = []
    for index in sorted(arrived):
        table, skipped = pa.Table.from_batches(map(Piece.take, arrived.pop(index))), firsts[lowest[index]]
        order = _order_of(table, leaves)[chunks[index].start - skipped : chunks[index].stop - skipped]
        rows_in_order = _taken(table.remove_column(table.num_columns - 1), order)
        pieces += map(reservoir.keep, cut(rows_in_order, piece_bytes(contents.limit)))
    release_unused()
    counts = [sum(len(ranges[worker]) for worker in own) for own in by_rank]
    return shard_of(
        Contents(
            peers,
            reservoir,
            pieces,
            contents.schema,
            contents.profiles,
            counts,
            False,
            contents.limit,
            0,
            sample,
        )
    )


def _bins(lots: Words) -> np.ndarray:
    return (lots >> np.uint64(48)).astype(np.uint16)


def _runs(contents: Contents, lottery: Lottery, rows: int) -> Iterator[pa.Table]:
    """Yield this rank's rows, about so many at a time, with their lots as the last column."""
    held: list[pa.RecordBatch] = []
    first = end = 0
    batches = (conform(piece.take(), contents.schema) for piece in contents.pieces)
    for batch in itertools.chain(batches, [None]):
        if held and (batch is None or end - first >= rows):
            yield pa.Table.from_batches(held).append_column("lot", [lottery.lots(first, end)])
            held, first = [], end
        if batch is not None:
            held.append(batch)
            end += len(batch)
    contents.check()


def _taken(table: pa.Table, order: np.ndarray) -> pa.RecordBatch:
    (batch,) = table.take(order).combine_chunks().to_batches()
    return batch


def _order_of(table: pa.Table, leaves: list[Leaf]) -> np.ndarray:
    lots = table.column(-1).to_numpy()
    order = lots.argsort()
    if np.diff(lots[order]).all():
        return order  # type: ignore[no-any-return]
    # Among billions of rows two may draw one lot. Their own hashes then decide.
    (batch,) = table.remove_column(table.num_columns - 1).combine_chunks().to_batches()
    hashes = np.empty((len(batch), 3), np.uint64)
    core.hash_rows(
        [values_of(batch, leaf) for leaf in leaves], [leaf.tensor or () for leaf in leaves], hashes
    )
    return np.lexsort((hashes[:, 0], hashes[:, 1], lots))
