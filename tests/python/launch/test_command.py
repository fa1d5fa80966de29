"""`roundel run` on this machine."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import roundel
from support.launching import (
    AWKWARD_ARGUMENTS,
    ROUNDEL,
    SHOW_ARGUMENTS,
    SHOW_ENVIRONMENT,
    SUM_PROGRAM,
    printed,
    python,
    roundel_run,
)
from support.watching import announced, wait_for_end


@pytest.mark.parametrize("command", [["roundel", "run"], ["horovodrun"]])
def test_the_installed_commands_run_a_job(command):
    program = Path(sysconfig.get_path("scripts"), command[0])
    output = subprocess.check_output(
        [program, *command[1:], "-np", "3", *python(SUM_PROGRAM, "5")], text=True
    )
    assert sorted(output.splitlines()) == [f"[{rank}]<stdout>:{rank}/3 15" for rank in range(3)]


def test_np_is_obeyed_when_hosts_have_more_slots():
    first, second = printed(roundel_run("-np", 2, "-H", "localhost:4", *python(SHOW_ENVIRONMENT)))
    assert (first["HOROVOD_SIZE"], second["HOROVOD_RANK"], second["HOROVOD_LOCAL_SIZE"]) == ("2", "1", "2")


def test_ranks_get_the_directory_the_environment_and_the_settings(tmp_path):
    flags = ["-np", 1, "--log-level", "INFO", "--network-interface", "lo", "--network-interfaces", "a,b"]
    flags += ["--start-timeout", 90]
    env = os.environ | {"MINE": "x y", "CUDA_VISIBLE_DEVICES": "3", "HOROVOD_LOG_LEVEL": "ERROR"}
    (seen,) = printed(roundel_run(*flags, *python(SHOW_ENVIRONMENT), cwd=tmp_path, env=env))
    expected = {
        "cwd": str(tmp_path),
        "MINE": "x y",
        "CUDA_VISIBLE_DEVICES": "3",
        "HOROVOD_LOG_LEVEL": "INFO",
        "HOROVOD_START_TIMEOUT": "90",
        "HOROVOD_GLOO_IFACE": "lo,a,b",
        "NCCL_SOCKET_IFNAME": "lo,a,b",
        "HOROVOD_HOSTNAME": "localhost",
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert 0 < int(seen["HOROVOD_GLOO_RENDEZVOUS_PORT"]) < 65536


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_arrive_unchanged(separator):
    done = roundel_run("-np", 1, *separator, *python(SHOW_ARGUMENTS, *AWKWARD_ARGUMENTS))
    assert printed(done) == [AWKWARD_ARGUMENTS]


def test_output_is_marked_timed_and_copied_to_files(tmp_path):
    flags = ["-np", 2, "-prefix-timestamp", "--output-filename", tmp_path / "logs", "--verbose"]
    done = roundel_run(*flags, "sh", "-c", "echo out; printf err >&2")
    assert re.search(r"(?m)^\w{3} .* \d{4}\[1]<stdout>:out$", done.stdout)
    assert "[0]<stderr>:err\n" in done.stderr
    assert "starting ranks 0, 1 on localhost" in done.stderr
    assert (tmp_path / "logs" / "rank.1" / "stderr").read_text().endswith("[1]<stderr>:err\n")


def test_a_flood_of_output_arrives_whole():
    done = roundel_run("-np", 2, "seq", 200_000)
    for rank in "01":
        assert re.findall(rf"(?m)^\[{rank}]<stdout>:(.*)$", done.stdout) == [
            str(n) for n in range(1, 200_001)
        ]


def test_a_rank_may_run_one_program_after_another():
    done = roundel_run("-np", 2, "sh", "-c", '"$@" 1 && "$@" 2', "sh", *python(SUM_PROGRAM))
    assert sorted(done.stdout.splitlines())[:2] == ["[0]<stdout>:0/2 2", "[0]<stdout>:0/2 4"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("state.shutdown(); time.sleep(0.2); sys.exit(7)", 7, "rank 1 died: it exited with status 7"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 died: it was killed by SIGKILL"),
    ],
)
def test_the_first_failure_ends_the_job_and_gives_the_status(tmp_path, ending, status, message):
    program = f"""
        import os, sys, time
        from roundel._comm import collectives, state
        open(f"{{os.getpid()}}.pid", "w").close()
        state.init()
        collectives.barrier()
        if state.rank() == 1:
            {ending}
        time.sleep(600) if state.rank() == 2 else collectives.barrier()
    """
    done = roundel_run("-np", 3, *python(program), cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
    wait_for_end(announced(tmp_path, 3))


def test_a_rank_that_exits_before_init_does_not_leave_the_others_waiting():
    done = roundel_run(
        "-np", 2, "sh", "-c", '[ $HOROVOD_RANK = 1 ] || exec "$@"', "sh", *python(SUM_PROGRAM, "1")
    )
    assert done.returncode == 1
    assert "rank 1 has ended without calling it" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_rank_and_lets_it_say_goodbye(tmp_path, number):
    rank = "trap 'echo goodbye; exit' TERM; touch $$.pid; sleep 600 & wait"
    command = [*ROUNDEL, "run", "-np", "2", "sh", "-c", rank]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            pids = announced(tmp_path, 2)
        finally:
            launcher.send_signal(number)
        assert launcher.stdout.read().count("goodbye") == 2
    assert launcher.returncode == 128 + number
    wait_for_end(pids)


def test_the_timeline_flags_give_a_trace(tmp_path):
    flags = ["-np", 2, "--timeline-filename", tmp_path / "trace.json", "--timeline-mark-cycles"]
    program = """
        import numpy, roundel.numpy as hvd
        hvd.init()
        hvd.synchronize(hvd.allreduce_async(numpy.ones(1)))
    """
    done = roundel_run(*flags, *python(program))
    assert done.returncode == 0, done.stderr
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())}
    assert {"ALLREDUCE", "CYCLE_START"} <= names


def test_the_stall_flags_warn_and_then_end_the_job():
    flags = ["--stall-check-warning-time-seconds", 0.3, "--stall-check-shutdown-time-seconds", 2]
    program = """
        import time, roundel.numpy as hvd
        hvd.init()
        time.sleep(600) if hvd.rank() == 1 else hvd.barrier()
    """
    done = roundel_run("-np", 2, *flags, "--log-without-timestamp", *python(program))
    assert done.returncode == 1
    assert "rank 1" in done.stderr.splitlines()[0]
    assert not re.search(r"\d\d:\d\d:\d\d", done.stderr)
    assert "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS" in done.stderr.splitlines()[-1]


def test_the_timeout_flag_finds_a_frozen_rank():
    program = """
        import os, signal, roundel.numpy as hvd
        hvd.init()
        try:
            os.kill(os.getpid(), signal.SIGSTOP) if hvd.rank() == 1 else hvd.barrier()
        except hvd.HorovodInternalError as error:
            raise OSError("the program's own error") from error
    """
    done = roundel_run("-np", 2, "--gloo-timeout-seconds", 2, *python(program))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("roundel run: rank 1 stopped responding")


def test_a_command_may_recover_from_a_program_that_lost_its_peer():
    program = "import roundel.numpy as hvd; hvd.init(); hvd.rank() or hvd.barrier()"
    done = roundel_run("-np", 2, "sh", "-c", '"$@" || echo recovered', "sh", *python(program))
    assert (done.returncode, done.stdout) == (0, "[0]<stdout>:recovered\n"), done.stderr


def test_a_bad_variable_is_named():
    done = roundel_run("-np", 1, "true", env=os.environ | {"HOROVOD_START_TIMEOUT": "soon"})
    assert done.returncode == 2
    assert "HOROVOD_START_TIMEOUT must be a positive number of seconds, but is 'soon'" in done.stderr


def test_timeouts_can_be_without_limit():
    env = os.environ | {"HOROVOD_START_TIMEOUT": "inf", "ROUNDEL_TIMEOUT": "inf"}
    done = roundel_run("-np", 2, *python(SUM_PROGRAM, "5"), env=env)
    assert done.returncode == 0, done.stderr


def test_a_missing_command_is_named():
    done = roundel_run("-np", 2, "no-such-program")
    assert done.returncode == 1
    assert "No such file or directory: no-such-program" in done.stderr


def test_version_and_build_report():
    assert roundel_run("--version").stdout == f"{roundel.__version__}\n"
    report = roundel_run("-cb").stdout
    assert all(line in report for line in ("[X] PyTorch", "] Keras", "[X] Gloo", "[ ] MPI", "] NCCL"))


def test_doctor_describes_the_installation_and_tests_both_transports():
    env = os.environ | {"ROUNDEL_SECRET": "hush", "JAVA_HOME": ""}
    report = subprocess.check_output([*ROUNDEL, "doctor"], text=True, env=env)
    for pattern in (
        rf"roundel +{roundel.__version__}",
        rf"python +{sys.version.split()[0]}",
        r"torch +\d",
        *(rf"\n{package} +(\d|not installed)" for package in ("lightning", "keras", "ray", "vineyard")),
        r"java +/",
        r"vector instructions +\w",
        r"interfaces .*lo 127\.0\.0\.1",
        r"ROUNDEL_SECRET=\(hidden\)",
        r"ok: 2 ranks over shared memory",
        r"ok: 2 ranks over TCP",
    ):
        assert re.search(pattern, report), pattern


def test_doctor_fails_when_the_ranks_do():
    env = os.environ | {"ROUNDEL_TRANSPORT": "pigeon"}
    done = subprocess.run([*ROUNDEL, "doctor"], text=True, env=env, capture_output=True)
    assert done.returncode == 1
    assert re.search("FAILED.*ROUNDEL_TRANSPORT", done.stdout)
