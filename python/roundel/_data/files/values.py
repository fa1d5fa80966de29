"""What the cells of a CSV column mean.

A column's type follows from all of its cells, not from a sample: each block narrows the set of notations that
fit. Where two fit and give different numbers, nothing is guessed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.files.dialect import NULLS, Dialect

_SPACES = " \u00a0\u202f'"  # Between thousands.
_LOOKS_TYPED = (
    r"(?i)^([+-]?\d*([.,]\d{3})*([.,]\d*)?(e[+-]?\d+)?|true|false"
    r"|\d{4}-\d\d-\d\d([ T][\d:.]+(Z| UTC|[+-][\d:]+)?)?)$"
)
_PROBE_ROWS = 16


def _require(cells: pa.Array, pattern: str) -> pa.Array:
    if pc.all(pc.match_substring_regex(cells, pattern)).as_py() is False:
        raise pa.ArrowInvalid("a cell has another notation")
    return cells


def _nothing(cells: pa.Array) -> pa.Array:
    if cells.null_count < len(cells):
        raise pa.ArrowInvalid("a cell is not empty")
    return pa.nulls(len(cells))


def _integers(type: pa.DataType, cells: pa.Array) -> pa.Array:
    text = cells.buffers()[2].to_pybytes()
    if b"x" in text or b"X" in text or b"+" in text:  # Arrow would take hexadecimal, and refuse a plus.
        cells = pc.ascii_ltrim(_require(cells, r"^(\+?|-)\d+$"), "+")
    return cells.cast(type)


def _grouped(thousands: str, decimal: str, cells: pa.Array) -> pa.Array:
    """Numbers as people write them. With no `decimal` mark they are integers."""
    group = f"[{thousands}{_SPACES}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?" if decimal else whole
    cells = pc.replace_substring(_require(cells, f"^[+\u2212-]?{number}$"), "\u2212", "-")
    cells = pc.replace_substring_regex(cells, group, "")
    return (
        pc.replace_substring(cells, decimal, ".").cast(pa.float64())
        if decimal
        else _integers(pa.int64(), cells)
    )


def _booleans(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.ascii_lower(_require(cells, "(?i)^(true|false)$")), "true")


def _cast(type: pa.DataType, cells: pa.Array) -> pa.Array:
    return (pc.replace_substring(cells, " UTC", "Z") if getattr(type, "tz", None) else cells).cast(type)


class _Notation(NamedTuple):
    type: pa.DataType
    read: Callable[[pa.Array], pa.Array]
    implies: tuple[str, ...] = ()  # Those that then fit too, and need not be tried.


def _by_cast(type: pa.DataType, *implies: str) -> _Notation:
    return _Notation(type, partial(_cast, type), implies)


_ANY_NUMBER = ("digits", "spaced", "plain", "whole with commas", "point", "whole with points", "comma")
_NOTATIONS = {
    "empty": _Notation(pa.null(), _nothing),
    "signed": _Notation(pa.int64(), partial(_integers, pa.int64()), _ANY_NUMBER),
    "unsigned": _Notation(pa.uint64(), partial(_integers, pa.uint64()), _ANY_NUMBER),
    "digits": _Notation(pa.string(), lambda cells: _require(cells, r"^[+-]?\d+$")),
    "spaced": _Notation(pa.int64(), partial(_grouped, "", "")),
    "plain": _by_cast(pa.float64(), "point"),
    "whole with commas": _Notation(pa.int64(), partial(_grouped, ",", ""), ("point",)),
    "point": _Notation(pa.float64(), partial(_grouped, ",", ".")),
    "whole with points": _Notation(pa.int64(), partial(_grouped, ".", ""), ("comma",)),
    "comma": _Notation(pa.float64(), partial(_grouped, ".", ",")),
    "boolean": _Notation(pa.bool_(), _booleans),
    "date": _by_cast(pa.date32(), "timestamp", "nanoseconds"),
    "timestamp": _by_cast(pa.timestamp("us"), "nanoseconds"),
    "nanoseconds": _by_cast(pa.timestamp("ns")),
    "zoned": _by_cast(pa.timestamp("us", "UTC"), "zoned nanoseconds"),
    "zoned nanoseconds": _by_cast(pa.timestamp("ns", "UTC")),
}
TEXT, UNDECODABLE = "text", "undecodable"


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    is_null = pc.is_in(cells, pa.array(NULLS))
    return pc.if_else(is_null, None, cells) if pc.any(is_null).as_py() else cells


def _fits(notation: _Notation, cells: pa.Array) -> bool:
    try:
        notation.read(cells[:_PROBE_ROWS])  # Arrow is slow to refuse many cells.
        notation.read(cells)
    except pa.ArrowInvalid:
        return False
    return True


@dataclass
class Evidence:
    """What the cells seen so far allow."""

    notations: set[str] = field(default_factory=lambda: set(_NOTATIONS))
    is_utf8: bool = True
    example: str | None = None
    odd_one: str | None = None  # A cell that no notation fits.

    def add(self, raw: pa.Array) -> None:
        try:
            cells = raw.cast(pa.string())
        except pa.ArrowInvalid:
            self.is_utf8 = False
            return
        if not self.notations or len(cells := _tidy(cells).drop_null()) == 0:
            return
        fitting: set[str] = set()
        for name, notation in _NOTATIONS.items():
            if name in self.notations and name not in fitting and _fits(notation, cells):
                fitting |= {name, *notation.implies}
        self.notations &= fitting
        if self.example is None and "signed" not in fitting:
            self.example = _first(cells, pc.match_substring_regex(cells, r"^[+-]?\d{0,18}$"))
        if not self.notations:
            self.odd_one = _first(cells, pc.match_substring_regex(cells, _LOOKS_TYPED))

    def merge(self, other: "Evidence") -> None:
        self.notations &= other.notations
        self.is_utf8 &= other.is_utf8
        self.example = self.example or other.example
        self.odd_one = self.odd_one or other.odd_one

    def decide(self, dialect: Dialect) -> tuple[str, str | None]:
        """The notation, and for text the reason, to follow the file's name."""
        if not self.is_utf8:
            return UNDECODABLE, "is not in UTF-8: save it as that"
        fitting = [name for name in _NOTATIONS if name in self.notations]
        if fitting[:1] == ["digits"]:
            return TEXT, f"has integers there, such as {self.example}, that no 64-bit type holds"
        point = next((name for name in fitting if name in ("plain", "whole with commas", "point")), None)
        comma = next((name for name in fitting if name in ("whole with points", "comma")), None)
        if point and comma and fitting[0] == point:
            if dialect.decimal is None and (point != "plain" or dialect.delimiter == ";"):
                return TEXT, (
                    f"has {self.example!r} there, and nothing shows whether that mark is for decimals or for "
                    "thousands: save the file without thousands marks, with commas between the values"
                )
            return (comma if dialect.decimal == "," else point), None
        if comma and fitting[0] == comma and dialect.delimiter == "," and dialect.decimal == ".":
            return TEXT, f"has {self.example!r} there, but decimal points elsewhere"
        if fitting:
            return fitting[0], None
        if self.odd_one is None:
            return TEXT, f"has {self.example!r} there, which is not written as the other values are"
        return TEXT, f"has {self.odd_one!r} there, which is not a number, a boolean or an ISO 8601 date"


