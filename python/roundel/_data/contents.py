"""A rank's rows and all that the ranks have agreed about them, and the collective steps that build this."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field

import pyarrow as pa

from roundel._core import data as core
from roundel._data.admit import admit_in_slices
from roundel._data.balance import balance
from roundel._data.convert import pack
from roundel._data.encoding import Encoding
from roundel._data.layout import Output
from roundel._data.memory import piece_bytes, release_unused
from roundel._data.part import IN_PLACE
from roundel._data.peers import Peers, Steps
from roundel._data.profile import Profiles, add_batch, merge_all, only_categories, profile_again, settle_codes
from roundel._data.reservoir import Piece, Reservoir, compact, cut
from roundel._data.schema import conform, unify
from roundel._data.spill import deserialize, serialize


@dataclass
class Contents:
    peers: Peers
    reservoir: Reservoir
    pieces: list[Piece]

    # The same on every rank.
    schema: pa.Schema
    profiles: Profiles
    counts: list[int]
    balanced: bool
    limit: int
    entropy: int
    sample: pa.RecordBatch | None  # Some rank's row, if a rank has none: transforms take shapes from it.

    check: Callable[[], None] = lambda: None  # See Part.guard.
    _packed: dict[str, core.PackedRows] = field(default_factory=dict)

    def batches(self, schema: pa.Schema | None = None) -> Iterator[pa.RecordBatch]:
        self.check()
        yield from (conform(piece.read(), schema or self.schema) for piece in self.pieces)
        self.check()

    def any_row(self) -> pa.RecordBatch:
        return conform(self.pieces[0].read().slice(0, 1) if self.pieces else self.sample, self.schema)

    def draw_seed(self) -> int:
        """A new seed for each loader that has none, which the ranks share so that they can share a state."""
        self.entropy = core.derive_seed(self.entropy, 0)
        return self.entropy

    def packed(self, outputs: list[Output]) -> core.PackedRows:
        """Only the latest layout is kept here. Earlier ones last as long as their loaders."""
        key = repr([(output.dtype, output.shape, output.fields, output.pad) for output in outputs])
        if key not in self._packed:
            self._packed.clear()
            names = {field.leaf.path[0] for output in outputs for field in output.fields}
            batches = self.batches(pa.schema(field for field in self.schema if field.name in names))
            rows = self.counts[self.peers.rank]
            self._packed[key] = pack(outputs, batches, rows, self.limit, self._make_room)
            release_unused()
        return self._packed[key]

    def _make_room(self, packed: core.PackedRows) -> None:
        self.reservoir.make_room(self.limit if packed.is_spilled else packed.cost)


class Builder:
    """Takes in one rank's batches."""

    def __init__(self, limit: int, like: Profiles | None = None) -> None:
        self.rows = 0
        self._reservoir = Reservoir(limit)
        self._pieces: list[Piece] = []
        self._schemas: list[tuple[str, pa.Schema]] = []
        self._profiles = only_categories(like or {})

    def add(self, batches: Iterable[pa.RecordBatch], expected_rows: int = 0) -> None:
        size = piece_bytes(self._reservoir.limit)
        for given in (batch for batch in batches if len(batch) and batch.num_columns):
            in_place = IN_PLACE in (given.schema.metadata or {})
            for batch in map(self._reservoir.with_known_dictionaries, admit_in_slices(given, size)):
                if not self._schemas or not batch.schema.equals(self._schemas[-1][1], check_metadata=True):
                    self._schemas.append((f"the batch at row {self.rows}", batch.schema))
                self.rows += len(batch)
                for part in cut(batch, size):
                    add_batch(self._profiles, part)
                    to_come = max(expected_rows - self.rows, 0)
                    self._pieces.append(
                        self._reservoir.refer(part) if in_place else self._reservoir.keep(part, to_come)
                    )

    def finish(self, peers: Peers, balanced: bool) -> Steps[Contents]:
        own = unify(self._schemas) if self._schemas else None
        reports = yield (self.rows, own, bool(balanced), self._reservoir.limit, secrets.randbits(64))
        counts, schemas, flags, limits, entropies = map(list, zip(*reports, strict=True))
        if sum(counts) == 0:
            raise ValueError("the data has zero rows")
        if len(set(flags)) > 1:
            raise ValueError(f"balance must be the same on every rank, but by rank it is {flags}")
        schema = unify((f"rank {rank}", schema) for rank, schema in enumerate(schemas) if schema is not None)

        if any(
            dict(zip(s.names, s.types, strict=True)) != {f.name: f.type for f in schema}
            for _, s in self._schemas
        ):
            # The parts' types differ, as when a column of nulls has turned out to have one.
            self._profiles = profile_again(self._profiles, (conform(p.read(), schema) for p in self._pieces))
        profiles = merge_all((yield self._profiles))
        settle_codes(profiles, schema)

        if balanced:
            counts = yield from balance(self._pieces, self._reservoir, counts, peers)
        sample = None
        if min(counts) == 0:
            giver = counts.index(max(counts))
            row = serialize(compact(self._pieces[0].read().slice(0, 1))) if peers.rank == giver else None
            sample = deserialize((yield row)[giver])
        release_unused()
        return Contents(
            peers,
            self._reservoir,
            self._pieces,
            schema,
            profiles,
            counts,
            bool(balanced),
            min(limits),
            entropies[0],
            sample,
        )


def recoded(contents: Contents, encoding: Encoding) -> Steps[Contents]:
    """The same rows on the same ranks, in the types that `encoding` gives them."""
    changed = {(field.name, *path) for field in contents.schema for path in encoding.changes(field)}
    return mapped(contents, encoding.apply, changed)


def mapped(
    contents: Contents, function: Callable[[pa.RecordBatch], pa.RecordBatch], changed: Set[tuple[str, ...]]
) -> Steps[Contents]:
    """The same rows on the same ranks, after a function that changes the leaves at these paths."""
    if not changed:
        return contents
    contents.reservoir.make_room(contents.reservoir.resident)
    builder = Builder(
        contents.limit, {path: p for path, p in contents.profiles.items() if path not in changed}
    )
    builder.add(map(function, contents.batches()))
    result = yield from builder.finish(contents.peers, contents.balanced)
    result.check = contents.check
    return result
