"""A column taken apart into leaves: one for each struct field, each a kind of value under some lists."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_LISTS = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")
_NUMBER_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_NUMBER_IDS = frozenset(pa.type_for_alias(name).id for name in _NUMBER_NAMES.split())


class Kind(Enum):
    NUMBER = auto()
    CATEGORY = auto()
    VECTOR = auto()
    TEXT = auto()
    BYTES = auto()
    UNSUPPORTED = auto()


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]  # The column, and then struct fields.
    type: pa.DataType
    kind: Kind
    dims: tuple[int | None, ...]  # For each level of lists, the length if the type fixes it.
    tensor: tuple[int, ...] | None  # The shape of the innermost list, if it is a tensor.

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_string(self) -> bool:
        return self.kind in (Kind.TEXT, Kind.BYTES)

    @property
    def values(self) -> "Leaf | None":
        """For a category of numbers, the leaf that gives those in place of codes."""
        if self.kind is not Kind.CATEGORY or _kind_of(self.type.value_type) is not Kind.NUMBER:
            return None
        return replace(self, type=self.type.value_type, kind=Kind.NUMBER)

    @property
    def dtype(self) -> str:
        """The element type that the leaf has in a batch unless another is asked for."""
        if self.kind is Kind.CATEGORY:
            return "int64"
        if self.is_string:
            return "uint8"
        type = _number_type(self.type["values"].type.value_type if self.kind is Kind.VECTOR else self.type)
        if pa.types.is_floating(type):
            return f"float{type.bit_width}"
        return f"int{type.bit_width}" if pa.types.is_temporal(type) else str(type)


def is_simple(type: pa.DataType) -> bool:
    """Most columns are plain numbers. Every batch asks about each, so those skip the slower questions."""
    return type.id in _NUMBER_IDS


def is_list(type: pa.DataType) -> bool:
    return type.__class__.__name__ in _LISTS  # Older pyarrow has no list views.


def is_extension(type: pa.DataType) -> bool:
    return isinstance(type, pa.BaseExtensionType)


def _number_type(type: pa.DataType) -> pa.DataType:
    if pa.types.is_decimal(type):
        return pa.float64() if type.scale > 0 else pa.int64()
    return pa.float32() if pa.types.is_null(type) else type


def _kind_of(type: pa.DataType) -> Kind:
    types = pa.types
    if types.is_dictionary(type):
        return Kind.UNSUPPORTED if type.value_type.num_fields else Kind.CATEGORY
    if types.is_string(type) or types.is_large_string(type) or str(type) == "string_view":
        return Kind.TEXT
    if types.is_binary(type) or types.is_large_binary(type) or types.is_fixed_size_binary(type):
        return Kind.BYTES
    if str(type) == "binary_view":
        return Kind.BYTES
    if types.is_struct(type) and [field.name for field in type] == _VECTOR_FIELDS:
        is_spark = types.is_int8(type["type"].type) and is_list(type["values"].type)
        return Kind.VECTOR if is_spark else Kind.UNSUPPORTED
    numbers = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    if any(test(type) for test in numbers) or (types.is_temporal(type) and not types.is_interval(type)):
        return Kind.NUMBER
    return Kind.UNSUPPORTED


def leaves_of(field: pa.Field) -> Iterator[Leaf]:
    def visit(
        type: pa.DataType, path: tuple[str, ...], dims: tuple[int | None, ...], tensor: tuple[int, ...] | None
    ) -> Iterator[Leaf]:
        kind = _kind_of(type)
        if is_extension(type):
            if isinstance(type, pa.FixedShapeTensorType):
                tensor = tuple(type.shape[axis] for axis in type.permutation or range(len(type.shape)))
            yield from visit(type.storage_type, path, dims, tensor)
        elif is_list(type):
            yield from visit(type.value_type, path, (*dims, getattr(type, "list_size", None)), tensor)
        elif pa.types.is_run_end_encoded(type):
            yield from visit(type.value_type, path, dims, tensor)
        elif kind is Kind.VECTOR:
            yield Leaf(path, type, Kind.UNSUPPORTED if dims else kind, (*dims, None), None)
        elif pa.types.is_struct(type) and len({child.name for child in type}) == type.num_fields > 0:
            for child in type:
                yield from visit(child.type, (*path, child.name), dims, None)
        else:
            yield Leaf(path, type, kind, dims, tensor)

    if is_simple(field.type):
        return iter([Leaf((field.name,), field.type, Kind.NUMBER, (), None)])
    return visit(field.type, (field.name,), (), None)


def innermost(array: pa.Array) -> pa.Array:
    """The values under all its lists."""
    return innermost(array.flatten()) if is_list(array.type) else array


def with_values(lists: pa.Array, values: pa.Array, keeps_nulls: bool = True) -> pa.Array:
    """`lists` with `values` in place of `lists.flatten()`. A null that is not kept is an empty list."""
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), out=offsets[1:])
    mask = lists.is_null() if keeps_nulls and lists.null_count else None
    return pa.LargeListArray.from_arrays(offsets, values, mask=mask)


def _is_plain(type: pa.DataType) -> bool:
    """Whether C++ reads the type as it is."""
    while is_list(type):
        type = type.value_type
    return not is_extension(type) and _kind_of(type) is Kind.NUMBER and _number_type(type) == type


def _storage_of(array: pa.Array) -> pa.Array:
    """An extension array's storage, with a permuted tensor's values in their logical order."""
    type = array.type
    if not isinstance(type, pa.FixedShapeTensorType) or not type.permutation:
        return array.storage
    order = np.arange(type.storage_type.list_size).reshape(type.shape).transpose(type.permutation).ravel()
    starts = np.arange(len(array) - array.null_count) * len(order)
    return with_values(array.storage, array.storage.flatten().take((starts[:, None] + order).ravel()))


def rewritten(array: pa.Array, changes: Mapping[tuple[str, ...], Callable[[pa.Array], pa.Array]]) -> pa.Array:
    """A column with the values of some leaves changed. Each is named by its struct fields, if any."""
    type = array.type
    if not changes:
        return array
    if is_extension(type):
        return rewritten(_storage_of(array), changes)
    if is_list(type):
        return with_values(array, rewritten(array.flatten(), changes))
    if not pa.types.is_struct(type):
        return changes[()](array)
    names = [field.name for field in type]
    children = [
        rewritten(child, {path[1:]: change for path, change in changes.items() if path[0] == name})
        for name, child in zip(names, array.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(children, names, mask=array.is_null())


def is_same(a: pa.Array, b: pa.Array) -> bool:
    """Whether two arrays are the very same memory, which takes no time to see."""
    places = ([len(each), each.offset, *(b and b.address for b in each.buffers())] for each in (a, b))
    return bool(a.type == b.type and operator.eq(*places))


class Recoder:
    """Gives each value's place in the same `categories`. Most batches have the dictionary of the last."""

    def __init__(self) -> None:
        self._dictionary: pa.Array | None = None
        self._places: pa.Array | None = None
        self._order: Any = None

    def __call__(self, array: pa.DictionaryArray, categories: pa.Array) -> pa.Array:
        dictionary, last = array.dictionary, self._dictionary
        if last is None or not (is_same(dictionary, last) or dictionary.equals(last)):
            self._places = None if dictionary.equals(categories) else self._find(dictionary, categories)
        self._dictionary = dictionary
        return array.indices if self._places is None else self._places.take(array.indices)

    def _find(self, values: pa.Array, categories: pa.Array) -> pa.Array:
        """Arrow would hash all the categories again for each batch's few, so those are found by bisection."""
        values = values.cast(categories.type)
        if len(categories) < 16 * max(len(values), 1024) or (
            _kind_of(values.type) not in (Kind.TEXT, Kind.BYTES) and not pa.types.is_integer(values.type)
        ):
            return pc.index_in(values, value_set=categories, skip_nulls=True)
        if self._order is None:
            self._order = pc.sort_indices(categories).to_numpy()
        places, last = np.zeros(len(values), np.int64), len(categories) - 1
        for bit in reversed(range(last.bit_length())):
            tried = np.minimum(places + (1 << bit), last)
            reached = pc.less_equal(categories.take(self._order[tried]), values).fill_null(False)
            places = np.where(reached.to_numpy(zero_copy_only=False), tried, places)
        found = pa.array(self._order[places], pa.int32())
        return pc.if_else(pc.equal(categories.take(found), values), found, None)


def extract(column: pa.Array, leaf: Leaf, finish: Callable[[pa.Array], pa.Array] | None = None) -> pa.Array:
    """One leaf of a column, in a form that C++ reads. `finish` gets its innermost strings or dictionaries."""

    def descend(array: pa.Array, path: tuple[str, ...]) -> pa.Array:
        type = array.type
        if is_extension(type):
            return descend(_storage_of(array), path)
        if _is_plain(type):
            return array
        if is_list(type):
            return with_values(array, descend(array.flatten(), path))
        if path:
            return descend(array.flatten()[type.get_field_index(path[0])], path[1:])
        if leaf.kind is Kind.NUMBER:
            array = array.dictionary_decode() if pa.types.is_dictionary(type) else array
            return array if _is_plain(array.type) else array.cast(_number_type(array.type))
        if pa.types.is_fixed_size_binary(type):
            array = pa.concat_arrays([array]).cast(pa.large_binary())  # pyarrow 15 crashes on a slice.
        return finish(array) if finish else array

    return column if is_simple(column.type) else descend(column, leaf.path[1:])
