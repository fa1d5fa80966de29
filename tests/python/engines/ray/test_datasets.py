"""Ray Datasets as the input of `run_on_dataframe`."""

import time

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray, TensorArray

import roundel
import roundel.ray
from roundel._data.admit import problem_of
from roundel._engines.ray.blocks import read_block
from roundel._engines.ray.datasets import Block, homes_of
from support.jobs import run_job, schema_of
from support.ray_cluster import CPUS
from support.ray_jobs import dataset_of
from support.watching import wait_until

IMAGES = np.arange(60, dtype=np.float32).reshape(10, 2, 3)


def rows(shard):
    return shard.to_arrow().to_pydict()


def with_a_late_block(ds, folder, *, late, after):
    """Make the block that starts with id `late` end after the one that starts with `after`.

    It must not be the first block, which the oldest Ray computes before it starts any other.
    """

    def delay(batch):
        (folder / f"began-{batch['id'][0]}").touch()
        if batch["id"][0] == late:
            wait_until((folder / f"began-{after}").exists, timeout=60)
            time.sleep(1)
        return batch

    return ds.map_batches(delay, batch_size=None)


@pytest.mark.oldest
def test_a_lazy_dataset_keeps_its_order_and_shares_every_cpu_with_the_job(ray_cluster, tmp_path):
    for i in range(4):
        pq.write_table(
            pa.table({"id": range(3 * i, 3 * i + 3), "unused": ["a"] * 3}), tmp_path / f"{i}.parquet"
        )

    files = [str(path) for path in sorted(tmp_path.iterdir())]
    ds = with_a_late_block(ray.data.read_parquet(files, override_num_blocks=4), tmp_path, late=3, after=6)
    results = roundel.run_on_dataframe(rows, ds, columns=["id"])
    assert results == [{"id": [*range(4 * rank, 4 * rank + 4)]} for rank in range(CPUS)]
    assert not ds.context.execution_options.preserve_order


@pytest.mark.exhaustive
def test_a_dataset_materialized_under_preserve_order_keeps_its_order(ray_cluster, tmp_path):
    ds = with_a_late_block(dataset_of([[0], [1], [2]]), tmp_path, late=1, after=2)
    ds.context.execution_options.preserve_order = True
    assert roundel.run_on_dataframe(rows, ds.materialize(), num_proc=1, columns=["id"]) == [{"id": [0, 1, 2]}]


@pytest.mark.oldest
def test_pandas_and_arrow_blocks_with_tensors_are_read_in_place(ray_cluster):
    count = 50_000  # smaller objects do not go to the object store
    ids = np.arange(2 * count)
    images = ids[:, None, None] + IMAGES[0]
    arrow = pa.table({"id": ids[:count], "image": ArrowTensorArray.from_numpy(images[:count])})
    frame = pd.DataFrame({"id": ids[count:], "image": TensorArray(images[count:])})
    ds = ray.data.from_blocks([arrow, frame])

    def work(shard):
        maps = psutil.Process().memory_maps(grouped=False)
        store = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in maps if "plasma" in m.path]
        table = shard.to_arrow()
        buffers = [table[name].chunk(0).buffers()[-1] for name in ("id", "image")]
        in_place = [any(buffer.address in span for span in store) for buffer in buffers]
        (batch,) = shard.loader(count, format="numpy")
        return in_place, batch["id"], batch["image"]

    in_place, seen_ids, seen_images = zip(*roundel.run_on_dataframe(work, ds, num_proc=2), strict=True)
    assert in_place == ([True, True], [True, True])
    np.testing.assert_array_equal(np.concatenate(seen_ids), ids)
    np.testing.assert_array_equal(np.concatenate(seen_images), images)


@pytest.mark.oldest
def test_rays_column_types_become_arrows():
    ragged = [np.ones((1, 2)), np.zeros((0, 4)), np.arange(6.0).reshape(3, 2), np.ones((2, 1))]
    block = pa.table(
        {
            "image": ArrowTensorArray.from_numpy(IMAGES[:4]),
            "vector": ArrowTensorArray.from_numpy(IMAGES[:4, 0]),
            "tokens": ArrowVariableShapedTensorArray.from_numpy([np.arange(n) for n in (1, 0, 3, 2)]),
            "ragged": ArrowVariableShapedTensorArray.from_numpy(ragged),
        }
    )
    table = read_block(block.slice(1))
    assert table["image"].type == pa.fixed_shape_tensor(pa.float32(), [2, 3])
    np.testing.assert_array_equal(table["image"].chunk(0).to_numpy_ndarray(), IMAGES[1:4])
    assert table["vector"].to_pylist() == IMAGES[1:4, 0].tolist()
    assert table["tokens"].to_pylist() == [[], [0, 1, 2], [0, 1]]
    assert table["ragged"].to_pylist() == [each.tolist() for each in ragged[1:]]
    assert read_block(pa.Table.from_batches([], block.schema)).schema == table.schema

    with_nulls = read_block(block.take(pa.array([2, None])))
    assert with_nulls["ragged"].to_pylist() == [ragged[2].tolist(), None]
    assert with_nulls["image"].chunk(0).storage.to_pylist() == [IMAGES[2].ravel().tolist(), None]


