"""Knowing rows by their values, whatever their types, order, partitions or ranks.

`src/data/identity/hash.h` says how a row is hashed. Checkpoints record the results, so they must not change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from roundel._core import data as core
from roundel._data.admit import problem_of
from roundel._data.contents import Contents
from roundel._data.leaves import Kind, Leaf, extract, is_extension, leaves_of
from roundel._data.peers import Steps
from roundel._data.schema import check_leaf, find

if TYPE_CHECKING:
    from roundel._data.shard import Shard

# A row of three words for each copy of a table's row: the two of its hash, and a number.
Copies = npt.NDArray[np.uint64]
NUMBER = 2

_BLOCK_ROWS = 1 << 14  # Hashed at a time. A piece may have millions, and its categories are spelled out.


def _by_value(array: pa.Array) -> pa.Array:
    type = array.type
    if pa.types.is_dictionary(type):
        return _by_value(array.dictionary_decode())
    if is_extension(type):
        return _by_value(array.storage)
    if pa.types.is_decimal(type):
        # Arrow's own cast does not give the nearest float, and differs with the scale and the release.
        return array.cast(pa.string()).cast(pa.float64()) if type.scale > 0 else array.cast(pa.int64())
    if pa.types.is_fixed_size_binary(type):
        return array.cast(pa.large_binary())
    return array.cast(pa.float32()) if pa.types.is_null(type) else array


def values_of(batch: pa.RecordBatch, leaf: Leaf) -> pa.Array:
    """A leaf in a form that C++ reads, with each category's value in place of its code."""
    # As a category, whatever is not a plain number is left for `_by_value` to convert.
    return extract(batch.column(leaf.path[0]), replace(leaf, kind=Kind.CATEGORY), _by_value)


def leaves_to_hash(contents: Contents, columns: Sequence[str] | None) -> list[Leaf]:
    """The leaves of `columns`. Without them, all that a batch can hold, in the order of their names."""
    schema, profiles = contents.schema, contents.profiles
    problems = {path: profile.problem for path, profile in profiles.items() if profile.problem}
    if columns is None:
        fields = sorted((field for field in schema if not problem_of(field)), key=lambda field: field.name)
        leaves = [leaf for field in fields for leaf in leaves_of(field)]
        return [leaf for leaf in leaves if leaf.kind is not Kind.UNSUPPORTED and leaf.path not in problems]
    leaves = [leaf for name in columns for leaf in find(name, schema)]
    for leaf in leaves:
        check_leaf(leaf, schema, strings=True)
        if leaf.path in problems:
            raise ValueError(f"column {leaf.name!r} {problems[leaf.path]}")
    return leaves


def hashes(
    contents: Contents, leaves: list[Leaf], at_once: int = _BLOCK_ROWS
) -> Iterator[tuple[Copies, int]]:
    """This rank's rows in order, `at_once` at a time, each with the number 1, and the sum of their hashes."""
    tensors = [leaf.tensor or () for leaf in leaves]
    block = np.empty((min(at_once, contents.counts[contents.peers.rank]), 3), np.uint64)
    filled = total = 0
    for batch in contents.batches():
        while len(batch):
            count = min(len(batch), len(block) - filled, _BLOCK_ROWS)
            rows, batch = batch.slice(0, count), batch.slice(count)
            arrays = [values_of(rows, leaf) for leaf in leaves]
            low, high = core.hash_rows(arrays, tensors, block[filled : filled + count])
            filled, total = filled + count, total + (high << 64 | low)
            if filled == len(block):
                yield block, total
                filled = total = 0
    if filled:
        yield block[:filled], total


def lots_of(copies: Copies, seed: int) -> npt.NDArray[np.uint64]:
    """A seeded hash of each copy's hash and number."""
    lots = np.empty(len(copies), np.uint64)
    core.draw_lots(copies, seed % 2**64, lots)
    return lots


def fingerprint(shard: "Shard", columns: Sequence[str]) -> tuple[int, str]:
    """The count of all ranks' rows, and the sum of their hashes. Collective."""
    contents = shard._contents

    def steps() -> Steps[int]:
        return sum((yield sum(total for _, total in hashes(contents, leaves_to_hash(contents, columns)))))

    return shard.total_rows, f"{contents.peers.run(steps()) % 2**128:032x}"


def placement(shard: "Shard", columns: Sequence[str]) -> str:
    """A hash that stays the same only while each rank has the same rows in the same order. Collective."""
    contents = shard._contents

    def steps() -> Steps[int]:
        first = total = 0
        for rows, _ in hashes(contents, leaves_to_hash(contents, columns)):
            rows[:, NUMBER] = np.arange(first, first + len(rows))
            total += int(lots_of(rows, contents.peers.rank).sum())
            first += len(rows)
        return sum((yield total))

    return f"{contents.peers.run(steps()) % 2**64:016x}"
