"""Jobs through a Spark Connect server whose executors cannot reach the client."""

import os
import pickle
import random
import signal
import socket
import sys
import threading
import time

import pytest
from pyspark import BarrierTaskContext
from pyspark.errors import SparkRuntimeException
from pyspark.sql.connect.client import SparkConnectClient

import roundel
import roundel.spark
from roundel._comm import collectives, state
from roundel._job import events
from roundel.spark.common.backend import SparkBackend
from support import torch_launch
from support.engine_contract import (
    SKEWED,
    fail_on_rank_1,
    freeze,
    kill_self,
    raise_after_leaving,
    raise_error,
    read_epoch,
    sum_ranks,
)
from support.spark import CLUSTER, frame_of
from support.watching import announce, announced, wait_for_end, wait_until

exhaustive = pytest.mark.exhaustive


def test_the_executors_cannot_reach_the_client(spark_connect):
    def look(port):
        with socket.socket() as probe:
            refused = probe.connect_ex(("127.0.0.1", port)) != 0
        return refused, os.readlink("/proc/self/ns/net") != here, events.send(0)

    here = os.readlink("/proc/self/ns/net")
    with socket.create_server(("127.0.0.1", 0)) as client:
        assert roundel.spark.run(look, [client.getsockname()[1]], num_proc=1) == [(True, True, False)]


def check_rows(session, size):
    results = roundel.run_on_dataframe(read_epoch, frame_of(session, SKEWED))
    ranks, batches, _ = zip(*results, strict=True)
    assert ranks == tuple(range(size))
    assert sorted(row for rank in batches for batch in rank for row in batch) == list(range(43))
    assert {len(rank) for rank in batches} == {{2: 6, 3: 4}[size]}


def test_every_row_is_seen_once_by_as_many_ranks_as_there_are_slots(spark_connect):
    check_rows(spark_connect, 3)


def test_workers_can_use_torch_distributed(spark_connect):
    assert roundel.spark.run(torch_launch.look, num_proc=2) == torch_launch.ON_ONE_HOST
    on_rows = roundel.run_on_dataframe(torch_launch.look, spark_connect.range(2), num_proc=2)
    assert on_rows == torch_launch.ON_ONE_HOST


def test_results_beyond_sparks_limit_come_from_one_run(spark_connect, tmp_path):
    def work():
        rank = int(os.environ["RANK"])
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        return random.Random(rank).randbytes(sizes[rank])

    assert spark_connect.conf.get("spark.driver.maxResultSize") == "32m"
    sizes = [34 << 20, 10, 6 << 20]
    results = roundel.spark.run(work, num_proc=3)
    assert [result == random.Random(rank).randbytes(sizes[rank]) for rank, result in enumerate(results)] == [
        True
    ] * 3
    assert (tmp_path / "runs").read_text() == "xxx"


def test_output_arrives_at_the_end_and_ranks_may_init_again(spark_connect, spark_sessions, capsys, recwarn):
    def work():
        first = sum_ranks()
        if state.rank() == 1:
            print("x" * 99)
            print(("y" * 99 + "\n") * 12_000, end="")
        print(f"hello from {state.rank()} \N{SNOWMAN} 100%s")
        os.write(2, b"native \xff\n")
        sys.stdout.write("no line end")
        state.shutdown()
        return first, sum_ranks()

    assert roundel.spark.run(work, num_proc=2) == [(3, 3)] * 2

    lines = "".join(capsys.readouterr()).splitlines()
    for rank in (0, 1):
        assert f"[{rank}]<stdout>:hello from {rank} \N{SNOWMAN} 100%s" in lines
        assert f"[{rank}]<stderr>:native \N{REPLACEMENT CHARACTER}" in lines
        assert f"[{rank}]<stdout>:no line end" in lines
    assert [line[:3] for line in lines if "earlier output is left out" in line] == ["[1]"]
    assert not [line for line in lines if "x" * 99 in line]
    assert b"x" * 99 in spark_sessions.server.log.read_bytes()
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_no_secret_and_no_unasked_variable_is_sent_to_the_server(spark_connect, spark_sessions, monkeypatch):
    def work():
        sum_ranks()
        return state.given_launch().secret, os.environ["ROUNDEL_TIMEOUT"], os.environ["GIVEN"]

    def execute(client, request, *args, **kwargs):
        requests.append(request.SerializeToString())
        return usual(client, request, *args, **kwargs)

    requests, usual = [], SparkConnectClient._execute_and_fetch
    monkeypatch.setattr(SparkConnectClient, "_execute_and_fetch", execute)
    monkeypatch.setenv("ROUNDEL_SECRET", "the launcher's secret")
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "77")
    monkeypatch.setenv("SOME_TOKEN", "the user's token")

    (secret, timeout, given), other = SparkBackend(2).run(work, env={"GIVEN": "on purpose"})

    assert (len(secret), timeout, given) == (64, "77", "on purpose")
    assert other[0] == secret
    sent = b"".join(requests)
    assert b"on purpose" in sent
    for hidden in (secret, b"the launcher's secret", b"the user's token"):
        assert hidden not in sent + spark_sessions.server.log.read_bytes()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (raise_error, r"failed: KeyError: 'the cause'\n\nTraceback(?s:.*)in raise_error"),
        (kill_self, r"died"),
        pytest.param(raise_after_leaving, r"failed: KeyError: 'the cause'", marks=exhaustive),
        pytest.param(freeze, r"stopped responding, so rank 0 failed", marks=exhaustive),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_first_failure_is_raised_and_spark_tries_no_more(
    spark_connect, tmp_path, monkeypatch, capsys, how, message
):
    def work():
        context = BarrierTaskContext.get()
        (tmp_path / f"{context.partitionId()}-{context.taskAttemptId()}.attempt").touch()
        print("last words")
        fail_on_rank_1(how, tmp_path)

    if how is freeze:
        monkeypatch.setenv("ROUNDEL_TIMEOUT", "4")
    with pytest.raises(roundel.WorkerError, match=f"^rank 1 {message}") as raised:
        roundel.spark.run(work, num_proc=2)

    assert raised.value.rank == 1
    wait_for_end(announced(tmp_path, 2))
    assert sorted(path.name[0] for path in tmp_path.glob("*.attempt")) == ["0", "1"]
    if how is raise_error:
        assert "[1]<stdout>:last words" in capsys.readouterr().out


