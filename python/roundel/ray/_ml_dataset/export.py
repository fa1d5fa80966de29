"""Moving a DataFrame's rows out of Spark. None passes through the driver."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from pyspark.sql import DataFrame
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from roundel._comm import settings
from roundel._comm.settings import port_range
from roundel._engines.spark.sending import send_rows
from roundel._engines.spark.sessions import cluster_of
from roundel.ray._ml_dataset.blocks import Block, ParquetBlock, StoredBlock
from roundel.ray._ml_dataset.keeper import Keeper

_Node = Mapping[str, Any]


def to_object_store(
    df: DataFrame, num_shards: int, hints: Sequence[str] | None
) -> tuple[pa.Schema, list[Block]]:
    """Return the schema, and the blocks in the order of the shards whose nodes hold them."""
    cluster = cluster_of(df.sparkSession)
    if not ray.is_initialized():
        raise RuntimeError("Ray has not been started; call ray.init() first, or give an fs_directory")
    nodes = _choose_nodes(hints)
    homes = [nodes[shard * len(nodes) // num_shards] for shard in range(num_shards)]
    cluster.default_size(settings.start_timeout())  # waits for the executors, so that their hosts are known
    here = None if ray.util.client.ray.is_connected() else ray.get_runtime_context().get_node_id()
    loopback_only = set(homes) == {here} and cluster.is_one_host()
    keepers = {node: _start_keeper(node, loopback_only) for node in dict.fromkeys(homes)}
    try:
        doors = dict(zip(keepers, ray.get([each.door.remote() for each in keepers.values()]), strict=True))
        schema, sent = send_rows(df, [doors[node] for node in homes])
        blocks: dict[str, Block] = {}
        for node, keeper in keepers.items():
            own = [each for each in sent if homes[each.target] == node]
            references = ray.get(keeper.finish.remote([each.name for each in own]))
            for each, reference in zip(own, references, strict=True):
                blocks[each.name] = StoredBlock(each.rows, reference, keeper)
    except BaseException:
        for keeper in keepers.values():
            ray.kill(keeper)
        raise
    return schema, [blocks[each.name] for each in sent]


def to_parquet(df: DataFrame, directory: str, compression: str | None) -> tuple[pa.Schema, list[Block]]:
    """Return the schema, and the row groups of the files that Spark has written."""
    files, folder = fsspec.core.url_to_fs(os.fspath(directory))
    is_local = "file" in files.protocol
    # Spark would look for a bare path on its default file system, and has its own name for S3.
    url = f"file://{folder}" if is_local else os.fspath(directory)
    df.write.parquet("s3a" + url[2:] if url.startswith("s3://") else url, compression=compression)
    files.invalidate_cache()
    paths = sorted(path for path in files.find(folder) if path.rpartition("/")[2].startswith("part-"))
    if not paths:
        raise ValueError(
            f"Spark has written to {directory}, but there are no files here; "
            "fs_directory must be shared by Spark's executors, this process and Ray's workers"
        )
    blocks: list[Block] = []
    for path in paths:
        with files.open(path) as file:
            parquet = pq.ParquetFile(file)
            schema = parquet.schema_arrow.remove_metadata()
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        blocks += [ParquetBlock(rows, files, path, group) for group, rows in enumerate(sizes) if rows]
    return schema, blocks


def _start_keeper(node: str, loopback_only: bool) -> Any:
    ports = [*port_range()]
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(Keeper).options(num_cpus=0, scheduling_strategy=there).remote(loopback_only, ports)


def _choose_nodes(hints: Sequence[str] | None) -> list[str]:
    """Return node ids. By default they are those that workers can run on, which a head node often is not."""
    alive: list[_Node] = [node for node in ray.nodes() if node["Alive"]]
    if not hints:
        return [node["NodeID"] for node in [node for node in alive if node["Resources"].get("CPU")] or alive]
    chosen = []
    for hint in [hints] if isinstance(hints, str) else hints:
        known = [n for n in alive if hint in (n["NodeID"], n["NodeManagerAddress"], *n["Resources"])]
        if not known:
            addresses = ", ".join(sorted({node["NodeManagerAddress"] for node in alive}))
            raise ValueError(f"node_hints has {hint!r}, which is no live Ray node; those are at {addresses}")
        chosen.append(known[0]["NodeID"])
    return chosen
