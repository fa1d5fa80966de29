"""One rank's way to its chunks."""

import dataclasses
import os
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.admit import unusable
from roundel._data.part import Part
from roundel._data.peers import Peers, Steps
from roundel._data.schema import Columns
from roundel._engines.vineyard import arrays
from roundel._engines.vineyard.catalog import Chunk, common_schema, discover, whole_schema
from roundel._engines.vineyard.division import Readers, Span, plan
from roundel._engines.vineyard.frame import Frame
from roundel._engines.vineyard.instance import Blobs, Instance, remote_blobs, socket_path
from roundel._errors import WorkerError


class Reader:
    def __init__(self, frame: Frame) -> None:
        self.home = Instance(socket_path(frame._socket))
        self.mapped = {self.home.id: self.home}
        self._endpoints: dict[int, str | None] = {}
        self._downloads: dict[str, Blobs] = {}

    def divide(self, chunks: Sequence[Chunk], peers: Peers, whole: bool = False) -> Steps[list[Span]]:
        """Agree who reads each instance, and return this rank's spans.

        An instance is read by its own ranks. If it has none, by those that can open its socket, and failing
        that over RPC. If that is off too, the job must not go on with a part of the data.
        """
        homes = yield self.home.id
        held: dict[int, list[Chunk]] = {}
        for chunk in chunks:
            if chunk.rows:
                held.setdefault(chunk.instance, []).append(chunk)

        answers = yield {key: self._try_socket(own[0]) for key, own in held.items() if key not in homes}
        readers = {}
        for instance, own in held.items():
            if instance in homes:
                readers[instance] = Readers(
                    [rank for rank, home in enumerate(homes) if home == instance], True
                )
            else:
                outcomes = {rank: said[instance] for rank, said in enumerate(answers) if said is not None}
                readers[instance] = _substitutes(own, outcomes)
        self._endpoints = {instance: entry.endpoint for instance, entry in readers.items()}
        return plan(chunks, readers, peers.size, whole)[peers.rank]

    def _try_socket(self, chunk: Chunk) -> "_Attempt":
        entry = self.home.cluster.get(chunk.instance)
        if entry is None:
            return _Attempt(death="it has left the cluster")
        path, host = str(entry.get("ipc_socket", "")), str(entry.get("hostname", ""))
        endpoint = str(entry.get("rpc_endpoint") or "")
        attempt = _Attempt(str(entry.get("nodename") or host), None if endpoint.endswith(":0") else endpoint)
        # Instances on other nodes usually have the same path as this one.
        if os.path.exists(path) and os.path.samefile(path, self.home.path):
            return attempt
        try:
            other = Instance(path)
            if other.id == chunk.instance and other.find(chunk.id) is not None:
                self.mapped[other.id] = other
                attempt.is_mapped = True
        except (FileNotFoundError, WorkerError) as error:
            attempt.death = str(error) if host == socket.gethostname() else None
        except PermissionError:
            pass
        return attempt

    def read(self, chunk: Chunk, names: Collection[str]) -> pa.RecordBatch:
        if endpoint := self._endpoints.get(chunk.instance):
            if endpoint not in self._downloads:
                self._downloads[endpoint] = remote_blobs(endpoint)
            return arrays.read(self.home.meta(chunk.id), names, self._downloads[endpoint], mapped=False)
        instance, meta = self.open(chunk)
        return arrays.read(meta, names, instance.blobs(meta), mapped=True)

    def check(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if instance := self.mapped.get(chunk.instance):
                instance.check(chunk.id)

    def open(self, chunk: Chunk) -> tuple[Instance, Any]:
        """The chunk's metadata, with a mapped instance that holds it. If none does, ours gets a copy."""
        if instance := self.mapped.get(chunk.instance):
            return instance, instance.meta(chunk.id)
        return self.home, self.home.meta(self.home.migrate(chunk.id))


@dataclasses.dataclass
class _Attempt:
    """What a rank has found out about an instance that has no rank."""

    node: str = ""
    endpoint: str | None = None
    is_mapped: bool = False
    death: str | None = None


def _substitutes(chunks: Sequence[Chunk], attempts: dict[int, _Attempt]) -> Readers:
    if ranks := [rank for rank, attempt in attempts.items() if attempt.is_mapped]:
        return Readers(ranks, False)
    first = next(iter(attempts.values()))
    if first.endpoint:
        return Readers(list(attempts), False, first.endpoint)
    rows = sum(chunk.rows for chunk in chunks)
    what = f"Vineyard instance {chunks[0].instance}, which holds {rows:,} rows in {len(chunks)} chunk(s)"
    if death := next((attempt.death for attempt in attempts.values() if attempt.death), None):
        raise WorkerError(f"{what}, is dead: {death}")
    raise ValueError(
        f"no rank can read {what}: its socket is on the node {first.node!r}, and its RPC service is off. "
        "Start a rank on that node, or run vineyardd with --rpc=true"
    )


def chunks_of(frame: Frame) -> list[Chunk]:
    return Peers().run(discover(frame, Reader(frame).home, Peers()))


class VineyardPart(Part):
    """It can be pickled until `agree` has run."""

    def __init__(self, frame: Frame, columns: Columns, chunks: list[Chunk] | None = None) -> None:
        """A driver passes the `chunks` that it has found, so that every rank works from that one answer."""
        self._frame = frame
        self._columns = columns
        self._chunks = chunks

    def schema(self) -> pa.Schema:
        chunks = chunks_of(self._frame)
        schema, filled = whole_schema(chunks), [chunk for chunk in chunks if chunk.rows]
        pickled = {field.name for field in schema if arrays.PICKLED in (field.metadata or {})}
        if not (pickled and filled):
            return schema
        # Only their values tell the types of these. The nearest small chunk is asked.
        reader = Reader(self._frame)
        chunk = min(filled, key=lambda chunk: (chunk.instance != reader.home.id, chunk.rows))
        try:
            Peers().run(reader.divide([chunk], Peers()))
        except ValueError as error:
            problem = f"is pickled, and the driver must read a chunk to learn its type, but {error}"
            known = {name: unusable(name, problem, 0)[0] for name in pickled}
        else:
            known = {field.name: field for field in reader.read(chunk, pickled).schema}
        return pa.schema(known.get(field.name, field) for field in schema)

    def agree(self, peers: Peers) -> Steps[None]:
        self._reader = reader = Reader(self._frame)
        chunks = (
            (yield from discover(self._frame, reader.home, peers)) if self._chunks is None else self._chunks
        )
        self._names = set(common_schema(chunks, self._columns).names)
        spans = yield from reader.divide(chunks, peers)
        self._spans = [(chunks[place], start, stop) for place, start, stop in spans]

    def guard(self) -> Callable[[], None]:
        return lambda: self._reader.check(chunk for chunk, _, _ in self._spans)

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        for chunk, start, stop in self._spans:
            yield self._reader.read(chunk, self._names).slice(start, stop - start)
