"""CSV files, divided by bytes.

Each rank reads its part twice: to learn what the columns hold, and once the ranks agree on that, for the
values. A part that does not parse may merely have been cut inside a quoted value. One rank then reads that
whole file, which also gives a real fault its line number.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from roundel._data.admit import unusable
from roundel._data.files.blocks import TextFile
from roundel._data.files.dialect import Dialect
from roundel._data.files.locate import File
from roundel._data.files.part import FilesPart, Sharing, by_file
from roundel._data.files.values import TEXT, UNDECODABLE, Evidence, common_type, read_cells, type_of
from roundel._data.peers import Steps
from roundel._data.schema import ANY_CASE, NOTE, fold, names_in

_SURVEY_BYTES = 1 << 20


@dataclass
class _Survey:
    """The chosen columns of a file. Keys are the same in files that differ in case or in order."""

    dialect: Dialect
    columns: dict[tuple[str, int], tuple[int, str, Evidence]]  # The place, the name, and what it holds.
    rows: int = 0


def _keys(names: list[str]) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    keys = []
    for name in map(fold, names):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


class CsvPart(FilesPart):
    _spans: dict[str, range | None]  # None is all of a file.
    _surveys: dict[str, _Survey]
    _fields: dict[tuple[str, int], pa.Field]

    def _survey(self, text: TextFile, span: range | None, blocks: int | None = None) -> _Survey | None:
        """None for a blank file, such as Spark writes for an empty partition."""
        if text.dialect is None:
            return None
        names = [name or f"column_{i + 1}" for i, name in enumerate(text.dialect.names)]
        indices = self._choose(
            pa.schema(pa.field(name, pa.null(), metadata={ANY_CASE: ""}) for name in names)
        )
        evidence = [Evidence() for _ in indices]
        rows = 0
        for block in itertools.islice(text.blocks(span, indices, _SURVEY_BYTES), blocks):
            rows += len(block[0])
            for seen, cells in zip(evidence, block, strict=True):
                seen.add(cells)
        keys = _keys(names)
        return _Survey(
            text.dialect, {keys[i]: (i, names[i], e) for i, e in zip(indices, evidence, strict=True)}, rows
        )

    def _first_schema(self) -> pa.Schema:
        for file in self.files:
            with file.named_in_errors():
                survey = self._survey(TextFile(file), None, blocks=1)
            if survey is not None:
                return pa.schema(self._decide({file.name: survey}).values())
        raise ValueError(f"the data has zero rows: {self.files[0].name} is empty")

    def _divide(self, sharing: Sharing) -> Steps[None]:
        spans = sharing.ranges({key: max(file.size, 1) for key, file in self._by_key.items()})
        self._spans = dict(spans)
        mine: dict[str, _Survey | bool | None] = {}
        for key, span in spans.items():
            file = self._by_key[key]
            with file.named_in_errors():
                text = TextFile(file)
            try:
                mine[key] = self._survey(text, span) if text.can_seek and len(span) < file.size else False
            except (ValueError, pa.ArrowException):
                mine[key] = False
        parts = by_file((yield mine))

        whole = {}
        for key, span in spans.items():
            if False not in parts[key]:
                continue
            if span.start > 0:
                del self._spans[key]
                continue
            self._spans[key] = None
            with self._by_key[key].named_in_errors():
                whole[key] = self._survey(TextFile(self._by_key[key]), None)
        parts |= by_file((yield whole))
        surveyed = (whole.get(key) or mine[key] for key in self._spans)
        self.expected_rows = sum(survey.rows for survey in surveyed if isinstance(survey, _Survey))

        self._surveys = {}
        for key in self._by_key:
            first, *others = parts[key]
            if first is not None:
                self._surveys[key] = first
                for other, column in itertools.product(others, first.columns):
                    first.columns[column][2].merge(other.columns[column][2])
        self._fields = self._decide({self._by_key[key].name: s for key, s in self._surveys.items()})

    def _decide(self, surveys: dict[str, _Survey]) -> dict[tuple[str, int], pa.Field]:
        """The columns of all the files, which are given by name."""
        surveys = {name: _without_filler(survey) for name, survey in surveys.items()}
        first_name, first = next(iter(surveys.items()), ("", None))
        if first is None:
            return {}
        for name, survey in surveys.items():
            for key in sorted(survey.columns.keys() ^ first.columns.keys()):
                has, lacks = (first_name, name) if key in first.columns else (name, first_name)
                column = surveys[has].columns[key][1]
                raise ValueError(f"the columns differ: {has} has {column!r} and {lacks} does not")
        asked = {fold(name): name for name in names_in(self._columns or [])} if self._columns else {}
        fields = {}
        for key, (_, name, _) in first.columns.items():
            is_unique = (key[0], 1) not in _keys(first.dialect.names)
            decided = {file: s.columns[key][2].decide(s.dialect) for file, s in surveys.items()}
            fields[key] = _field(asked.get(key[0], name) if is_unique else name, decided)
        return fields

    def _read(self, batch_bytes: int) -> Iterator[tuple[File, pa.RecordBatch]]:
        schema = pa.schema(self._fields.values())
        for key, span in self._spans.items():
            if key not in self._surveys:
                continue
            file, survey = self._by_key[key], self._surveys[key]
            columns = [survey.columns[column] for column in self._fields]
            notations = [evidence.decide(survey.dialect)[0] for _, _, evidence in columns]
            with file.named_in_errors():
                for block in TextFile(file).blocks(span, [index for index, _, _ in columns], batch_bytes):
                    arrays = [
                        read_cells(cells, notation, field.type, survey.dialect)
                        for cells, notation, field in zip(block, notations, schema, strict=True)
                    ]
                    yield file, pa.RecordBatch.from_arrays(arrays, schema=schema)


def _without_filler(survey: _Survey) -> _Survey:
    """A delimiter at the end of every line makes a column with no name and no values."""
    columns = {
        key: (index, name, evidence)
        for key, (index, name, evidence) in survey.columns.items()
        if survey.dialect.names[index] or evidence.decide(survey.dialect)[0] != "empty"
    }
    return _Survey(survey.dialect, columns)


def _field(name: str, decided: dict[str, tuple[str, str | None]]) -> pa.Field:
    """`decided` has each file's notation for the column, and the reason for it."""
    for kind in (UNDECODABLE, TEXT):
        for file, (notation, reason) in decided.items():
            if notation == kind == UNDECODABLE:
                field, _ = unusable(name, f"cannot be decoded: {file} {reason}", 0)
                return field.with_metadata({**field.metadata, ANY_CASE: ""})
            if notation == kind:
                return pa.field(name, pa.string(), metadata={ANY_CASE: "", NOTE: f"{file} {reason}"})
    files = {type_of(notation): file for file, (notation, _) in reversed(decided.items())}
    if (type := common_type(set(files))) is not None:
        return pa.field(name, type, metadata={ANY_CASE: ""})
    note = "it is " + " but ".join(f"{type} in {file}" for type, file in files.items())
    return pa.field(name, pa.string(), metadata={ANY_CASE: "", NOTE: note})
