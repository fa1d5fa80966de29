"""The Spark engine: its promises as an engine, its options, and what it leaves behind."""

import concurrent.futures
import io
import os
import pickle
import random
import subprocess
import sys
import textwrap
import threading
import time
import types

import pyarrow as pa
import pytest
from pyspark import BarrierTaskContext

import roundel
import roundel.spark
from roundel._comm import objects, state
from roundel._engines.spark.barrier_task import Assignment, order_of_partitions
from roundel._job import events, resources
from roundel._job.reused_process import process_state
from roundel.spark.common.backend import Backend, SparkBackend
from support import torch_launch
from support.engine_contract import EdgeContract, EngineContract, sum_ranks
from support.jobs import run_job
from support.spark import frame_of
from support.watching import announced, wait_for_end, wait_until


def spark_engine(session):
    return types.SimpleNamespace(run=roundel.spark.run, frame=lambda parts: frame_of(session, parts))


class TestOneJvm(EngineContract, EdgeContract):
    @pytest.fixture
    def engine(self, spark):
        return spark_engine(spark)


class OnSeparateExecutors:
    slots = 2

    @pytest.fixture
    def engine(self, spark_cluster):
        return spark_engine(spark_cluster)


class TestSeparateExecutors(OnSeparateExecutors, EngineContract):
    pass


@pytest.mark.exhaustive
class TestEdgesOnSeparateExecutors(OnSeparateExecutors, EdgeContract):
    pass


@pytest.mark.oldest
def test_every_rank_is_a_barrier_task(spark):
    def work():
        return len(BarrierTaskContext.get().getTaskInfos()), sum_ranks()

    assert roundel.spark.run(work) == [(3, 6)] * 3


def test_ranks_are_consecutive_on_a_host_unless_they_have_data():
    assert order_of_partitions(["b", "a", "b", "a", "c"], by_host=True) == [0, 2, 1, 3, 4]
    assert order_of_partitions(["b", "a", "b"], by_host=False) == [0, 1, 2]


def test_reused_workers_keep_nothing_of_a_job(spark, tmp_path):
    def look():
        streams = [os.readlink(f"/proc/self/fd/{fd}") for fd in (1, 2)]
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("roundel")]
        ours = [name for name in os.environ if name.startswith(("HOROVOD_", "LEFT_", "GIVEN"))]
        return os.getpid(), (state.is_initialized(), events.send(0), ours, threads, os.getcwd(), streams)

    def litter():
        os.environ["LEFT_BEHIND"] = os.environ["GIVEN"]
        os.chdir(tmp_path)
        sum_ranks()
        return os.getpid()

    def look_at_all_workers():
        probe = spark.range(0, 3, 1, 3).mapInArrow(report, "seen binary", barrier=True)
        return dict(pickle.loads(row.seen) for _ in range(3) for row in probe.collect())

    def report(batches):
        list(batches)
        yield pa.RecordBatch.from_pydict({"seen": [pickle.dumps(look())]})

    before = look_at_all_workers()
    used = roundel.spark.run(litter, env={"GIVEN": "1"})
    after = look_at_all_workers()
    assert set(used) & set(after)
    assert all(seen == next(iter(before.values())) for seen in after.values())


def test_workers_can_use_torch_distributed_and_get_their_old_variables_back(spark, monkeypatch):
    for name, value in torch_launch.STALE.items():
        monkeypatch.setenv(name, value)
    names = [*torch_launch.STALE, "ROUNDEL_LAUNCHER_PLACE"]

    def find_variables(batches):
        for _ in batches:
            yield pa.record_batch([[" ".join(filter(os.environ.get, names))]], ["found"])

    assert SparkBackend(2).run(torch_launch.look) == torch_launch.ON_ONE_HOST
    assert roundel.run_on_dataframe(torch_launch.look, spark.range(2), num_proc=2) == torch_launch.ON_ONE_HOST
    after = spark.range(0, 3, 1, 3).mapInArrow(find_variables, "found string", barrier=True)
    assert [row.found for row in after.collect()] == [""] * 3
    asked = {"MASTER_PORT": "4000"}
    assert roundel.spark.run(lambda: os.environ["MASTER_PORT"], num_proc=2, env=asked) == ["4000"] * 2


