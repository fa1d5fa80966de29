"""Dividing a shard into training and validation rows."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from roundel._core import data as core
from roundel._data.contents import Builder, Contents
from roundel._data.leaves import Kind, extract
from roundel._data.peers import Steps
from roundel._data.schema import check_leaf, find

Mask = npt.NDArray[np.bool_]


def _by_column(batch: pa.RecordBatch, column: str) -> tuple[Mask, Mask]:
    leaf, *others = find(column, batch.schema)
    if others or leaf.dims or leaf.kind is not Kind.NUMBER:
        raise ValueError(f"the validation column {column!r} must hold booleans or numbers, not {leaf.type}")
    check_leaf(leaf, batch.schema, strings=False)
    flags = (
        extract(batch.column(leaf.path[0]), leaf).cast(pa.float64(), safe=False).fill_null(-1.0).to_numpy()
    )
    return flags == 0, flags > 0


def split(contents: Contents, column: str | None, fraction: float | None, seed: int) -> Steps[list[Contents]]:
    if (column is None) == (fraction is None):
        raise ValueError("a validation split takes either a column or a fraction")
    if fraction is not None and not 0 < fraction < 1:
        raise ValueError(f"the validation fraction must be between 0 and 1, not {fraction}")
    total = sum(contents.counts)
    first = sum(contents.counts[: contents.peers.rank])
    wanted = min(max(round(total * (fraction or 0)), 1), total - 1)

    def masks(batch: pa.RecordBatch, first: int) -> tuple[Mask, Mask]:
        if column is not None:
            return _by_column(batch, column)
        chosen = np.empty(len(batch), np.bool_)
        core.choose_rows(total, wanted, seed % 2**64, first, chosen)
        return ~chosen, chosen

    # The two sides divide the memory, and the shard that they come from gives its own up if it must.
    contents.store.make_room(contents.store.resident)
    share = 0.25 if fraction is None else min(max(fraction, 0.1), 0.9)
    sides = [Builder(max(1, int(contents.limit * part)), contents.profiles) for part in (1 - share, share)]
    for batch in contents.batches():
        for side, mask in zip(sides, masks(batch, first), strict=True):
            side.add([batch.filter(mask)])
        first += len(batch)

    rows = np.sum((yield [side.rows for side in sides]), axis=0)
    for name, count in zip(("training", "validation"), rows, strict=True):
        if count == 0:
            how = f"the column {column!r}" if fraction is None else f"a fraction of {fraction}"
            raise ValueError(f"splitting {total} rows for validation by {how} leaves zero {name} rows")
    training = yield from sides[0].finish(contents.peers, True)
    validation = yield from sides[1].finish(contents.peers, True)
    return [training, validation]
