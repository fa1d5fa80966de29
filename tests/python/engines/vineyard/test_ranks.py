"""Which rank gets which rows."""

import os
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel
from roundel import Shard
from roundel._engines.vineyard import instance as _instance
from roundel._engines.vineyard import reader as _reader
from roundel._engines.vineyard.catalog import Chunk
from roundel._engines.vineyard.division import Readers, plan
from roundel.vineyard import Frame
from support.ranks import run_ranks
from support.vineyard_cluster import numbered

PRELOAD = ("vineyard", "roundel._engines.vineyard.engine")


def ids_of(shard):
    return shard.to_arrow()["id"].to_pylist()


def ids_by_rank(cluster, source, homes, **options):
    """`homes` has each rank's instance."""
    frames = [None if home is None else Frame(source, socket=cluster.sockets[home]) for home in homes]
    return run_ranks(lambda rank, size: ids_of(Shard(frames[rank], **options)), len(homes), preload=PRELOAD)


def test_a_rank_gets_its_own_instances_chunks_and_only_surplus_moves(cluster):
    cluster.spread((1, 2), (0, 5), (1, 0), (0, 2), name="uneven")
    assert ids_by_rank(cluster, "uneven", [0, 1, 2], balance=False) == [[2, 3, 4, 5, 6, 7, 8], [0, 1], []]
    first, second, third = ids_by_rank(cluster, "uneven", [0, 1, 2])
    assert (first, second[:2], len(second)) == ([2, 3, 4], [0, 1], 3)
    assert sorted(first + second + third) == list(range(9))


def test_the_ranks_of_one_instance_divide_even_a_single_chunk(cluster):
    made = cluster.spread((0, 5), (1, 2))
    assert ids_by_rank(cluster, made, [0, 1, 0, None], balance=False) == [[0, 1, 2], [5, 6], [3, 4], []]


def test_an_instance_without_a_rank_fills_the_ranks_that_have_least(cluster):
    made = cluster.spread((0, 5), (2, 4), (1, 1), (2, 2))
    assert ids_by_rank(cluster, made, [0, 1], balance=False) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_the_node_variables(cluster):
    hidden = repr(cluster.clients[1].put(numbered(3, 5)))  # not persisted, so only its instance knows it
    variables = {
        "node-0": f"{cluster.put(0, numbered(0, 1))},{cluster.put(0, numbered(1, 3))}",
        "ip-10.0.0.7": hidden,  # a node whose instance goes by another name
        "node-2": cluster.put(2, numbered(5, 6)),  # and one without a rank
        "prepare-data": cluster.spread((0, 1), (2, 1)),  # a job's global object; the rest are the user's own
        "held-out": cluster.put(2, numbered(6, 7)),
        "EARLIER": "o0000000000000123",
    }
    sockets = cluster.sockets

    def job(rank, size):
        os.environ["NODENAME"] = ["node-0", "ip-10.0.0.7", "node-0"][rank]
        return ids_of(Shard(Frame.from_environment(socket=sockets[rank % 2]), balance=False))

    assert run_ranks(job, 3, env=variables, preload=PRELOAD) == [[0, 1], [3, 4], [2, 5]]


def test_the_variable_of_a_node_with_no_rank_and_no_instance_of_its_name(cluster, monkeypatch):
    frame = Frame.from_environment(socket=cluster.sockets[0])
    monkeypatch.setenv("node-0", cluster.put(0, numbered(0, 2)))
    monkeypatch.setenv("weights", cluster.put(1, np.ones(3)))
    assert ids_of(Shard(frame)) == [0, 1]
    for listed in (cluster.put(1, numbered(2, 3)), "o0000000000000123"):  # under another name, and gone
        monkeypatch.setenv("ip-10.0.0.7", listed)
        with pytest.raises(ValueError, match=f"the variable 'ip-10.0.0.7' lists {listed}, .*MY_NODE_NAME"):
            Shard(frame)


