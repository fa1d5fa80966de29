"""Finding a frame's chunks, and what they hold, without reading a row."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from roundel._data.admit import unusable
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns, unify
from roundel._data.sources import needed
from roundel._engines.vineyard import arrays
from roundel._engines.vineyard.frame import Frame, Reference, describe, id_text, listed_ids, possible_listings
from roundel._engines.vineyard.instance import Instance


class Chunk(NamedTuple):
    id: int
    instance: int
    rows: int
    schema: pa.Schema

    @property
    def label(self) -> str:
        return f"chunk {id_text(self.id)} on instance {self.instance}"


def _leaves(meta: Any, root: Reference, is_root: bool = True) -> Iterator[Any]:
    if meta.typename in (arrays.DATAFRAME, arrays.RECORD_BATCH):
        yield meta
    elif prefix := next((key for key in ("partitions_", "__elements_") if f"{key}-size" in meta), None):
        for member in arrays.members(meta, prefix):
            yield from _leaves(member, root, False)
    else:
        raise TypeError(
            f"the Vineyard object {describe(root)} {'is' if is_root else 'holds'} a {meta.typename}, "
            "which is not a dataframe, an Arrow table or a record batch"
        )


def _chunks_of(home: Instance, root: Reference, object_id: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    for meta in _leaves(home.meta(object_id), root):
        schema = arrays.schema_of(meta)
        if chunks and schema.equals(chunks[-1].schema, check_metadata=True):
            schema = chunks[-1].schema  # so that it is pickled once
        chunks.append(Chunk(int(meta.id), meta.instance_id, arrays.rows_of(meta), schema))
    return chunks


def discover(frame: Frame, home: Instance, peers: Peers) -> Steps[list[Chunk]]:
    """The chunks that any rank refers to, each once, in the same order on all ranks.

    One rank describes each object. An instance hides chunks that were not persisted, and puts its own copy
    in place of a chunk that it has migrated, so two ranks need not see the same.
    """
    references = frame._references
    nodes = []
    if references is None:
        nodes = [str(entry.get("nodename", "")) for entry in home.cluster.values()]
        references = listed_ids(nodes)
    found = {reference: home.find(reference) for reference in references}

    describers: dict[Reference, int | None] = {}
    for rank, theirs in enumerate((yield {key: value is not None for key, value in found.items()})):
        for reference, is_known in (theirs or {}).items():
            if describers.get(reference) is None:
                describers[reference] = rank if is_known else None
    if frame._references is None and not describers:
        raise ValueError(
            "no chunks are listed in the environment: neither the variable that NODENAME names "
            f"nor any of {', '.join(map(repr, sorted(set(nodes))))} holds an id"
        )
    for reference, describer in describers.items():
        if describer is None:
            raise ValueError(
                f"Vineyard has no object {describe(reference)}. One on another instance can be seen only "
                "once it has been persisted, and is dropped when a vineyardd that held any of it has died"
            )

    own = {
        reference: _chunks_of(home, reference, object_id)
        for reference, object_id in found.items()
        if object_id is not None and describers[reference] == peers.rank
    }
    described = {key: chunks for theirs in (yield own) for key, chunks in (theirs or {}).items()}
    chunks = list({chunk.id: chunk for reference in describers for chunk in described[reference]}.values())
    # Every rank yields here, since only some may have their frame from the environment.
    yield from _refuse_forgotten_nodes(
        possible_listings() if frame._references is None else {}, describers, chunks, home
    )
    return chunks


def _refuse_forgotten_nodes(
    listings: Mapping[str, list[int]], read: Collection[Reference], chunks: Sequence[Chunk], home: Instance
) -> Steps[None]:
    """A dead instance leaves the cluster, and then only its node's variable tells that there were rows.

    Jobs and users keep ids in variables too, so none is read on a guess. A node's is told by its chunks: they
    are gone, or on an instance that nothing is read from.
    """
    unread = {key: name for name, ids in listings.items() for key in ids if key not in read}
    names = {key: name for theirs in (yield unread) for key, name in (theirs or {}).items()}
    instances = {chunk.instance for chunk in chunks}

    def is_harmless(key: int) -> bool:
        if home.find(key) is None:
            return False
        meta = home.meta(key)
        try:
            return meta.isglobal or all(leaf.instance_id in instances for leaf in _leaves(meta, key))
        except TypeError:  # it holds no rows
            return True

    harmless = {key for theirs in (yield [*filter(is_harmless, names)]) for key in theirs or ()}
    forgotten: dict[str, list[str]] = {}
    for key, name in names.items():
        if key not in harmless:
            forgotten.setdefault(name, []).append(id_text(key))
    if forgotten:
        lists = " and ".join(
            f"the variable {name!r} lists {','.join(ids)}" for name, ids in forgotten.items()
        )
        raise ValueError(
            f"{lists}, but no rank or Vineyard instance is on such a node, so rows may be missing. "
            "A vineyardd may have died, or lack MY_NODE_NAME. To go on without them, unset the variable"
        )


def common_schema(chunks: Sequence[Chunk], columns: Columns) -> pa.Schema:
    """The chosen columns, in which the chunks must agree."""
    chunks = _one_of_each_schema(chunks)
    names = set(needed(columns, _names_in(chunks)))
    return unify(
        (chunk.label, pa.schema(field for field in chunk.schema if field.name in names)) for chunk in chunks
    )


def whole_schema(chunks: Sequence[Chunk]) -> pa.Schema:
    """Every column of any chunk. One in which they differ is unusable, which matters only if it is chosen."""
    chunks = _one_of_each_schema(chunks)
    with contextlib.suppress(ValueError):
        return common_schema(chunks, None)

    def field_of(name: str) -> pa.Field:
        try:
            return common_schema(chunks, [name]).field(0)
        except ValueError as error:
            return unusable(name, f"is not the same in every chunk: {error}", 0)[0]

    return pa.schema(map(field_of, _names_in(chunks)))


def _one_of_each_schema(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Empty chunks often have no columns, and do not count."""
    chunks = [chunk for chunk in chunks if chunk.rows] or chunks[:1]
    if not chunks:
        raise ValueError("the data has zero rows")
    distinct = {id(chunk.schema): chunk for chunk in reversed(chunks)}
    return [chunk for chunk in chunks if distinct[id(chunk.schema)] is chunk]


def _names_in(chunks: Sequence[Chunk]) -> list[str]:
    return list(dict.fromkeys(name for chunk in chunks for name in chunk.schema.names))
