"""One version of a table, whose files the ranks divide."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.part import Part
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns, choose


@dataclasses.dataclass(frozen=True)
class Snapshot:
    name: str  # Equal on ranks that mean the same table.
    schema: pa.Schema
    files: Sequence[tuple[int, Any]] = dataclasses.field(
        repr=False
    )  # Each one's bytes, and what `read` takes.
    # From files, the wanted schema and the bytes of a batch, to current rows. It holds credentials.
    read: Callable[[list[Any], pa.Schema, int], Iterator[pa.RecordBatch]] = dataclasses.field(repr=False)


class SnapshotPart(Part):
    def __init__(self, snapshot: Snapshot, columns: Columns) -> None:
        self._snapshot = snapshot
        self._schema = pa.schema(map(snapshot.schema.field, choose(columns, snapshot.schema)))
        self._own: list[Any] = []

    def schema(self) -> pa.Schema:
        return self._schema

    def agree(self, peers: Peers) -> Steps[None]:
        """Ranks may have opened the table on either side of a commit, so the first one's files count."""
        names = yield self._snapshot.name
        sharers = [rank for rank, name in enumerate(names) if name == self._snapshot.name]
        files = (yield self._snapshot.files if peers.rank == sharers[0] else ())[sharers[0]]
        ends = list(itertools.accumulate(size + 1 for size, _ in files))
        self._own = [
            file
            for (size, file), end in zip(files, ends, strict=True)
            if sharers[(end - 1 - size // 2) * len(sharers) // ends[-1]] == peers.rank
        ]

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        return self._snapshot.read(self._own, self._schema, batch_bytes)