def test_a_missing_socket_on_one_rank_is_raised_on_all(cluster, tmp_path):
    made, sockets = cluster.spread((0, 2)), [cluster.sockets[0], tmp_path / "none.sock"]

    def job(rank, size):
        with pytest.raises(FileNotFoundError, match=r"none\.sock.*on rank 1"):
            Shard(Frame(made, socket=sockets[rank]))

    run_ranks(job, 2, preload=PRELOAD)


@pytest.fixture
def elsewhere(cluster, monkeypatch):
    """Makes instance 1 seem to be on another node, where it has the same socket path, as in Kubernetes."""
    real = cluster.clients[0].meta
    entry = real[1] | {"ipc_socket": cluster.sockets[0], "hostname": "another"}
    monkeypatch.setattr(_instance.Instance, "cluster", real | {1: entry})
    return entry


def test_rows_that_no_rank_can_reach_are_an_error(cluster, elsewhere):
    frame = Frame(cluster.spread((0, 2), (1, 1200), (1, 3)), socket=cluster.sockets[0])
    with pytest.raises(ValueError, match=r"instance 1, which holds 1,203 rows in 2 .*'node-1'.*--rpc=true"):
        Shard(frame)
    assert Shard(Frame(cluster.spread((0, 2), (1, 0)), socket=cluster.sockets[0])).num_rows == 2


def test_rows_on_another_node_are_downloaded(cluster, elsewhere, monkeypatch):
    """vineyardd's RPC listens on every interface, so an IPC client stands in for the RPC client."""
    fetched = []

    def get_remote_blob(blob_id):
        fetched.append(blob_id)
        return cluster.clients[1].get_blob(blob_id)

    def connect(endpoint):
        assert endpoint == elsewhere["rpc_endpoint"]
        return types.SimpleNamespace(fork=lambda: types.SimpleNamespace(get_remote_blob=get_remote_blob))

    elsewhere["rpc_endpoint"] = "stand-in.invalid:9600"
    monkeypatch.setattr(_instance, "_connect_rpc", connect)
    frame = Frame(cluster.spread((1, 3), (1, 0), (0, 2)), socket=cluster.sockets[0])
    assert ids_of(Shard(frame, columns=["id"])) == [0, 1, 2, 3, 4]
    assert len(fetched) == 1


def test_run_on_dataframe_reads_no_row_in_the_driver(cluster, monkeypatch):
    monkeypatch.setattr(_reader.Reader, "read", None)
    frame = Frame(cluster.spread((0, 3), (1, 0), (2, 200)), socket=cluster.sockets[1])
    tables = roundel.run_on_dataframe(lambda shard: shard.to_arrow(), frame, num_proc=2, columns=["id"])
    assert [(table.column_names, len(table)) for table in tables] == [(["id"], 102), (["id"], 101)]
    assert sorted(i for table in tables for i in table["id"].to_pylist()) == list(range(203))


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), max_size=8),
    st.lists(st.integers(0, 3), min_size=1, max_size=5),
    st.sampled_from(["cut", "whole", "download"]),
)
def test_any_plan_has_every_row_once(placed, homes, mode):
    chunks = [Chunk(place, instance, rows, None) for place, (instance, rows) in enumerate(placed)]
    everyone = Readers(range(len(homes)), False, "somewhere" if mode == "download" else None)
    own = {key: [rank for rank, home in enumerate(homes) if home == key] for key in range(4)}
    readers = {key: Readers(ranks, True) if ranks else everyone for key, ranks in own.items()}
    spans = plan(chunks, readers, len(homes), mode == "whole")

    rows = sorted((span.chunk, row) for mine in spans for span in mine for row in range(*span[1:]))
    assert rows == [(chunk.id, row) for chunk in chunks for row in range(chunk.rows)]
    loads = [sum(span.stop - span.start for span in mine) for mine in spans]
    for rank, mine in enumerate(spans):
        for place, start, stop in mine:
            reader = readers[chunks[place].instance]
            assert rank in reader.ranks
            if mode == "whole" or reader.endpoint:
                assert stop - start == chunks[place].rows
            elif mode == "cut":
                assert loads[rank] <= min(loads[other] for other in reader.ranks) + 1
