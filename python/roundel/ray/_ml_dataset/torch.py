"""A dataset's shards, for torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from roundel._data.loader import Loader
from roundel._data.shard import Shard, make_loader
from roundel.ray._ml_dataset.blocks import Rows
from roundel.ray._ml_dataset.tensors import Tensors

_ROWS_AT_ONCE = 4096


class TorchMLDataset:
    """A dataset whose shards give tensors. It is cheap to send to Ray's workers."""

    def __init__(
        self, shards: int, open_shard: Callable[[int, bool, int | None], Rows], tensors: Tensors
    ) -> None:
        self._shards = shards
        self._open_shard = open_shard
        self._tensors = tensors

    def num_shards(self) -> int:
        """Return the number of shards."""
        return self._shards

    def get_shard(
        self,
        shard_index: int,
        batch_ms: int = 0,
        num_async: int = 1,
        shuffle: bool = False,
        shuffle_buffer_size: int = 1,
        seed: int | None = None,
    ) -> "TorchShard":
        """Bring one shard to this node, or all of them given -1.

        `shuffle` shuffles a dataset that was made without, and `seed` replaces its `shuffle_seed`.
        `batch_ms`, `num_async` and `shuffle_buffer_size` have no effect.
        """
        return TorchShard(self._open_shard(shard_index, shuffle, seed), self._tensors)


class TorchShard(IterableDataset[tuple[torch.Tensor, ...]]):
    """Rows as `(feature_1, ..., feature_k, label)`. Each iteration is a new pass."""

    def __init__(self, rows: Rows, tensors: Tensors) -> None:
        self._rows = rows
        self._tensors = tensors
        self._loaders: dict[object, ListLoader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": {}}  # a DataLoader may pickle this for its workers

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        tables = _next_pass(self._rows, self._tensors.columns, _ROWS_AT_ONCE)
        return (row for table in tables for row in zip(*self._tensors.of(table), strict=True))

    def loader(
        self, batch_size: int, *, drop_last: bool = False, memory_limit: int | str | None = None
    ) -> "ListLoader":
        """Return batches like those of `DataLoader(self, batch_size)`, from Roundel's own loader.

        After `init()` every rank must call this, and all then take the same number of steps. The same
        arguments give the same loader, so a call in each epoch gets a new order and packs nothing again.
        """
        if (key := (batch_size, drop_last, memory_limit)) in self._loaders:
            return self._loaders[key]
        shard = Shard(self._rows.in_order(self._tensors.columns), memory_limit=memory_limit)
        seed, keywords = self._rows.seed, self._tensors.keywords()
        loader = make_loader(
            shard, batch_size, shuffle=seed is not None, seed=seed, drop_last=drop_last, **keywords
        )
        return self._loaders.setdefault(key, ListLoader(loader, self._tensors))


class ListLoader:
    """A loader whose batches are lists of tensors, with the label last."""

    def __init__(self, loader: Loader, tensors: Tensors) -> None:
        self._loader = loader
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        return (list(self._tensors.checked(batch).values()) for batch in self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next iteration is."""
        self._loader.set_epoch(epoch)


class _Collated(IterableDataset[Any]):
    def __init__(self, rows: Rows, batch_size: int, collate: Callable[[Any], Any]) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._collate = collate

    def __iter__(self) -> Iterator[Any]:
        tables = _next_pass(self._rows, self._rows.schema.names, self._batch_size)
        return (self._collate(table.to_pandas()) for table in tables)


def collating_loader(rows: Rows, batch_size: int, collate: Callable[[Any], Any]) -> DataLoader[Any]:
    return DataLoader(_Collated(rows, batch_size, collate), batch_size=None)


def _next_pass(rows: Rows, columns: Sequence[str], size: int) -> Iterator[pa.Table]:
    if (worker := get_worker_info()) is None:
        return rows.next_pass(columns, size)
    # Each epoch's workers are new copies that have made no pass, so only their seed tells epochs apart.
    return rows.next_pass(columns, size, worker.id, worker.num_workers, salt=worker.seed)
