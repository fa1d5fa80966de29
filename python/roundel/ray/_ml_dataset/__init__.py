"""`RayMLDataset`, in place of the class that RayDP has deleted."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from roundel._job.checks import check_count
from roundel._job.engine import engine_name
from roundel.ray._ml_dataset.dataset import MLDataset

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame
    from torch.utils.data import DataLoader

__all__ = ["RayMLDataset"]


class RayMLDataset:
    """Turns a Spark DataFrame into shards that Ray's workers can read."""

    @staticmethod
    def from_spark(
        df: "DataFrame",
        num_shards: int,
        shuffle: bool = True,
        shuffle_seed: int | None = None,
        fs_directory: str | None = None,
        compression: str | None = None,
        node_hints: Sequence[str] | None = None,
    ) -> MLDataset:
        """Compute `df` now, and keep its rows where they outlive Spark.

        Every row is in exactly one shard, and shards differ by at most one row.

        Args:
            shuffle: take a shard's blocks, and the rows in each, in a new order on each pass.
            shuffle_seed: decides those orders. By default each `get_shard` draws one.
            fs_directory: a new folder for the rows, as Parquet. By default they go to Ray's object store.
            compression: the codec of those files.
            node_hints: the nodes that hold the shards, in order: ids, addresses, or resources that they have.
        """
        from roundel.ray._ml_dataset import export

        if engine_name(df) != "spark":
            raise TypeError(f"df must be a Spark DataFrame, not {type(df).__name__}")
        if df.isStreaming:
            raise ValueError("a streaming DataFrame has no end, so it cannot be divided into shards")
        num_shards = check_count("num_shards", num_shards)
        seed = None if shuffle_seed is None else MLDataset._seed_of("shuffle_seed", shuffle_seed)
        if fs_directory is None:
            schema, blocks = export.to_object_store(df, num_shards, node_hints)
        else:
            schema, blocks = export.to_parquet(df, fs_directory, compression)
        if not blocks:
            raise ValueError("the data has zero rows")
        return MLDataset(schema, blocks, num_shards, bool(shuffle), seed)

    @staticmethod
    def to_torch(
        ds: MLDataset,
        world_size: int,
        world_rank: int,
        batch_size: int,
        collate_fn: Callable[["pd.DataFrame"], Any],
        shuffle: bool = False,
        shuffle_seed: int | None = None,
        local_rank: int = -1,
        prefer_node: str | None = None,
        prefetch: bool = False,
    ) -> "DataLoader[Any]":
        """Return a loader of `collate_fn(frame)`, for pandas frames of `batch_size` of this rank's rows.

        The rows are divided exactly among `world_size` ranks, whatever the number of shards.
        `local_rank`, `prefer_node` and `prefetch` have no effect.
        """
        from roundel.ray._ml_dataset.torch import collating_loader

        if not isinstance(ds, MLDataset):
            raise TypeError(f"ds must be what RayMLDataset.from_spark returned, not {type(ds).__name__}")
        if not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function of a pandas frame, not {collate_fn!r}")
        batch_size = check_count("batch_size", batch_size)
        rows = ds._open(
            "world_rank", world_rank, check_count("world_size", world_size), shuffle, shuffle_seed
        )
        return collating_loader(rows, batch_size, collate_fn)
