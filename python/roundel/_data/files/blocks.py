"""A range of a CSV file's bytes as blocks of cells that are not yet typed."""

import codecs
import functools
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from roundel._core.data import MAX_ROW_BYTES
from roundel._data.files.dialect import Dialect, sniff
from roundel._data.files.locate import File

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SAMPLE_BYTES = 128 << 10
_MAX_SAMPLE_BYTES = 16 << 20
_SAMPLE_LINES = 30
_END = b"\x1a\x1a"
_TOTALS = re.compile(rb'[\s,;|"]*((?:grand )?totals?|sum|summe|gesamt):?"? *[,;|\t]', re.IGNORECASE)


class TextFile:
    def __init__(self, file: File) -> None:
        self.file = file
        self._encoding = None
        with self._open() as stream:
            start = stream.read(4)
        self._encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        self._skip = len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0
        with self._open() as stream:
            sample = b""
            while more := stream.read(max(len(sample), _SAMPLE_BYTES)):
                sample += more
                if len(more) >= _SAMPLE_BYTES and (
                    len(sample.splitlines()) > _SAMPLE_LINES or len(sample) >= _MAX_SAMPLE_BYTES
                ):
                    break
        self.dialect: Dialect | None = sniff(sample[self._skip :], is_whole=not more)

    @property
    def can_seek(self) -> bool:
        return self._encoding is None and self.file.compression is None and self.file.size > 0

    def _open(self) -> pa.NativeFile:
        """As UTF-8."""
        stream = self.file.open()
        if self.file.compression:
            stream = pa.CompressedInputStream(stream, self.file.compression)
        return pa.transcoding_input_stream(stream, self._encoding, "utf-8") if self._encoding else stream

    def blocks(self, span: range | None, indices: list[int], size: int) -> Iterator[list[pa.Array]]:
        """The columns at `indices`, of the lines that begin in `span` or else of all."""
        assert self.dialect is not None
        start = self._skip + self.dialect.start
        with self._open() as stream:
            if span is None:
                stream.read(start)
                chunks = iter(functools.partial(stream.read, size), b"")
            else:
                start, stop = (max(start, self._line_start(stream, at)) for at in (span.start, span.stop))
                chunks = (stream.read_at(min(size, stop - at), at) for at in range(start, stop, size))
            is_last = span is None or stop >= self.file.size
            yield from _Parser(self.dialect, indices).parse(chunks, is_last)

    def _line_start(self, stream: pa.NativeFile, offset: int) -> int:
        assert self.dialect is not None
        for at in range(offset - 1, self.file.size, _SAMPLE_BYTES) if offset else ():
            if (found := stream.read_at(_SAMPLE_BYTES, at).find(self.dialect.newline)) >= 0:
                return int(at + found + 1)
        return self.file.size if offset else 0


