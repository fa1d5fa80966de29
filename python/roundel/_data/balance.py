"""Moving surplus rows to the ranks that lack them, in rounds of bounded size."""

from collections import Counter

import numpy as np
import pyarrow as pa

from roundel._comm.collectives import alltoall
from roundel._core.data import plan_balance
from roundel._data.memory import piece_bytes
from roundel._data.peers import Peers, Steps
from roundel._data.reservoir import Piece, Reservoir, compact, size_of
from roundel._data.spill import deserialize, serialize


class _Outbox:
    """The rows bound for one rank, in order."""

    def __init__(self, pieces: list[Piece], max_bytes: int) -> None:
        self._pieces = pieces[::-1]
        self._max_bytes = max_bytes
        self._open: pa.RecordBatch | None = None

    def next_message(self) -> pa.Buffer:
        """As many batches as fit, each a stream of its own. Empty once all are sent."""
        sink = pa.BufferOutputStream()
        while sink.tell() < self._max_bytes and (self._open is not None or self._pieces):
            batch = self._pieces.pop().take() if self._open is None else self._open
            rows = max(1, len(batch) * self._max_bytes // max(1, size_of(batch)))
            sink.write(serialize(compact(batch.slice(0, rows))))
            self._open = batch.slice(rows) if rows < len(batch) else None
        return sink.getvalue()


def _take_last(pieces: list[Piece], rows: int, reservoir: Reservoir) -> list[Piece]:
    taken = []
    while rows > 0:
        piece = pieces.pop()
        if piece.rows > rows:
            batch = piece.take()
            pieces.append(reservoir.keep(batch.slice(0, len(batch) - rows)))
            piece = reservoir.keep(batch.slice(len(batch) - rows))
        taken.append(piece)
        rows -= piece.rows
    return taken[::-1]


def balance(pieces: list[Piece], reservoir: Reservoir, counts: list[int], peers: Peers) -> Steps[list[int]]:
    """Even out `pieces` in place, and return every rank's new count.

    A rank gives away its last rows, and puts those that it gets after its own, by sender. The result thus
    depends on the rows of each rank and on nothing else.
    """
    transfers = plan_balance(counts)
    counts = list(counts)
    links = Counter(rank for source, target, _ in transfers for rank in (source, target))
    outboxes = {}
    for source, target, rows in reversed(transfers):
        counts[source] -= rows
        counts[target] += rows
        if source == peers.rank:
            max_bytes = max(1, piece_bytes(reservoir.limit) // max(links[source], links[target]))
            outboxes[target] = _Outbox(_take_last(pieces, rows, reservoir), max_bytes)

    received: list[list[Piece]] = [[] for _ in counts]
    while transfers:
        messages = [outboxes[rank].next_message() if rank in outboxes else b"" for rank in range(peers.size)]
        outgoing = np.concatenate([np.frombuffer(message, np.uint8) for message in messages])
        if not any((yield len(outgoing))):
            break
        incoming, sizes = alltoall(outgoing, [len(message) for message in messages])
        stream = pa.BufferReader(pa.py_buffer(incoming))
        for source, end in enumerate(np.cumsum(sizes)):
            while stream.tell() < end:
                received[source].append(reservoir.keep(deserialize(stream)))
    pieces.extend(piece for part in received for piece in part)
    return counts
