"""What each leaf of a table holds.

Ranks merge their profiles while a shard is built. A loader then needs no communication to pick the same
shapes and codes on every rank, and to raise the same errors.
"""

from dataclasses import dataclass, field

import pyarrow as pa

from roundel._core import data as core
from roundel._data.leaves import Kind, Leaf, codes_of, extract, leaves_of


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
        for dictionary in other.dictionaries:
            self.add_categories(dictionary)

    def add_categories(self, dictionary: pa.Array) -> None:
        known = self.dictionaries
        if not known or not known[-1].equals(dictionary):
            known.append(dictionary)
            if len(known) > 32 or sum(map(len, known)) > 3 * len(known[0]):
                self.categories()

    def categories(self) -> pa.Array:
        """A dictionary column's values, in order of first appearance in the dictionaries."""
        known = self.dictionaries
        if len(known) != 1:
            type = next((values.type for values in reversed(known) if len(values)), pa.null())
            known[:] = [
                pa.chunked_array([values.cast(type) for values in known if len(values)], type).unique()
            ]
        return known[0]


Profiles = dict[tuple[str, ...], Profile]


def _add_leaf(profile: Profile, column: pa.Array, leaf: Leaf) -> None:
    def note_categories(array: pa.DictionaryArray) -> pa.Array:
        known = array.dictionary.drop_null()
        if not profile.dictionaries or not known.equals(profile.dictionaries[-1]):
            profile.add_categories(known.unique())
        return codes_of(array, known)

    try:
        finish = note_categories if leaf.kind is Kind.CATEGORY else None
        profile.merge(Profile.of_array(extract(column, leaf, finish)))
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


def only_categories(profiles: Profiles) -> Profiles:
    """Where to start a new profile of the same columns from, so that their codes stay as they are."""
    return {path: Profile(dictionaries=[p.categories()]) for path, p in profiles.items() if p.dictionaries}
