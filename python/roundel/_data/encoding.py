"""Giving columns the numbers of training: codes by their categories, and times by their unit."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.admit import batch_of, problem_of
from roundel._data.leaves import Kind, Leaf, leaves_of, rewritten
from roundel._data.marks import zone_of
from roundel._data.profile import Profiles

# What a column can hold. Stored models and checkpoints have these words.
NUMBERS, TEXT, CATEGORIES = "numbers", "text", "categories"
TIMES = "times"  # Of any of the kinds below, which format 1 does not tell apart.
_DURATIONS, _TIMES_OF_DAY = "durations", "times of day"
_LOCAL, _UTC, _ZONED = "times without a zone", "times in UTC", "times in a zone other than UTC"

_UTC_NAMES = re.compile(r"(Etc/)?(UTC|UCT|GMT|Z|Zulu|Universal)?([+-]?0+(:00)?)?", re.IGNORECASE)
NANOSECONDS = {"days": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DATE_UNITS = {pa.date32(): "days", pa.date64(): "ms"}
_NUMERALS = {pa.int64(): r"^-?[0-9]{1,18}$", pa.float64(): r"^-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?$"}

Change = Callable[[pa.Array], pa.Array]


def _value_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if pa.types.is_dictionary(type) else type


def _is_text(type: pa.DataType) -> bool:
    return "string" in str(type) and not type.num_fields


def is_utc(zone: str) -> bool:
    return bool(_UTC_NAMES.fullmatch(zone))


def unit_of(leaf: Leaf) -> str | None:
    """What the numbers of a date, time or duration count."""
    type = _value_type(leaf.type)
    return getattr(type, "unit", None) or _DATE_UNITS.get(type)


def kind_of(leaf: Leaf, field: pa.Field) -> str:
    """What the values of a leaf of `field` are, whether or not they are in a dictionary."""
    type = _value_type(leaf.type)
    if leaf.is_string or (leaf.kind is Kind.CATEGORY and leaf.values is None):
        return TEXT
    if pa.types.is_timestamp(type) and (zone := zone_of(type, field)):
        return _UTC if is_utc(zone) else _ZONED
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        return _LOCAL
    return _DURATIONS if pa.types.is_duration(type) else _TIMES_OF_DAY if pa.types.is_time(type) else NUMBERS


def check_kind(name: str, was: str, now: str) -> None:
    """A time without a zone counts as if in UTC. Beside another zone, it could as well be that zone's."""
    is_alike = was == now or {was, now} in ({_UTC, _LOCAL}, {_UTC, _ZONED})
    if not (now not in (NUMBERS, TEXT) if was == TIMES else is_alike):
        raise ValueError(
            f"column {name!r} held {was} in training, but now holds {now}: give it the type that it had"
        )