def _first(cells: pa.Array, skipped: pa.Array) -> str | None:
    index = pc.index(skipped, False).as_py()
    return None if index < 0 else str(cells[index].as_py()[:60])


def type_of(notation: str) -> pa.DataType:
    return _NOTATIONS[notation].type if notation in _NOTATIONS else pa.string()


def common_type(types: set[pa.DataType]) -> pa.DataType | None:
    """For a column whose type differs between files."""
    types = types - {pa.null()} or {pa.null()}
    chains = (
        [pa.int64(), pa.uint64(), pa.float64()],
        [pa.date32(), pa.timestamp("us"), pa.timestamp("ns")],
        [pa.timestamp("us", "UTC"), pa.timestamp("ns", "UTC")],
    )
    if len(types) == 1:
        return next(iter(types))
    return next((max(types, key=chain.index) for chain in chains if types <= set(chain)), None)


def read_cells(raw: pa.Array, notation: str, type: pa.DataType, dialect: Dialect) -> pa.Array:
    if pa.types.is_null(type):
        return pa.nulls(len(raw))
    cells = raw.cast(pa.string())
    if pa.types.is_string(type):
        return pc.utf8_trim(cells, " ") if dialect.is_padded else cells
    return _NOTATIONS[notation].read(_tidy(cells)).cast(type)
