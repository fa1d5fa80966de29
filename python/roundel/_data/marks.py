"""What a source knows about a column's meaning and Arrow's types do not say, kept in its field's metadata."""

import json

import pyarrow as pa

from roundel._data.leaves import Leaf, leaves_of

DECLARED = b"roundel:declared"  # The order of its dictionary is the user's choice.
_ZONE = b"roundel:zone"


def marked(field: pa.Field, key: bytes, value: str = "") -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), key: value})


def pandas_types(schema: pa.Schema) -> dict[str, tuple[str, str]]:
    """What pandas and NumPy called each column, if pandas wrote the table."""
    try:
        columns = json.loads((schema.metadata or {})[b"pandas"])["columns"]
        return {str(c.get("field_name", c["name"])): (c["pandas_type"], c["numpy_type"]) for c in columns}
    except (KeyError, TypeError, ValueError):
        return {}


def declared_orders(schema: pa.Schema) -> pa.Schema:
    """Marks the columns that were pandas categories. A schema's own metadata does not last."""
    if not schema.metadata or not any(map(pa.types.is_dictionary, schema.types)):
        return schema
    names = {name for name, (kind, _) in pandas_types(schema).items() if kind == "categorical"}
    fields = (
        marked(f, DECLARED) if f.name in names and pa.types.is_dictionary(f.type) else f for f in schema
    )
    return pa.schema(fields, schema.metadata)


def with_declared_order(data: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    schema = declared_orders(whole := data.schema)
    return data if schema is whole else type(data).from_arrays(data.columns, schema=schema)


def is_declared(leaf: Leaf, field: pa.Field) -> bool:
    """Whether a dictionary's order is that of its codes."""
    return bool(leaf.type.ordered) or DECLARED in (field.metadata or {})


def in_zone(field: pa.Field, zone: str) -> pa.Field:
    """Notes the zone in which a source shows its timestamps, where their type cannot."""
    has_times = field.type.num_fields or pa.types.is_timestamp(field.type)
    if has_times and any(getattr(leaf.type, "tz", None) for leaf in leaves_of(field)):
        return marked(field, _ZONE, zone)
    return field


def in_utc(field: pa.Field) -> pa.Field:
    """Notes that timestamps which have no zone are instants all the same."""
    return marked(field, _ZONE)


def zone_of(type: pa.DataType, field: pa.Field) -> str | None:
    """The zone of a timestamp type that is found in `field`."""
    noted = (field.metadata or {}).get(_ZONE)
    if noted == b"":
        return "UTC"
    return noted.decode() if noted and type.tz else type.tz  # type: ignore[no-any-return]