def test_a_rank_that_returns_without_init_is_named(spark_connect):
    def work():
        return sum_ranks() if os.environ["HOROVOD_RANK"] == "1" else None

    with pytest.raises(roundel.WorkerError, match="rank 0 has ended without calling it"):
        roundel.spark.run(work, num_proc=2)


@exhaustive
def test_init_is_optional_and_has_a_deadline(spark_connect):
    def work(wait):
        return sum_ranks() if os.environ["HOROVOD_RANK"] == "0" else time.sleep(wait)

    def late():
        time.sleep(4 * int(os.environ["HOROVOD_RANK"]))
        return os.environ["HOROVOD_RANK"]

    assert roundel.spark.run(late, num_proc=2, start_timeout=2) == ["0", "1"]
    with pytest.raises(roundel.WorkerError, match=r"not every rank called init\(\) within 3 s"):
        roundel.spark.run(work, [600], num_proc=2, start_timeout=3)


def test_ctrl_c_cancels_the_stage_and_the_callers_tags_apply(spark_connect, tmp_path):
    def work():
        state.init()
        (tmp_path / "tags").write_text(BarrierTaskContext.get().getLocalProperty("spark.job.tags"))
        collectives.barrier()
        announce(tmp_path)
        time.sleep(600)

    def press():
        announced(tmp_path, 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a classic session leaves its own
    spark_connect.addTag("the-callers")
    try:
        with pytest.raises(KeyboardInterrupt):
            roundel.spark.run(work, num_proc=3)
        assert spark_connect.getTags() == {"the-callers"}
    finally:
        spark_connect.clearTags()
        signal.signal(signal.SIGINT, handler)
    wait_for_end(announced(tmp_path, 3))
    assert "the-callers" in (tmp_path / "tags").read_text()


def test_bad_input_is_named_on_the_client(spark_connect):
    df = spark_connect.range(5)
    for frame, options, error, message in [
        (df, {"num_proc": 4}, ValueError, "num_proc is 4, but Spark has only 3 task slots"),
        (df, {"columns": ["idd"]}, ValueError, "'idd'.*'id'"),
        (df, {"executable": sys.executable}, ValueError, "executable cannot be given under Spark Connect"),
        (df.where("id < 0"), {"num_proc": 2}, ValueError, "zero rows"),
        (df.selectExpr("int(raise_error('own')) id"), {}, SparkRuntimeException, "own"),
        (spark_connect.readStream.format("rate").load(), {}, ValueError, "streaming"),
    ]:
        with pytest.raises(error, match=message):
            roundel.spark.run_on_dataframe(print, frame, **options)


def test_slots_held_by_another_job_end_in_the_start_timeout(spark_connect, tmp_path):
    def hold(batches):
        (tmp_path / "held").touch()
        while not (tmp_path / "free").exists():
            time.sleep(0.05)
        yield from batches

    other = threading.Thread(target=spark_connect.range(0, 1, 1, 1).mapInArrow(hold, "id long").collect)
    other.start()
    try:
        wait_until((tmp_path / "held").exists)
        with pytest.raises(TimeoutError, match="3 task slots did not come free within 1 s"):
            roundel.spark.run(print, start_timeout=1)
    finally:
        (tmp_path / "free").touch()
        other.join()


@exhaustive
def test_a_large_function_and_a_large_result(spark_connect):
    large = os.urandom(1 << 20) * 40
    (result,) = roundel.spark.run(pickle.loads, [pickle.dumps(large)], num_proc=1)
    assert result == large


@exhaustive
def test_separate_executors(own_spark, tmp_path):
    brief = {
        "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": "1",
        "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
    }
    session = own_spark(CLUSTER, brief, remote=True)
    check_rows(session, 2)
    with pytest.raises(ValueError, match="num_proc is 3, but Spark has only 2 task slots"):
        roundel.spark.run(print, num_proc=3)
    with pytest.raises(roundel.WorkerError, match=r"^rank 1 died"):
        roundel.spark.run(fail_on_rank_1, (kill_self, tmp_path), num_proc=2)
    session.conf.set("spark.sql.leafNodeDefaultParallelism", "9")  # which hides the number of cores
    with pytest.raises(ValueError, match="num_proc is 3, but Spark has fewer task slots"):
        roundel.spark.run(print, num_proc=3)
