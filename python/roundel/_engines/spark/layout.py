"""The chosen columns of a Spark DataFrame, on their way to Arrow."""

import collections
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType, NullType

from roundel._data import schema as schemas
from roundel._data.admit import unusable
from roundel._data.marks import in_zone

# Spark turns one array of many numbers into Arrow in little over half the time that it takes over as many
# columns. So columns of one numeric type travel as an array, if there are enough to gain by it.
_SMALLEST_BUNDLE = 4
_NUMERIC = ("byte", "short", "integer", "long", "float", "double")

# Arrow's timestamps count from the epoch whatever their zone, and only newer Sparks ask for one.
_ZONE = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}


def arrow_schema(df: DataFrame) -> pa.Schema:
    """A column that Arrow cannot hold gets the null type, since it is no fault until it is chosen."""
    schema = pa.schema([(field.name, _arrow_type(field.dataType)) for field in df.schema])
    if "timestamp" not in df.schema.simpleString():
        return schema
    zone = df.sparkSession.conf.get("spark.sql.session.timeZone")  # toPandas() gives its local times
    return pa.schema(in_zone(field, str(zone)) for field in schema)


def _arrow_type(spark_type: DataType) -> pa.DataType:
    try:
        return to_arrow_type(spark_type, **_ZONE)  # type: ignore[arg-type]
    except Exception:  # the class differs between versions of Spark
        return pa.null()


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the columns that Spark sends map to those that were chosen."""

    schema: pa.Schema
    bundles: Sequence[Sequence[int]]  # for each column sent, the positions in `schema` of what it holds

    def restore(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield batches of exactly `schema`, so that a rank without rows agrees with the others."""
        for batch in batches:
            arrays: dict[int, pa.Array] = {}
            for sent, positions in zip(batch.columns, self.bundles, strict=True):
                columns = _unbundle(sent, len(positions)) if len(positions) > 1 else [sent]
                arrays.update(zip(positions, columns, strict=True))
            yield pa.RecordBatch.from_arrays([arrays[i] for i in range(len(arrays))], schema=self.schema)


def _unbundle(bundle: pa.Array, width: int) -> list[pa.Array]:
    """Turn lists of `width` numbers into that many columns."""

    def by_column(values: pa.Array) -> Any:
        return values.to_numpy(zero_copy_only=False).reshape(-1, width).T.ravel()

    flat, rows = bundle.flatten(), len(bundle)
    if flat.null_count:  # NumPy would turn integers with nulls into floats
        flat = pa.array(by_column(flat.fill_null(0)), mask=by_column(flat.is_null()))
    else:
        flat = pa.array(by_column(flat))
    return [flat.slice(column * rows, rows) for column in range(width)]


def choose(df: DataFrame, columns: Sequence[str] | None) -> tuple[DataFrame, Layout]:
    """Return what Spark should send, and how to get `columns` back from it."""
    schema = arrow_schema(df)
    if not (names := schemas.choose(columns, schema)):
        raise ValueError("there are no columns to train on")

    fields, sources = [], []
    by_type = collections.defaultdict(list)
    for position, name in enumerate(dict.fromkeys(names)):
        source, *others = schema.get_all_field_indices(name)
        field, spark_type = schema.field(source), df.schema[source].dataType
        problem = None
        if others:
            problem = f"is one of {len(others) + 1} columns named {name!r}"
        elif pa.types.is_null(field.type) and not isinstance(spark_type, NullType):
            problem = (
                f"is of type {spark_type.simpleString()}, which Arrow cannot hold; "
                "cast it, or leave it out of the columns"
            )
        if problem and columns is not None:
            raise ValueError(f"column {name!r} {problem}")
        # With no columns given, it is no fault until a loader chooses it.
        fields.append(unusable(name, problem, 0)[0] if problem else field)
        sources.append("NULL" if problem else f"c{source}")
        numeric = not problem and spark_type.typeName() in _NUMERIC
        by_type[spark_type.typeName() if numeric else name + "\0"].append(position)

    bundles = []
    for positions in by_type.values():
        bundles += [positions] if len(positions) >= _SMALLEST_BUNDLE else [[one] for one in positions]

    # Columns go by position, so that no name needs quoting or clashes with another in a different case.
    expressions = []
    for number, positions in enumerate(bundles):
        listed = ", ".join(sources[position] for position in positions)
        expressions.append(
            f"array({listed}) AS b{number}" if len(positions) > 1 else f"{listed} AS b{number}"
        )
    chosen = df.toDF(*(f"c{i}" for i in range(len(schema)))).selectExpr(*expressions)
    return chosen, Layout(pa.schema(fields), bundles)
