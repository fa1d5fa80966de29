"""Storing the ranks' rows as one global dataframe."""

import os
from typing import Any

import pyarrow as pa

from roundel._data.admit import admit, problem_of
from roundel._data.peers import Peers, Steps
from roundel._data.schema import unify
from roundel._data.sources import to_table
from roundel._engines.vineyard.draft import Draft, drafted, row_shape, to_numpy
from roundel._engines.vineyard.frame import Frame, id_text
from roundel._engines.vineyard.instance import Instance, socket_path


def write(data: Any, name: str | None = None, *, socket: str | os.PathLike[str] | None = None) -> Frame:
    """Store rows as a persisted global dataframe, and return it.

    After `init()` this is collective: each rank's rows become one chunk on its own instance, in rank order.

    Args:
        data: This rank's rows, as any table that `Shard` takes. None is no rows.
        name: A name for the dataframe. It must not be in use.
        socket: The IPC socket of this node's vineyardd. By default, `VINEYARD_IPC_SOCKET`.
    """
    peers, path = Peers.current(), None if socket is None else os.fspath(socket)
    made = drafted(lambda draft: _write(data, name, path, draft, peers), peers)
    return Frame(id_text(made), socket=socket)


def _write(data: Any, name: str | None, socket: str | None, draft: Draft, peers: Peers) -> Steps[int]:
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"the name must be a string that is not empty, not {name!r}")
    home = Instance(socket_path(socket))
    if name is not None and (taken := home.find(name)) is not None:
        raise ValueError(f"the name {name!r} already stands for {id_text(taken)}: drop it, or choose another")
    table = _admitted(data)
    columns = {} if table is None else dict(zip(table.column_names, table.columns, strict=True))

    shapes_here = {key: row_shape(value) for key, value in columns.items()}
    with_nulls = {key for key, value in columns.items() if value.null_count}
    own = None if table is None else (table.schema, shapes_here, with_nulls)
    names, reports = zip(*(yield name, own), strict=True)
    if len(set(names)) > 1:
        raise ValueError(f"the name must be the same on every rank, but by rank it is {list(names)}")
    writers = {rank: report for rank, report in enumerate(reports) if report is not None}
    if not writers:
        raise ValueError("the data has zero rows")
    schema = unify((f"rank {rank}", report[0]) for rank, report in writers.items())

    chunk = None
    if columns:
        values = {}
        for key in schema.names:
            shapes = {report[1][key] for report in writers.values()}
            has_nulls = any(key in report[2] for report in writers.values())
            values[key] = to_numpy(columns[key], shapes.pop() if len(shapes) == 1 else None, has_nulls)
        chunk = draft.dataframe(home, values, list(writers).index(peers.rank))
    chunks = [made for made in (yield chunk) if made is not None]
    return int((yield draft.collection(home, chunks, name) if peers.rank == 0 else None)[0])


def _admitted(data: Any) -> pa.Table | None:
    batches = [] if data is None else [admit(batch) for batch in to_table(data).to_batches() if len(batch)]
    for field in (field for batch in batches for field in batch.schema):
        if problem := problem_of(field):
            raise ValueError(f"column {field.name!r} {problem}")
    return pa.Table.from_batches(batches) if batches else None
