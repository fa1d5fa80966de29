"""One pass over a part of a CSV file: what its columns hold, and whether its last row is totals."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.files.blocks import TextFile
from roundel._data.files.locate import File
from roundel._data.files.stated import Csv
from roundel._data.files.values import FLOAT, INTEGER, TEXT, TYPES, Column, read_cells
from roundel._data.schema import ANY_CASE, fold

_BLOCK_BYTES = 2 << 20
_TOTAL = re.compile(rb'(?i)(^|[,;|\t])[ "]*((grand |sub)?totals?|sum|summe|gesamt)\b')

Key = tuple[str, int]  # The same in files whose names differ in case or in order.
Columns = dict[Key, Column]


class Survey:
    columns: Columns
    _text: TextFile
    _keys: list[Key]
    _types: dict[int, pa.DataType]  # For Arrow to try on each chosen column.
    _is_text: set[Key]

    def __init__(
        self, file: File, stated: Csv, choose: Callable[[pa.Schema], Sequence[int]], last: "Survey | None"
    ) -> None:
        """What the `last` file had saves working out the same again."""
        self._text, self._stated = TextFile(file, stated, last._text.dialect if last else None), stated
        dialect = self._text.dialect
        names = [name or f"column_{i + 1}" for i, name in enumerate(dialect.names)]
        if last and last._text.dialect.names is dialect.names:
            self._keys, self._types = last._keys, dict(last._types)
            self._is_text = last._is_text | {key for key, each in last.columns.items() if not each.fits}
            if not dialect.has_only_points:  # So "1.234" may mean something else here.
                self._types = {i: pa.binary() if t == pa.float64() else t for i, t in self._types.items()}
        else:
            seen = {name: itertools.count() for name in map(fold, names)}
            self._keys = [(name, next(seen[name])) for name in map(fold, names)]
            schema = pa.schema(pa.field(name, pa.null(), metadata={ANY_CASE: ""}) for name in names)
            likely, as_text = dialect.likely_types(), set(map(fold, stated.text))
            self._is_text = {key for key in self._keys if key[0] in as_text}
            chosen = choose(schema) if names else ()
            self._types = {i: pa.binary() if self._keys[i] in self._is_text else likely[i] for i in chosen}
        self._names = names

    def _new_columns(self, indices: Sequence[int]) -> Columns:
        keys, known = self._keys, set(self._keys)
        return {
            keys[i]: Column.of(
                i, self._names[i], (keys[i][0], 1) not in known, keys[i] in self._is_text, self._stated
            )
            for i in indices
        }

    def read(self, span: range | None, room: int, most_blocks: int | None = None) -> "Survey":
        """The values are kept if they take no more than `room` bytes."""
        text, types = self._text, self._types
        if span is not None and not text.can_seek:
            raise ValueError("it cannot be divided")
        self._span, self.columns, self.rows, self.kept_bytes = span, self._new_columns(list(types)), 0, 0
        self._kept: list[dict[Key, tuple[Sequence[str], pa.Array]]] | None = []
        for block in itertools.islice(text.blocks(span, types, _BLOCK_BYTES), most_blocks if types else 0):
            found = {}
            for (key, column), cells in zip(self.columns.items(), block, strict=True):
                found[key] = spellings, values = column.add(cells, self._stated)
                self.kept_bytes += values.get_total_buffer_size()
                is_sure = values.type == TYPES[INTEGER] or (
                    values.type == TYPES[FLOAT] and "," not in column.fits
                )
                types[column.index] = (
                    values.type if is_sure and "plain" in spellings and column.fits else pa.binary()
                )
            self.rows += len(block[0])
            if self._kept is not None and self.kept_bytes <= room:
                self._kept.append(found)
            else:
                self._kept, self.kept_bytes = None, 0
        if (
            not (most_blocks or text.stop)
            and self._stated.totals is not False
            and _TOTAL.search(text.last_row)
        ):
            if span is not None:
                raise ValueError("only the whole file shows whether that row holds totals")
            if self._stated.totals or self._ends_with_sums():
                text.stop = text.last_row_start
                return self.read(None, room)
        return self

    def _ends_with_sums(self) -> bool:
        columns = list(self._new_columns(range(len(self._names))).values())
        as_written = dict.fromkeys(range(len(columns)), pa.binary())
        for block in self._text.blocks(None, as_written, _BLOCK_BYTES):
            for column in columns:
                column.add(block[column.index], self._stated)
        numbers = [each for each in columns if FLOAT in each.fits.get(each.decide(*self._marks), ())]
        sums, last = Counter[int](), {}
        for block in self._text.blocks(None, as_written, _BLOCK_BYTES):
            for column in numbers if len(block[0]) else ():
                values = read_cells(block[column.index], column.spelling, self._stated).cast(pa.float64())
                sums[column.index] += pc.sum(values).as_py() or 0
                last[column.index] = values[-1].as_py()
        equal = [math.isclose(sums[i] - total, total, rel_tol=1e-4) for i, total in last.items() if total]
        if any(equal) and not all(equal):
            raise ValueError(
                "its last row seems to be totals, but not in every column: give roundel.Csv its totals"
            )
        return any(equal)

    def merge(self, parts: list[Columns]) -> None:
        for key, column in self.columns.items():
            column.merge([part[key] for part in parts])

    @property
    def _marks(self) -> tuple[str, str | None]:
        return self._text.dialect.delimiter, self._text.dialect.decimal

    def decide(self) -> Columns:
        """A delimiter at the end of every line makes a column with no name and no values. It is left out."""
        for column in self.columns.values():
            column.decide(*self._marks)
        names = self._text.dialect.names
        return {key: each for key, each in self.columns.items() if names[each.index] or not each.is_empty}

    def values(self, fields: Mapping[Key, pa.Field], size: int) -> Iterator[list[pa.Array]]:
        types = {key: field.type for key, field in fields.items() if key in self.columns}
        wanted = {
            key: TEXT if type == pa.string() else self.columns[key].spelling for key, type in types.items()
        }
        if self._kept is not None and all(
            wanted[key] in block[key][0] for block in self._kept for key in wanted
        ):
            self._kept.reverse()
            while self._kept:
                block = self._kept.pop()
                yield [self._cast(block[key][1], type) for key, type in types.items()]
            return
        self._kept = None
        as_written = {self.columns[key].index: pa.binary() for key in types}
        for cells in self._text.blocks(self._span, as_written, size) if types else ():
            values = (
                read_cells(each, wanted[key], self._stated) for key, each in zip(types, cells, strict=True)
            )
            yield list(map(self._cast, values, types.values()))

    def _cast(self, values: pa.Array, type: pa.DataType) -> pa.Array:
        if type == pa.null():
            return pa.nulls(len(values))
        values = values if values.type == type else values.cast(type)
        return pc.utf8_trim(values, " ") if self._text.dialect.is_padded and type == pa.string() else values