def test_an_executor_keeps_its_own_credentials(spark_cluster, capfd):
    def set_ticket(batches):
        os.environ["KRB5CCNAME"] = "the executor's"
        yield from batches

    spark_cluster.range(0, 2, 1, 2).mapInArrow(set_ticket, "id long", barrier=True).collect()
    env = {"KRB5CCNAME": "the driver's", "HF_TOKEN": "named"}
    assert (
        roundel.spark.run(lambda: [*map(os.environ.get, env)], num_proc=2, env=env)
        == [["the executor's", "named"]] * 2
    )
    assert "keeps its own KRB5CCNAME" in capfd.readouterr().err


def test_a_borrowed_process_gets_its_own_values_back(monkeypatch):
    for name, value in torch_launch.STALE.items():
        monkeypatch.setenv(name, value)
    with process_state({"RANK": "0"}, []):
        assert (os.environ["RANK"], os.environ.get("TORCHELASTIC_RUN_ID")) == ("0", None)
    assert torch_launch.STALE.items() <= os.environ.items()


def test_threads_fit_the_tasks_cores_even_where_torch_is_already_imported(spark):
    def threads():
        import torch

        return torch.get_num_threads()

    assert roundel.spark.run(threads, env={"OMP_NUM_THREADS": "2"}) == [2] * 3
    assert roundel.spark.run(threads) == [1] * 3


def test_backend_sends_the_environment_and_passes_options_on(spark, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nCHOSEN=yes exec {sys.executable} "$@"\n')
    python.chmod(0o700)

    def work(*names):
        print("line")
        return [os.environ.get(name) for name in names]

    monkeypatch.setenv("OF_THE_DRIVER", "a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    shown = io.StringIO()
    backend = SparkBackend(1, stdout=shown, prefix_output_with_timestamp=True, nics=["lo"], executable=python)
    names = ["OF_THE_DRIVER", "EXTRA", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "CHOSEN"]
    assert backend.run(work, names, env={"EXTRA": "b"}) == [[None, "b", None, "lo", "yes"]]
    assert shown.getvalue().endswith(f"{time.localtime().tm_year}[0]<stdout>:line\n")

    backend = SparkBackend(env={"EXTRA": "c"})
    assert isinstance(backend, Backend)
    assert backend.num_processes() == 3
    assert (
        run_job(lambda _: work(*names), spark.range(3), backend=backend)
        == [[None, "c", None, None, None]] * 3
    )


def test_bad_options_are_named(spark, monkeypatch):
    with pytest.raises(TypeError, match="stdot"):
        SparkBackend(2, stdot=None)
    with pytest.raises(TypeError, match="'N' is int"):
        roundel.spark.run(print, env={"N": 1})
    with pytest.raises(TypeError, match="only a SparkBackend"):
        run_job(print, spark.range(3), backend="spark")
    with pytest.raises(TypeError, match="Spark DataFrame, not list"):
        roundel.spark.run_on_dataframe(print, [])
    with pytest.raises(ValueError, match="streaming"):
        roundel.run_on_dataframe(print, spark.readStream.format("rate").load())
    monkeypatch.setenv("HOROVOD_SPARK_START_TIMEOUT", "soon")
    with pytest.raises(ValueError, match=r"HOROVOD_SPARK_START_TIMEOUT .* 'soon'"):
        roundel.spark.run(print)


def test_more_workers_than_slots_is_refused_with_both_numbers(spark):
    with pytest.raises(ValueError, match="num_proc is 4, but Spark has only 3 task slots"):
        roundel.spark.run(print, num_proc=4)


def test_more_workers_than_the_executors_have_slots(spark_cluster):
    with pytest.raises(ValueError, match="num_proc is 4, but Spark has only 2 task slots"):
        roundel.run_on_dataframe(print, spark_cluster.range(9), num_proc=4)


def test_the_default_size_fits_the_slots_and_threads_fit_the_tasks(own_spark):
    own_spark("local[4]", {"spark.task.cpus": "2"})
    assert roundel.spark.run(lambda: os.environ["OMP_NUM_THREADS"]) == ["2", "2"]


@pytest.mark.exhaustive
def test_a_rank_learns_which_gpu_spark_gave_it(own_spark, tmp_path):
    script = tmp_path / "discover"
    script.write_text('#!/bin/sh\necho \'{"name": "gpu", "addresses": ["4", "7"]}\'\n')
    script.chmod(0o700)
    settings = {f"spark.{part}.resource.gpu.amount": "2" for part in ("worker", "executor")}
    settings |= {
        "spark.task.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": str(script),
    }
    own_spark("local-cluster[1,2,1024]", settings)
    assert sorted(roundel.spark.run(lambda: os.environ[resources.ASSIGNED], num_proc=2)) == ["4", "7"]


def test_slots_held_by_another_job_end_in_the_start_timeout(spark, tmp_path):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "free").exists():
            time.sleep(0.05)

    other = threading.Thread(target=spark.sparkContext.parallelize([0], 1).foreach, args=(hold,))
    other.start()
    try:
        wait_until((tmp_path / "held").exists)
        with pytest.raises(TimeoutError, match="3 task slots did not come free within 1 s"):
            roundel.spark.run(print, start_timeout=1)
    finally:
        (tmp_path / "free").touch()
        other.join()


def test_jobs_from_several_threads_queue_for_slots_and_never_mix(spark):
    def total(value):
        state.init()
        return sum(objects.allgather_object(value))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(roundel.spark.run, total, (10**n,), num_proc=1 + (n > 0)) for n in range(3)]
    assert [job.result() for job in jobs] == [[1], [20, 20], [200, 200]]


