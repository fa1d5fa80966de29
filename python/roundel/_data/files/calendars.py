"""Old dates as Spark 2 wrote them, and later Sparks do in their legacy mode: Julian before October 1582."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.admit import batch_of, unusable
from roundel._data.encoding import NANOSECONDS, is_utc, unit_of
from roundel._data.leaves import Leaf, leaves_of, rewritten

_GREGORIAN_START = -141_427  # 1582-10-15, in days since 1970
_ZONES_AGREE = -25_567  # 1900-01-01. Before it, Java's old and new rules give a zone different offsets.
_JULIAN_MARCH_OF_YEAR_0 = -719_470


def _rebased(zone: str, unit: str, array: pa.Array) -> pa.Array:
    """The same years, months and days in the Gregorian calendar, as Spark reads them."""
    a_day = NANOSECONDS["days"] // NANOSECONDS[unit]
    counts = array.view(f"int{array.type.bit_width}")
    earliest = pc.min(counts).as_py() or 0
    if earliest < _ZONES_AGREE * a_day and pa.types.is_timestamp(array.type) and not is_utc(zone):
        raise ValueError(
            "has times before 1900 that Spark wrote in its legacy calendar, in a zone not known to be UTC: "
            "read the files with Spark, and pass its DataFrame"
        )
    if earliest >= _GREGORIAN_START * a_day:
        return array
    days = counts.fill_null(0).to_numpy().astype(np.int64) // a_day
    years = (4 * (days - _JULIAN_MARCH_OF_YEAR_0) + 3) // 1461
    ahead = np.where(days < _GREGORIAN_START, years // 100 - years // 400 - 2, 0)
    return pc.subtract(counts, pa.array(ahead * a_day, counts.type)).view(array.type)


class Calendar:
    """What one Parquet file's metadata says of its dates."""

    def __init__(self, metadata: Mapping[bytes, bytes], int96: set[str]) -> None:
        """`int96` names the columns that have timestamps of that kind."""
        version = metadata.get(b"org.apache.spark.version")
        is_old = version is None and b"org.apache.spark.sql.parquet.row.metadata" in metadata
        release = (2,) if is_old else tuple(int(n) for n in (version or b"9").split(b".")[:2] if n.isdigit())
        self._dates = release < (3, 0) or b"org.apache.spark.legacyDateTime" in metadata
        self._int96 = release < (3, 1) or b"org.apache.spark.legacyINT96" in metadata
        self._zone = metadata.get(b"org.apache.spark.timeZone", b"unknown").decode(errors="replace")
        self._int96_columns = int96

    def _is_legacy(self, leaf: Leaf) -> bool:
        if pa.types.is_timestamp(leaf.type) and leaf.type.tz is None:  # Spark never rebases timestamp_ntz.
            return self._int96 and leaf.path[0] in self._int96_columns
        return self._dates and (pa.types.is_timestamp(leaf.type) or pa.types.is_date(leaf.type))

    def gregorian(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._dates and not (self._int96 and self._int96_columns):
            return batch
        columns = []
        for field, column in zip(batch.schema, batch.columns, strict=True):
            legacy = filter(self._is_legacy, leaves_of(field))
            changes = {leaf.path[1:]: partial(_rebased, self._zone, unit_of(leaf) or "") for leaf in legacy}
            try:
                column = rewritten(column, changes)
            except ValueError as error:
                columns.append(unusable(field.name, str(error), len(column)))
            else:
                columns.append((field.with_type(column.type), column))
        return batch_of(columns)
