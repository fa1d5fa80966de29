"""How a CSV file is laid out, as its first lines show: the delimiter, the header and the decimal mark."""

import copy
import csv
import re
from contextlib import suppress
from functools import cached_property
from statistics import mode

import pyarrow as pa

from roundel._data.files.stated import Csv
from roundel._data.files.values import NULLS, number_pattern

_ONE_COLUMN = "\x1f"
_MAX_TITLES = 12
_QUOTED_NUMBER = re.compile(rb'"[-+ ]?[\d.]+[,.]\d')
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_YEAR_OR_DATE = (re.compile(r"(18|19|20|21)\d\d"), re.compile(r"\d+([-/.])\d+\1\d+([ T].*)?"))


class Dialect:
    """The first lines as one delimiter cuts them. The rows are those that are not blank."""

    def __init__(self, lines: list[bytes], delimiter: str, stated: Csv) -> None:
        self.delimiter, self.stated = delimiter, stated
        self._read(lines)
        self._unread: list[bytes] = []
        self.has_only_points = delimiter == "," != stated.decimal and not _QUOTED_NUMBER.search(
            b"".join(lines)
        )
        self.first_line = b"".join(lines[:1])
        self.header = self._find_header() if self.rows and stated.header_line is None else 0
        self.names = self.rows[self.header] if self.rows else []
        self.line = self.ends[self.header] if self.rows else len(lines)  # The header's last.
        self.start = sum(map(len, lines[: self.line]))
        self.newline = b"\n" if any(line.endswith(b"\n") for line in lines) else b"\r"
        bare = re.sub(rb'"[^"]*"', b"_", lines[max(self.line - 1, 0)]).rstrip(b"\r\n") if lines else b""
        self.is_padded = any(cell != cell.strip(b" ") for cell in bare.split(delimiter.encode()))

    def _read(self, lines: list[bytes]) -> None:
        text = (line.decode(errors="replace").replace("\0", "\ufffd") for line in lines)
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True)
        self.rows: list[list[str]] = []
        self.ends: list[int] = []
        self._gaps = [0]  # The blank rows above each, and below the last.
        with suppress(csv.Error):  # A value too long for the csv module ends the sample.
            for cells in reader:
                if "".join(cells).strip() and reader.line_num >= (self.stated.header_line or 0):
                    self.rows.append([cell.strip() for cell in cells])
                    self.ends.append(reader.line_num)
                    self._gaps.append(0)
                else:
                    self._gaps[-1] += 1
        if self.rows and self.stated.header_line == 0:
            self.rows, self.ends = [[""] * len(self.rows[0]), *self.rows], [0, *self.ends]

    def of_file(self, lines: list[bytes]) -> "Dialect":
        same = copy.copy(self)
        same.has_only_points &= not _QUOTED_NUMBER.search(b"".join(lines))
        same._unread = lines
        vars(same).pop("decimal", None)
        return same

    def likely_types(self) -> list[pa.DataType]:
        """What Arrow may try on each column: a number's type if the first rows are plainly such."""
        types = [pa.binary()] * len(self.names)
        rows = (row for row in self.rows[self.header + 1 :][:50] if len(row) == len(self.names))
        for i, cells in enumerate(zip(*rows, strict=True)):
            if re.fullmatch(r"[-+.\deE ]+", text := " ".join(cells) + " ") and not re.search(r"[\d.]-", text):
                is_sure = self.has_only_points or re.search(r"\.(\d\d?|\d{4,}) ", text)
                types[i] = (
                    pa.int64()
                    if text.replace(" ", "").replace("-", "").isdigit()
                    else pa.float64()
                    if is_sure and "." in text
                    else types[i]
                )
        return types

    def _find_header(self) -> int:
        """It is the first row, unless all above another are plainly titles."""
        rows, width = self.rows, mode(map(len, reversed(self.rows)))
        filled = [max(i + 1 for i, cell in enumerate(row) if cell) for row in rows]
        gaps = self._gaps
        full = [
            i for i, row in enumerate(rows[:_MAX_TITLES]) if len(row) == width and filled[i] >= mode(filled)
        ]
        titles = {i for i, row in enumerate(rows[:_MAX_TITLES]) if row[0].startswith(("#", "sep="))}
        for i in (i for i in full if self._heads_numbers(i)):
            as_wide = [above for above in range(i) if filled[above] >= filled[i] and above not in titles]
            if len(as_wide) <= (gaps[i] > gaps[i + 1]):  # A blank line sets one such title off.
                return i
        i = full[0] if full else 0
        phrases = {above for above in range(i) if filled[above] == 1 and " " in rows[above][0]}
        is_table = self.has_names(i) and all(len(row) == width for row in rows[i:])
        return i if is_table and (gaps[i] > gaps[i + 1] or titles | phrases >= set(range(i))) else 0

    def _heads_numbers(self, i: int) -> bool:
        pairs = zip(self.rows[i], self.rows[i + 1] if i + 1 < len(self.rows) else (), strict=False)
        return any(_is_value(below) and _is_name(cell) for cell, below in pairs)

    def has_names(self, i: int) -> bool:
        """Years and dates can be names, unless the values below them are such too."""
        for place, cell in enumerate(self.rows[i]):
            kind = next((each for each in _YEAR_OR_DATE if each.fullmatch(cell)), None)
            below = [row[place] for row in self.rows[i + 1 : i + 9] if place < len(row)]
            if all(map(kind.fullmatch, below)) if kind else _NUMBER.fullmatch(cell):
                return self._heads_numbers(i)
        return True

    def score(self) -> tuple[bool, bool, float, int]:
        """Cutting at decimal commas gives even rows too, but leaves pieces that are not numbers."""
        body = self.rows[self.header + 1 :]
        even = sum(len(row) == len(self.names) for row in body) >= 0.9 * len(body)
        numbers = [bool(_NUMBER.fullmatch(cell)) for row in body[:20] for cell in row]
        return self.has_names(self.header), even, sum(numbers) / max(len(numbers), 1), -self.line

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, if numbers show it. Between commas, a few such as "1,2" could be lists."""
        point, comma = (re.compile(number_pattern(mark, self.stated)).fullmatch for mark in ".,")
        if self._unread:
            self._read(self._unread)
        cells = [cell for row in self.rows[self.header + 1 :] for cell in row]
        has_point = any(point(cell) and not comma(cell) for cell in cells)
        commas = [cell for cell in cells if comma(cell) and not point(cell)]
        if self.delimiter == ",":
            commas = [cell for cell in commas if "," in cell and not has_point]
            commas = commas if len(commas) >= 8 or re.search(r"-0,|,0\d|\.\d{3},", " ".join(commas)) else []
        return self.stated.decimal or {(True, False): ".", (False, True): ","}.get((has_point, bool(commas)))


def _is_value(cell: str) -> bool:
    return any(kind.fullmatch(cell) for kind in (_NUMBER, *_YEAR_OR_DATE))


def _is_name(cell: str) -> bool:
    return cell not in NULLS and any(map(str.isalpha, cell)) and not _is_value(cell)


def sniff(lines: list[bytes], stated: Csv, like: Dialect | None) -> Dialect:
    """A file that starts with the header that another had is laid out as that one."""
    if like and like.line == 1 and lines[:1] == [like.first_line]:
        return like.of_file(lines)
    sample = b"".join(lines)
    if b"\0" in sample[:4]:
        raise ValueError(
            "it is not text, or is UTF-16 without a byte-order mark: give roundel.Csv its encoding"
        )
    marks = stated.delimiter or [mark for mark in ",;\t|" if mark.encode() in sample]
    tables = [each for mark in marks if len((each := Dialect(lines, mark, stated)).names) > 1]
    found = (
        max(tables, key=Dialect.score) if tables else Dialect(lines, stated.delimiter or _ONE_COLUMN, stated)
    )
    if found.rows and stated.header_line is None and not found.has_names(found.header):
        raise ValueError(
            f"line {found.line} has numbers where the columns' names belong: add a header line, or give "
            "roundel.Csv its header_line, which is 0 for none"
        )
    return found
