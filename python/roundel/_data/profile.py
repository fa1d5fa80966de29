"""What each leaf of a table holds.

Ranks merge their profiles while a shard is built. A loader then needs no communication to pick the same
shapes and codes on every rank, and to raise the same errors.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from roundel._core import data as core
from roundel._data.leaves import Kind, Leaf, extract, is_same, leaves_of
from roundel._data.marks import is_declared


def significant_bits(number: int) -> int:
    return (abs(number) // (number & -number)).bit_length() if number else 0


@dataclass
class Profile:
    """The fields of the C++ profile, and what only Python sees."""

    nulls: int = 0
    lengths: list[tuple[int, int] | None] = field(default_factory=list)
    stored: int = 0
    lowest: float = 0
    highest: float = 0
    hardest: int = 0
    magnitude: float = 0
    fraction: float | None = None
    infinite: bool = False
    nan: bool = False
    problem: str | None = None

    dictionaries: list[pa.Array] = field(default_factory=list)
    unmerged: int = 0  # The size of all but the first.
    is_uniform: bool = True  # Whether they have all been the same.
    codes: pa.Array | None = None  # The categories in the order of their codes, once that is settled.
    is_pinned: bool = False  # Whether even numbers give codes, whatever their dtype.
    last_seen: pa.Array | None = None  # The latest batch's dictionary.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"last_seen": None}

    @classmethod
    def of_array(cls, array: pa.Array) -> "Profile":
        return cls(**core.profile(array))

    @classmethod
    def of_number(cls, number: float) -> "Profile":
        if isinstance(number, int):
            return cls(lowest=number, highest=number, hardest=number)
        return cls.of_array(pa.array([number], pa.float64()))

    def merge(self, other: "Profile") -> None:
        self.nulls += other.nulls
        self.stored += other.stored
        self.lowest = min(self.lowest, other.lowest)
        self.highest = max(self.highest, other.highest)
        self.hardest = max(self.hardest, other.hardest, key=significant_bits)
        self.magnitude = max(self.magnitude, other.magnitude)
        self.fraction = other.fraction if self.fraction is None else self.fraction
        self.infinite |= other.infinite
        self.nan |= other.nan
        self.problem = self.problem or other.problem
        self.lengths += [None] * (len(other.lengths) - len(self.lengths))
        for level, theirs in enumerate(other.lengths):
            ours = self.lengths[level]
            self.lengths[level] = (
                (min(*ours, *theirs), max(*ours, *theirs)) if ours and theirs else ours or theirs
            )
        self.is_uniform &= other.is_uniform
        self.is_pinned |= other.is_pinned
        self.codes = other.codes if self.codes is None else self.codes
        if other.dictionaries:
            self.add_categories(other.as_seen())

    def add_categories(self, dictionary: pa.Array) -> None:
        known = self.dictionaries
        if not known or not len(known[-1]):
            known[-1:] = [dictionary]
        elif len(dictionary) and not _are_equal(known[-1], dictionary):
            self.is_uniform = False
            known.append(dictionary)
            self.unmerged += len(dictionary) + 64
            if self.unmerged > 2 * len(known[0]):  # So that merging takes linear time in all.
                self.as_seen()

    def categories(self) -> pa.Array:
        """A dictionary column's values. A value's place is its code."""
        return self.as_seen() if self.codes is None else self.codes

    def as_seen(self) -> pa.Array:
        """Those values in order of first appearance, which depends on how the rows were partitioned."""
        known = self.dictionaries
        if len(known) > 1:
            self.unmerged = 0
            known[:] = [pa.chunked_array([values.cast(known[-1].type) for values in known]).unique()]
        return known[0]


def _are_equal(a: pa.Array, b: pa.Array) -> bool:
    return len(a) == len(b) and bool(a.cast(b.type).equals(b))


Profiles = dict[tuple[str, ...], Profile]


def _add_leaf(profile: Profile, column: pa.Array, leaf: Leaf) -> None:
    """A category of numbers is profiled by those. What its codes need follows from their count."""

    def note_categories(array: pa.DictionaryArray) -> pa.Array:
        given = array.dictionary
        if profile.codes is None and not (
            profile.last_seen is not None and is_same(given, profile.last_seen)
        ):
            known, profile.last_seen = given.drop_null(), given
            if not (profile.dictionaries and known.equals(profile.dictionaries[-1])):
                distinct = known.unique()
                profile.add_categories(known if len(distinct) == len(known) else distinct)
        return (
            pc.if_else(given.is_valid().take(array.indices), array.indices, None)
            if given.null_count
            else array.indices
        )

    try:
        array = extract(column, leaf, note_categories if leaf.kind is Kind.CATEGORY else None)
        profile.merge(Profile.of_array(extract(column, values) if (values := leaf.values) else array))
    except (ValueError, pa.ArrowException) as error:
        profile.problem = f"cannot be read: {error}"


def add_batch(profiles: Profiles, batch: pa.RecordBatch) -> None:
    for column_field, column in zip(batch.schema, batch.columns, strict=True):
        for leaf in leaves_of(column_field):
            profile = profiles.setdefault(leaf.path, Profile())
            if leaf.kind is not Kind.UNSUPPORTED and profile.problem is None:
                _add_leaf(profile, column, leaf)


def merge_all(parts: list[Profiles]) -> Profiles:
    merged: Profiles = {}
    for profiles in parts:
        for path, profile in profiles.items():
            merged.setdefault(path, Profile()).merge(profile)
    return merged


def settle_codes(profiles: Profiles, schema: pa.Schema) -> None:
    """Categories are sorted by value, unless every part of the table declares the same order."""
    for column in schema:
        for leaf in leaves_of(column):
            profile = profiles.get(leaf.path)
            if leaf.kind is Kind.CATEGORY and profile and profile.dictionaries and profile.codes is None:
                values = profile.as_seen()
                if len(values) > 1 and not (profile.is_uniform and is_declared(leaf, column)):
                    values = values.take(pc.sort_indices(values))
                profile.codes = values


def only_categories(profiles: Profiles) -> Profiles:
    """Where to start a new profile of the same columns from, so that their codes stay as they are."""
    return {
        path: Profile(
            dictionaries=[p.as_seen()], is_uniform=p.is_uniform, codes=p.codes, is_pinned=p.is_pinned
        )
        for path, p in profiles.items()
        if p.dictionaries
    }


def profile_again(profiles: Profiles, batches: Iterable[pa.RecordBatch]) -> Profiles:
    """For the same rows in other types. Spilling has cut their dictionaries, which says nothing of order."""
    again = only_categories(profiles)
    for batch in batches:
        add_batch(again, batch)
    for path in again.keys() & profiles.keys():
        again[path].is_uniform = profiles[path].is_uniform
    return again
