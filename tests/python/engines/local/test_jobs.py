"""The engine for local processes."""

import os
import signal
import subprocess
import sys
import textwrap
import types

import pandas as pd
import psutil
import pyarrow as pa
import pytest

import roundel
import roundel.runner
from roundel._job.resources import usable_cores
from support.engine_contract import EdgeContract, EngineContract, read_epoch, sum_ranks
from support.watching import announced, listening_addresses, wait_for_end


def frame(partitions):
    return pa.table(dict.fromkeys(["id", "other"], pa.chunked_array(partitions, pa.int64())))


class TestLocalProcesses(EngineContract, EdgeContract):
    @pytest.fixture
    def engine(self):
        return types.SimpleNamespace(run=roundel.run, frame=frame)


def test_a_pandas_frame_goes_to_one_worker_for_each_core():
    results = roundel.run_on_dataframe(read_epoch, pd.DataFrame({"id": range(9)}))
    assert len(results) == usable_cores()
    assert sorted(row for _, batches, _ in results for batch in batches for row in batch) == list(range(9))


def test_workers_start_bare_with_their_share_of_the_cores(monkeypatch):
    def work():
        heavy = {"numpy", "pyarrow", "pandas", "torch", "pyspark"} & set(sys.modules)
        return heavy, os.environ["OMP_NUM_THREADS"], os.environ.get("HOROVOD_CYCLE_TIME")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert roundel.run(work) == [(set(), str(usable_cores()), None)]
    assert roundel.run(work, num_proc=3) == [(set(), str(max(usable_cores() // 3, 1)), None)] * 3
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")
    assert roundel.run(work) == [(set(), "7", "5")]


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"pod/job/cpu.max": "150000 100000"}, 1),
        ({"pod/cpu.max": "20000 100000", "pod/job/cpu.max": "max 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu,cpuacct/pod/cpu.cfs_quota_us": "100000", "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files, most):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "3:cpu,cpuacct:/pod/job\n0::/pod/job\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(str(tmp_path)) == (most or len(os.sched_getaffinity(0)))


def test_a_script_needs_no_main_guard_and_its_modules_are_found(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "helper.py").write_text("def double(x): return 2 * x")
    (tmp_path / "json.py").write_text("raise SystemExit('the working directory must not shadow anything')")
    script = """
        import helper, roundel
        class Answer:
            def __init__(self): self.value = helper.double(21)
        print("driver", [type(one) is Answer and one.value for one in roundel.run(Answer, num_proc=2)])
    """
    (tmp_path / "code" / "train.py").write_text(textwrap.dedent(script))
    output = subprocess.check_output([sys.executable, "code/train.py"], cwd=tmp_path, text=True)
    assert output == "driver [42, 42]\n"


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: os._exit(0), "died: it exited with status 0"),
        (lambda: sys.exit(3), "failed: SystemExit: 3"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), r"died: it was killed by SIGSEGV(?s:.*)in <lambda>"),
        (lambda: (row for row in ()), "failed: TypeError: cannot pickle 'generator'"),
    ],
)
def test_every_way_of_ending_without_a_result_is_explained(work, message):
    with pytest.raises(roundel.WorkerError, match=f"^rank 0 {message}"):
        roundel.run(work)


def test_a_function_may_mention_torchs_unusual_modules():
    import torch

    def work(data):
        torch.backends.cudnn.benchmark = True
        return len(data.classes), torch.ops.aten.neg(torch.ones(1)).item(), torch.backends.cudnn

    assert roundel.run(work, [types.SimpleNamespace(classes="ab")]) == [(2, -1, torch.backends.cudnn)]


def test_large_arguments_and_results_arrive_whole():
    data = os.urandom(40 << 20)
    assert roundel.run(lambda value: value[::-1], (data,), num_proc=2) == [data[::-1]] * 2


def test_a_job_leaves_no_descriptor_or_child_behind():
    roundel.run(sum_ranks, num_proc=2)
    me = psutil.Process()
    before = me.num_fds(), me.children()
    roundel.run(sum_ranks, num_proc=2)
    with pytest.raises(roundel.WorkerError):
        roundel.run(lambda: 1 / 0, num_proc=2)
    assert me.num_fds() <= before[0]
    assert me.children() == before[1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_and_their_children_end_with_the_driver(tmp_path, number):
    script = """
        import os, pathlib, signal, sys, time, roundel
        from roundel._comm import state
        def work():
            state.init()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.fork()
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(600)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        roundel.run(work, num_proc=2)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as driver:
        try:
            pids = announced(tmp_path, 4)
            family = psutil.Process(driver.pid).children(recursive=True)
            secret = psutil.Process(pids[0]).environ()["ROUNDEL_LAUNCHER_SECRET"]
            assert not any(secret in word for process in family for word in process.cmdline())
            assert {"127.0.0.1"} <= listening_addresses(driver.pid) <= {"127.0.0.1", "::1"}
        finally:
            driver.send_signal(number)
        assert ("KeyboardInterrupt" in driver.stderr.read()) == (number == signal.SIGINT)
    wait_for_end([process.pid for process in family])


def test_horovods_arguments(tmp_path, capsys):
    assert roundel.runner.run is roundel.run
    python = tmp_path / "my python"
    python.write_text(f'#!/bin/sh\nCHOSEN=yes exec {sys.executable} "$@"\n')
    python.chmod(0o700)

    def work(first, second):
        print("line")
        return first, second, os.environ["CHOSEN"], os.environ["HOROVOD_GLOO_IFACE"], sum_ranks()

    with pytest.warns(DeprecationWarning, match="is deprecated") as warned:
        results = roundel.run(
            work,
            (1,),
            {"second": 2},
            np=2,
            hosts="localhost:4",
            network_interface="lo",
            executable=python,
            output_filename=tmp_path,
            verbose=2,
            use_mpi=True,
            mpi_args="--oversubscribe",
            disable_cache=True,
        )
    assert results == [(1, 2, "yes", "lo", 3)] * 2
    assert len(warned) == 2
    assert (tmp_path / "rank.1" / "stdout").read_text() == "[1]<stdout>:line\n"
    assert "starting ranks 0, 1 on localhost" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hosts": "localhost:1", "hostfile": "hosts"}, ValueError, "not both"),
        ({"use_gloo": True, "use_mpi": True}, ValueError, "use_gloo and use_mpi"),
        ({"num_proc": 1.5}, ValueError, "num_proc"),
        ({"start_timeout": -1}, ValueError, "start_timeout"),
        ({"ssh_port": 70000}, ValueError, "ssh port"),
        ({"executable": "/no/such/python"}, FileNotFoundError, "/no/such/python"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        roundel.run(print, **options)