def _in_unit(name: str, unit: str, was: str, array: pa.Array) -> pa.Array:
    """Times in `unit` as times in the unit that `was` in training. None is rounded, and none wraps around."""
    type = array.type
    counts = array.view(f"int{type.bit_width}").cast(pa.int64())
    if pa.types.is_duration(type) and was != "days":
        wanted = pa.duration(was)
    elif pa.types.is_time(type) and was != "days":
        wanted = pa.time32(was) if was in ("s", "ms") else pa.time64(was)
    else:
        wanted = pa.date32() if was == "days" else pa.timestamp(was, getattr(type, "tz", None))
    finer, coarser = sorted((NANOSECONDS[unit], NANOSECONDS[was]))
    refusal = f"column {name!r} counted time in {was} in training, but now does in {unit}"
    try:
        if finer == NANOSECONDS[was]:
            scaled = pc.multiply_checked(counts, coarser // finer)
        else:
            scaled = pc.divide(counts, coarser // finer)
            if len(odd := array.filter(pc.not_equal(pc.multiply(scaled, coarser // finer), counts))):
                raise ValueError(f"{refusal}, and has a value that would be cut: {odd[0]}. Round it first")
        return scaled.cast(f"int{wanted.bit_width}").view(wanted)
    except pa.ArrowInvalid:
        raise ValueError(f"{refusal}, and has a value too far from 1970 to count in {was}") from None


def _spelt_as(name: str, numbers: pa.Array, known: pa.Array) -> pa.Array:
    """Readers of partition folders and of CSV make 7 of the category "007" if they see no word beside it."""
    type = pa.int64() if pa.types.is_integer(numbers.type) else pa.float64()
    numerals = known.filter(pc.match_substring_regex(known, _NUMERALS[type]))
    numbers, meant = numbers.cast(type), numerals.cast(type)
    first, last = (pc.index_in(numbers, value_set=meant[::step]) for step in (1, -1))
    spelt, other = numerals.take(first), numerals[::-1].take(last)
    if (place := pc.index(pc.not_equal(spelt, other), True).as_py()) >= 0:
        raise ValueError(
            f"column {name!r} held text in training, and now has the number {numbers[place]}, which could "
            f"be the category {spelt[place].as_py()!r} or {other[place].as_py()!r}: read it as text"
        )
    return pc.coalesce(spelt, numbers.cast(known.type))


def _as_categories(name: str, known: pa.Array | None, array: pa.Array) -> pa.Array:
    """Categories can come as their plain values: Parquet and Spark store them so."""
    given = _value_type(array.type)
    try:
        array = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
        if known is None:
            return array
        if _is_text(known.type) and (pa.types.is_integer(given) or pa.types.is_floating(given)):
            values = _spelt_as(name, array.dictionary, known)
        else:
            values = array.dictionary.cast(known.type)
            if pa.types.is_temporal(given) and not values.cast(given).equals(array.dictionary):
                raise pa.ArrowInvalid("some of its values would be cut")
    except pa.ArrowException as error:
        was = "" if known is None else f" of {known.type}"
        raise ValueError(
            f"column {name!r} had categories{was} in training, but is now {given}: {error}"
        ) from None
    return pa.DictionaryArray.from_arrays(array.indices, values)


def _as_numbers(name: str, array: pa.DictionaryArray) -> pa.Array:
    """The reverse of `_spelt_as`: a partition's names are text once a word has come among them."""
    texts = array.dictionary_decode()
    for type in _NUMERALS:
        try:
            return texts.cast(type)
        except pa.ArrowException:
            continue
    raise ValueError(
        f"column {name!r} is categorical, but was not in training, so its codes would mean nothing to the "
        "model: cast it to the type that it had"
    )


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a model reads its columns, by the names of their leaves. Any other leaf is left as it is."""

    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    categories: Mapping[str, pa.Array] = dataclasses.field(default_factory=dict)  # In the order of the codes.
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    finite: Collection[str] = ()  # Those that may hold no infinity.

    def __or__(self, other: "Encoding") -> "Encoding":
        return Encoding(
            {**other.kinds, **self.kinds},
            {**other.categories, **self.categories},
            {**other.units, **self.units},
            {*other.finite, *self.finite},
        )

    def change(self, leaf: Leaf, field: pa.Field) -> Change | None:
        """What must be done to a leaf's values, if anything. Raises if they now mean something else."""
        name, was = leaf.name, self.kinds.get(leaf.name)
        if was is None or leaf.kind is Kind.UNSUPPORTED or pa.types.is_null(_value_type(leaf.type)):
            return None
        is_encoded, now = leaf.kind is Kind.CATEGORY, kind_of(leaf, field)
        if was == CATEGORIES and leaf.kind is not Kind.VECTOR:
            known = self.categories.get(name)
            if is_encoded and (known is None or known.type == leaf.type.value_type):
                return None
            return partial(_as_categories, name, known)
        if is_encoded and (was, now) == (NUMBERS, TEXT):
            return partial(_as_numbers, name)
        check_kind(name, was, now)
        unit, trained = unit_of(leaf), self.units.get(name)
        if unit and trained and unit != trained:
            rescale = partial(_in_unit, name, unit, trained)
            return (lambda array: rescale(array.dictionary_decode())) if is_encoded else rescale
        return (lambda array: array.dictionary_decode()) if is_encoded else None

    def changes(self, field: pa.Field) -> dict[tuple[str, ...], Change]:
        leaves = () if problem_of(field) else leaves_of(field)
        return {leaf.path[1:]: change for leaf in leaves if (change := self.change(leaf, field))}

    def apply(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The same rows in the types of training. Their codes then follow from `pin`."""
        changes = [self.changes(field) for field in batch.schema]
        if not any(changes):
            return batch
        columns = map(rewritten, batch.columns, changes)
        return batch_of([(f.with_type(c.type), c) for f, c in zip(batch.schema, columns, strict=True)])

    def pin(self, profiles: Profiles) -> None:
        """Make loaders give the codes of training, whatever their dtypes, and refuse infinities."""
        for path, profile in profiles.items():
            name = ".".join(path)
            if name in self.categories:
                profile.codes, profile.is_pinned = self.categories[name], True
            elif profile.infinite and name in self.finite:
                raise ValueError(f"column {name!r} has an infinite value: replace or drop such values first")
