"""`RayExecutor`: its calls, its arguments and its failures."""

import gc
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.util.queue import Queue

import roundel
import roundel.numpy as hvd
from roundel.ray import BaseHorovodWorker, RayExecutor
from support.engine_contract import fail_on_rank_1, kill_self, raise_error, sum_ranks
from support.ray_jobs import executor, live_actors, live_groups, wait_until_nothing_is_left
from support.watching import announce, announced, wait_for_end, wait_until


class Counter:
    def __init__(self, start, *, step):
        self.greeting = os.environ["GREETING"]
        self.was_initialized = hvd.is_initialized()
        hvd.init()
        self.total, self.step = start, step

    def add(self, times=1):
        for _ in range(times):
            self.total += int(hvd.allreduce(np.array([self.step]), op=hvd.Sum)[0])
        return self.total


@pytest.mark.oldest
def test_the_object_and_the_group_last_from_call_to_call(ray_cluster, tmp_path, capsys):
    running = executor(num_workers=2, use_gpu=True)
    assert not live_groups()
    running.start(Counter, [100], {"step": 1}, {"GREETING": 5})
    (group,) = live_groups()
    assert (group["strategy"], [*group["bundles"].values()]) == ("PACK", [{"CPU": 1, "GPU": 1}] * 2)
    assert running.execute(lambda it: (it.greeting, it.was_initialized)) == [("5", False)] * 2

    assert running.execute(Counter.add) == [102, 102]
    assert running.execute(lambda it: it.add(1 + 2 * hvd.rank())) == [104, 106]  # rank 0 returns first
    assert running.execute(Counter.add, callbacks=[print]) == [106, 108]
    assert running.execute_single(lambda it: (hvd.rank(), it.total)) == (0, 106)
    assert running.run(lambda a, b: (hvd.rank(), a, b), [1], {"b": 2}) == [(0, 1, 2), (1, 1, 2)]
    running.run(print, ["hello"])
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0]<stdout>:hello", "[1]<stdout>:hello"]

    def gpus():
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return sorted(visible), [visible[hvd.local_rank()]] == [str(gpu) for gpu in ray.get_gpu_ids()]

    assert running.run(gpus) == [(["0", "1"], True)] * 2

    def use_handles(array, ref, queue):
        array += ray.get(ref)
        queue.put(hvd.rank())
        return array, ref

    queue = Queue()
    (array, ref), _ = running.run(use_handles, [np.zeros(3), ray.put(np.ones(3)), queue])
    array += ray.get(ref)  # both ways, arrays can be written to
    assert (array.tolist(), sorted([queue.get(), queue.get()])) == ([2, 2, 2], [0, 1])

    def gated(value):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        hvd.shutdown()
        return sum_ranks() * value

    first, second = running.run_remote(gated, [1]), running.run_remote(gated, kwargs={"value": 10})
    assert all(isinstance(ref, ray.ObjectRef) for ref in first)
    assert not ray.wait(first + second, timeout=0.1)[0]
    (tmp_path / "go").touch()
    assert ray.get(first + second) == [3, 3, 30, 30]

    with pytest.raises(TypeError, match="cannot be pickled"):
        running.run(print, [sys._getframe()])
    with pytest.raises(RuntimeError, match="already running"):
        running.start()
    environments = ray.get([worker.env_vars.remote() for worker in running.workers])
    assert [env["HOROVOD_LOCAL_RANK"] for env in environments] == ["0", "1"]

    running.run(lambda: __import__("atexit").register(announce, tmp_path) and None)
    running.shutdown()
    running.shutdown()
    wait_for_end(announced(tmp_path, 2))
    with pytest.raises(RuntimeError, match=r"not running; call start\(\)"):
        running.run(sum_ranks)


def test_a_collective_on_rank_0_alone_is_refused_and_leaves_the_group_whole(ray_cluster):
    def alone(own):
        one = np.ones(1)
        for call in (hvd.allreduce, hvd.allreduce_async, hvd.allgather_object, lambda _: hvd.join()):
            with pytest.raises(RuntimeError, match="execute_single runs on rank 0 alone"):
                call(one)
        return hvd.size(), hvd.allreduce(one, process_set=own).tolist()

    running = executor(num_workers=2)
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 10, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 15}
    running.start(lambda: hvd.ProcessSet([0]), extra_env_vars=limits)  # so that a hang fails the test
    running.execute(lambda own: hvd.init(process_sets=[own]))
    assert running.execute_single(alone) == (2, [1])
    assert running.run(sum_ranks) == [3, 3]
    with pytest.raises(roundel.WorkerError, match=r"^rank 0 failed: .*use execute or run"):
        running.execute_single(lambda _: hvd.barrier())


@pytest.mark.oldest
def test_an_actor_that_dies_between_calls_is_named_and_start_begins_afresh(ray_cluster):
    running = executor(num_workers=2)
    running.start()
    assert running.execute(lambda nothing: (nothing, os.environ["CUDA_VISIBLE_DEVICES"])) == [(None, "")] * 2
    ray.kill(running.workers[1])
    with pytest.raises(roundel.WorkerError, match=r"^rank 1 died"):
        running.run(time.sleep, [600])
    wait_until_nothing_is_left()
    with pytest.raises(RuntimeError, match="not running, since WorkerError"):
        running.run(sum_ranks)

    running.start()
    with pytest.raises(roundel.WorkerError, match="rank 1 has ended without calling it"):
        running.execute_single(lambda _: hvd.init())


