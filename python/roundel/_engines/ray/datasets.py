"""What the driver needs to know of a Ray Dataset: its schema, and where its blocks are. It reads none."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset
from ray.data.dataset import MaterializedDataset
from ray.experimental import get_object_locations

from roundel._data.schema import choose
from roundel._engines.ray import placement
from roundel._engines.ray.blocks import read_block
from roundel._engines.ray.options import RayBackend

_SAMPLE_ROWS = 1024
_LOOKUP_BLOCKS = 1000
_ONE_TASK = placement.Demand({"CPU": 1}, 1)
_NO_TASKS = "Ray Data cannot compute the Dataset; materialize it earlier, or leave a CPU unreserved. Its "

_sampled: weakref.WeakKeyDictionary[Dataset, pa.Schema] = weakref.WeakKeyDictionary()


class Block(NamedTuple):
    ref: Any
    rows: int
    made_on: str | None


def schema_of_dataset(ds: Dataset, options: RayBackend) -> pa.Schema:
    """Return the schema that the workers will see. An empty Dataset may have no columns.

    Where only running the Dataset can tell, its first rows decide.
    """
    if (schema := _known_schema(ds)) is None:
        sample = ds if isinstance(ds, MaterializedDataset) else ds.limit(_SAMPLE_ROWS)
        schema = _sampled[ds] = _computed_schema(sample, options)
    return schema


def _computed_schema(sample: Dataset, options: RayBackend) -> pa.Schema:
    blocks = blocks_of(sample, options)
    if (schema := _known_schema(sample)) is not None:
        return schema
    if not blocks:
        return pa.schema([])
    return ray.get(_schema_of_block.remote(next((block for block in blocks if block.rows), blocks[0]).ref))


def projected(ds: Dataset, columns: Sequence[str] | None) -> Dataset:
    """Check `columns` if that takes no work, and leave the others out of what is still to be read."""
    if columns is None or not (schema := _known_schema(ds)):
        return ds
    names = choose(columns, schema)
    is_worth_it = len(names) < len(schema) and not isinstance(ds, MaterializedDataset)
    return ds.select_columns(names) if is_worth_it else ds


def blocks_of(ds: Dataset, options: RayBackend) -> list[Block]:
    """Run what is left to run of `ds`, and return its blocks in order."""
    if not isinstance(ds, MaterializedDataset):  # Ray Data would wait for a CPU without end
        placement.await_free(_ONE_TASK, options._placement_timeout(), _NO_TASKS)
    with _computed_whole(ds):
        return [
            Block(ref, about.num_rows or 0, _made_on(about))
            for bundle in ds.iter_internal_ref_bundles()
            for ref, about in zip(bundle.block_refs, bundle.metadata, strict=True)
        ]


def homes_of(blocks: Sequence[Block]) -> list[str | None]:
    """Return each block's node. One that is too small for the object store has none.

    Of several copies the original counts, so that what earlier jobs have fetched changes nothing.
    """
    # A lookup that takes Ray more than one request can abort or hang this process (Ray's issue 65523).
    # It makes one for each owner, and for each 10,000 objects.
    owned: dict[bytes, list[Any]] = {}
    for block in blocks:
        owned.setdefault(block.ref.owner_address(), []).append(block.ref)
    locations: dict[Any, dict[str, Any]] = {}
    for refs in owned.values():
        for start in range(0, len(refs), _LOOKUP_BLOCKS):
            locations |= get_object_locations(refs[start : start + _LOOKUP_BLOCKS])
    copies = (locations.get(block.ref, {}).get("node_ids", []) for block in blocks)
    return [
        block.made_on if block.made_on in nodes else min(nodes, default=None)
        for block, nodes in zip(blocks, copies, strict=True)
    ]


def _made_on(metadata: Any) -> str | None:
    """Older Ray keeps it among the statistics."""
    return getattr(metadata, "node_id", None) or getattr(metadata.exec_stats, "node_id", None)


def _known_schema(ds: Dataset) -> pa.Schema | None:
    if ds in _sampled:
        return _sampled[ds]
    known = ds.schema(fetch_if_missing=False)
    if known is None:
        return None
    base = known.base_schema
    if isinstance(base, pa.Schema):
        return read_block(pa.Table.from_batches([], base).select(known.names)).schema
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in base.types):
        return pa.schema(zip(map(str, base.names), map(pa.from_numpy_dtype, base.types), strict=True))
    return None  # pandas does not say what a column of objects holds


@ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")
def _schema_of_block(block: Any) -> pa.Schema:
    return read_block(block[:_SAMPLE_ROWS]).schema


@contextlib.contextmanager
def _computed_whole(ds: Dataset) -> Iterator[None]:
    """By default Ray gives blocks in the order that their tasks happen to end.

    It also holds tasks back once their blocks fill half of the store, to wait for a reader that lets go of
    them. Here none does, so it should spill instead.
    """
    with contextlib.ExitStack() as stack:
        for holder, name, value in (
            (ds.context.execution_options, "preserve_order", True),
            (ds.context, "override_object_store_memory_limit_fraction", 1e6),
        ):
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
