"""What `RayMLDataset.from_spark` returns."""

import numbers
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from roundel.ray._ml_dataset.blocks import Block, Rows, Span, share

if TYPE_CHECKING:
    import pandas as pd

    from roundel.ray._ml_dataset.torch import TorchMLDataset

_ALL = -1
_FRAME_ROWS = 1 << 16


class MLDataset:
    """A DataFrame's rows in shards. It holds only references, so it is cheap to send to Ray's workers."""

    def __init__(
        self, schema: pa.Schema, blocks: Sequence[Block], num_shards: int, shuffle: bool, seed: int | None
    ) -> None:
        self._schema = schema
        self._spans = [Span(block, 0, block.rows) for block in blocks]
        self._num_shards = num_shards
        self._shuffle = shuffle
        self._seed = seed

    def __repr__(self) -> str:
        return f"<MLDataset: {sum(span.rows for span in self._spans):,} rows in {self._num_shards} shard(s)>"

    def num_shards(self) -> int:
        """Return the number of shards."""
        return self._num_shards

    def get_shard(
        self,
        shard_index: int,
        batch_ms: int = 0,
        num_async: int = 1,
        shuffle: bool = False,
        shuffle_buffer_size: int = 1,
        seed: int | None = None,
    ) -> "Frames":
        """Return an iterable of one shard's rows, as pandas frames. The arguments are as after `to_torch`."""
        return Frames(self._shard(shard_index, shuffle, seed))

    def to_torch(
        self,
        feature_columns: Sequence[str] | None = None,
        feature_shapes: Sequence[Any] | None = None,
        feature_types: Sequence[Any] | None = None,
        label_column: str | None = None,
        label_shape: Any = None,
        label_type: Any = None,
    ) -> "TorchMLDataset":
        """Choose the columns, and the tensors that they become. Nothing is read yet.

        Args:
            feature_columns: by default, all but the label.
            feature_shapes, label_shape: the shape of one row. By default a number has `(1,)`, and a vector or
                an array has its own.
            feature_types, label_type: torch dtypes. The default is float32, whatever the column's type.
        """
        from roundel.ray._ml_dataset.tensors import Tensors
        from roundel.ray._ml_dataset.torch import TorchMLDataset

        tensors = Tensors(
            self._schema,
            feature_columns,
            feature_shapes,
            feature_types,
            label_column,
            label_shape,
            label_type,
        )
        return TorchMLDataset(self._num_shards, self._shard, tensors)

    def _shard(self, index: int, shuffle: bool, seed: int | None) -> Rows:
        if index == _ALL:
            return self._open("shard_index", 0, 1, shuffle, seed)
        return self._open("shard_index", index, self._num_shards, shuffle, seed)

    def _open(self, name: str, index: int, count: int, shuffle: bool, seed: int | None) -> Rows:
        if not isinstance(index, numbers.Integral) or not 0 <= index < count:
            raise ValueError(
                f"{name} is {index!r}, but the rows are divided into {count} part(s), numbered from 0"
            )
        seed = self._seed_of("the seed", self._seed if seed is None else seed)
        spans = list(share(self._spans, int(index), count))
        return Rows(self._schema, spans, seed if shuffle or self._shuffle else None, int(index))

    @staticmethod
    def _seed_of(name: str, seed: object) -> int:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise ValueError(f"{name} must be an integer, not {seed!r}")
        return secrets.randbits(63) if seed is None else int(seed) % 2**64


class Frames:
    """A shard's rows. Each iteration is a new pass."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator["pd.DataFrame"]:
        return (table.to_pandas() for table in self._rows.next_pass(self._rows.schema.names, _FRAME_ROWS))
