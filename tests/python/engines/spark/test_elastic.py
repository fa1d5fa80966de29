"""Ranks as ordinary tasks: `run_elastic`, and dynamic allocation."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import roundel
import roundel.spark
from support import elastic_program, noisy
from support.engine_contract import sum_ranks
from support.watching import wait_until

exhaustive = pytest.mark.exhaustive

DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.executorIdleTimeout": "3s",
    "spark.dynamicAllocation.maxExecutors": "3",
    "spark.executor.cores": "1",
}


def run_elastic(folder, bounds, **program):
    return roundel.spark.run_elastic(elastic_program.train, [str(folder)], program, *bounds)


@pytest.mark.parametrize(
    ("bounds", "program", "sizes"),
    [
        ((2,), {"fail": [[], [0], []], "how": "kill"}, [2, 2, 2]),
        pytest.param((2,), {}, [2, 2, 2], marks=exhaustive),
        pytest.param((3, 1), {"fail": [[], [1], []], "sizes": [3, 2, 3]}, [3, 2, 3], marks=exhaustive),
    ],
)
def test_a_task_that_fails_is_started_again(spark, tmp_path, bounds, program, sizes):
    results = run_elastic(tmp_path, bounds, **program)
    assert [(each["rank"], each["sizes"]) for each in results] == [(rank, sizes) for rank in range(sizes[-1])]
    assert results[0]["entries"] == (1 if not program else 1 + len(set(sizes)))


@exhaustive
def test_the_job_fails_if_all_ranks_do(spark, tmp_path):
    with pytest.raises(
        RuntimeError, match=r"state is gone; the first to fail was task \d\[0\].*ZeroDivisionError"
    ):
        run_elastic(tmp_path, (2,), fail=[[], [0, 1], []])


@exhaustive
def test_tasks_that_may_not_be_retried_leave_a_smaller_job(own_spark, tmp_path):
    own_spark("local[3]", {"spark.task.maxFailures": "1"})
    assert [each["sizes"] for each in run_elastic(tmp_path, (3, 1), fail=[[], [0], [1]])] == [[3, 2, 1]]


def executors(session):
    return len(session.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) - 1


@exhaustive
def test_executors_come_and_go(own_spark, tmp_path):
    """The program lists a number for each epoch, and so many executors are then kept."""
    session = own_spark("local-cluster[3,1,1024]", {"spark.executor.cores": "1"})
    context = session.sparkContext._jsc.sc()

    def keep(count):
        ids = context.getExecutorIds()
        for name in sorted((ids.apply(i) for i in range(ids.size())), key=int)[count:]:
            context.killExecutor(name)
        context.requestTotalExecutors(count, 0, session._jvm.PythonUtils.toScalaMap({}))
        wait_until(lambda: executors(session) == count)

    def run(counts, bounds, sizes):
        def follow():
            for count in counts[1:]:
                wait_until(lambda count=count: listed.exists() and listed.read_text() == str(count))
                keep(count)

        (listed := tmp_path / "hosts").unlink(missing_ok=True)
        keep(counts[0])
        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow)
            results = run_elastic(tmp_path, bounds, hosts=[*map(str, counts)], sizes=sizes)
            following.result()
        return results[0]["sizes"], results[0]["entries"]

    wait_until(lambda: executors(session) == 3)
    assert run([1, 2, 3], (1, 1, 3), [1, 2, 3]) == ([1, 2, 3], 3)
    assert run([3, 2, 1], (3, 1, 3), [3, 2, 1]) == ([3, 2, 1], 3)
    with pytest.raises(RuntimeError, match="every worker that had the job's state is gone"):
        run([1, 0], (1, 1, 2), [1, 2])


@exhaustive
def test_a_worker_leaves_an_executor_that_is_decommissioned(own_spark, tmp_path, capsys):
    def decommission(entry):
        for each in psutil.Process().children(recursive=True) if entry["epoch"] == 0 else ():
            if "--executor-id 0 " in " ".join(each.as_dict(["cmdline"])["cmdline"] or ()):
                each.send_signal(signal.SIGPWR)

    session = own_spark("local-cluster[2,1,1024]", {"spark.decommission.enabled": "true"})
    rows, slow = noisy.make_rows(), lambda batch: time.sleep(0.1) or batch
    estimator = noisy.torch_estimator(num_proc=(1, 2), augment=slow, on_epoch_end=decommission)
    fitted = estimator.fit(session.createDataFrame(rows))
    assert noisy.bits(fitted) == noisy.bits(noisy.torch_estimator(num_proc=1).fit(rows))
    assert " has left" in capsys.readouterr().err


def test_under_dynamic_allocation_a_job_waits_for_executors_and_gives_them_back(own_spark):
    session = own_spark("local-cluster[2,1,1024]", DYNAMIC)
    assert executors(session) == 0
    ids = roundel.run_on_dataframe(
        lambda shard: shard.to_arrow()["id"].to_pylist(), session.range(9), num_proc=2
    )
    assert (sorted(ids[0] + ids[1]), sorted(map(len, ids))) == (list(range(9)), [4, 5])
    wait_until(lambda: executors(session) == 0)
    with pytest.raises(ValueError, match="maxExecutors allows 3"):
        roundel.spark.run(print, num_proc=4)


@exhaustive
def test_under_dynamic_allocation_jobs_run_fail_and_grow(own_spark, tmp_path):
    session, rows = own_spark("local-cluster[2,1,1024]", DYNAMIC), noisy.make_rows()
    wait_until(lambda: executors(session) == 0)
    results = run_elastic(tmp_path, (1, 1, 2), sizes=[2, 2, 2])
    assert [each["sizes"] for each in results] == [[2, 2, 2]] * 2
    assert roundel.spark.run(sum_ranks, num_proc=2) == roundel.run(sum_ranks, num_proc=2)
    expected = noisy.bits(noisy.torch_estimator(num_proc=1).fit(rows))
    for num_proc in (2, (1, 2)):
        assert (
            noisy.bits(noisy.torch_estimator(num_proc=num_proc).fit(session.createDataFrame(rows)))
            == expected
        )
    with pytest.raises(roundel.WorkerError, match=r"^rank 0 died"):
        roundel.spark.run(lambda: os.kill(os.getpid(), signal.SIGKILL), num_proc=1)
    with pytest.raises(TimeoutError, match="3 task slots did not come free within 8 s"):
        roundel.spark.run(print, num_proc=3, start_timeout=8)


@exhaustive
@pytest.mark.newest
def test_a_fit_asks_for_a_whole_gpu_for_each_task(own_spark, tmp_path):
    def note_resources(batch):
        from pyspark import TaskContext

        (
            tmp_path
            / f"{TaskContext.get().cpus()} cpus, gpu {TaskContext.get().resources()['gpu'].addresses}"
        ).touch()
        return batch

    (script := tmp_path / "gpus").write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0"]}'\n""")
    script.chmod(0o700)
    gpus = {f"spark.{side}.resource.gpu.amount": "1" for side in ("worker", "executor")}
    gpus |= {"spark.worker.resource.gpu.discoveryScript": str(script), "spark.executor.cores": "2"}
    session = own_spark("local-cluster[1,2,1024]", gpus | {"spark.task.resource.gpu.amount": "0.5"})
    noisy.torch_estimator(augment=note_resources, epochs=1).fit(session.createDataFrame(noisy.make_rows()))
    assert [path.name for path in tmp_path.glob("* cpus*")] == ["2 cpus, gpu ['0']"]
