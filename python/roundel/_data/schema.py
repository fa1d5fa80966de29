"""Choosing columns by name, and agreeing on their types. None of this reads a row."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._core.data import MAX_NESTING
from roundel._data.admit import is_too_deep, problem_of
from roundel._data.leaves import Kind, Leaf, is_list, leaves_of, rewritten
from roundel._data.marks import DECLARED

Columns = Iterable[str] | Mapping[str, str | Sequence[str]] | None

# Field metadata of text formats, whose headers people type: the name matches whatever its case and padding.
ANY_CASE = b"roundel:any_case"
# Field metadata: why a column that may have been meant as numbers is text.
NOTE = b"roundel:note"

_TIME_UNITS = ("s", "ms", "us", "ns")


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _name(name: object) -> str:
    if not isinstance(name, str | Integral):
        raise TypeError(f"columns must be named by strings, not by {name!r}")
    return str(name)


def outputs_of(columns: Any) -> dict[str, str | list[str]]:
    """A `columns` argument as a dict from each output to its column, or to its columns side by side."""

    def names(value: Any) -> str | list[str]:
        if isinstance(value, set | frozenset):
            raise TypeError("columns has a set, whose order differs from rank to rank: give a list")
        is_one = isinstance(value, str) or not isinstance(value, Iterable)
        return _name(value) if is_one else [_name(name) for name in value]

    if isinstance(columns, Mapping):
        outputs = {_name(name): names(value) for name, value in columns.items()}
    else:
        listed = names(sorted(columns, key=str) if isinstance(columns, set | frozenset) else columns)
        outputs = {name: name for name in ([listed] if isinstance(listed, str) else listed)}
    if not outputs or [] in outputs.values():
        raise ValueError(f"columns has an empty list: {columns!r}")
    return outputs


def no_such(what: str, name: str, available: Sequence[str]) -> ValueError:
    by_fold = {other.casefold(): other for other in available}
    nearest = difflib.get_close_matches(name.casefold(), by_fold, n=1, cutoff=0.5)
    hint = f"did you mean {by_fold[nearest[0]]!r}? " if nearest else ""
    shown = ", ".join(map(repr, available[:20])) + (", ..." if len(available) > 20 else "")
    return ValueError(f"there is no {what} {name!r}; {hint}{'The' if hint else 'the'} choices are {shown}")


def _leaves(field: pa.Field) -> list[Leaf]:
    if is_too_deep(field.type):
        raise ValueError(f"column {field.name!r} is nested more than {MAX_NESTING} levels deep")
    return list(leaves_of(field))


def find(name: str, schema: pa.Schema) -> list[Leaf]:
    """The leaves of a column, or of a struct's field named as "column.field"."""
    if indices := schema.get_all_field_indices(name):
        return _leaves(schema.field(indices[0]))
    loose = [f for f in schema if ANY_CASE in (f.metadata or {}) and fold(f.name) == fold(name)]
    if len(loose) == 1:
        return _leaves(loose[0])
    inside = [leaf for field in schema if name.startswith(field.name + ".") for leaf in _leaves(field)]
    if found := [leaf for leaf in inside if (leaf.name + ".").startswith(name + ".")]:
        return found
    raise no_such("column", name, [leaf.name for leaf in inside] + schema.names)


def names_in(columns: Columns) -> list[str]:
    """The names that a `columns` argument uses."""
    values = outputs_of(columns).values()
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


def choose(columns: Columns, schema: pa.Schema) -> list[str]:
    """The top-level columns that `columns` uses, each once."""
    if columns is None:
        return list(schema.names)
    return list(dict.fromkeys(find(name, schema)[0].path[0] for name in names_in(columns)))


def positions_of(names: Iterable[str], schema: pa.Schema) -> list[int]:
    """Where these top-level columns are, each once. A name that several columns have gives all of them."""
    return [i for name in dict.fromkeys(names) for i in schema.get_all_field_indices(name)]


def select(data: pa.Table | pa.RecordBatch, columns: Columns) -> pa.Table | pa.RecordBatch:
    if columns is None:
        return data
    return data.select(positions_of(choose(columns, data.schema), data.schema))


def check_leaf(leaf: Leaf, schema: pa.Schema, strings: bool) -> None:
    field = schema.field(schema.get_all_field_indices(leaf.path[0])[0])
    if problem := problem_of(field):
        raise ValueError(f"column {field.name!r} {problem}")
    if leaf.kind is Kind.UNSUPPORTED:
        raise ValueError(f"column {leaf.name!r} has type {field.type}, which a batch cannot hold")
    if leaf.is_string and not strings:
        note = (field.metadata or {}).get(NOTE, b"").decode()
        raise ValueError(
            f"column {leaf.name!r} holds {'strings' if leaf.kind is Kind.TEXT else 'binary values'}"
            f"{f' ({note})' if note else ''}, which a tensor cannot hold: "
            "leave it out of the columns, or give a transform that turns it into numbers"
        )


