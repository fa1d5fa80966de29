"""Blocks of rows, wherever they are kept: dividing them exactly, and passes over one shard's."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import ray

from roundel._data.part import share_of


class Block(Protocol):
    @property
    def rows(self) -> int: ...

    def read(self, columns: Sequence[str]) -> pa.Table: ...

    def opened(self) -> "Block":
        """Return a block that can be read without Ray, which a `DataLoader`'s workers must not use."""


@dataclasses.dataclass(frozen=True)
class StoredBlock:
    """An Arrow stream in Ray's object store."""

    rows: int
    reference: Any
    keeper: Any  # the actor that owns it, and lives as long as it is referred to

    def read(self, columns: Sequence[str]) -> pa.Table:
        return self.opened().read(columns)

    def opened(self) -> Block:
        try:
            return MappedBlock(self.rows, pa.py_buffer(ray.get(self.reference)))
        except ray.exceptions.ObjectLostError as error:
            raise RuntimeError(
                "some of the dataset's rows were lost with the Ray node or the driver that held them; "
                "call from_spark again, with fs_directory if they must outlive those"
            ) from error


@dataclasses.dataclass(frozen=True)
class MappedBlock:
    """An Arrow stream, read in place from this node's object store."""

    rows: int
    stream: pa.Buffer

    def read(self, columns: Sequence[str]) -> pa.Table:
        return pa.ipc.open_stream(self.stream).read_all().select(columns)

    def opened(self) -> Block:
        return self


@dataclasses.dataclass(frozen=True)
class ParquetBlock:
    """One row group."""

    rows: int
    files: Any  # an fsspec file system
    path: str
    group: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        import pyarrow.parquet as pq

        # An fsspec object belongs to the process that made it, and a copy to the one that makes the copy.
        files = type(self.files)(*self.files.storage_args, **self.files.storage_options)
        with files.open(self.path) as file:
            return pq.ParquetFile(file).read_row_group(self.group, columns).select(columns)

    def opened(self) -> Block:
        return self


@dataclasses.dataclass(frozen=True)
class Span:
    """Some consecutive rows of a block."""

    block: Block
    start: int
    rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        return self.block.read(columns).slice(self.start, self.rows)


def share(spans: Sequence[Span], index: int, count: int) -> Iterator[Span]:
    """Yield part `index` of `count` consecutive parts, which differ by at most one row."""
    for place, start, stop in share_of([span.rows for span in spans], index, count):
        yield Span(spans[place].block, spans[place].start + start, stop - start)


class Rows:
    """With a `seed`, each pass takes the blocks, and the rows in each, in a new order."""

    def __init__(self, schema: pa.Schema, spans: Sequence[Span], seed: int | None, index: int) -> None:
        self.schema = schema
        self.seed = seed
        self._spans = [Span(span.block.opened(), span.start, span.rows) for span in spans]
        self._index = index  # so that shards of one size get different orders
        self._passes = 0

    def in_order(self, columns: Sequence[str]) -> pa.RecordBatchReader:
        batches = (batch for span in self._spans for batch in span.read(columns).to_batches())
        return pa.RecordBatchReader.from_batches(pa.schema(map(self.schema.field, columns)), batches)

    def next_pass(
        self, columns: Sequence[str], size: int, part: int = 0, parts: int = 1, salt: int = 0
    ) -> Iterator[pa.Table]:
        """Return tables of `size` rows, and a last one that may be shorter, from one of `parts` parts."""
        self._passes += 1
        spans = list(share(self._spans, part, parts))
        if self.seed is None:
            return _regrouped((span.read(columns) for span in spans), size)
        random = np.random.default_rng([self.seed, self._index, self._passes, salt])
        reordered = (spans[place] for place in random.permutation(len(spans)))
        return _regrouped(
            (span.read(columns).take(random.permutation(span.rows)) for span in reordered), size
        )


def _regrouped(tables: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    rest: pa.Table | None = None
    for table in tables:
        rest = table if rest is None else pa.concat_tables([rest, table])
        whole = len(rest) - len(rest) % size
        for start in range(0, whole, size):
            yield rest.slice(start, size)
        rest = rest.slice(whole) if whole < len(rest) else None
    if rest is not None:
        yield rest
