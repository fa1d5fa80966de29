"""A frame that is given as `validation`."""

from typing import Any

import pyarrow as pa

from roundel._data.encoding import unit_of
from roundel._data.leaves import Kind
from roundel._data.schema import choose, find, unify
from roundel._fit.plan import Plan
from roundel._job.engine import Source, open_frame


def open_second(df: Any, source: Source, plan: Plan, storage_options: Any) -> Source:
    """Open it, and refuse it unless its columns mean what those of the training frame `source` do."""
    second = open_frame(df, None, storage_options)
    if second.engine is not source.engine:
        kinds = f"{type(df).__name__}, and the frame to fit a {type(source.df).__name__}"
        raise ValueError(f"validation must be a frame of the same engine, but it is a {kinds}")
    try:
        _compare(source, second, plan)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"validation must be a fraction, a column's name or a frame like the other: {error}"
        ) from None
    return second


def _compare(source: Source, second: Source, plan: Plan) -> None:
    if source.schema is None or second.schema is None:
        raise ValueError("it has zero rows")
    sides = {"the training frame": source.schema, "this": second.schema}
    unify((name, pa.schema(map(own.field, choose(plan.columns, own)))) for name, own in sides.items())
    # The two are read as one table, so these would change the training rows' numbers.
    for name in (spec.column for spec in plan.plain(plan.tensors)):
        for ours, theirs in zip(find(name, source.schema), find(name, second.schema), strict=False):
            if (unit_of(ours), ours.kind) != (unit_of(theirs), theirs.kind) and not pa.types.is_null(
                theirs.type
            ):
                raise ValueError(f"column {name!r} is {theirs.type}, and not {ours.type}")
            if ours.kind is Kind.CATEGORY:
                first, other = _categories(source, name), _categories(second, name)
                if first and other and first != other:
                    raise ValueError(
                        f"column {name!r} has other categories: give it the training frame's dtype"
                    )


def _categories(source: Source, name: str) -> list[Any]:
    """Return none unless they are at hand."""
    rows = source.engine.first_rows(source, [name])
    is_known = rows is not None and len(rows) and pa.types.is_dictionary(rows.schema[0].type)
    return list(rows.column(0).chunk(0).dictionary.to_pylist()) if rows is not None and is_known else []
