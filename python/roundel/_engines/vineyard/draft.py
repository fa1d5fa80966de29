"""Making chunks and global dataframes in Vineyard."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from roundel._comm.objects import allgather_object
from roundel._data.leaves import is_list, is_simple
from roundel._data.peers import Peers, Steps
from roundel._engines.vineyard import arrays
from roundel._engines.vineyard.instance import Instance, library
from roundel._errors import HorovodInternalError, WorkerError

Shape = tuple[int, ...]


def row_shape(column: pa.Array | pa.ChunkedArray) -> Shape | None:
    """The shape of every row, if the column is a matrix of numbers."""
    shape = []
    while is_list(column.type) and not column.null_count:
        lengths = pc.min_max(pc.list_value_length(column)).as_py()
        if not lengths["min"] or lengths["min"] != lengths["max"]:
            return None
        shape.append(lengths["min"])
        column = pc.list_flatten(column)
    return tuple(shape) if shape and is_simple(column.type) and not column.null_count else None


def to_numpy(
    column: pa.Array | pa.ChunkedArray, shape: Shape | None, has_nulls: bool = False
) -> NDArray[Any]:
    """`has_nulls` says that the column has some in another chunk, which must get the same type."""
    if shape is not None:
        for _ in shape:
            column = pc.list_flatten(column)
        return np.asarray(column).reshape(-1, *shape)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if (has_nulls or column.null_count) and pa.types.is_integer(column.type):  # NaN would make floats of them
        return np.array(column.to_pylist(), object)
    return np.asarray(column)


class Draft:
    """Makes objects, and deletes them again if the work fails: Vineyard would keep them for ever."""

    def __init__(self) -> None:
        self._made: list[tuple[Instance, Any]] = []

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            return
        lost = set()
        for instance, object_id in reversed(self._made):
            if instance not in lost:
                try:
                    with contextlib.suppress(library().ObjectNotExistsException), instance.talking():
                        instance.client.delete(object_id)  # it spares what other objects use
                except WorkerError:
                    lost.add(instance)

    def _put(self, instance: Instance, value: Any) -> Any:
        # The client's own put() moves to another instance when this one is full.
        with instance.talking():
            meta = library().core.builder.get_current_builders().run(instance.client, value)
        self._made.append((instance, meta.id))
        return meta

    def _create(self, instance: Instance, entries: Mapping[str, Any], is_global: bool = False) -> int:
        vineyard = library()
        meta = vineyard.ObjectMeta()
        meta.set_global(is_global)
        for key, value in entries.items():
            if isinstance(value, vineyard.ObjectMeta | vineyard.ObjectID):
                meta.add_member(key, value)
            else:
                meta[key] = value
        with instance.talking():
            made = instance.client.create_metadata(meta).id
            self._made.append((instance, made))
            instance.client.persist(made)
        return int(made)

    def dataframe(
        self, instance: Instance, columns: Mapping[str, NDArray[Any]], place: int, base: Any = None
    ) -> int:
        """With `base`, the new chunk shares that one's index and columns, and has `columns` after them."""
        count = 0 if base is None else int(base["__values_-size"])
        keys = [*(base[f"__values_-key-{index}"] for index in range(count)), *map(json.dumps, columns)]
        values = [base[f"__values_-value-{index}"] for index in range(count)]
        values += [self._put(instance, column) for column in columns.values()]
        entries = {
            "typename": arrays.DATAFRAME,
            "nbytes": sum(value.nbytes for value in values),
            "columns_": f"[{', '.join(keys)}]",
            "partition_index_row_": place,
            "partition_index_column_": 0,
            "row_batch_index_": place,
            "__values_-size": len(keys),
            **_numbered("__values_-key", keys),
            **_numbered("__values_-value", values),
        }
        if base is not None and "index_" in base:
            entries["index_"] = base["index_"]
        return self._create(instance, entries)

    def extended(self, instance: Instance, base: Any, columns: Mapping[str, pa.Array], place: int) -> int:
        """A chunk of `base`'s kind that has its columns, without a copy, and then `columns`."""
        if base.typename == arrays.DATAFRAME:
            values = {name: to_numpy(column, row_shape(column)) for name, column in columns.items()}
            return self.dataframe(instance, values, place, base)
        schema = arrays.schema_of(base)
        members = list(arrays.members(base, "__columns_"))
        for name, column in columns.items():
            schema = schema.append(pa.field(name, column.type))
            members.append(self._put(instance, column))
        entries = {
            "typename": arrays.RECORD_BATCH,
            "nbytes": sum(array.nbytes for array in members),
            "schema_": self._put(instance, schema),
            "row_num_": arrays.rows_of(base),
            "column_num_": len(members),
            "__columns_-size": len(members),
            **_numbered("__columns_", members),
        }
        return self._create(instance, entries)

    def collection(self, instance: Instance, chunks: Sequence[int], name: str | None = None) -> int:
        object_id = library().ObjectID
        with instance.talking():
            instance.client.sync_meta()  # other instances have only just persisted their chunks
        entries = {
            "typename": "vineyard::GlobalDataFrame",
            "partition_shape_row_": len(chunks),
            "partition_shape_column_": 1,
            "partitions_-size": len(chunks),
            **_numbered("partitions_", map(object_id, chunks)),
        }
        made = self._create(instance, entries, is_global=True)
        if name is not None:
            with instance.talking():
                instance.client.put_name(object_id(made), name)
        return made


def drafted(steps: Callable[[Draft], Steps[int]], peers: Peers) -> int:
    """Run `steps` on all ranks. If they fail, no rank raises until all have deleted what they made.

    A driver or a launcher ends the whole job as soon as one rank raises.
    """
    try:
        with Draft() as draft:
            return peers.run(steps(draft))
    except Exception as error:
        if peers.size > 1 and not isinstance(error, HorovodInternalError):  # the others are in step
            with contextlib.suppress(HorovodInternalError):
                allgather_object(None)
        raise


def _numbered(prefix: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{prefix}-{index}": value for index, value in enumerate(values)}
