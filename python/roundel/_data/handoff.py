"""Handing the driver's own data to workers on the same host.

The rows go into files that have no name: in memory, or on disk once they pass half the limit. Workers open
them through /proc, so each reads only its part, at its own pace, and nothing outlives the driver.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from roundel._data.admit import admit_in_slices
from roundel._data.part import Part, share_of
from roundel._data.reservoir import cut, size_of
from roundel._data.spill import BatchFile, deserialize, open_spill_file

_BATCH_BYTES = 2 << 20


class _Slice(NamedTuple):
    path: str
    offset: int
    size: int
    start: int
    stop: int


class HandedPart(Part):
    """The driver must keep this object until the worker has read its copy."""

    def __init__(self, slices: list[_Slice], files: list[BatchFile]) -> None:
        self._slices = slices
        self._files = files

    def __reduce__(self) -> tuple[Any, ...]:
        return HandedPart, (self._slices, [])

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        # Mapping saves a copy, but every page that has been read stays in the worker's resident size.
        open_file = pa.memory_map if sum(item.size for item in self._slices) <= limit / 2 else pa.OSFile
        files = {path: open_file(path) for path in {item.path for item in self._slices}}
        for path, offset, size, start, stop in self._slices:
            files[path].seek(offset)
            yield deserialize(files[path].read_buffer(size)).slice(start, stop - start)


def hand_off(
    batches: Iterable[pa.RecordBatch], num_parts: int, limit: int, folder: str | None = None
) -> list[Part]:
    """Consecutive rows for each part, as evenly as they divide. Empty if there are no rows."""
    files = [BatchFile(os.memfd_create("roundel-rows"), "the rows for the workers")]
    written = []
    given = (batch for batch in batches if len(batch) and batch.num_columns)
    for batch in (part for each in given for part in admit_in_slices(each, _BATCH_BYTES)):
        shared = sum(
            column.dictionary.nbytes for column in batch.columns if pa.types.is_dictionary(column.type)
        )
        for piece in cut(batch, max(_BATCH_BYTES, 4 * shared)):
            if len(files) == 1 and files[0].size + size_of(piece) + shared > limit // 2:
                files.append(BatchFile(*open_spill_file(folder)))
            path = f"/proc/{os.getpid()}/fd/{files[-1].descriptor}"
            written.append(_Slice(path, *files[-1].append(piece), 0, len(piece)))
    if not written:
        return []
    shares = (share_of([item.stop for item in written], rank, num_parts) for rank in range(num_parts))
    return [
        HandedPart([written[i]._replace(start=a, stop=b) for i, a, b in share], files) for share in shares
    ]
