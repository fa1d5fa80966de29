"""Dask keeps the promises of every engine, and its rows stay on its workers."""

import collections
import os
import signal
import time
import types

import dask
import dask.dataframe as dd
import distributed
import pandas as pd
import pytest

import roundel
from roundel._comm import collectives, state
from roundel._engines.dask.crew import _place
from roundel._engines.dask.host import Whereabouts
from support import torch_launch
from support.dask_cluster import frame_of
from support.engine_contract import EdgeContract, EngineContract, sum_ranks
from support.jobs import run_job
from support.watching import announce, announced, wait_for_end, wait_until


def frame(partitions):
    return frame_of([pd.DataFrame({"id": ids, "other": ids}, dtype="int64") for ids in partitions])


def run(fn, args=(), num_proc=1):
    return roundel.run_on_dataframe(lambda _: fn(*args), frame([[1]]), num_proc=num_proc)


def ids(shard):
    return shard.to_arrow()["id"].to_pylist()


class TestDask(EngineContract, EdgeContract):
    test_a_rank_that_never_calls_init_is_named = None  # every job has rows, and so has its group

    @pytest.fixture
    def engine(self, dask_client):
        return types.SimpleNamespace(run=run, frame=frame)


def test_workers_can_use_torch_distributed(dask_client):
    assert (
        roundel.run_on_dataframe(torch_launch.look, frame([[1, 2]]), num_proc=2) == torch_launch.ON_ONE_HOST
    )


@pytest.mark.parametrize("balance", [True, False])
def test_each_worker_gives_its_own_partitions_to_its_own_rank(dask_client, balance):
    def make(number):
        return pd.DataFrame({"id": [2 * number, 2 * number + 1], "home": distributed.get_worker().address})

    def homes(shard):
        return collections.Counter(shard.to_arrow()["home"].to_pylist())

    workers = sorted(dask_client.nthreads())
    parts = [dask_client.submit(make, i, workers=[workers[i % 2]]) for i in range(4)]
    df = dd.from_delayed(parts, {"id": "int64", "home": "str"}, verify_meta=False).persist()
    distributed.wait(df)
    found = roundel.run_on_dataframe(homes, df, balance=balance)
    assert sorted(map(dict, found), key=list) == [{worker: 4} for worker in workers]


def test_no_row_reaches_the_driver_and_none_is_left_on_the_workers(dask_client, monkeypatch):
    def make(number):
        return pd.DataFrame({"id": range(number * 10**5, (number + 1) * 10**5)})

    def sent_to_clients(dask_worker):
        return sum(
            entry["total"] for entry in dask_worker.transfer_outgoing_log if "tcp:" not in str(entry["who"])
        )

    before = sum(dask_client.run(sent_to_clients).values())
    df = dd.from_map(make, range(5), meta={"id": "int64"})
    sums = roundel.run_on_dataframe(lambda shard: sum(ids(shard)), df, num_proc=3, memory_limit="1MB")
    assert sum(sums) == sum(range(5 * 10**5))
    assert sum(dask_client.run(sent_to_clients).values()) - before < 10**5
    df.compute()
    assert sum(dask_client.run(sent_to_clients).values()) - before > 10**6
    wait_until(lambda: not any(dask_client.has_what().values()))


def test_a_repeatable_job_gets_consecutive_rows_however_they_are_cut(dask_client):
    df = frame([[0], [1], [2, 3, 4, 5]])
    assert run_job(ids, df, 2, balance=None, repeatable=True) == [[0, 1, 2], [3, 4, 5]]


def test_a_random_frame_is_computed_once(dask_client):
    def drawn():
        return pd.DataFrame({"id": pd.Series(range(100)).sample(frac=1).to_numpy()})

    whole = dask.delayed(drawn)()
    df = dd.from_delayed([whole[:30], whole[30:]], {"id": "int64"})
    assert sorted(row for own in roundel.run_on_dataframe(ids, df) for row in own) == list(range(100))