class _Parser:
    """Line numbers are right only if it is given the file from the first row on."""

    def __init__(self, dialect: Dialect, indices: list[int]) -> None:
        self._dialect = dialect
        self._names = [str(index) for index in range(len(dialect.names))]
        self._chosen = [str(index) for index in indices]
        self._line = dialect.start_line

    def parse(self, chunks: Iterator[bytes], is_last: bool) -> Iterator[list[pa.Array]]:
        text, done, wanted = b"", b"", 0
        for chunk in chunks:
            text += chunk
            if len(text) < wanted:
                continue
            for cut in self._cuts(text):
                if (columns := self._columns(text[:cut])) is not None:
                    yield columns
                    done, text, wanted = text[:cut], text[cut:], 0
                    break
            else:
                wanted = min(2 * len(text), MAX_ROW_BYTES)
                if len(text) > MAX_ROW_BYTES:
                    raise ValueError(
                        f"the row at line {self._line} is longer than {MAX_ROW_BYTES:,} bytes, "
                        "or has a quote that is never closed"
                    )
        if text:
            if (columns := self._columns(text)) is None:
                raise ValueError(
                    f"a quote at line {self._line} or later is never closed: is the file cut short?"
                )
            yield columns
        if is_last:
            self._refuse_totals(done + text)

    def _cuts(self, text: bytes) -> list[int]:
        """Where the last whole row may end. Counting quotes finds that unless there are stray ones."""
        newline = self._dialect.newline
        last = cut = text.rfind(newline) + 1
        quotes = text.count(b'"', 0, cut)
        while quotes % 2:
            end, cut = cut, text.rfind(newline, 0, text.rfind(b'"', 0, cut)) + 1
            quotes -= text.count(b'"', cut, end)
        return [at for at in dict.fromkeys((cut, last)) if at]

    def _columns(self, text: bytes) -> list[pa.Array] | None:
        """None if `text` ends inside quotes."""
        columns = self._cells(text, self._chosen)
        if columns is None:
            return None
        if pc.any(_blank(columns)).as_py():  # A row is blank only if the other columns are too.
            whole = columns if len(columns) == len(self._names) else self._cells(text, self._names)
            keep = pc.invert(_blank(whole or columns))
            if len(self._names) == 1:  # Arrow has skipped empty lines, so an empty cell was "": a null.
                keep = pc.or_(keep, pc.equal(pc.binary_length(columns[0]), 0))
            columns = [column.filter(keep) for column in columns]
        self._line += text.count(self._dialect.newline)
        return columns

    def _cells(self, text: bytes, names: list[str]) -> list[pa.Array] | None:
        dialect = self._dialect
        delimiter = dialect.delimiter.encode()
        if dialect.is_padded:  # Arrow sees a quote only as a value's very first character.
            text = re.sub(rb'(?:(?<=%s) +)?("[^"]*(?:""[^"]*)*")' % re.escape(delimiter), rb"\1", text)
        lines = text.count(dialect.newline) + (not text.endswith(dialect.newline))
        # Arrow does not mind a quote that stays open. One does swallow a row that is added at the end.
        text += b"\n" + delimiter.join([_END] * len(self._names))
        uneven = []

        def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.strip(' \t"\x1a' + dialect.delimiter):
                uneven.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=self._names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=on_uneven_row
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary()), include_columns=names),
        )
        if len(table) == 0 or table.column(0)[-1].as_py() != _END:
            return None
        if len(table) - 1 < lines:
            self._refuse_swallowed_rows(text)
        if uneven:
            row = uneven[0]
            found = re.search(rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode()), text)
            line = self._line + text.count(dialect.newline, 0, found.start() if found else 0)
            raise ValueError(
                f"line {line} has {row.actual_columns} values where the header has {row.expected_columns}, "
                f"between {dialect.delimiter!r}: {row.text[:80]!r}"
            )
        return [column.combine_chunks()[:-1] for column in table.columns]

    def _refuse_swallowed_rows(self, text: bytes) -> None:
        """Where values are not quoted, one that starts with a quote takes in the rows up to the next."""
        newline = self._dialect.newline
        edge = rb"[^\r\n%s]" % re.escape(self._dialect.delimiter.encode())
        for match in re.finditer(rb'"(?<!%s")([^"]*(?:""[^"]*)*)" *(%s?)' % (edge, edge), text):
            if match[2] and newline in match[1]:
                first, last = (self._line + text.count(newline, 0, at) for at in match.span())
                raise ValueError(
                    f"a quote opens at line {first} and closes inside a value at line {last}, which would "
                    "make one row of those lines: quote such values, and double the quotes in them"
                )

    def _refuse_totals(self, end: bytes) -> None:
        """A spreadsheet's totals would pass for one more row, with a word in a column seldom chosen."""
        last = end.rstrip(b' \t\r\n,;|"').rpartition(self._dialect.newline)[2]
        if (match := _TOTALS.match(last)) and end.count(match[1]) == 1:
            raise ValueError(
                f"its last row starts with {match[1].decode()!r}, so it seems to be totals: remove it"
            )


def _blank(columns: list[pa.Array]) -> pa.Array:
    blank = None
    for column in columns:
        empty = pc.equal(pc.binary_length(pc.ascii_trim_whitespace(column.view(pa.string()))), 0)
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            break
    return blank