def _common_number(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    types = pa.types
    if types.is_integer(a) and types.is_integer(b):
        return pa.from_numpy_dtype(np.result_type(str(a), str(b)))
    if all(types.is_integer(type) or types.is_floating(type) for type in (a, b)):
        return pa.float64()
    if types.is_decimal(a) and types.is_decimal(b):
        scale = max(a.scale, b.scale)
        digits = scale + max(a.precision - a.scale, b.precision - b.scale)
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(min(digits, 76), scale)
    return None


def _common_time(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    types = pa.types
    unit = max((getattr(type, "unit", "s") for type in (a, b)), key=_TIME_UNITS.index)
    if types.is_duration(a) and types.is_duration(b):
        return pa.duration(unit)
    if types.is_date(a) and types.is_date(b):
        return pa.date64()
    if all(types.is_date(type) or types.is_timestamp(type) for type in (a, b)):
        zones = {getattr(type, "tz", None) for type in (a, b)}
        if len(zones) == 1 or None not in zones:
            return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")
    return None


def _common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """A type in which the values of both mean what they did.

    Writers choose a type from the rows at hand, so that one null makes floats of a part's integers.
    """
    types = pa.types
    if a == b or types.is_null(a) or types.is_null(b):
        return b if types.is_null(a) else a
    if is_list(a) and is_list(b):
        if (item := _common_type(a.value_type, b.value_type)) is None:
            return None
        if types.is_large_list(a) or types.is_large_list(b):
            return pa.large_list(item)
        sizes = {getattr(type, "list_size", -1) for type in (a, b)}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if types.is_struct(a) and types.is_struct(b):
        if [field.name for field in a] != [field.name for field in b]:
            return None
        fields = [(x.name, _common_type(x.type, y.type)) for x, y in zip(a, b, strict=True)]
        return None if any(type is None for _, type in fields) else pa.struct(fields)
    if types.is_dictionary(a) or types.is_dictionary(b):
        values = _common_type(*(type.value_type if types.is_dictionary(type) else type for type in (a, b)))
        ordered = all(getattr(type, "ordered", False) for type in (a, b))
        return None if values is None else pa.dictionary(pa.int32(), values, ordered)
    if str(a).removeprefix("large_") == str(b).removeprefix("large_"):
        return a if str(a).startswith("large_") else b
    return _common_number(a, b) or _common_time(a, b)


def _common_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    if (type := _common_type(a.type, b.type)) is None:
        return None
    if pa.types.is_null(a.type) or pa.types.is_null(b.type):
        return (b if pa.types.is_null(a.type) else a).with_nullable(True)
    metadata = dict(a.metadata or {})
    if DECLARED not in (b.metadata or {}):
        metadata.pop(DECLARED, None)
    return pa.field(a.name, type, metadata=metadata or None)


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """One schema for several, each given with what a message should call it. Column order may differ."""
    (first, schema), *others = schemas
    fields = {field.name: (first, field) for field in schema}
    for place, other in others:
        if other.equals(schema, check_metadata=True):
            continue
        for name in sorted(set(other.names) ^ fields.keys()):
            has, lacks = (first, place) if name in fields else (place, first)
            raise ValueError(f"the columns differ: {has} has {name!r} and {lacks} does not")
        for field in other:
            seen_at, seen = fields[field.name]
            if problem_of(seen) or seen.equals(field, check_metadata=True):
                continue
            if (common := field if problem_of(field) else _common_field(seen, field)) is None:
                raise ValueError(
                    f"column {field.name!r} is {seen.type} in {seen_at} but {field.type} in {place}"
                )
            fields[field.name] = (seen_at if common.type == seen.type else place, common)
    return pa.schema(field for _, field in fields.values())


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    if pa.types.is_null(field.type) or pa.types.is_null(column.type):
        return pa.nulls(len(column), field.type)
    plain = {leaf.path for leaf in leaves_of(field.with_type(column.type)) if leaf.kind is not Kind.CATEGORY}
    encode = {
        leaf.path[1:]: lambda values, type=leaf.type.value_type: values.cast(type).dictionary_encode()
        for leaf in leaves_of(field)
        if leaf.kind is Kind.CATEGORY and leaf.path in plain
    }
    try:
        return rewritten(column, encode).cast(field.type)
    except pa.ArrowException as error:
        raise ValueError(
            f"column {field.name!r} is {column.type} in one part of the table, and {field.type} must hold "
            f"all the parts: {error}"
        ) from None


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The columns that `schema` lists, with the types that unify() gave them."""
    if batch.schema.equals(schema):
        return batch
    columns = [_cast(batch.column(field.name), field) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
