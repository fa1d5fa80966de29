"""From what the user asks for, and what the columns hold, to the layout of packed rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._core import data as core
from roundel._core.data import MAX_ROW_BYTES, RAGGED
from roundel._data.casts import check_cast, common_dtype, dtype_name, is_integer, scalar_for
from roundel._data.leaves import Kind, Leaf, Recoder, extract
from roundel._data.profile import Profile, Profiles
from roundel._data.schema import Columns, check_leaf, find, no_such, outputs_of


@dataclass(frozen=True)
class Request:
    """The arguments that decide what a batch holds."""

    columns: Columns = None
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    pad: Mapping[str, Any] = field(default_factory=dict)
    fill_null: Any = None
    cast_hint: str | None = None
    strings: bool = False  # Whether a transform is there to take them.
    coded: Collection[str] = ()  # Outputs that a transform hands on to an integer dtype.


@dataclass(frozen=True)
class Field:
    leaf: Leaf
    dims: tuple[int, ...]
    sparse: bool = False
    fill: Any = 0
    categories: pa.Array | None = field(default=None, repr=False)
    _recode: Recoder = field(default_factory=Recoder, repr=False, compare=False)

    def array(self, batch: pa.RecordBatch) -> pa.Array:
        return extract(batch.column(self.leaf.path[0]), self.leaf, self._finish)

    def _finish(self, array: pa.Array) -> pa.Array:
        if self.categories is not None:
            codes = self._recode(array, self.categories)
            if codes.null_count and len(new := array.filter(codes.is_null()).dictionary_decode().drop_null()):
                raise ValueError(
                    f"column {self.leaf.name!r} has the category {new[0].as_py()!r}, "
                    "which was not there in training"
                )
            return codes
        return array.fill_null(self.fill) if self.leaf.is_string and array.null_count else array

    def native(self) -> core.Field:
        return core.Field(self.dims, self.sparse, 0 if self.leaf.is_string else self.fill)


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[int, ...]  # Of one row.
    fields: tuple[Field, ...]
    pad: float = 0

    @property
    def length_names(self) -> list[str]:
        """The batch's entries for the lengths of each ragged dimension."""
        count = 0 if self.fields[0].leaf.is_string else self.shape.count(RAGGED)
        return [f"{self.name}_lengths" + (f"_{n}" if n > 1 else "") for n in range(1, count + 1)]

    def native(self) -> core.Output:
        return core.Output(
            core.DTYPES.index(self.dtype), self.shape, [f.native() for f in self.fields], self.pad
        )

    def entry(self) -> core.Entry:
        holds = {Kind.TEXT: core.Holds.TEXT, Kind.BYTES: core.Holds.BYTES}
        return core.Entry(
            [self.name, *self.length_names], holds.get(self.fields[0].leaf.kind, core.Holds.NUMBERS)
        )


def fit_shape(what: str, wanted: Sequence[int], width: int) -> tuple[int, ...]:
    """The shape of one row, from a shape whose first entry is -1 for the batch, or that has no such entry."""
    shape = tuple(int(dim) for dim in wanted)
    shape = shape[1:] if shape[:1] == (-1,) else shape
    if min(shape, default=0) < 0 or math.prod(shape) != width:
        values = "value" if width == 1 else "values"
        raise ValueError(
            f"{what} has {width} {values} in each row, which does not fit the shape {list(wanted)}"
        )
    return shape


