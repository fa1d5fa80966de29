"""Formats such as Arrow IPC, which state their types, and whose columns and rows can be read apart."""

from abc import abstractmethod
from collections.abc import Iterator

import pyarrow as pa

from roundel._data.files.locate import File
from roundel._data.files.part import FilesPart, Sharing, by_file
from roundel._data.marks import declared_orders, pandas_types, with_declared_order
from roundel._data.peers import Steps
from roundel._data.schema import positions_of, unify

_PANDAS_ROW_NUMBERS = "__index_level_"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ColumnarPart(FilesPart):
    _ranges: dict[str, range]
    _schema: pa.Schema

    @abstractmethod
    def _inspect(self, stream: pa.NativeFile) -> tuple[pa.Schema, int]:
        """The whole schema, and the number of units that the file divides into."""

    @abstractmethod
    def _read_units(
        self, file: File, stream: pa.NativeFile, units: range, size: int
    ) -> Iterator[pa.RecordBatch]:
        """The chosen columns, in batches of about `size` bytes if there is a choice."""

    def _choose(self, schema: pa.Schema) -> list[int]:
        indices = super()._choose(schema)
        if self._columns is None:
            return [i for i in indices if not schema.field(i).name.startswith(_PANDAS_ROW_NUMBERS)]
        return indices

    def _survey(self, file: File) -> tuple[pa.Schema, int]:
        with file.named_in_errors(), file.open() as stream:
            schema, units = self._inspect(stream)
            return pa.schema(map(declared_orders(schema).field, self._choose(schema))), units

    def _was_text(self, key: str) -> bool:
        with self.files[0].named_in_errors(), self.files[0].open() as stream:
            kind, numpy_kind = pandas_types(self._inspect(stream)[0]).get(key, ("", ""))
        return kind == "unicode" or numpy_kind.startswith("str")

    def _first_schema(self) -> pa.Schema:
        return self._survey(self.files[0])[0]

    def whole_schema(self) -> pa.Schema:
        """The types that all the files have in common, once `agree` has run."""
        return self._with_partitions(self.files[0], pa.RecordBatch.from_pylist([], self._schema)).schema

    def _divide(self, sharing: Sharing) -> Steps[None]:
        mine: dict[str, tuple[pa.Schema, int]] = {}
        last = pa.schema([])
        for key in sharing.ranges(dict.fromkeys(self._by_key, 1)):
            schema, units = self._survey(self._by_key[key])
            last = last if schema.equals(last, check_metadata=True) else schema  # One object is pickled once.
            mine[key] = (last, units)
        surveys = by_file((yield mine))
        self._schema = unify((file.name, surveys[key][0][0]) for key, file in self._by_key.items())
        self._ranges = sharing.ranges({key: surveys[key][0][1] for key in self._by_key})

    def _read(self, batch_bytes: int) -> Iterator[tuple[File, pa.RecordBatch]]:
        names = self._schema.names
        for key, units in self._ranges.items():
            file = self._by_key[key]
            with file.named_in_errors(), file.open() as stream:
                for batch in self._read_units(file, stream, units, batch_bytes):
                    # Casting would trust the data before it has been validated, so only the order is set.
                    yield file, with_declared_order(batch).select(positions_of(names, batch.schema))


class IpcPart(ColumnarPart):
    """A file is divided by record batches. A stream has no index of those, so one rank reads it."""

    @staticmethod
    def _open(stream: pa.NativeFile, fields: list[int] | None = None) -> pa.RecordBatchReader:
        stream.seek(0)
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)

    def _inspect(self, stream: pa.NativeFile) -> tuple[pa.Schema, int]:
        reader = self._open(stream)
        return reader.schema, getattr(reader, "num_record_batches", 1)

    def _read_units(
        self, file: File, stream: pa.NativeFile, units: range, size: int
    ) -> Iterator[pa.RecordBatch]:
        reader = self._open(stream, sorted(self._choose(self._open(stream).schema)))
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            yield from map(reader.get_batch, units)
            return
        yield from reader
        # Arrow takes a stream that is cut between two batches for a whole one.
        if stream.read_at(len(_END_OF_STREAM), stream.size() - len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise ValueError(
                "the stream has no end marker, so it has been cut short or is still being written"
            )
