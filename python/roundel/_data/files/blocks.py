"""A range of a CSV file's bytes as blocks of cells."""

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from roundel._data.files.dialect import Dialect, sniff
from roundel._data.files.locate import File
from roundel._data.files.stated import Csv
from roundel._data.files.values import NULLS, is_past_floats

MAX_ROW_BYTES = 256 << 20
_SAMPLE_BYTES = 128 << 10
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {"\ufeff".encode(f"utf-{bits}-{end}"): f"utf-{bits}" for bits in (32, 16) for end in ("le", "be")}

Types = Mapping[int, pa.DataType]  # The chosen columns, each with a type that Arrow may try on it.


class TextFile:
    def __init__(self, file: File, stated: Csv, like: Dialect | None) -> None:
        self.file, self._encoding = file, None
        self.stop: int | None = None  # Where the rows end, if not with the file.
        self.last_row, self.last_row_start = b"", 0  # Of those that `blocks` has met.
        with self._open() as stream:
            start = stream.read(4)
        self._encoding = stated.encoding or next(
            (e for mark, e in _MARKS.items() if start.startswith(mark)), None
        )
        self.can_seek = not (self._encoding or file.compression)
        with self._open() as stream:
            sample = more = stream.read(_SAMPLE_BYTES)
            while len(more) >= _SAMPLE_BYTES and len(sample) < 16 << 20 and len(sample.splitlines()) < 16:
                sample += (more := stream.read(len(sample)))
        self._skip = 3 * sample.startswith(codecs.BOM_UTF8)
        lines = sample[self._skip :].splitlines(keepends=True)
        if len(more) >= _SAMPLE_BYTES and not (lines := lines[:-1]):
            raise ValueError(f"its first line is longer than {len(sample):,} bytes")
        self.dialect = sniff(lines[:500], stated, like)

    def _open(self) -> pa.NativeFile:
        stream = self.file.open()
        stream = pa.CompressedInputStream(stream, self.file.compression) if self.file.compression else stream
        return pa.transcoding_input_stream(stream, self._encoding, "utf-8") if self._encoding else stream

    def _line_start(self, stream: pa.NativeFile, offset: int) -> int:
        for at in range(offset - 1, self.file.size, _SAMPLE_BYTES) if offset else ():
            if (found := stream.read_at(_SAMPLE_BYTES, at).find(self.dialect.newline)) >= 0:
                return int(at + found + 1)
        return offset and self.file.size

    def blocks(self, span: range | None, types: Types, size: int) -> Iterator[list[pa.Array]]:
        """The lines that begin in `span`, or else all. Only then are the line numbers in errors right."""
        at, stop, newline = self._skip + self.dialect.start, self.stop or 1 << 62, self.dialect.newline
        text, line, wanted = bytearray(), self.dialect.line + 1, 0
        with self._open() as stream:
            if span is not None:
                at, stop = (max(at, self._line_start(stream, each)) for each in (span.start, span.stop))
            stream.seek(at) if span else stream.read(at)
            while (chunk := stream.read(min(size, stop - at - len(text)))) or text:
                text += chunk
                for cut in (
                    () if chunk and len(text) < wanted else _cuts(text, newline) if chunk else [len(text)]
                ):
                    if (columns := _parse(rows := bytes(text[:cut]), types, self.dialect, line)) is not None:
                        if filled := rows.rstrip(b' \t\r\n,;|"'):
                            begins = filled.rfind(newline) + 1
                            self.last_row, self.last_row_start = filled[begins:][:_SAMPLE_BYTES], at + begins
                        yield columns
                        at, line, wanted = at + cut, line + rows.count(newline), 0
                        del text[:cut]
                        break
                else:
                    if not chunk or len(text) > MAX_ROW_BYTES:
                        cause = (
                            f"or that row is longer than {MAX_ROW_BYTES:,} bytes"
                            if chunk
                            else "is the file cut short?"
                        )
                        raise ValueError(f"a quote at line {line} or later is never closed: {cause}")
                    wanted = wanted if len(text) < wanted else 2 * len(text)


