"""Where one rank's rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import pyarrow as pa

from roundel._data.peers import Peers, Steps

# Schema metadata of a batch that lies in an object store's shared memory, and so takes none of this rank's.
IN_PLACE = b"roundel:in_place"


class Part(ABC):
    expected_rows = 0  # At least this many, once `agree` has run.
    limit = 0  # The memory that `agree` may keep rows in.

    def schema(self) -> pa.Schema:
        """That of all ranks' rows, for a kind of part that can tell on one process."""
        raise TypeError(f"a {type(self).__name__} has no schema before its rows are read")

    def agree(self, peers: Peers) -> Steps[None]:
        """Settle with the other ranks what must be known before reading. Never yields None."""
        yield from ()

    def guard(self) -> Callable[[], None]:
        """A function that raises once the memory of batches that were read in place cannot be trusted."""
        return lambda: None

    @abstractmethod
    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """The rows in order, about `batch_bytes` at a time where there is a choice."""


def share_of(sizes: list[int], rank: int, parts: int) -> list[tuple[int, int, int]]:
    """One of `parts` even, consecutive shares of items laid end to end, as (item, start, stop) ranges."""
    share, spare = divmod(sum(sizes), parts)
    start = rank * share + min(rank, spare)
    stop = start + share + (rank < spare)
    ranges = []
    for index, size in enumerate(sizes):
        if max(start, 0) < min(stop, size):
            ranges.append((index, max(start, 0), min(stop, size)))
        start, stop = start - size, stop - size
    return ranges
