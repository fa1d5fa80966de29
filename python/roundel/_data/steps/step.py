"""What every fitted step does with the columns of a batch."""

import abc
import copy
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.admit import batch_of
from roundel._data.casts import is_integer
from roundel._data.encoding import check_kind, kind_of
from roundel._data.identity import values_of
from roundel._data.leaves import Leaf
from roundel._data.peers import Peers, Steps
from roundel._data.schema import check_leaf, find

Record = dict[str, Any]  # What was learnt of one column, in JSON's types. Stored files have these.


class Learner(abc.ABC):
    """Takes in one column's training rows."""

    @abc.abstractmethod
    def add(self, column: pa.Array, leaf: Leaf, kind: str) -> None: ...

    @abc.abstractmethod
    def finish(self, peers: Peers) -> Steps[Record]: ...


class Step(abc.ABC):
    """Saved files pickle a step's attributes, so their names cannot change."""

    def __init__(self, *columns: str) -> None:
        if not columns or not all(isinstance(name, str) for name in columns):
            raise ValueError(f"{type(self).__name__} takes the names of one or more columns, not {columns!r}")
        self.columns = tuple(dict.fromkeys(columns))
        self.fitted: dict[str, Record] | None = None

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options().items() if value is not None)
        return f"{type(self).__name__}({', '.join([*map(repr, self.columns), *options])})"

    def _options(self) -> dict[str, Any]:
        return {}

    def _continued(self, old: Record, new: Record) -> Record:
        return new | old

    @abc.abstractmethod
    def _check(self, leaf: Leaf, kind: str) -> str | None:
        """Return what the step needs, if the leaf is not that."""

    @abc.abstractmethod
    def _learner(self, name: str, limit: int) -> Learner: ...

    @abc.abstractmethod
    def _applied(self, name: str, record: Record, column: pa.Array, leaf: Leaf) -> pa.Array: ...


def leaf_for(step: Step, name: str, schema: pa.Schema) -> tuple[Leaf, str]:
    """A column of the step's, and the kind of its values. Raises if the step cannot take it."""
    leaf, *others = find(name, schema)
    check_leaf(leaf, schema, strings=True)
    field = schema.field(schema.get_all_field_indices(leaf.path[0])[0])
    kind = kind_of(leaf, field)
    if needs := "a struct's fields one by one" if others else step._check(leaf, kind):
        raise ValueError(f"{type(step).__name__} takes {needs}, but column {name!r} is {field.type}")
    return leaf, kind


def plain(column: pa.Array, leaf: Leaf) -> pa.Array:
    """The leaf's values under its lists, without structs or dictionaries."""
    return values_of(pa.RecordBatch.from_arrays([column], [leaf.path[0]]), leaf)


def _is_blank(column: pa.Array, leaf: Leaf) -> bool:
    """Its type is then only its reader's guess."""
    return bool(column.null_count == len(column) or pa.types.is_null(leaf.type))


def with_records(step: Step, records: dict[str, Record]) -> Step:
    result = copy.copy(step)
    result.fitted = records
    return result


def continued(step: Step, earlier: dict[str, Record]) -> Step:
    """A fitted step that keeps what another of its class had learnt of the same columns."""
    records = (step.fitted or {}).items()
    return with_records(
        step, {k: step._continued(earlier[k], new) if k in earlier else new for k, new in records}
    )


def fit_step(step: Step, batches: Iterable[pa.RecordBatch], peers: Peers, limit: int) -> Steps[Step]:
    """A fitted copy of `step`, from one pass over this rank's rows and within `limit` bytes."""
    learners = {name: step._learner(name, limit // len(step.columns)) for name in step.columns}
    known: dict[str, Record] = {}
    for batch in batches:
        for name, learner in learners.items():
            leaf, kind = leaf_for(step, name, batch.schema)
            if not _is_blank(column := batch.column(leaf.path[0]), leaf):
                check_kind(
                    name,
                    known.setdefault(
                        name, {"kind": kind, "depth": len(leaf.dims), "is_integer": is_integer(leaf.dtype)}
                    )["kind"],
                    kind,
                )
                learner.add(column, leaf, kind)
    known = {name: record for theirs in (yield known) for name, record in theirs.items()}
    records = {}
    for name, learner in learners.items():
        records[name] = known.get(name, {"kind": None, "depth": 0, "is_integer": True}) | (
            yield from learner.finish(peers)
        )
    return with_records(step, records)


def apply_steps(
    steps: Sequence[Step], batch: pa.RecordBatch, only: Container[str] | None = None
) -> pa.RecordBatch:
    """The result for a struct's field is a new column, which hides that field."""
    if not steps:
        return batch
    columns = {field.name: (field, column) for field, column in zip(batch.schema, batch.columns, strict=True)}
    for step in steps:
        if step.fitted is None:
            raise ValueError(f"{step!r} has not been fitted: only the model that fit returns can apply it")
        schema = pa.schema(field for field, _ in columns.values())
        for name, record in step.fitted.items():
            if only is not None and name not in only:
                continue
            leaf = find(name, schema)[0]
            field, column = columns[leaf.path[0]]
            check_leaf(leaf, schema, strings=True)
            if not _is_blank(column, leaf):
                check_kind(name, record["kind"] or kind_of(leaf, field), leaf_for(step, name, schema)[1])
            elif not field.type.num_fields:
                type = functools.reduce(lambda inner, _: pa.list_(inner), range(record["depth"]), pa.null())
                column, (leaf,) = pa.nulls(len(column), type), find(name, pa.schema([(name, type)]))
            column = step._applied(name, record, column, leaf)
            columns[name] = pa.field(name, column.type), column
    return batch_of(list(columns.values()))
