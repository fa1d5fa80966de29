"""The process that local fits' workers are forked from. Each test is a driver of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from support.watching import wait_for_end

# `job` runs a function on two workers that have NumPy, and gives each one's parent, and what it returned.
DRIVER = """
import os, signal, sys
import psutil, pytest
import roundel
from roundel._job.engine import Workers, open_frame
from roundel._job.run import run_job
from roundel._job.task import ShardOptions

def job(function=lambda: None, libraries=("numpy.random",), ranks=2):
    workers = Workers(ranks, libraries=libraries)
    source = open_frame({"x": [1, 2]})
    results = run_job(lambda _: (os.getppid(), function()), source, workers, ShardOptions())
    (parent,) = {parent for parent, _ in results}
    return parent, [value for _, value in results]

def is_forked():
    return psutil.Process().cmdline() == psutil.Process().parent().cmdline()
"""


@pytest.fixture
def drive(tmp_path):
    def run(program, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        (tmp_path / "driver.py").write_text(DRIVER + textwrap.dedent(program))
        env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        return subprocess.run(
            [sys.executable, "driver.py"], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        )

    return run


def test_it_is_kept_until_what_a_worker_inherits_changes(drive):
    assert not drive("""
        first, forked = job(is_forked)
        assert forked == [True, True] and job()[0] == first
        with pytest.raises(roundel.WorkerError, match="ZeroDivisionError"):
            job(lambda: 1 / 0)
        assert job()[0] == first and len(psutil.Process().children(recursive=True)) == 1
        open_files = psutil.Process(first).num_fds(), psutil.Process().num_fds()
        assert job()[0] == first
        assert open_files == (psutil.Process(first).num_fds(), psutil.Process().num_fds())

        os.environ["FLAVOUR"] = "new"
        second, seen = job(lambda: os.environ["FLAVOUR"])
        assert seen == ["new", "new"] and second != first and not psutil.pid_exists(first)
        sys.path.append("elsewhere")
        third = job()[0]
        os.umask(0o057)
        fourth, seen = job(lambda: os.umask(0))
        assert seen == [0o057, 0o057] and len({second, third, fourth}) == 3

        os.kill(fourth, signal.SIGKILL)
        os.waitid(os.P_PID, fourth, os.WEXITED | os.WNOWAIT)
        assert job(is_forked)[1] == [True, True]
    """).returncode


def test_a_worker_starts_and_ends_as_a_new_process_does(drive, tmp_path):
    said = drive("""
        import atexit, numpy

        def work():
            import own
            atexit.register(print, "the exit handler ran")
            own.log.write(f"{own.VERSION} on rank {own.RANK}")
            return numpy.random.random()

        for version in (1, 22):
            with open("own.py", "w") as file:
                file.write(f"import os\\nVERSION, RANK = {version}, os.environ['RANK']\\n")
                file.write("log = open(f'log{VERSION}.{RANK}', 'w')")
            assert len(set(job(work)[1])) == 2
    """)
    assert said.returncode == 0 and said.stdout.count("the exit handler ran") == 4
    logs = sorted(path.read_text() for path in tmp_path.glob("log*"))
    assert logs == ["1 on rank 0", "1 on rank 1", "22 on rank 0", "22 on rank 1"]


def test_libraries_that_cannot_be_forked_get_new_processes(drive):
    assert not drive(
        """
        os.environ["ROUNDEL_FORK"] = "0"
        assert job(is_forked)[1] == [False, False] and not psutil.Process().children()
        del os.environ["ROUNDEL_FORK"]
        for library in ("threaded", "native", "broken"):
            os.environ["CASE"] = library
            assert job(is_forked, [library])[1] == [False, False]
        """,
        threaded="import threading; print('hello'); threading.Timer(99, int).start()",
        native="""
            import ctypes
            libc = ctypes.CDLL(None)
            libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
        """,
        broken="raise ImportError",
    ).returncode


def test_it_ends_with_a_driver_that_is_killed(drive):
    said = drive("""
        print(job()[0], flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    wait_for_end([int(said.stdout)])


def test_fits_fork_and_equal_those_on_new_processes(drive):
    assert not drive("""
        import pandas, torch

        def fit():
            torch.manual_seed(0)
            net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
            return roundel.TorchEstimator(
                model=net, optimizer=torch.optim.Adam(net.parameters()), loss=torch.nn.MSELoss(),
                feature_cols={"input": ["x"]}, label_cols=["y"], random_seed=0, num_proc=2, verbose=0,
                callbacks=[lambda net, _: setattr(net, "was_forked", is_forked())],
            ).fit(pandas.DataFrame({"x": range(50), "y": range(50)})).getModel()

        forked = fit()
        os.environ["ROUNDEL_FORK"] = "0"
        new = fit()
        assert forked.was_forked and not new.was_forked and torch.equal(forked[1].weight, new[1].weight)
    """).returncode