class Planner:
    def __init__(self, schema: pa.Schema, profiles: Profiles, total_rows: int, request: Request) -> None:
        self._schema = schema
        self._profiles = profiles
        self._total_rows = total_rows
        self._request = request
        self._fills: dict[tuple[str, ...], Any] = {}

    def outputs(self) -> list[Output]:
        request = self._request
        wanted = outputs_of(self._schema.names if request.columns is None else request.columns)
        for argument in ("dtypes", "shapes", "pad"):
            for name in getattr(request, argument):
                if name not in wanted:
                    raise ValueError(f"{argument}: {no_such('output', name, list(wanted))}")
        if isinstance(request.fill_null, Mapping):
            for name, value in request.fill_null.items():
                is_output = name in wanted and name not in self._schema.names
                self._fills.update(
                    {leaf.path: value for leaf in self._leaves(wanted[name] if is_output else name)}
                )
        outputs = [self._output(name, columns) for name, columns in wanted.items()]
        for output in outputs:
            for name in set(output.length_names) & wanted.keys():
                raise ValueError(
                    f"the lengths of {output.name!r} go in {name!r}, which is taken: rename one in columns"
                )
        return outputs

    def _leaves(self, columns: str | list[str]) -> list[Leaf]:
        names = columns if isinstance(columns, list) else [str(columns)]
        return [leaf for name in names for leaf in find(name, self._schema)]

    def _profile(self, leaf: Leaf) -> Profile:
        return self._profiles.get(leaf.path) or Profile()

    def _output(self, name: str, columns: str | list[str]) -> Output:
        request = self._request
        given = request.dtypes.get(name)
        leaves = self._leaves(columns)
        if name not in request.coded and (given is None or not is_integer(dtype_name(given))):
            leaves = [leaf if self._profile(leaf).is_pinned else leaf.values or leaf for leaf in leaves]
        is_alone = isinstance(columns, str) and len(leaves) == 1
        for leaf in leaves:
            check_leaf(leaf, self._schema, request.strings and is_alone)
            if problem := self._profile(leaf).problem:
                raise ValueError(f"column {leaf.name!r} {problem}")
        if leaves[0].is_string:
            dims = (RAGGED,) * (len(leaves[0].dims) + 1)
            return Output(name, "uint8", dims, (Field(leaves[0], dims, fill=self._fill(leaves[0], "uint8")),))

        dtype = common_dtype(leaf.dtype for leaf in leaves) if given is None else dtype_name(given)
        needs = None if is_alone else "be laid beside other columns"
        needs = f"take the shape {list(request.shapes[name])}" if name in request.shapes else needs
        fields = tuple(self._field(leaf, dtype, needs, name in request.pad) for leaf in leaves)
        width = sum(math.prod(f.dims) for f in fields)
        if name in request.shapes:
            what = f"column {columns!r}" if isinstance(columns, str) else f"{name!r} (columns {columns})"
            shape = fit_shape(what, request.shapes[name], width)
        elif is_alone:
            shape = (
                (*fields[0].dims[:-1], *leaves[0].tensor) if leaves[0].tensor is not None else fields[0].dims
            )
        else:
            shape = (width,)
        return Output(
            name, dtype, shape, fields, scalar_for(f"pad[{name!r}]", request.pad.get(name, 0), dtype)
        )

    def _field(self, leaf: Leaf, dtype: str, needs: str | None, padded: bool) -> Field:
        profile = self._profile(leaf)
        dims = self._dims(
            leaf, dtype, "be vectors" if leaf.kind is Kind.VECTOR else needs, padded and not needs
        )
        categories = None
        if leaf.kind is Kind.CATEGORY:
            categories = profile.categories()
            highest = max(len(categories) - 1, 0)
            profile = Profile(highest=highest, hardest=max(highest - 1, 0) | (highest > 0))
        check_cast(f"column {leaf.name!r}", profile, dtype, self._request.cast_hint)
        sparse = False
        if leaf.kind is Kind.VECTOR:
            # Sparse storage adds an index to each value, and about 20 bytes to a row.
            size = _size_of(dtype)
            sparse = profile.stored * (4 + size) + 20 * self._total_rows < dims[0] * size * self._total_rows
        return Field(leaf, dims, sparse, self._fill(leaf, dtype), categories)

    def _dims(self, leaf: Leaf, dtype: str, needs: str | None, padded: bool) -> tuple[int, ...]:
        """`needs` says what a ragged list would prevent, if anything."""
        seen = self._profile(leaf).lengths or [None] * len(leaf.dims)
        extents = [
            (fixed, fixed) if fixed else extent or (0, 0)
            for fixed, extent in zip(leaf.dims, seen, strict=True)
        ]
        row_bytes = math.prod(longest for _, longest in extents) * _size_of(dtype)
        if row_bytes > MAX_ROW_BYTES:
            raise ValueError(
                f"a row of column {leaf.name!r} takes {row_bytes:,} bytes; the limit is {MAX_ROW_BYTES:,}"
            )
        for shortest, longest in extents:
            if needs and shortest != longest:
                raise ValueError(
                    f"column {leaf.name!r} has rows of different lengths, {shortest} and {longest}, "
                    f"which must be equal to {needs}"
                )
        dims = [shortest if shortest == longest else RAGGED for shortest, longest in extents]
        if (
            padded
            and dims
            and leaf.kind is not Kind.VECTOR
            and not (leaf.tensor is not None and len(dims) == 1)
        ):
            dims[0] = RAGGED
        return tuple(dims)

    def _fill(self, leaf: Leaf, dtype: str) -> Any:
        profile = self._profile(leaf)
        if profile.nulls == 0:
            return 0
        fill_null = self._request.fill_null
        value = self._fills.get(leaf.path) if isinstance(fill_null, Mapping) else fill_null
        if value is None:
            nulls = "1 null" if profile.nulls == 1 else f"{profile.nulls} nulls"
            raise ValueError(f"column {leaf.name!r} has {nulls}: fill or drop them first, or give fill_null")
        what = f"fill_null for column {leaf.name!r}"
        if leaf.is_string:
            wanted = str if leaf.kind is Kind.TEXT else bytes
            if not isinstance(value, wanted):
                raise ValueError(
                    f"{what} must be {wanted.__name__}, not {value!r}; it can be a dict by column"
                )
            return value
        if leaf.kind is Kind.CATEGORY:
            names = profile.categories().to_pylist()
            if value in names:
                value = names.index(value)
            elif isinstance(value, str):
                raise ValueError(f"{what}: {no_such('category', value, list(map(str, names)))}")
        elif isinstance(value, date | time | timedelta) and pa.types.is_temporal(leaf.type):
            if type(value) is date and pa.types.is_timestamp(leaf.type):
                value = datetime.combine(value, time())
            try:
                value = pa.array([value], leaf.type).view(leaf.dtype)[0].as_py()
            except (pa.ArrowException, TypeError):
                raise ValueError(f"{what} must be a {leaf.type} or a number, not {value!r}") from None
        return scalar_for(what, float(value) if isinstance(value, Decimal) else value, dtype)


def _size_of(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
