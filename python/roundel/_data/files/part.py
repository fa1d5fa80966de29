"""What reading files takes whatever their format: dividing them, choosing columns, and partition folders."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.files.locate import File
from roundel._data.files.partitions import partitions_of
from roundel._data.part import Part, share_of
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns, choose, outputs_of, positions_of, select


class Sharing:
    """Divides each file among the ranks that named it."""

    def __init__(self, listings: list[list[str] | None], rank: int) -> None:
        owners = defaultdict(list)
        for owner, listing in enumerate(listings):
            for key in listing or ():
                owners[key].append(owner)
        self._rank = rank
        self._groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for key, ranks in owners.items():
            if rank in ranks:
                self._groups[tuple(ranks)].append(key)

    def ranges(self, sizes: Mapping[str, int]) -> dict[str, range]:
        """This rank's part of each file that it has a part of, in whatever `sizes` counts."""
        return {
            keys[index]: range(start, stop)
            for ranks, keys in self._groups.items()
            for index, start, stop in share_of(
                [sizes[key] for key in keys], ranks.index(self._rank), len(ranks)
            )
        }


def by_file(answers: list[dict[str, Any] | None]) -> dict[str, list[Any]]:
    """What the ranks have said about each file, in rank order."""
    said = defaultdict(list)
    for answer in answers:
        for key, value in (answer or {}).items():
            said[key].append(value)
    return said


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Arrow would merge dictionaries, whose order may mean something."""
    if len(batches) < 2 or "dictionary" in str(batches[0].schema.types).lower():
        return batches
    return list(pa.Table.from_batches(batches).combine_chunks().to_batches())


class FilesPart(Part):
    """The same object goes to every rank, and `agree` settles which rows are whose."""

    def __init__(self, files: list[File], columns: Columns, alike: Sequence[File] = ()) -> None:
        """Partition columns get the types that they would have if the files `alike` were read too."""
        self.files = files
        self._columns = None if columns is None else outputs_of(columns)
        self._partitions = partitions_of(files, alike, self._was_text)
        self._by_key: dict[str, File] = {}

    @abstractmethod
    def _first_schema(self) -> pa.Schema:
        """The chosen columns as the start of the first file shows them."""

    @abstractmethod
    def _divide(self, sharing: Sharing) -> Steps[None]:
        """Find this rank's part, and check that the files have the same columns."""

    @abstractmethod
    def _read(self, batch_bytes: int) -> Iterator[tuple[File, pa.RecordBatch]]: ...

    def _was_text(self, key: str) -> bool:
        """Whether the files say that their writer had text in a partition column."""
        return False

    def schema(self) -> pa.Schema:
        empty = pa.RecordBatch.from_pylist([], self._first_schema())
        return self._with_partitions(self.files[0], empty).schema

    def agree(self, peers: Peers) -> Steps[None]:
        self._by_key = {file.identity() if peers.size > 1 else file.name: file for file in self.files}
        stamps = by_file((yield {key: file.stamp() for key, file in self._by_key.items()}))
        # Files on the hosts' own disks that look alike are either copies, or differ where nobody has looked.
        self._by_key = {
            key + (file.digest() if len(set(stamps[key])) > 1 else ""): file
            for key, file in self._by_key.items()
        }
        yield from self._divide(Sharing((yield list(self._by_key)), peers.rank))

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """Those of small files are joined, since each batch costs as much as thousands of rows."""
        waiting: list[pa.RecordBatch] = []
        room = small = min(batch_bytes, 1 << 20)
        for file, own in self._read(batch_bytes):
            batch = self._with_partitions(file, own)
            size = batch.get_total_buffer_size()
            if waiting and (size > room or not batch.schema.equals(waiting[0].schema, check_metadata=True)):
                yield from _joined(waiting)
                waiting, room = [], small
            waiting.append(batch)
            room -= size
            if room < 0:
                yield waiting.pop()
                room = small
        yield from _joined(waiting)

    def _choose(self, schema: pa.Schema) -> list[int]:
        """Which of a file's columns to read: at least one, for only that tells how many rows there are."""
        partitions = [pa.field(key, pa.null()) for key in self._partitions if key not in schema.names]
        names = choose(self._columns, pa.schema([*schema, *partitions]))
        return positions_of(names, schema) or [0]

    def _with_partitions(self, file: File, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._partitions:
            return batch
        fields, arrays = list(batch.schema), batch.columns
        for key, partition in self._partitions.items():
            if key not in batch.schema.names:
                arrays.append(partition.column(file.partition[key], len(batch)))
                fields.append(pa.field(key, arrays[-1].type))
        batch = pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
        return select(batch, self._columns)
