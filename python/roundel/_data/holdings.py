"""The virtual workers' shards that one process has, and moving them to other processes."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from roundel import _core
from roundel._data.contents import Contents
from roundel._data.dealing import ranges_of, shares
from roundel._data.peers import Peers
from roundel._data.profile import Profiles
from roundel._data.reservoir import Piece, Reservoir, compact
from roundel._data.schema import conform
from roundel._data.shard import Shard, shard_of
from roundel._data.trade import Parcel, trade

# A loader's order depends on its limit, so every virtual worker's has this one. Checkpoints rely on it.
LOADER_LIMIT = 12 << 20


class Outline(NamedTuple):
    """All but the rows of one side: training or validation."""

    schema: pa.Schema
    profiles: Profiles
    counts: list[int]  # by virtual worker
    sample: pa.RecordBatch


class Move(NamedTuple):
    worker: int
    source: int  # a rank
    target: int


@dataclasses.dataclass
class Holdings:
    outlines: list[Outline]
    pieces: dict[int, list[list[Piece]]] = dataclasses.field(default_factory=dict)  # by worker, and by side

    @classmethod
    def of(cls, dealt: Sequence[Shard], workers: int) -> "Holdings":
        """Cut up what `deal` has given this rank of each side."""
        peers, outlines = dealt[0]._contents.peers, []
        own = ranges_of(shares(workers, peers.size))[peers.rank]
        pieces: dict[int, list[list[Piece]]] = {worker: [[] for _ in dealt] for worker in own}
        for side, contents in enumerate(shard._contents for shard in dealt):
            counts, rest = shares(sum(contents.counts), workers), iter(contents.pieces)
            sample = compact(contents.any_row().take([0]))
            outlines.append(Outline(contents.schema, contents.profiles, counts, sample))
            for worker in own:
                missing = counts[worker]
                while missing > 0:
                    pieces[worker][side].append(piece := next(rest))
                    missing -= piece.rows
        return cls(outlines, pieces)

    def shard(self, worker: int, side: int) -> Shard:
        """Return it as a rank of a job of virtual workers would have it."""
        schema, profiles, counts, sample = self.outlines[side]
        place, pieces = Peers(worker, len(counts)), self.pieces[worker][side]
        return shard_of(
            Contents(place, Reservoir(0), pieces, schema, profiles, counts, True, LOADER_LIMIT, 0, sample)
        )

    def move(self, world: _core.ProcessSet, moves: Sequence[Move]) -> None:
        """Copy shards to other ranks' disks. One that has not all arrived is not kept. Collective."""
        sides = len(self.outlines)
        by_target = collections.defaultdict(list)
        for worker, source, target in moves:
            if source == world.index:
                by_target[target].append(worker)

        def parcels(target: int) -> Iterator[Parcel]:
            for worker, side in itertools.product(by_target[target], range(sides)):
                for piece in self.pieces[worker][side]:
                    yield target, worker * sides + side, conform(piece.read(), self.outlines[side].schema)

        arriving = [worker for worker, _, target in moves if target == world.index]
        arrived: dict[int, list[list[Piece]]] = {worker: [[] for _ in range(sides)] for worker in arriving}
        files = {worker: Reservoir(0) for worker in arriving}
        rounds = ([*filter(None, each)] for each in itertools.zip_longest(*map(parcels, by_target)))
        for tag, batch in trade(world, rounds):
            worker, side = divmod(tag, sides)
            arrived[worker][side].append(files[worker].keep(batch))
        self.pieces |= arrived
