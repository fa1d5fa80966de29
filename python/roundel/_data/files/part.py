"""What reading files takes whatever their format: dividing them, choosing columns, and partition folders."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.files.locate import File
from roundel._data.part import Part, share_of
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns, choose, outputs_of, select

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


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


def _partition_values(files: list[File]) -> dict[str, pa.Array]:
    """For each key in the folders' names, its distinct values: integers, or else categories."""
    first = files[0]
    for file in files:
        if file.partition.keys() != first.partition.keys():
            raise ValueError(
                f"the columns differ: the folders of {first.name} give {list(first.partition)} "
                f"and those of {file.name} give {list(file.partition)}"
            )
    return {
        key: pa.array(sorted({file.partition[key] for file in files} - {_NULL_PARTITION}), pa.string())
        for key in first.partition
    }


def _partition_column(values: pa.Array, value: str) -> pa.Array:
    """One row of it."""
    names = values.to_pylist()
    is_null = value == _NULL_PARTITION
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return pa.array([None if is_null else int(value)], pa.int64())
    return pa.DictionaryArray.from_arrays(
        pa.array([None if is_null else names.index(value)], pa.int32()), values
    )


class FilesPart(Part):
    """The same object goes to every rank, and `agree` settles which rows are whose."""

    def __init__(self, files: list[File], columns: Columns) -> None:
        self.files = files
        self._columns = None if columns is None else outputs_of(columns)
        self._partitions = _partition_values(files)
        self._by_key: dict[str, File] = {}

    @abstractmethod
    def _first_schema(self) -> pa.Schema:
        """The chosen columns as the start of the first file shows them."""

    @abstractmethod
    def _divide(self, sharing: Sharing) -> Steps[None]:
        """Find this rank's part, and check that the files have the same columns."""

    @abstractmethod
    def _read(self, batch_bytes: int) -> Iterator[tuple[File, pa.RecordBatch]]: ...

    def schema(self) -> pa.Schema:
        empty = pa.RecordBatch.from_pylist([], self._first_schema())
        return self._with_partitions(self.files[0], empty).schema

    def agree(self, peers: Peers) -> Steps[None]:
        self._by_key = {file.identity(): file for file in self.files}
        yield from self._divide(Sharing((yield list(self._by_key)), peers.rank))

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        return (self._with_partitions(file, batch) for file, batch in self._read(batch_bytes))

    def _choose(self, schema: pa.Schema) -> list[int]:
        """Which of a file's columns to read: at least one, for only that tells how many rows there are."""
        partitions = [pa.field(key, pa.null()) for key in self._partitions if key not in schema.names]
        names = choose(self._columns, pa.schema([*schema, *partitions]))
        return [i for name in dict.fromkeys(names) for i in schema.get_all_field_indices(name)] or [0]

    def _with_partitions(self, file: File, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._partitions:
            return batch
        fields, arrays = list(batch.schema), batch.columns
        for key, values in self._partitions.items():
            if key not in batch.schema.names:
                arrays.append(
                    _partition_column(values, file.partition[key]).take(np.zeros(len(batch), np.int8))
                )
                fields.append(pa.field(key, arrays[-1].type))
        batch = pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
        return select(batch, self._columns)
