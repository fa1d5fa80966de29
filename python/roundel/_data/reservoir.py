"""A rank's Arrow data: in memory up to a limit, and past that on disk."""

import weakref
from collections.abc import Container, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.leaves import is_same, is_simple
from roundel._data.memory import release_unused
from roundel._data.spill import BatchFile, open_spill_file


def size_of(batch: pa.RecordBatch) -> int:
    """The bytes that grow with the rows. A dictionary is left out, since all slices share it."""
    rows, bits = batch.num_rows, 0
    for index, type in enumerate(batch.schema.types):
        if is_simple(type) or pa.types.is_dictionary(type):
            bits += rows * type.bit_width
        else:
            bits += 8 * batch.column(index).nbytes
    return int(bits + 7) // 8


def cut(batch: pa.RecordBatch, max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Slices of about `max_bytes` at most, none empty."""
    rows = max(1, batch.num_rows * max_bytes // max(1, size_of(batch)))
    for start in range(0, batch.num_rows, rows):
        yield batch if rows >= batch.num_rows else batch.slice(start, rows)


def compact(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drops the unused entries of large dictionaries, which would be written again with every slice."""
    if not any(map(pa.types.is_dictionary, batch.schema.types)):
        return batch
    columns = batch.columns
    for i, column in enumerate(columns):
        if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
            used = column.indices.dictionary_encode()
            columns[i] = pa.DictionaryArray.from_arrays(
                used.indices.cast(column.type.index_type),
                pc.take(column.dictionary, used.dictionary),
                ordered=column.type.ordered,
            )
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _dictionary_columns(batch: pa.RecordBatch) -> list[tuple[int, str, pa.Array]]:
    places = (i for i, type in enumerate(batch.schema.types) if pa.types.is_dictionary(type))
    return [(i, batch.schema.field(i).name, batch.column(i)) for i in places]


class Piece:
    """A record batch that a Reservoir keeps."""

    def __init__(self, reservoir: "Reservoir", batch: pa.RecordBatch) -> None:
        self.rows: int = batch.num_rows
        self.size = size_of(batch)
        self._reservoir = reservoir
        self._batch = batch
        self._schema = batch.schema
        self._shared = reservoir.shared_dictionaries(batch)  # They stay in memory, and only the codes spill.
        self.size += reservoir.new_dictionary_bytes(batch, self._shared)
        self._place: tuple[BatchFile, int, int] | None = None

    def read(self) -> pa.RecordBatch:
        if self._place is None:
            return self._batch
        file, offset, size = self._place
        batch = file.read(offset, size)
        if not self._shared:
            return batch
        columns = batch.columns
        for i, dictionary in self._shared.items():
            ordered = self._schema.types[i].ordered
            columns[i] = pa.DictionaryArray.from_arrays(columns[i], dictionary, ordered=ordered, safe=False)
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def take(self) -> pa.RecordBatch:
        """Read the batch for the last time."""
        batch = self.read()
        if self._place is None:
            self._reservoir.resident -= self.size
        self._batch = self._place = None
        return batch

    def move_to(self, file: BatchFile) -> None:
        if self._batch is not None:
            batch = self._batch
            if self._shared:
                columns = [c.indices if i in self._shared else c for i, c in enumerate(batch.columns)]
                batch = pa.RecordBatch.from_arrays(columns, batch.schema.names)
            self._place = (file, *file.append(compact(batch)))
            self._batch = None
            self._reservoir.resident -= self.size


class Reservoir:
    """Once the batches pass the limit, all of them go to disk, which leaves the memory to the loader."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.resident = 0
        # Weak, so that a dropped shard is freed at once and not by a later collection of cycles.
        self._in_memory: list[weakref.ref[Piece]] = []
        self._file: BatchFile | None = None
        self._first: dict[str, pa.Array] = {}  # Each column's first dictionary.
        self._last: dict[str, pa.Array] = {}

    def with_known_dictionaries(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Readers give each batch its own copy of one dictionary."""
        columns = None
        for i, name, column in _dictionary_columns(batch):
            if (first := self._first.setdefault(name, column.dictionary)).equals(column.dictionary):
                columns = columns or batch.columns
                columns[i] = pa.DictionaryArray.from_arrays(
                    column.indices, first, ordered=column.type.ordered, safe=False
                )
        return pa.RecordBatch.from_arrays(columns, schema=batch.schema) if columns else batch

    def shared_dictionaries(self, batch: pa.RecordBatch) -> dict[int, pa.Array]:
        known = ((i, self._first.get(name), column) for i, name, column in _dictionary_columns(batch))
        return {
            i: first for i, first, column in known if first is not None and is_same(first, column.dictionary)
        }

    def new_dictionary_bytes(self, batch: pa.RecordBatch, shared: Container[int]) -> int:
        """Any other dictionary counts once, with the first of the slices that have it."""
        size = 0
        for i, name, column in _dictionary_columns(batch):
            if i not in shared and not (name in self._last and is_same(self._last[name], column.dictionary)):
                self._last[name] = column.dictionary
                size += column.dictionary.nbytes
        return size

    def keep(self, batch: pa.RecordBatch, rows_to_come: int = 0) -> Piece:
        """Rows that are sure to pass the limit go to disk from the first."""
        piece = Piece(self, batch)
        self.resident += piece.size
        if self._file is not None:
            piece.move_to(self._file)
        else:
            self._in_memory.append(weakref.ref(piece))
            self.make_room(piece.size * rows_to_come // piece.rows)
        return piece

    def refer(self, batch: pa.RecordBatch) -> Piece:
        """Keep a batch in memory that another process owns. Spilling it would free nothing."""
        piece = Piece(self, batch)
        piece.size = 0
        return piece

    def make_room(self, wanted: int) -> None:
        """Spill unless `wanted` more bytes fit the limit."""
        if self.resident == 0 or self.resident + wanted <= self.limit:
            return
        self._file = self._file or BatchFile(*open_spill_file())
        for reference in self._in_memory:
            if piece := reference():
                piece.move_to(self._file)
        self._in_memory.clear()
        release_unused()
