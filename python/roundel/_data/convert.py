"""Arrow data as packed rows, or as one batch of arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from roundel._core import data as core
from roundel._data.admit import admit
from roundel._data.casts import dtype_name
from roundel._data.destinations import array_maker, check_format
from roundel._data.encoding import Encoding
from roundel._data.layout import Output, Planner, Request
from roundel._data.memory import UNLIMITED
from roundel._data.profile import Profiles, add_batch, settle_codes
from roundel._data.schema import Columns, choose, conform, unify
from roundel._data.spill import open_spill_file

Change = Callable[[pa.RecordBatch], pa.RecordBatch] | None


def pack(
    outputs: list[Output],
    batches: Iterable[pa.RecordBatch],
    rows: int,
    limit: int = UNLIMITED,
    on_growth: Callable[[core.PackedRows], None] | None = None,
) -> core.PackedRows:
    packed = core.PackedRows([output.native() for output in outputs], rows, limit, open_spill_file)
    for batch in batches:
        packed.append([field.array(batch) for output in outputs for field in output.fields])
        if on_growth:
            on_growth(packed)
    packed.finish()
    return packed


def one_batch(outputs: list[Output], batches: list[pa.RecordBatch]) -> dict[str, Any]:
    """All the rows, in order, as NumPy arrays."""
    rows = sum(map(len, batches))
    plan = core.BatchPlan([rows, 1], 0, max(rows, 1), False, False)  # One step, even with no rows.
    entries = [output.entry() for output in outputs]
    return next(
        core.Batches(
            pack(outputs, batches, rows), entries, array_maker("numpy"), plan, None, core.Progress(0)
        )
    )


def prepare(
    data: pa.Table | pa.RecordBatch, request: Request, encoding: Encoding | None = None, steps: Change = None
) -> tuple[list[Output], list[pa.RecordBatch]]:
    """The layout that `request` asks for, and the batches that `one_batch` packs into it."""
    check_format("numpy", [dtype_name(dtype) for dtype in request.dtypes.values() if dtype is not None])
    encoding = encoding or Encoding()
    names = set(choose(request.columns, data.schema))
    data = data.select([i for i, name in enumerate(data.schema.names) if name in names])
    chunks = data.to_batches() if isinstance(data, pa.Table) else [data]
    chunks = chunks or [pa.RecordBatch.from_pylist([], data.schema)]
    batches = [encoding.apply(admit(batch)) for batch in chunks]
    batches = batches if steps is None else list(map(steps, batches))
    schema = unify(("the table", batch.schema) for batch in batches)
    batches = [conform(batch, schema) for batch in batches]

    profiles: Profiles = {}
    for batch in batches:
        add_batch(profiles, batch)
    encoding.pin(profiles)
    settle_codes(profiles, schema)
    return Planner(schema, profiles, data.num_rows, request).outputs(), batches


def convert(
    data: pa.Table | pa.RecordBatch, request: Request, encoding: Encoding | None = None, steps: Change = None
) -> dict[str, Any]:
    """A loader's conversion for a whole table, in order and on this process alone.

    `encoding` gives columns the codes and the units that they had in training, and `steps` come after that.
    """
    return one_batch(*prepare(data, request, encoding, steps))


def to_arrays(
    data: pa.Table | pa.RecordBatch,
    columns: Columns,
    dtypes: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    cast_hint: str | None = None,
    encoding: Encoding | None = None,
) -> dict[str, Any]:
    """A loader's conversion for a whole table, in order and on this process alone.

    `encoding` gives columns the codes and the units that they had in training.
    """
    return convert(data, Request(columns, dtypes or {}, shapes or {}, cast_hint=cast_hint), encoding)