def test_an_error_in_the_frame_is_raised_as_dask_raises_it(dask_client):
    df = frame([[1], [2]]).map_partitions(lambda _: 1 / 0, meta={"id": "int64"})
    with pytest.raises(ZeroDivisionError):
        roundel.run_on_dataframe(ids, df)


def test_a_failed_job_leaves_dasks_workers_and_their_data(dask_client):
    kept, processes = dask_client.scatter("only here"), dask_client.run(os.getpid)
    with pytest.raises(roundel.WorkerError, match="died"):
        run(lambda: os.kill(os.getpid(), signal.SIGKILL), num_proc=2)
    assert (kept.result(), dask_client.run(os.getpid)) == ("only here", processes)


def test_the_ranks_of_a_dead_worker_end_with_it(dask_client, tmp_path):
    def work(victim):
        announce(tmp_path)
        collectives.barrier()
        if state.rank() == 0:
            os.kill(victim, signal.SIGKILL)
        time.sleep(600)

    address, victim = dask_client.run(os.getpid).popitem()
    with pytest.raises(roundel.WorkerError, match=r"^rank \d was lost with") as raised:
        run(work, (victim,), num_proc=2)
    assert raised.value._was_lost
    wait_for_end(announced(tmp_path, 2))
    wait_until(lambda: len(dask_client.nthreads().keys() - {address}) == 2, timeout=120)
    assert run(sum_ranks, num_proc=2) == [3, 3]


def test_a_level_of_the_index_is_a_column(dask_client):
    df = dd.from_pandas(pd.DataFrame({"id": range(5), "x": 1.0}).set_index("id"), npartitions=2)
    assert roundel.run_on_dataframe(ids, df, num_proc=1, columns=["id"]) == [list(range(5))]


def test_a_worker_that_cannot_put_its_rows_aside_says_why(dask_client, monkeypatch, tmp_path):
    monkeypatch.setenv("ROUNDEL_SPILL_DIR", str(tmp_path / "missing"))
    monkeypatch.setenv("ROUNDEL_MEMORY_LIMIT", "1kB")
    with pytest.raises(roundel.WorkerError, match=r"cannot create a spill file in \S+missing"):
        roundel.run_on_dataframe(ids, frame([range(1000)]), num_proc=1)


def test_a_task_can_run_a_job_that_needs_its_thread(dask_client):
    def job():
        return roundel.run_on_dataframe(ids, frame([[1], [2]]), num_proc=2)

    assert sorted(dask_client.submit(job).result(120)) == [[1], [2]]


def test_the_ranks_have_their_workers_threads_in_every_library(dask_client):
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    dask_client.run(lambda dask_worker: setattr(dask_worker.state, "nthreads", 3))
    try:
        assert run(lambda: [os.environ[name] for name in names]) == [["3"] * 3]
    finally:
        dask_client.run(lambda dask_worker: setattr(dask_worker.state, "nthreads", 1))


@pytest.mark.exhaustive
def test_an_adaptive_cluster_grows_from_no_workers():
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        cluster.adapt(minimum=0, maximum=1)
        with distributed.Client(cluster):
            assert roundel.run_on_dataframe(lambda shard: shard.num_rows, frame([[1], [2]])) == [2]


def test_a_frame_without_a_client_is_refused():
    with pytest.raises(ValueError, match=r"make a dask\.distributed\.Client first"):
        roundel.run_on_dataframe(ids, frame([[1]]))


def test_a_machines_ranks_are_consecutive_and_go_where_the_rows_are():
    found = {
        name: Whereabouts(name[0], f"10.0.0.{ord(name[0])}", 1, "", [], "", []) for name in ("a1", "b1", "a2")
    }

    def placed(size):
        hosts = _place(found, ["b1", "a2", "b1"], [1, 5, 1], size, {})
        return [(host.name, list(host.ranks), address) for host, address in hosts.items()]

    assert placed(1) == [("10.0.0.97", [0], "a2")]
    assert placed(4) == [("10.0.0.97", [0], "a2"), ("10.0.0.97", [1], "a1"), ("10.0.0.98", [2, 3], "b1")]
