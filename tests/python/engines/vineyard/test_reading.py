"""What one process gets from each kind of object."""

import gc
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import vineyard

from roundel import Shard
from roundel.vineyard import Frame
from support.vineyard_cluster import numbered


def read(cluster, source, **options):
    return Shard(Frame(source, socket=cluster.sockets[0]), **options).to_arrow()


def in_shared_memory(array):
    address = array.buffers()[-1].address
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= address < stop:
            return permissions.endswith("s")


def test_chunks_of_3_0_and_2_rows_without_indices(cluster):
    made = cluster.spread((1, 3), (0, 0), (0, 2))
    meta = cluster.clients[0].get_meta(vineyard.ObjectID(made))
    assert meta["partitions_-0"]["partition_index_row_"] == -1
    for socket in cluster.sockets:
        assert Shard(Frame(made, socket=socket)).to_arrow()["id"].to_pylist() == [0, 1, 2, 3, 4]


def test_ways_to_name_the_data(cluster, monkeypatch):
    first, second = cluster.put(0, numbered(0, 2)), cluster.put(1, numbered(2, 5))
    made = cluster.collect([first, second], 'a name/with "odd" text')
    client = cluster.clients[0]
    sources = [
        'a name/with "odd" text',
        vineyard.ObjectName('a name/with "odd" text'),
        made,
        vineyard.ObjectID(made),
        client.get_meta(vineyard.ObjectID(made)),
        [first, vineyard.ObjectID(second)],
        f"{first}, {second},",
        [first, made, second],  # each chunk once
        client.put((numbered(0, 1), numbered(1, 5))),  # a sequence
    ]
    for source in sources:
        assert read(cluster, source)["id"].to_pylist() == [0, 1, 2, 3, 4], source

    monkeypatch.setenv("VINEYARD_IPC_SOCKET", cluster.sockets[2])
    frame = pickle.loads(pickle.dumps(Frame(vineyard.ObjectID(made))))
    assert (frame.id, Frame("a name").id, Shard(frame).num_rows) == (made, None, 5)


def test_dataframe_columns_come_as_they_do_from_pandas(cluster):
    df = pd.DataFrame(
        {
            **{kind: np.arange(3, dtype=kind) for kind in ("int8", "uint16", "int32", "uint64", "float16")},
            "nan": np.array([1, np.nan, 3], "float32"),
            "flag": [True, False, True],
            "text": ["a", None, "é"],
            "when": pd.to_datetime(["2020-01-01", None, "2021-06-01"]),
            "ragged": [[1.0], [], [2.0, 3.0]],
            "arrays": list(np.ones((3, 2), "float32")),
            7: [0.5, 1.5, 2.5],
        },
        index=pd.Index([10, 20, 30], name="key"),
    )
    expected = Shard(df).to_arrow()
    actual = read(cluster, cluster.put(0, df))
    assert actual.to_pydict() == expected.to_pydict()
    assert actual.schema == expected.schema.set(8, pa.field("text", pa.large_string()))


def test_a_column_that_vineyard_has_mangled_is_an_error_only_when_chosen(cluster):
    df = pd.DataFrame({"x": [1, 2], "kind": pd.Categorical(["a", "b"]), "n": pd.array([1, 2], "Int64")})
    shard = Shard(Frame(cluster.put(0, df), socket=cluster.sockets[0]))
    assert next(iter(shard.loader(2, ["x"], format="numpy")))["x"].tolist() == [1, 2]
    for name in ("kind", "n"):
        with pytest.raises(ValueError, match=f"column '{name}' is stored as"):
            shard.loader(2, [name])


def test_tensors_as_cpp_writes_them(cluster):
    client = cluster.clients[0]
    values = {"float": np.float32([[1.5, 2], [3, 4]]), "int": np.int32([5, 6]), "double": np.float64([7, 8])}
    chunk = vineyard.ObjectMeta()
    chunk["typename"], chunk["__values_-size"] = "vineyard::DataFrame", len(values)
    for index, (kind, array) in enumerate(values.items()):
        tensor = vineyard.ObjectMeta()
        tensor["typename"], tensor["value_type_"] = f"vineyard::Tensor<{kind}>", kind
        tensor["shape_"] = json.dumps(array.shape)
        tensor.add_member("buffer_", client.get_meta(client.put(array))["buffer_"])
        chunk[f"__values_-key-{index}"] = json.dumps(kind)
        chunk.add_member(f"__values_-value-{index}", client.create_metadata(tensor))
    table = read(cluster, client.create_metadata(chunk))
    assert table.to_pydict() == {kind: array.tolist() for kind, array in values.items()}
    assert table.schema.types == [pa.list_(pa.float32(), 2), pa.int32(), pa.float64()]


def test_arrow_tables_and_record_batches(cluster):
    table = pa.table(
        {
            "f": pa.array([1.5, None, 3, 4], pa.float32()),
            "flag": [True, None, False, True],
            "text": ["a", "bc", None, ""],
            "list": [[1, 2], None, [], [3]],
            "lists": [[["a"]], [], [["b", "c"], []], None],
            "when": pa.array([1, 2, 3, 4], pa.timestamp("ms")),
            "nothing": pa.nulls(4),
            "struct": [{"a": 1}, {"a": 2}, None, {"a": 4}],
            "vector": pa.array([[1, 2]] * 4, pa.list_(pa.int8(), 2)),
            "kind": pa.array(["u", "v", "u", "u"]).dictionary_encode(),
        }
    )
    (batch,) = table.to_batches()
    sliced = pa.Table.from_batches([batch[:1], batch[1:1], batch[1:]])
    for source in (
        cluster.put(0, batch),
        cluster.put(1, sliced),
        cluster.collect([cluster.put(2, sliced[:3]), cluster.put(0, batch[3:])]),
    ):
        assert read(cluster, source).to_pydict() == table.to_pydict()
    assert read(cluster, cluster.put(0, batch), columns=["struct.a", "f"]).column_names == ["f", "struct"]


def test_chunks_may_differ_in_kind_and_in_what_is_not_read(cluster):
    chunks = [
        numbered(0, 2).assign(note=[None, None]),
        pd.DataFrame(np.zeros((0, 25))),
        pd.DataFrame(),
        pa.Table.from_pandas(numbered(2, 4).assign(note=["a", "b"])[["y", "note", "x", "id"]]),
    ]
    ids = [cluster.put(0, chunk) for chunk in chunks]
    assert read(cluster, ids)["note"].to_pylist() == [None, None, "a", "b"]
    ids.append(cluster.put(1, numbered(4, 5).assign(y="text", more=1)))
    assert read(cluster, ids, columns=["id"]).to_pydict() == {"id": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas])
def test_rows_stay_in_place_whatever_the_memory_limit(cluster, convert):
    df = numbered(0, 50_000).assign(text="abc")
    shard = Shard(Frame(cluster.put(1, convert(df)), socket=cluster.sockets[0]), memory_limit="100kB")
    assert all(in_shared_memory(chunk) for column in shard.to_arrow().columns for chunk in column.chunks)
    seen = np.concatenate([batch["id"] for batch in shard.loader(999, ["id"], shuffle=True, format="numpy")])
    assert np.array_equal(np.sort(seen), df["id"])


def test_rows_outlive_the_shard_and_the_users_client(own_cluster):
    cluster = own_cluster(1)
    table = read(cluster, cluster.put(0, numbered(0, 50_000)))
    cluster.clients.pop().close()
    gc.collect()
    assert table["id"].to_pylist() == list(range(50_000))
