"""Wrong names, wrong objects, and servers that have gone."""

import signal

import numpy as np
import psutil
import pytest
import vineyard

import roundel
from roundel import Shard, WorkerError
from roundel.vineyard import Frame, write
from support.vineyard_cluster import numbered
from support.watching import wait_for_end, wait_until


def on_driver(frame, **options):
    return roundel.run_on_dataframe(lambda shard: shard.num_rows, frame, num_proc=2, **options)


both_ways = pytest.mark.parametrize("use", [Shard, on_driver])


@both_ways
def test_a_missing_socket_is_named_and_no_server_starts(use, tmp_path):
    children = psutil.Process().children()
    with pytest.raises(ValueError, match="give socket=, or set VINEYARD_IPC_SOCKET"):
        use(Frame("rows"))
    with pytest.raises(FileNotFoundError, match=f"no Vineyard socket at '{tmp_path}/v.sock'"):
        use(Frame("rows", socket=tmp_path / "v.sock"))
    assert psutil.Process().children() == children


@both_ways
def test_what_is_wrong_with_an_object_is_named(cluster, use):
    good, tensor = cluster.put(0, numbered(0, 2)), cluster.put(0, np.arange(3))
    fewer, other = cluster.put(1, numbered(2, 4)[["id", "x"]]), cluster.put(1, numbered(2, 4).assign(x="a"))
    hidden = repr(cluster.clients[1].put(numbered(0, 2)))
    cases = [
        ("no such thing", ValueError, "no object named 'no such thing'"),
        ([good, "o0000000000000123"], ValueError, "no object o0000000000000123"),
        (hidden, ValueError, f"no object {hidden}.*persisted"),
        (tensor, TypeError, f"{tensor} is a vineyard::Tensor<int64>, which is not a dataframe"),
        (cluster.collect([good, tensor]), TypeError, "holds a vineyard::Tensor<int64>"),
        (
            [good, fewer],
            ValueError,
            f"chunk {good} on instance 0 has 'y' and chunk {fewer} on instance 1 does",
        ),
        ([good, other], ValueError, f"'x' is float in chunk {good} .* but large_string in chunk {other}"),
        (cluster.spread((0, 0), (1, 0)), ValueError, "zero rows"),
        (cluster.collect([]), ValueError, "zero rows"),
    ]
    for source, kind, message in cases:
        with pytest.raises(kind, match=message):
            use(Frame(source, socket=cluster.sockets[0]))
    with pytest.raises(ValueError, match="no column 'idd'; did you mean 'id'"):
        use(Frame(good, socket=cluster.sockets[0]), columns=["idd"])


def test_bad_arguments_and_variables(cluster, monkeypatch):
    with pytest.raises(TypeError, match=r"name or id .* not DataFrame"):
        Frame(numbered(0, 1))
    with pytest.raises(ValueError, match="host list: 'a:0'"):
        Frame("rows", hosts="a:0")
    frame = Frame.from_environment(socket=cluster.sockets[0])
    with pytest.raises(ValueError, match=r"no chunks are listed.*NODENAME.*'node-0', 'node-1', 'node-2'"):
        Shard(frame)
    monkeypatch.setenv("node-1", "o12,o34")
    with pytest.raises(ValueError, match=r"the variable 'node-1' .* it is 'o12,o34'"):
        Shard(frame)


