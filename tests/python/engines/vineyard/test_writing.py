"""`write`, and the estimators' `fit` and `transform`."""

import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import vineyard

import roundel
from roundel import Shard
from roundel._engines.vineyard.draft import Draft
from roundel.vineyard import Frame, write
from support.estimators import Witness, make_rows
from support.ranks import run_ranks
from support.sshd import running_sshd
from support.vineyard_cluster import numbered

PRELOAD = ("vineyard", "roundel._engines.vineyard.engine")


def test_each_rank_writes_a_chunk_on_its_own_instance(cluster):
    sockets, parts = cluster.sockets, [None, numbered(0, 3), pa.Table.from_pandas(numbered(3, 5))]

    def job(rank, size):
        made = write(parts[rank], "written", socket=sockets[rank])
        with pytest.raises(ValueError, match=f"the name 'written' already stands for {made.id}"):
            write(parts[rank], "written", socket=sockets[rank])
        with pytest.raises(ValueError, match="the columns differ: rank 1 has 'c1' and rank 0 does not"):
            write({"c": [1]} | ({"c1": [1]} if rank else {}), socket=sockets[rank])
        ragged = write({"v": [[1.0] * (rank + 1)]}, socket=sockets[rank])
        assert Shard(ragged).to_arrow()["v"].to_pylist() == [[1.0] * (rank + 1)]
        sparse = write(pa.table({"n": pa.array([rank, rank or None], pa.int32())}), socket=sockets[rank])
        assert Shard(sparse).to_arrow()["n"].to_pylist() == [rank, rank or None]
        return made.id

    (made,) = set(run_ranks(job, 3, preload=PRELOAD))
    assert repr(cluster.clients[2].get_name("written")) == made
    instances, frames = zip(*cluster.chunks(made), strict=True)
    assert instances == (1, 2)
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), numbered(0, 5))


def test_written_values_come_back(cluster):
    table = pa.table(
        {
            "n": [2**60 + 1, None, 3],
            "f": pa.array([1, None, 3], pa.float32()),
            "flag": [True, None, False],
            "text": ["a", None, ""],
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
            "image": [[[1, 2], [3, 4]]] * 3,
            "ragged": [[1.0], None, [2.0, 3.0]],
            "when": pa.array([1000, None, 3000], pa.timestamp("us")),
        }
    )
    made = write(table, socket=cluster.sockets[1])
    assert Shard(made).to_arrow().to_pydict() == table.to_pydict()
    tail = Shard(write(numbered(0, 9), socket=cluster.sockets[1])).to_arrow()[4:]  # it is in shared memory
    assert Shard(write(tail, socket=cluster.sockets[1])).to_arrow() == tail


def test_a_write_that_does_not_fit_leaves_nothing_behind(own_cluster):
    cluster = own_cluster(2, "8M")
    with pytest.raises(MemoryError, match=r"vineyardd at .*0\.sock is full"):
        write({name: np.zeros(1 << 19) for name in "abc"}, "big", socket=cluster.sockets[0])
    assert cluster.memory() == [0, 0]
    with pytest.raises(ValueError, match="zero rows"):
        write(numbered(0, 0), "big", socket=cluster.sockets[0])


def test_no_rank_raises_before_all_have_taken_back_what_they_wrote(own_cluster):
    cluster = own_cluster(2, "8M")
    sockets = cluster.sockets

    def job(rank, size):
        if rank == 1:
            delete = Draft.__exit__
            Draft.__exit__ = lambda *args: time.sleep(0.3) or delete(*args)
        with pytest.raises(MemoryError):
            write({"a": np.zeros(1 if rank else 1 << 21)}, socket=sockets[rank])
        return vineyard.connect(sockets[1]).status.memory_usage  # a launcher would end the job now

    assert run_ranks(job, 2, preload=PRELOAD) == [0, 0]


def fitted(module, **parameters):
    return roundel.TorchModel(
        model=module, feature_columns=["x"], input_shapes=[[-1, 1]], label_columns=["y"], **parameters
    )


@pytest.mark.parametrize("width", [1, 3])
def test_transform_adds_to_each_chunk_where_it_lies(cluster, width):
    df = numbered(0, 20_005).astype({"x": "float64", "y": "float64"}).assign(text="a")
    df.index += 100
    arrow = pa.Table.from_pandas(df[20_000:], preserve_index=False)
    chunks = [cluster.put(2, df[:20_000]), cluster.put(0, df[:0]), cluster.put(1, arrow)]
    source = Frame(cluster.collect(chunks), socket=cluster.sockets[0])
    module = torch.nn.Linear(1, width)
    expected = module(torch.tensor(df[["x"]].to_numpy("float32"))).detach().numpy()

    before = cluster.memory()
    result = fitted(module).transform(source)
    assert isinstance(result, Frame)
    assert cluster.memory()[2] - before[2] == 20_000 * width * 8  # only the predictions
    (first_at, first), (second_at, second) = cluster.chunks(result.id)
    assert (first_at, second_at) == (2, 1)
    pd.testing.assert_frame_equal(first[list(df)], df[:20_000])
    assert second.select(list(df)).to_pydict() == arrow.to_pydict()
    predictions = np.array(Shard(result).to_arrow()["y__output"].to_pylist())
    np.testing.assert_allclose(predictions.reshape(-1, width), expected, atol=1e-6)

    cluster.clients[0].delete(vineyard.ObjectID(result.id))
    assert Shard(source).to_arrow()["id"].to_pylist() == df["id"].tolist()