@pytest.mark.oldest
def test_the_schema_is_found_without_the_driver_reading_a_block(ray_cluster):
    frame = pd.DataFrame({"n": [1.5], "text": ["a"], "list": [[1, 2]]})
    schema = schema_of(ray.data.from_pandas(frame))
    assert (schema.field("n").type, schema.field("list").type.value_type) == (pa.float64(), pa.int64())
    assert "string" in str(schema.field("text").type)
    assert schema_of(ray.data.range(5).map(lambda row: {"x": row["id"] / 2})) == pa.schema(
        {"x": pa.float64()}
    )
    assert problem_of(schema_of(ray.data.from_items([{"thing": object()}])).field("thing"))


def test_without_balance_blocks_stay_whole_and_options_reach_the_workers(ray_cluster):
    def work(shard, ref):
        import os

        return rows(shard)["id"], os.environ["EXTRA"], len(ray.get_gpu_ids()), ray.get(ref)

    ds = dataset_of([[0, 1, 2, 3], [], [4], [5]])
    options = {"balance": False, "locality": False, "use_gpu": True, "env": {"EXTRA": "yes"}}
    assert roundel.ray.run_on_dataframe(work, ds, [ray.put(7)], **options) == [
        ([0, 1, 2, 3], "yes", 1, 7),
        ([4, 5], "yes", 1, 7),
    ]


def test_a_repeatable_job_gets_consecutive_rows_however_the_blocks_are_cut(ray_cluster):
    ds = dataset_of([[0], [1], [2, 3, 4, 5]])
    results = run_job(rows, ds, num_proc=2, columns=["id"], balance=None, repeatable=True)  # as to validate
    assert results == [{"id": [0, 1, 2]}, {"id": [3, 4, 5]}]


@pytest.mark.parametrize(
    ("odd", "size", "message"),
    [
        ({"x": ["a"], "y": [0]}, 2, "column 'x' is int64 in block 0 but string in block 2"),
        ({"x": [1]}, 1, "the columns differ: block 0 has 'y' and block 2 does not"),
    ],
)
def test_blocks_that_differ_are_named(ray_cluster, odd, size, message):
    usual = pa.table({"x": [1], "y": [0]})
    ds = ray.data.from_arrow([usual, usual.slice(0, 0), pa.table(odd)])
    with pytest.raises(ValueError, match=message):
        roundel.run_on_dataframe(rows, ds, num_proc=size)


def test_other_bad_input_is_named_before_any_worker_starts(ray_cluster):
    ds = dataset_of([[1]])
    with pytest.raises(ValueError, match="zero rows"):
        roundel.run_on_dataframe(rows, ds.filter(lambda row: False))
    with pytest.raises(TypeError, match="must be a Ray Dataset, not Table"):
        roundel.ray.run_on_dataframe(rows, pa.table({"id": [1]}))
    with pytest.raises(TypeError, match="must be a RayBackend, not str"):
        run_job(rows, ds, backend="ray")
    with pytest.raises(ValueError, match="cpus_per_worker"):
        roundel.ray.run_on_dataframe(rows, ds, cpus_per_worker="2")


def test_a_block_may_be_arrows_stream_format():
    table, sink = pa.table({"id": [1, 2], "other": [3, 4]}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    assert read_block(sink.getvalue().to_pybytes(), ["id"]).to_pydict() == {"id": [1, 2]}


@pytest.mark.oldest
def test_each_lookup_of_blocks_takes_ray_one_request(ray_cluster, monkeypatch):
    """Under load, one that takes several aborts the driver now and then."""

    @ray.remote(num_cpus=0)
    class Owner:
        def put(self, first):
            return [ray.put(pa.table({"id": range(first, first + 20_000)}))]

    def look_up(asked):
        assert len({owner_of[ref] for ref in asked}) == 1
        assert len(asked) <= 10_000
        return ray.experimental.get_object_locations(asked)

    owners = [Owner.remote() for _ in range(2)]
    owner_of = {ray.get(owners[n % 2].put.remote(20_000 * n))[0]: n % 2 for n in range(4)}
    monkeypatch.setattr("roundel._engines.ray.datasets.get_object_locations", look_up)

    ids = roundel.run_on_dataframe(rows, ray.data.from_arrow_refs(list(owner_of)), num_proc=1)
    assert ids == [{"id": list(range(80_000))}]
    many = [Block(ref, 20_000, None) for ref in owner_of] * 6000
    assert homes_of(many) == [ray_cluster.head_node.node_id] * 24_000
