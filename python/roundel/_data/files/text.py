"""CSV files, divided by bytes.

Each rank reads its part to learn what the columns hold, and keeps the values while they fit in memory. Once
the ranks agree, it reads again only what it has not kept, or has taken for something else. A part that does
not parse may merely have been cut inside a quoted value. One rank then reads that whole file.
"""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from roundel._data import schema
from roundel._data.admit import unusable
from roundel._data.files.locate import File
from roundel._data.files.part import FilesPart, Sharing, by_file
from roundel._data.files.stated import Csv
from roundel._data.files.survey import Columns, Key, Survey
from roundel._data.files.values import TEXT, TYPES, Column
from roundel._data.peers import Steps
from roundel._data.schema import ANY_CASE, NOTE, fold, names_in


class CsvPart(FilesPart):
    def __init__(self, files: list[File], columns: schema.Columns, stated: Csv) -> None:
        super().__init__(files, columns)
        self.stated = stated

    def _first_schema(self) -> pa.Schema:
        for file in self.files:
            with file.named_in_errors():
                survey = Survey(file, self.stated, self._choose, None).read(None, 0, most_blocks=1)
            if survey.columns:
                return pa.schema(self._fields_of({file.name: survey.decide()}).values())
        raise ValueError(f"the data has zero rows: {self.files[0].name} is empty")

    def _divide(self, sharing: Sharing) -> Steps[None]:
        spans = sharing.ranges({key: max(file.size, 1) for key, file in self._by_key.items()})
        self._surveys: dict[str, Survey] = {}
        self._room, parts = self.limit // 2, dict[str, Columns | None]()
        for key in (key for key, span in spans.items() if len(span) < self._by_key[key].size):
            parts[key] = None
            with suppress(ValueError):
                parts[key] = self._survey(key, spans[key]).columns
        others = by_file((yield parts))
        for key, span in spans.items():
            if key in parts and None not in others[key]:
                self._surveys[key].merge(others[key])
            elif span.start == 0:
                self._survey(key, None)
            else:
                self._surveys.pop(key, None)
        self.expected_rows = sum(survey.rows for survey in self._surveys.values())
        decided = by_file((yield {key: survey.decide() for key, survey in self._surveys.items()}))
        self._fields = self._fields_of({file.name: decided[key][0] for key, file in self._by_key.items()})
        self._surveys = {key: self._surveys[key] for key in spans if key in self._surveys}

    def _survey(self, key: str, span: range | None) -> Survey:
        last = next(reversed(self._surveys.values()), None)
        with self._by_key[key].named_in_errors():
            survey = Survey(self._by_key[key], self.stated, self._choose, last).read(span, self._room)
        self._room -= survey.kept_bytes
        self._surveys[key] = survey
        return survey

    def _fields_of(self, by_name: dict[str, Columns]) -> dict[Key, pa.Field]:
        """The columns of all the files. A blank file, as Spark writes for an empty partition, has none."""
        files = {name: columns for name, columns in by_name.items() if columns}
        first_name, first = next(iter(files.items()), ("", {}))
        for name, columns in files.items():
            for key in sorted(columns.keys() ^ first.keys()):
                has, lacks = (first_name, name) if key in first else (name, first_name)
                raise ValueError(
                    f"the columns differ: {has} has {files[has][key].name!r} and {lacks} does not"
                )
        asked = {fold(name): name for name in names_in(self._columns)} if self._columns else {}
        fields = {}
        for key, column in first.items():
            name = asked.get(key[0], column.name) if column.is_unique else column.name
            fields[key] = _field(name, {file: columns[key] for file, columns in files.items()})
        return fields

    def _read(self, batch_bytes: int) -> Iterator[tuple[File, pa.RecordBatch]]:
        whole = pa.schema(self._fields.values())
        for key in list(self._surveys):
            with self._by_key[key].named_in_errors():
                for arrays in self._surveys.pop(key).values(self._fields, batch_bytes):
                    yield self._by_key[key], pa.RecordBatch.from_arrays(arrays, schema=whole)


def _field(name: str, by_file: dict[str, Column]) -> pa.Field:
    for file, column in by_file.items():
        if not column.is_utf8:
            field, _ = unusable(
                name, f"cannot be decoded: {file} is not in UTF-8; give roundel.Csv its encoding", 0
            )
            return field.with_metadata({**field.metadata, ANY_CASE: ""})
    for file, column in by_file.items():
        if column.spelling == TEXT:
            return pa.field(name, pa.string(), metadata={ANY_CASE: "", NOTE: f"{file} {column.reason}"})
    files = {column.fits[column.spelling]: file for file, column in by_file.items()}
    if common := frozenset.intersection(*files):
        return pa.field(name, TYPES[min(common)], metadata={ANY_CASE: ""})
    note = "it is " + " but ".join(f"{TYPES[min(types)]} in {file}" for types, file in files.items())
    return pa.field(name, pa.string(), metadata={ANY_CASE: "", NOTE: note})