def _cuts(text: bytearray, newline: bytes) -> list[int]:
    """Where the last whole row may end. Counting quotes finds that unless there are stray ones."""
    last = cut = text.rfind(newline) + 1
    quotes = text.count(b'"', 0, cut) if b'"' in text else 0
    while quotes % 2:
        end, cut = cut, text.rfind(newline, 0, text.rfind(b'"', 0, cut)) + 1
        quotes -= text.count(b'"', cut, end)
    return [at for at in dict.fromkeys((cut, last)) if at]


def _parse(text: bytes, types: Types, dialect: Dialect, line: int) -> list[pa.Array] | None:
    """The rows that are not blank, or None if `text` ends inside quotes."""
    with suppress(pa.ArrowInvalid):  # The cells are then given as they are written.
        columns = _cells(text, types, dialect, line)
        rounded = any(each.type == pa.float64() and is_past_floats(each) for each in columns or ())
        is_hex = pa.int64() in types.values() and (b"x" in text or b"X" in text) and re.search(b"0[xX]", text)
        if columns is None or not (rounded or is_hex or _blank(columns)):
            return columns
    if (whole := _cells(text, dict.fromkeys(range(len(dialect.names)), pa.binary()), dialect, line)) is None:
        return None
    if blank := _blank(
        whole
    ):  # Arrow has skipped empty lines, so in one column an empty cell was "": a null.
        keep = pc.invert(blank) if len(whole) > 1 else pc.or_(pc.invert(blank), pc.equal(whole[0], b""))
        return [whole[index].filter(keep) for index in types]
    return [whole[index] for index in types]


def _cells(text: bytes, types: Types, dialect: Dialect, line: int) -> list[pa.Array] | None:
    mark, width = dialect.delimiter.encode(), len(dialect.names)
    if dialect.is_padded:  # Arrow sees a quote only as a value's very first character.
        text = re.sub(rb'(?:(?<=%s) +)?("[^"]*(?:""[^"]*)*")' % re.escape(mark), rb"\1", text)
    # Arrow does not mind a quote that stays open. One does swallow an uneven row that is added at the end.
    end = b"\n\x1a" + mark * width if b'"' in text else b""
    uneven: list[pyarrow.csv.InvalidRow] = []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    names, chosen = list(map(str, range(width))), {str(index): type for index, type in types.items()}
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text + end),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + len(end) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=mark.decode(), newlines_in_values=bool(end), invalid_row_handler=note
        ),
        pyarrow.csv.ConvertOptions(column_types=chosen, include_columns=list(chosen), null_values=NULLS),
    )
    if end and (not uneven or uneven[-1].text.encode() != end[1:]):
        return None
    if end and len(table) < text.count(dialect.newline) + (not text.endswith(dialect.newline)):
        _refuse_swallowed_rows(text, dialect, line)
    for row in (row for row in uneven if row.text.strip(' \t"\x1a' + dialect.delimiter)):
        found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), text)
        line += text.count(dialect.newline, 0, found.start() if found else 0)
        raise ValueError(
            f"line {line} has {row.actual_columns} values where the header has {width}, "
            f"between {dialect.delimiter!r}: {row.text[:80]!r}"
        )
    return [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]


def _refuse_swallowed_rows(text: bytes, dialect: Dialect, line: int) -> None:
    """Where values are not quoted, one that starts with a quote takes in the rows up to the next."""
    edge = rb"[^\r\n%s]" % re.escape(dialect.delimiter.encode())
    for match in re.finditer(rb'"(?<!%s")([^"]*(?:""[^"]*)*)" *(%s?)' % (edge, edge), text):
        if match[2] and dialect.newline in match[1]:
            first, last = (line + text.count(dialect.newline, 0, at) for at in match.span())
            raise ValueError(
                f"a quote opens at line {first} and closes inside a value at line {last}, which would "
                "make one row of those lines: quote such values, and double the quotes in them"
            )


def _blank(columns: list[pa.Array]) -> pa.Array | None:
    """Which rows are blank in all these columns, if any is."""
    blank = None
    for column in sorted(columns, key=lambda each: each.type == pa.binary()):
        if column.type == pa.binary():
            empty = pc.equal(pc.binary_length(pc.ascii_trim_whitespace(column.view(pa.string()))), 0)
        elif not column.null_count:
            return None
        else:
            empty = column.is_null()
        if not pc.any(blank := empty if blank is None else pc.and_(blank, empty)).as_py():
            return None
    return blank
