"""How a CSV file is written, as its first lines show: the delimiter, the header and the decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NULL", "null", "None", "\\N"]
NULLS += [sign + nan for sign in ("", "-") for nan in ("NaN", "nan", "NAN")]
_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 500
_MAX_TITLE_ROWS = 5
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"[+-]?(?:\d*|\d{1,3}(?:[.,]\d{3})+)([.,])\d+(?:[eE][+-]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    newline: bytes
    names: list[str]  # Empty for a column that has none.
    is_padded: bool  # Whether spaces around a value are layout rather than text.
    decimal: str | None  # The decimal mark, if the sample shows it.
    start: int  # Where the rows begin, in bytes of UTF-8
    start_line: int  # and in lines, from 1.


class _Row(NamedTuple):
    cells: list[str]
    end_line: int
    blanks_above: int

    @property
    def extent(self) -> int:
        """Up to the last cell that is filled. Spreadsheets pad a title with empty ones."""
        return max(i + 1 for i, cell in enumerate(self.cells) if cell)

    @property
    def numbers(self) -> list[bool]:
        return [bool(_NUMBER.fullmatch(cell)) for cell in self.cells]


class _Guess(NamedTuple):
    delimiter: str
    above: _Row | None
    header: _Row
    body: list[_Row]

    @property
    def has_names(self) -> bool:
        """A header can have numbers, such as years, if it also has a name over a column of numbers."""
        numbers = self.header.numbers
        return not any(numbers) or any(
            below and not is_number and name not in NULLS and any(map(str.isalpha, name))
            for row in self.body[:1]
            for name, is_number, below in zip(self.header.cells, numbers, row.numbers, strict=False)
        )

    def score(self) -> tuple[bool, bool, float, int]:
        """Cutting at decimal commas gives even rows too, but leaves pieces that are not numbers."""
        width = len(self.header.cells)
        even = sum(len(row.cells) == width for row in self.body)
        numbers = [is_number for row in self.body[:50] for is_number in row.numbers]
        share = sum(numbers) / max(len(numbers), 1)
        return self.has_names, even >= 0.9 * len(self.body), share, -self.header.end_line


def _rows(lines: list[bytes], delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    text = (line.decode(errors="replace").replace("\0", "\ufffd") for line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    blanks = 0
    try:
        for cells in reader:
            if not "".join(cells).strip():
                blanks += 1
                continue
            rows.append(_Row([cell.strip() for cell in cells], reader.line_num, blanks))
            blanks = 0
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:  # A value too long for the csv module ends the sample. Arrow has no such limit.
        pass
    return rows


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _guess(rows: list[_Row], delimiter: str) -> _Guess:
    width = _commonest(len(row.cells) for row in rows)
    extent = _commonest(row.extent for row in rows if len(row.cells) == width)
    first = next(i for i, row in enumerate(rows) if len(row.cells) == width and row.extent >= extent)

    def at(index: int) -> _Guess:
        return _Guess(delimiter, rows[index - 1] if index else None, rows[index], rows[index + 1 :])

    # A title can be as wide as the table. It then takes a blank line or a # to tell it from the header.
    data = next((i for i in range(first + 1, len(rows)) if any(rows[i].numbers)), 0)
    if first + 2 <= data <= first + _MAX_TITLE_ROWS:
        *titles, header = rows[first:data]
        # Some files have a blank line after every row, and some rows of text start with a #.
        is_set_off = header.blanks_above > rows[data].blanks_above or all(
            title.cells[0].startswith("#") for title in titles
        )
        if is_set_off and len(header.cells) == width and not set(header.cells) & set(NULLS):
            return at(data - 1)

    # A header that leaves the last columns unnamed is shorter than the first full row, which is then data.
    while first > 0 and any(rows[first].numbers) and not at(first).has_names and rows[first - 1].extent > 1:
        first -= 1
    return at(first)


def _decimal_mark(guess: _Guess) -> str | None:
    cells = (cell for row in guess.body for cell in row.cells if not _MAYBE_THOUSANDS.fullmatch(cell))
    marks = {match[1] for cell in cells if (match := _DECIMAL.fullmatch(cell)) and cell.count(match[1]) == 1}
    if guess.delimiter == "," and "." in marks:
        return "."
    return marks.pop() if len(marks) == 1 else None


def sniff(sample: bytes, is_whole: bool) -> Dialect | None:
    """`sample` is the start of the file, without a byte-order mark. None if the file is blank."""
    lines = sample.splitlines(keepends=True)
    lines = lines if is_whole else lines[:-1]
    tables = {delimiter: rows for delimiter in _DELIMITERS if (rows := _rows(lines, delimiter))}
    if not tables:
        if is_whole:
            return None
        raise ValueError(f"its first {len(sample):,} bytes have no header line")
    guesses = [_guess(rows, delimiter) for delimiter, rows in tables.items()]
    guess = max([g for g in guesses if len(g.header.cells) > 1] or guesses[:1], key=_Guess.score)
    if not guess.has_names and guess.above and guess.delimiter == "," and ";" in tables:
        guess = _guess(tables[";"], ";")  # One column of decimal commas.

    line = lines[guess.header.end_line - 1]
    if b"\0" in line:
        raise ValueError("it is not text, or is UTF-16 without a byte-order mark: save it as UTF-8")
    if not guess.has_names:
        raise ValueError(
            f"line {guess.header.end_line} has numbers where the columns' names belong: add a header line"
        )
    delimiter = guess.delimiter.encode()
    return Dialect(
        guess.delimiter,
        b"\r" if b"\n" not in sample else b"\n",
        guess.header.cells,
        any(
            cell != cell.strip(b" ")
            for cell in re.sub(rb'"[^"]*"', b"_", line).rstrip(b"\r\n").split(delimiter)
        ),
        _decimal_mark(guess),
        sum(map(len, lines[: guess.header.end_line])),
        guess.header.end_line + 1,
    )
