"""Remote ranks, through a real sshd on loopback."""

import os
import socket
import subprocess

import psutil
import pytest

import roundel
from support.engine_contract import sum_ranks
from support.launching import (
    AWKWARD_ARGUMENTS,
    ROUNDEL,
    SHOW_ARGUMENTS,
    SHOW_ENVIRONMENT,
    SUM_PROGRAM,
    free_port,
    printed,
    python,
    roundel_run,
)
from support.sshd import running_sshd
from support.watching import announced, wait_for_end

REMOTE = "127.0.0.2"  # loopback, yet none of this machine's own names, so it is reached by ssh


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd"), REMOTE, free_port(REMOTE)) as server:
        yield server


@pytest.fixture(autouse=True)
def own_ssh_files(sshd, monkeypatch):
    monkeypatch.setenv("PATH", sshd.path)


def test_local_and_remote_ranks_form_one_job(sshd):
    done = roundel_run("-np", 3, "-H", f"{REMOTE}:2,localhost:2", *sshd.flags, *python(SUM_PROGRAM, "2"))
    assert sorted(done.stdout.splitlines()) == [f"[{rank}]<stdout>:{rank}/3 6" for rank in range(3)], (
        done.stderr
    )


def test_arguments_reach_remote_ranks_unchanged(sshd):
    done = roundel_run(
        "-np", 1, "-H", f"{REMOTE}:1", *sshd.flags, *python(SHOW_ARGUMENTS, *AWKWARD_ARGUMENTS)
    )
    assert printed(done) == [AWKWARD_ARGUMENTS]


def test_remote_ranks_get_the_directory_and_the_environment(sshd, tmp_path):
    directory = tmp_path / "it's $here"
    directory.mkdir()
    (tmp_path / "hosts").write_text(f"localhost slots=1\n{REMOTE} slots=4\n")
    env = os.environ | {"MINE": "$a 'b'\n", "not-a-shell.name": "1", "CUDA_VISIBLE_DEVICES": "3"}
    flags = ["-np", 2, "--hostfile", tmp_path / "hosts", *sshd.flags, "-x", "MINE", "-x", "not-a-shell.name"]
    env |= {"AWS_SECRET_ACCESS_KEY": "made up", "NCCL_DEBUG": "WARN"}
    local, remote = printed(roundel_run(*flags, *python(SHOW_ENVIRONMENT), cwd=directory, env=env))
    assert remote["SSH_CONNECTION"].endswith(f"{REMOTE} {sshd.port}")
    assert (remote["cwd"], remote["MINE"], remote["not-a-shell.name"]) == (str(directory), env["MINE"], "1")
    assert (remote["HOROVOD_HOSTNAME"], remote["HOROVOD_CROSS_RANK"]) == (REMOTE, "1")
    assert (remote["NCCL_DEBUG"], remote["PATH"]) == ("WARN", env["PATH"])
    assert {"CUDA_VISIBLE_DEVICES", "AWS_SECRET_ACCESS_KEY"} <= local.keys() - remote.keys()


def test_a_function_runs_on_remote_ranks(sshd):
    options = {"hosts": f"localhost:1,{REMOTE}:1", "ssh_port": sshd.port, "num_proc": 2}
    options["ssh_identity_file"] = sshd.folder / "user key"

    def work(divisor):
        remote = REMOTE in os.environ.get("SSH_CONNECTION", "")
        return remote, sum_ranks() // (divisor if remote else 1)

    assert roundel.run(work, (3,), **options) == [(False, 3), (True, 1)]
    with pytest.raises(roundel.WorkerError, match=r"^rank 1 failed: ZeroDivisionError"):
        roundel.run(work, (0,), **options)


@pytest.mark.parametrize("victim", ["launcher", "ssh"])
def test_remote_ranks_end_when_their_launcher_or_connection_does(sshd, tmp_path, victim):
    flags = ["-np", 2, "-H", f"{REMOTE}:2", *sshd.flags]
    command = [*ROUNDEL, "run", *map(str, flags), "sh", "-c", "trap '' TERM; touch $$.pid; exec sleep 600"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            pids = announced(tmp_path, 2)
            (ssh,) = psutil.Process(launcher.pid).children()
            secret = psutil.Process(pids[0]).environ()["ROUNDEL_LAUNCHER_SECRET"]
            assert secret not in " ".join(ssh.cmdline())
            if victim == "ssh":
                ssh.kill()
                assert f"rank 0 was lost with the host {REMOTE}" in launcher.stderr.read()
                assert launcher.wait() == 1
        finally:
            launcher.kill()
    wait_for_end(pids)


def test_a_host_that_refuses_the_key_is_named(sshd):
    flags = ["-H", f"localhost:1,{REMOTE}:1", "-p", sshd.port, "-i", sshd.folder / "other_key"]
    done = roundel_run("-np", 2, *flags, "sleep", 600)
    assert done.returncode == 1
    assert f"rank 1 could not be started on the host {REMOTE}" in done.stderr
    assert "Permission denied" in done.stderr


def test_an_unknown_host_is_refused_unless_the_user_allows_it(tmp_path, monkeypatch):
    with running_sshd(tmp_path, REMOTE, free_port(REMOTE)) as stranger:
        (tmp_path / "known_hosts").unlink()
        monkeypatch.setenv("PATH", stranger.path)
        done = roundel_run("-np", 1, "-H", REMOTE, *stranger.flags, "true")
        assert done.returncode == 1 and f"Log in once with `ssh {REMOTE}`" in done.stderr
        with (tmp_path / "ssh_config").open("a") as settings:
            settings.write("StrictHostKeyChecking accept-new\n")
        assert roundel_run("-np", 1, "-H", REMOTE, *stranger.flags, "true").returncode == 0


def test_a_host_that_never_answers_ends_in_the_start_timeout():
    with socket.create_server((REMOTE, 0)) as silent:
        done = roundel_run(
            "-np", 1, "-H", REMOTE, "-p", silent.getsockname()[1], "--start-timeout", 1, "true"
        )
    assert done.returncode == 1
    assert f"host {REMOTE}: no answer within 1 s" in done.stderr
