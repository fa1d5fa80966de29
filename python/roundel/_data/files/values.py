"""What the cells of a CSV column mean. A spelling turns cells into plain ones, and Arrow reads those."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.files.stated import Csv

NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NULL", "null", "None", "\\N"]
NULLS += [sign + nan for sign in ("", "-") for nan in ("NaN", "nan", "NAN")]
_NUMBERS = [pa.int64(), pa.uint64(), pa.float64()]
_TIMES = [pa.date32(), *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns"))]
TYPES = [pa.null(), *_NUMBERS, pa.bool_(), *_TIMES]  # The narrowest first.
INTEGER, UNSIGNED, FLOAT = 1, 2, 3
_FINER = {5: [5, 6, 7], 6: [6, 7], 8: [8, 9]}  # The times that hold each of these.
_ANY_TYPE = frozenset(range(len(TYPES)))
_NULLS = pa.array(NULLS)
_PROBE_ROWS = 16
_WORD = re.compile(rb"(?i)(?!true|false|inf|na|none|null)[a-z][a-z ]*")
TEXT = "text"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DATES = {  # Points are written only after the day.
    "day first": r"(?P<d>\d\d?)[-/.] ?(?P<m>\d\d?)[-/.] ?(?P<y>\d{4})",
    "month first": r"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/](?P<y>\d{4})",
    "year first": r"(?P<y>\d{4})[-/.](?P<m>\d\d?|[a-z]+)[-/.](?P<d>\d\d?)",
    "day and name": r"(?P<d>\d\d?)(?:\.|st|nd|rd|th)?[-/ ]?(?P<m>[a-z]+)\.?,?[-/ ]?(?P<y>\d{4})",
    "name and day": r"(?P<m>[a-z]+)\.?[-/ ](?P<d>\d\d?)(?:st|nd|rd|th)?,?[-/ ](?P<y>\d{4})",
}
_CLOCK = r"(?:(?:,? |t)(?P<h>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)[ \x{202f}]?(?P<half>[ap]m)?)?"
_SPELLINGS = ("stated", "plain", ".", ",", *_DATES)


def number_pattern(decimal: str, stated: Csv) -> str:
    group = "[" + re.escape(",.".replace(decimal, "") + "\u00a0\u202f'\u2019" + stated.thousands) + "]"
    return rf"^[-+−]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"  # noqa: RUF001


def _require(matches: pa.Array) -> None:
    if pc.all(matches).as_py() is False:
        raise pa.ArrowInvalid("a cell has another spelling")


def _iso(cells: pa.Array, date: str) -> pa.Array:
    parts = pc.extract_regex(
        pc.ascii_lower(cells), rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{date}{_CLOCK}$"
    )
    _require(pc.equal(parts.is_valid(), cells.is_valid()))
    part = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))
    months = {
        name: f"{i:02}" for i, m in enumerate(_MONTHS, 1) for name in (m, m[:3], m[:4], str(i), f"{i:02}")
    }
    month = pa.array(months.values()).take(pc.index_in(part["m"], pa.array(months))).fill_null("?")
    day = pc.binary_join_element_wise(part["y"], month, pc.utf8_lpad(part["d"], 2, "0"), "-")
    if not pc.any(pc.not_equal(part["h"], "")).as_py():
        return day
    hour = pc.utf8_lpad(part["h"], 1, "0").cast(pa.int64())
    hour = pc.if_else(pc.and_(pc.not_equal(part["half"], ""), pc.equal(hour, 12)), 0, hour)
    hour = pc.add(hour, pc.if_else(pc.equal(part["half"], "pm"), 12, 0)).cast(pa.string())
    return pc.binary_join_element_wise(day, " ", pc.utf8_lpad(hour, 2, "0"), part["rest"], "")


def _typed(cells: pa.Array, spelling: str, stated: Csv, types: list[pa.DataType]) -> pa.Array:
    if spelling == "stated":
        encoded, form = cells.dictionary_encode(), stated.date_format or ""
        times = [
            datetime.strptime(cell, form).isoformat().removesuffix("T00:00:00")
            for cell in encoded.dictionary.to_pylist()
        ]
        cells = pa.array(times, pa.string()).take(encoded.indices)
    elif spelling in _DATES:
        cells = _iso(cells, _DATES[spelling])
    elif spelling != "plain":
        _require(pc.match_substring_regex(cells, number_pattern(spelling, stated)))
        cells = pc.replace_substring_regex(
            pc.replace_substring(cells, "\u2212", "-"), rf"[^-\deE{spelling}]", ""
        )
        cells = pc.replace_substring(cells, ",", ".")
    elif any(map(bytes(cells.buffers()[2] or b"").__contains__, b"xX+U")):
        # Arrow would take hexadecimal, and refuse a plus before an integer.
        for odd, usual in (("[xX]", "?"), (r"^\+(\d)", r"\1"), (" UTC$", "Z")):
            cells = pc.replace_substring_regex(cells, odd, usual)
    for type in types:
        with suppress(pa.ArrowInvalid):
            values = cells.cast(type)
            if type == pa.bool_():  # Arrow would take 1 and 0 among them.
                _require(pc.ascii_is_alpha(cells))
            if type == pa.float64() and is_past_floats(values):  # Only integers must keep every digit.
                whole = cells.filter(pc.match_substring_regex(cells, r"^[-+]?\d+$"))
                _require(pc.less_equal(pc.abs_checked(whole.cast(pa.int64())), 2**53))
            return values
    raise pa.ArrowInvalid("no type holds these cells")


def _extremes(numbers: pa.Array) -> list[float]:
    return [each or 0 for each in pc.min_max(numbers).as_py().values()]


def is_past_floats(numbers: pa.Array) -> bool:
    return max(map(abs, _extremes(numbers))) >= 2**53


def read_cells(raw: pa.Array, spelling: str, stated: Csv) -> pa.Array:
    """Raises `ValueError` if the cells have another spelling."""
    if spelling == TEXT:
        return raw
    cells = pc.utf8_trim_whitespace(raw.cast(pa.string()))
    cells = pc.if_else(pc.is_in(cells, _NULLS), None, cells)
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    types = TYPES[1:]
    if len(cells) > _PROBE_ROWS:  # Arrow is slow to refuse many cells.
        probe = _typed(
            cells.drop_null().take(pa.array(range(min(_PROBE_ROWS, len(cells) - cells.null_count)))),
            spelling,
            stated,
            types,
        )
        types = TYPES[TYPES.index(probe.type) :]
    return _typed(cells, spelling, stated, types)


def _types_holding(values: pa.Array) -> frozenset[int]:
    if pa.types.is_integer(values.type):
        low, high = _extremes(values)
        return frozenset(
            compress((INTEGER, UNSIGNED, FLOAT), (high < 2**63, low >= 0, max(high, -low) <= 2**53))
        )
    place = TYPES.index(values.type)
    return frozenset(_FINER.get(place, [place]))


@dataclass
class Column:
    """`fits` has each spelling that suits all the cells so far, with the places in `TYPES` that hold them."""

    index: int
    name: str
    is_unique: bool
    fits: dict[str, frozenset[int]]
    example: str | None = None  # A cell that is more than digits, or one that no spelling suits.
    is_utf8: bool = True
    is_empty: bool = True
    spelling: str = TEXT  # These two follow from `decide`.
    reason: str = ""

    @staticmethod
    def of(index: int, name: str, is_unique: bool, is_text: bool, stated: Csv) -> "Column":
        spellings = () if is_text else _SPELLINGS[:4] if stated.date_format else _SPELLINGS[1:]
        return Column(index, name, is_unique, dict.fromkeys(spellings, _ANY_TYPE))

    def add(self, raw: pa.Array, stated: Csv) -> tuple[Sequence[str], pa.Array]:
        """Return the spellings that give the cells' values, and those. Arrow may have typed `raw`."""
        found = {} if raw.type == pa.binary() else {"plain": raw}
        is_word = not found and len(raw) and _WORD.fullmatch(raw[0].as_py())  # Spares many attempts.
        for spelling in () if found or is_word else self.fits:
            if "plain" not in found or (spelling == "," and found["plain"].type == pa.float64()):
                with suppress(ValueError):
                    found[spelling] = read_cells(raw, spelling, stated)
        if any(each.null_count == len(each) for each in found.values()):
            return _SPELLINGS, pa.nulls(len(raw))
        if "plain" in found and (plain := found["plain"]).type in _NUMBERS:
            found |= dict.fromkeys("." if plain.type == pa.float64() else ".,", plain)
        values = next(iter(found.values()), raw)
        if not found:
            try:
                values = raw.cast(pa.string())
            except pa.ArrowInvalid:
                self.is_utf8 = False
        if self.fits and self.is_utf8 and raw.type == pa.binary() and not (found and self.example):
            self.example = _example(raw.cast(pa.string()), bool(found)) or self.example
        held = _types_holding(values) if found else frozenset()
        self._narrow({name: held if each is values else _types_holding(each) for name, each in found.items()})
        self.is_empty = False
        return [spelling for spelling in found if found[spelling] is values] or [TEXT], values

    def merge(self, parts: list["Column"]) -> None:
        for part in parts:
            self._narrow(part.fits)
        self.example = next(
            (part.example for part in sorted(parts, key=lambda p: bool(p.fits)) if part.example), None
        )
        self.is_utf8, self.is_empty = all(p.is_utf8 for p in parts), all(p.is_empty for p in parts)

    def _narrow(self, fits: dict[str, frozenset[int]]) -> None:
        self.fits = {
            each: types for each in self.fits if each in fits and (types := self.fits[each] & fits[each])
        }

    def decide(self, delimiter: str, decimal: str | None) -> str:
        fits, doubt = self.fits.keys(), None
        self.spelling = next(iter(fits), TEXT)
        if {".", ","} <= fits and re.search("[.,]", self.example or ""):
            self.spelling = decimal or ("plain" if "plain" in fits and delimiter != ";" else TEXT)
            doubt = "and nothing shows whether that mark is for decimals or for thousands"
            doubt += ": give roundel.Csv its decimal"
        elif fits == {","} and delimiter == "," and decimal != ",":
            self.spelling, doubt = (
                TEXT,
                "which could be a list or have a decimal comma: give roundel.Csv its decimal",
            )
        elif {"day first", "month first"} <= fits and not self.is_empty:
            self.spelling, doubt = (
                TEXT,
                "and no date shows whether the day is first: give roundel.Csv its date_format",
            )
        doubt = doubt or "so its values are not all booleans, dates, or numbers that one 64-bit type holds"
        self.reason = f"has {self.example!r} there, {doubt}" if self.example else "has text there"
        return self.spelling


def _example(cells: pa.Array, fits: bool) -> str | None:
    usual = r"^\s*[-+]?\d*\s*$" if fits else r"^\s*([-+]?\d{0,15}([.,]\d*)*|\d{4}-\d\d-\d\d.*)\s*$"
    odd = cells.filter(pc.invert(pc.or_(pc.match_substring_regex(cells, usual), pc.is_in(cells, _NULLS))))
    return str((odd if len(odd) else cells)[0])[:60] if len(odd) or not fits else None