def test_chunks_may_differ_in_columns_that_the_model_does_not_use(cluster):
    first, second = numbered(0, 2).assign(note=1, extra=[[1], [2, 3]]), numbered(2, 5).assign(note="a", y="b")
    source = Frame([cluster.put(0, first), cluster.put(1, second)], socket=cluster.sockets[0])
    model = fitted(torch.nn.Identity())
    rows = Shard(model.transform(source), columns=["x", "y__output"]).to_arrow()
    assert rows["y__output"].to_pylist() == rows["x"].to_pylist() == numbered(0, 5)["x"].tolist()

    with pytest.raises(ValueError, match="already a column 'extra'"):
        model.setOutputCols(["extra"]).transform(source)
    for name, message in [("note", "is int64 in chunk .* but large_string in"), ("extra", "has 'extra' and")]:
        with pytest.raises(ValueError, match=message):
            model.setFeatureColumns([name]).setOutputCols(["out"]).transform(source)


def test_a_failed_transform_takes_back_what_it_wrote(cluster):
    chunks = [cluster.put(0, numbered(0, 5)), cluster.put(0, numbered(5, 7).assign(x=np.float32("nan")))]
    source = Frame(chunks, socket=cluster.sockets[0])
    before = cluster.memory()
    with pytest.raises(ValueError, match=r"'x'.* null"):
        fitted(torch.nn.Linear(1, 1)).transform(source)
    assert cluster.memory() == before
    assert Shard(source).to_arrow()["id"].to_pylist() == list(range(7))


@pytest.mark.exhaustive
def test_a_transform_that_fails_on_one_rank_takes_back_what_the_other_wrote(cluster):
    bad = cluster.put(0, numbered(0, 100).assign(x=np.float32("nan")))  # all that rank 0 gets
    chunks = [bad, *(cluster.put(0, numbered(0, 1)) for _ in range(100))]
    before = cluster.memory()
    with pytest.raises(roundel.WorkerError, match=r"^rank 0 .*'x'.* null"):
        fitted(torch.nn.Linear(1, 1)).transform(Frame(chunks, socket=cluster.sockets[0], hosts="localhost:2"))
    assert cluster.memory() == before


def test_fit_on_3_0_and_200_rows_equals_one_process(cluster, tmp_path):
    rows = make_rows(203)  # its lists are pickled, so the driver must look at one chunk for their type
    chunks = [cluster.put(0, rows[:3].assign(unused=1)), cluster.put(1, rows[:0]), cluster.put(2, rows[3:])]
    frame = Frame(cluster.collect(chunks), socket=cluster.sockets[1])
    witness = Witness(tmp_path)
    model = roundel.TorchEstimator(**witness.settings(batch_size=16, epochs=2)).fit(frame)
    witness.assert_equals_one_process(model, rows, rate=0.04)
    predictions = Shard(model.transform(frame), columns=["y__output"]).to_arrow()["y__output"]
    np.testing.assert_allclose(predictions, model.transform(rows)["y__output"], atol=1e-6)


def test_ranks_on_the_frames_hosts(cluster, tmp_path, monkeypatch):
    made = cluster.spread((0, 3), (1, 4), (0, 2))
    frame = Frame(made, socket=cluster.sockets[0], hosts="localhost:1,127.0.0.2:1")

    def job(shard):
        import os

        return os.environ["HOROVOD_HOSTNAME"], shard.num_rows

    with running_sshd(tmp_path, "127.0.0.2", 2222) as sshd:
        with (tmp_path / "ssh_config").open("a") as config:
            print(f'Port 2222\nIdentityFile "{tmp_path}/user key"', file=config)
        monkeypatch.setenv("PATH", sshd.path)
        assert roundel.run_on_dataframe(job, frame) == [("localhost", 5), ("127.0.0.2", 4)]
        result = fitted(torch.nn.Identity()).transform(frame)
    assert [(at, chunk["id"].tolist()) for at, chunk in cluster.chunks(result.id)] == [
        (0, [0, 1, 2]),
        (1, [3, 4, 5, 6]),
        (0, [7, 8]),
    ]
    for _, chunk in cluster.chunks(result.id):
        assert chunk["y__output"].tolist() == chunk["x"].tolist()