@pytest.mark.parametrize(
    ("how", "message"),
    [(kill_self, "died"), pytest.param(raise_error, "failed: KeyError", marks=pytest.mark.exhaustive)],
)
def test_every_reference_from_run_remote_names_the_first_failure(ray_cluster, tmp_path, how, message):
    running = executor(num_workers=2)
    running.start()
    for ref in running.run_remote(fail_on_rank_1, [how, tmp_path]) + running.run_remote(sum_ranks):
        with pytest.raises(roundel.WorkerError, match=f"rank 1 {message}") as raised:
            ray.get(ref, timeout=60)
        assert raised.value.rank == 1
    wait_for_end(announced(tmp_path, 2))
    running.shutdown()


def test_shutdown_ends_a_call_that_still_runs(ray_cluster):
    running = executor(num_workers=1)
    running.start()
    refs = running.run_remote(time.sleep, [600])
    running.shutdown()
    with pytest.raises(RuntimeError, match="shut down before the call had ended"):
        ray.get(refs, timeout=60)


def test_a_class_that_cannot_be_built_and_a_forgotten_executor_leave_nothing(ray_cluster):
    running = executor(num_workers=1)
    with pytest.raises(roundel.WorkerError, match=r"^rank 0 failed: KeyError: 'GREETING'"):
        running.start(Counter, [0], {"step": 1})
    running.start()
    assert live_actors()
    del running
    gc.collect()
    wait_until_nothing_is_left()


def test_a_lone_rank_that_dies_is_noticed_though_its_child_lives(ray_cluster, tmp_path):
    def work():
        if os.fork() == 0:
            try:
                wait_until((tmp_path / "noticed").exists, timeout=30)
            except AssertionError:
                (tmp_path / "gone").touch()
            finally:
                os._exit(0)
        kill_self()

    running = executor(num_workers=1)
    running.start()
    try:
        with pytest.raises(roundel.WorkerError, match=r"^rank 0 died"):
            running.run(work)
        assert not (tmp_path / "gone").exists()
    finally:
        (tmp_path / "noticed").touch()


def test_nothing_outlives_a_killed_driver(ray_cluster, tmp_path):
    program = f"""
import time, ray
from horovod.ray import RayExecutor
from support.watching import announce

ray.init({ray_cluster.address!r})
executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
executor.start()
executor.run(lambda: announce({str(tmp_path)!r}) or time.sleep(600))
"""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-c", program], env=env) as driver:
        try:
            workers = announced(tmp_path, 2)
            assert len(live_groups()) == 1
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_for_end(workers)
    wait_until_nothing_is_left()


def test_the_base_worker_serves_as_an_actor_of_the_users_own(ray_cluster):
    worker = ray.remote(BaseHorovodWorker).remote(world_rank=2, world_size=4)
    worker.update_env_vars.remote({"EXTRA": 1})
    worker.start_executable.remote(dict, [[("a", 1)]], {"b": 2})
    assert ray.get(worker.execute.remote(sorted)) == ["a", "b"]
    env = ray.get(worker.env_vars.remote())
    assert [env[name] for name in ("HOROVOD_RANK", "HOROVOD_SIZE", "EXTRA")] == ["2", "4", "1"]
    assert env["HOROVOD_HOSTNAME"] == ray.get(worker.node_id.remote()) == ray_cluster.head_node.node_id


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "give num_workers"),
        ({"num_workers": 0}, ValueError, "num_workers must be"),
        ({"num_hosts": 1, "num_workers_per_host": 1.5}, ValueError, "num_workers_per_host must be"),
        ({"num_workers": 1, "cpus_per_worker": -1}, ValueError, "cpus_per_worker must be"),
        ({"num_workers": 1, "gpus_per_worker": 1}, ValueError, "use_gpu must be True"),
        ({"num_workers": 1, "use_gpu": True, "gpus_per_worker": 0}, ValueError, "gpus_per_worker must be"),
        ({"num_workers": 1, "placement_timeout": 0}, ValueError, "placement_group_timeout_s must be"),
        ({"num_workers": 1, "min_workers": 1}, ValueError, "not both"),
        ({"num_workers": 1, "max_workers": 2}, ValueError, "max_workers needs min_workers"),
        ({"num_workers": 1, "num_hosts": 1}, AssertionError, "num_workers or num_hosts"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        executor(**options).start()


def test_other_mistakes_are_named_before_anything_starts():
    with pytest.raises(TypeError, match="create_settings"):
        RayExecutor(2)
    with pytest.raises(ValueError, match="'A=B'"):
        executor(num_workers=1).start(extra_env_vars={"A=B": "c"})


def test_an_ssh_key_is_written_privately_and_never_over_another(tmp_path):
    key = tmp_path / "key"
    for text in ("first", "second"):
        assert text not in repr(RayExecutor.create_settings(ssh_identity_file=key, ssh_str=text))
    assert (key.read_text(), stat.S_IMODE(key.stat().st_mode)) == ("first", 0o600)


def test_init_on_a_worker_itself_is_refused(ray_cluster):
    running = executor(num_workers=2)
    running.start()
    with pytest.raises(ray.exceptions.RayTaskError, match="through the executor's run or execute"):
        ray.get(running.workers[1].execute.remote(lambda _: hvd.init()))
    assert running.run(lambda: (hvd.init(), hvd.size())[1]) == [2, 2]
    running.shutdown()