@pytest.mark.exhaustive  # the cluster takes half a minute to drop an instance
def test_the_objects_and_the_variable_of_an_instance_that_has_left(own_cluster, monkeypatch):
    cluster = own_cluster(2)
    here, there = cluster.put(0, numbered(0, 3)), cluster.put(1, numbered(3, 5))
    hidden = repr(cluster.clients[1].put(numbered(5, 6)))  # not persisted, so it goes with its instance
    monkeypatch.setenv("node-0", here)
    both = cluster.collect([here, there], "rows")
    monkeypatch.setenv("prepare-data", both)
    cluster.stop(1, signal.SIGTERM)
    wait_until(lambda: cluster.clients[0].sync_meta() or 1 not in cluster.clients[0].meta)

    for source in ("rows", both, [here, there]):
        with pytest.raises(ValueError, match=r"no object .* a vineyardd that held any of it has died"):
            Shard(Frame(source, socket=cluster.sockets[0]))
    for lost in (there, hidden):
        monkeypatch.setenv("node-1", lost)
        for use in (Shard, on_driver):
            with pytest.raises(ValueError, match=f"the variable 'node-1' lists {lost}, but no rank"):
                use(Frame.from_environment(socket=cluster.sockets[0]))
    monkeypatch.delenv("node-1")
    monkeypatch.delenv("prepare-data")  # its global object went with the instance
    assert Shard(Frame.from_environment(socket=cluster.sockets[0])).num_rows == 3


def test_a_chunk_that_is_deleted_while_in_use(cluster):
    made = cluster.put(0, numbered(0, 5))
    shard = Shard(Frame(made, socket=cluster.sockets[0]))
    under_way = shard.iter_pandas()
    next(under_way)
    cluster.clients[0].delete(vineyard.ObjectID(made))
    for use in (lambda: list(under_way), shard.to_arrow, lambda: shard.loader(2)):
        with pytest.raises(ValueError, match=f"chunk {made} was deleted from Vineyard while it was in use"):
            use()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_dead_vineyardd(own_cluster, monkeypatch, how):
    cluster = own_cluster(2)
    made = cluster.spread((0, 3), (1, 4))
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "1" if how == signal.SIGSTOP else "60")
    shard = Shard(Frame(made, socket=cluster.sockets[0]))
    packed = shard.loader(7, ["id"], format="numpy")
    cluster.stop(1, how)

    with pytest.raises(WorkerError, match=r"vineyardd at .*1\.sock is dead"):
        shard.loader(7, ["x"])
    assert next(iter(packed))["id"].tolist() == list(range(7))
    with pytest.raises(WorkerError, match=r"instance 1, which holds 4 rows .* is dead: .*1\.sock"):
        Shard(Frame(made, socket=cluster.sockets[0]))
    if how != signal.SIGTERM:  # which mostly takes the socket away
        for use in (Shard, on_driver, lambda frame: write(numbered(0, 1), socket=cluster.sockets[1])):
            with pytest.raises(WorkerError, match=r"vineyardd at .*1\.sock is dead or does not answer"):
                use(Frame(made, socket=cluster.sockets[1]))


def test_the_timeout_can_be_without_limit(cluster, monkeypatch):
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "inf")
    assert Shard(Frame(cluster.spread((0, 3)), socket=cluster.sockets[0])).num_rows == 3


def test_a_vineyardd_that_freezes_between_two_calls(own_cluster, monkeypatch):
    cluster = own_cluster(1)
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "1")
    frame = Frame(cluster.spread((0, 3)), socket=cluster.sockets[0])

    def columns():  # they are asked for after the chunks have been found, and before they are read
        cluster.stop(0, signal.SIGSTOP)
        yield "id"

    with pytest.raises(WorkerError, match=r"0\.sock is dead or does not answer.*timeout"):
        Shard(frame, columns=columns())


def test_a_vineyardd_that_dies_during_a_job(own_cluster):
    cluster = own_cluster(2)
    frame = Frame(cluster.spread((0, 4), (1, 4)), socket=cluster.sockets[0])
    pid = cluster.instances[1].process.pid

    def job(shard):
        psutil.Process(pid).kill()
        wait_for_end([pid])
        return len(shard.loader(2, format="numpy"))

    with pytest.raises(WorkerError, match=r"^rank \d failed: .*vineyardd at .*1\.sock is dead"):
        roundel.run_on_dataframe(job, frame, num_proc=2)