def test_the_callers_job_group_applies_and_is_left_as_it_was(spark):
    def group():
        return BarrierTaskContext.get().getLocalProperty("spark.jobGroup.id")

    spark.sparkContext.setLocalProperty("spark.jobGroup.id", "mine")
    try:
        assert roundel.spark.run(group, num_proc=1) == ["mine"]
        assert len(spark.sparkContext.getJobTags()) == 0
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def test_broken_rows_get_sparks_account_even_if_a_peer_reports_first(spark, monkeypatch):
    class SlowToFail(Assignment):
        def run(self, batches):
            def cut_short():
                yield from batches
                if BarrierTaskContext.get().partitionId() == 1:
                    raise pa.ArrowInvalid("cut short")

            try:
                yield from super().run(cut_short())
            except Exception:
                time.sleep(1.5)  # longer than a blamed rank is otherwise given
                raise

    monkeypatch.setattr("roundel._engines.spark.barrier_task.Assignment", SlowToFail)
    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1 failed, and Spark reports.*cut short"):
        roundel.run_on_dataframe(repr, spark.range(0, 8, 1, 2), num_proc=2)


def test_a_result_may_be_larger_than_sparks_limit(spark):
    assert spark.conf.get("spark.driver.maxResultSize") == "32m"
    large = random.Random(0).randbytes(34 << 20)
    results = roundel.spark.run(lambda: random.Random(0).randbytes(34 << 20), num_proc=1)
    assert [result == large for result in results] == [True]


@pytest.mark.spark
@pytest.mark.exhaustive
def test_workers_end_with_a_killed_driver(tmp_path):
    script = """
        import os, pathlib, time, roundel.spark
        from pyspark.sql import SparkSession
        def work():
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(600)
        SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
        roundel.spark.run(work)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path) as driver:
        try:
            pids = announced(tmp_path, 2)
        finally:
            driver.kill()
    wait_for_end(pids)


def test_the_stores_need_no_pyspark():
    code = "import sys; sys.modules['pyspark'] = None; import roundel.spark.common.store"
    subprocess.run([sys.executable, "-c", code], check=True)
