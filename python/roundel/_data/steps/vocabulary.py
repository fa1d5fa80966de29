"""Vocabulary, and counting values over all ranks within a limit."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from roundel._comm.collectives import alltoall
from roundel._core import data as core
from roundel._data.encoding import NUMBERS, TEXT
from roundel._data.leaves import Kind, Leaf, innermost, is_list, with_values
from roundel._data.peers import Peers, Steps
from roundel._data.reservoir import Piece, Reservoir
from roundel._data.spill import deserialize, serialize
from roundel._data.steps.step import Learner, Record, Step, plain

_NAMES = ["value", "count"]
_WORKING_COPIES = 16  # Of the counts that are merged at once, in hash tables and messages.


def _keys(name: str, values: pa.Array) -> pa.Array:
    """Text, or int64. pandas makes floats of integers that have a null among them."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    elif not pa.types.is_integer(values.type) and not pa.types.is_boolean(values.type):
        return values.cast(pa.large_string())
    try:
        return values.cast(pa.int64(), safe=pa.types.is_floating(values.type))
    except pa.ArrowInvalid as error:
        raise ValueError(f"Vocabulary takes text or integers, but in column {name!r}: {error}") from None


def _merged(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
    if not (batches := list(batches)):
        return []
    sums = pa.Table.from_batches(batches).group_by("value", use_threads=False).aggregate([("count", "sum")])
    return list(pa.table([sums["value"], sums["count_sum"]], _NAMES).combine_chunks().to_batches())


def _most_frequent(batches: list[pa.RecordBatch], count: int) -> list[pa.RecordBatch]:
    if not batches:
        return []
    table = pa.Table.from_batches(batches)
    order = pc.sort_indices(table, [("count", "descending"), ("value", "ascending")])
    return list(table.take(order[:count]).to_batches())


def _by_hash(batch: pa.RecordBatch, parts: int, word: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    core.hash_rows([batch.column(0)], [()], hashes := np.empty((len(batch), 3), np.uint64))
    owners = (hashes[:, word] % np.uint64(parts)).astype(np.int64)
    order = owners.argsort()
    for part, rows in enumerate(np.split(order, np.bincount(owners, minlength=parts).cumsum()[:-1])):
        if len(rows):
            yield part, batch.take(rows)


class _Counts(Learner):
    """Each batch's counts may spill. They are added up by shares of their hashes, each on one rank."""

    def __init__(self, name: str, kept: int, limit: int) -> None:
        self._name, self._kept, self._limit = name, kept, max(limit, 1 << 16)
        self._reservoir = Reservoir(self._limit // 4)
        self._pieces: list[Piece] = []

    def add(self, column: pa.Array, leaf: Leaf, kind: str) -> None:
        if len(values := _keys(self._name, innermost(plain(column, leaf))).drop_null()):
            counts = pa.RecordBatch.from_arrays(pc.value_counts(values).flatten(), _NAMES)
            self._pieces.append(self._reservoir.keep(counts))

    def finish(self, peers: Peers) -> Steps[Record]:
        size = sum(piece.size for piece in self._pieces)
        rounds = max((yield size * _WORKING_COPIES // self._limit + 1))
        shares: list[list[Piece]] = [[] for _ in range(rounds)]
        while self._pieces:
            for share, batch in _by_hash(self._pieces.pop().take(), rounds, 0):
                shares[share].append(self._reservoir.keep(batch))
        best: list[pa.RecordBatch] = []
        for pieces in shares:
            counts = _merged(piece.take() for piece in pieces)
            if peers.size > 1:
                counts = yield from _exchanged(counts, peers)
            best = _most_frequent([*best, *counts], self._kept)
        everyone = yield [serialize(batch) for batch in best]
        best = _most_frequent([deserialize(each) for own in everyone for each in own], self._kept)
        return {"values": [value for batch in best for value in batch.column(0).to_pylist()]}


def _exchanged(counts: list[pa.RecordBatch], peers: Peers) -> Steps[list[pa.RecordBatch]]:
    messages: list[list[pa.Buffer]] = [[] for _ in range(peers.size)]
    for owner, own in (each for batch in counts for each in _by_hash(batch, peers.size, 1)):
        messages[owner].append(serialize(own))
    outgoing = np.frombuffer(b"".join(each for own in messages for each in own), np.uint8)
    yield None  # A rank that has failed says so here, rather than leave the others in the exchange.
    incoming, _ = alltoall(outgoing, [sum(map(len, own)) for own in messages])
    stream, received = pa.BufferReader(pa.py_buffer(incoming)), []
    while stream.tell() < len(incoming):
        received.append(deserialize(stream))
    return _merged(received)


class Vocabulary(Step):
    """Turns text or integers, also within lists, into `int64` codes below `size`.

    The codes from 1 go by falling frequency in the training rows, and then by value. 0 is null or unknown,
    and a null list is empty. In a fitted model's step, `fitted[column]["values"]` has the values from code 1.
    """

    __module__ = "roundel"

    def __init__(self, *columns: str, size: int) -> None:
        super().__init__(*columns)
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 2:
            raise ValueError(f"Vocabulary's size must be an integer of at least 2, not {size!r}")
        self.size = int(size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_codes"}

    def _options(self) -> dict[str, Any]:
        return {"size": self.size}

    def _check(self, leaf: Leaf, kind: str) -> str | None:
        return (
            None
            if kind in (TEXT, NUMBERS) and leaf.kind not in (Kind.VECTOR, Kind.BYTES)
            else "text or integers"
        )

    def _continued(self, old: Record, new: Record) -> Record:
        return old | {"values": list(dict.fromkeys(old["values"] + new["values"]))[: self.size - 1]}

    def _learner(self, name: str, limit: int) -> Learner:
        return _Counts(name, self.size - 1, limit)

    def _applied(self, name: str, record: Record, column: pa.Array, leaf: Leaf) -> pa.Array:
        tables = vars(self).setdefault("_codes", {})
        if name not in tables:
            tables[name] = core.Codes(pa.array(record["values"], None if record["values"] else pa.int64()))

        def coded(array: pa.Array) -> pa.Array:
            if is_list(array.type):
                return with_values(array, coded(array.flatten()), keeps_nulls=False)
            tables[name].look_up(_keys(name, array), codes := np.empty(len(array), np.int64))
            return pa.array(codes)

        return coded(plain(column, leaf))
