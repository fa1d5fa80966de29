"""init() under other launchers."""

import concurrent.futures
import os
import socket
import stat
import sys
from unittest import mock

import pytest

from roundel import HorovodInternalError
from roundel._comm.launchers import detect, foreign, meeting, secret
from roundel._job.environment import rank_variables, with_master
from support.launching import SUM_PROGRAM, free_port, outputs, python

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
MPI_ON_LOOPBACK = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self"]
PLAIN = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ROUNDEL_SECRET", raising=False)
    return tmp_path


@pytest.fixture
def environment(monkeypatch):
    def use(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


def test_two_plain_mpirun_jobs_at_once_never_mix(home):
    jobs = [
        ([*MPIRUN, *MPI_ON_LOOPBACK, *python(SUM_PROGRAM, value)], {"TMPDIR": str(home / value)})
        for value in "14"
    ]
    for value in "14":
        (home / value).mkdir()  # Open MPI's own session folders clash when two jobs make them at once
    assert outputs(*jobs) == [["0/2 2", "1/2 2"], ["0/2 8", "1/2 8"]]
    assert stat.S_IMODE(os.stat(secret.secret_path()).st_mode) == 0o600


def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    on_loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert outputs(([*torchrun, *on_loopback, *python(SUM_PROGRAM, "3")], {})) == [["0/2 6", "1/2 6"]]


def test_torchrun_ranks_meet_whatever_their_hosts_have_counted_of_restarts():
    job = PLAIN | {"TORCHELASTIC_RUN_ID": f"job-{os.getpid()}", "HOROVOD_START_TIMEOUT": "60"}
    for value, counts in [("1", "00"), ("4", "02")]:  # the second attempt finds nothing of the first
        places = ({"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": counts[rank]} for rank in range(2))
        lines = outputs(*((python(SUM_PROGRAM, value), job | place) for place in places))
        assert lines == [[f"{rank}/2 {2 * int(value)}"] for rank in range(2)]


@pytest.mark.parametrize(
    ("variables", "rank_name", "job_name"),
    [(PLAIN, "RANK", "MASTER_PORT"), (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, "SLURM_PROCID", "SLURM_STEP_ID")],
    ids=["plain", "srun"],
)
def test_two_jobs_described_by_variables(variables, rank_name, job_name):
    jobs = [
        (python(SUM_PROGRAM, str(value)), variables | {rank_name: rank, job_name: job})
        for value, job in [(1, str(free_port())), (4, str(free_port()))]
        for rank in "10"
    ]
    assert outputs(*jobs) == [["1/2 2"], ["0/2 2"], ["1/2 8"], ["0/2 8"]]


@pytest.mark.parametrize(
    ("variables", "port"),
    [
        (PLAIN | {"MASTER_ADDR": "node"}, 29500),
        (PLAIN | {"MASTER_ADDR": "node", "TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": "1"}, 29501),
        (PLAIN | {"MASTER_ADDR": "node", "ROUNDEL_MASTER_PORT": "1234"}, 1234),
        (SRUN | {"SLURM_STEP_NODELIST": "node,other", "MASTER_PORT": "4000"}, 4000),
        (OPEN_MPI | {"MASTER_ADDR": "node", "MASTER_PORT": "4000"}, 4000),
    ],
)
def test_where_ranks_on_several_hosts_meet(environment, variables, port):
    environment(variables)
    listen_at, dial_at = meeting.endpoints(foreign.find_place())
    assert listen_at in (f"[::]:{port}", f"0.0.0.0:{port}")
    assert dial_at == f"node:{port}"


def test_a_name_that_does_not_resolve_yet_is_waited_for(monkeypatch):
    unknown = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    lookup = mock.Mock(side_effect=[unknown, [], unknown])
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with pytest.warns(RuntimeWarning, match="'node'.*trying for 60 s"):
        meeting.await_name("node", 60)
    with pytest.raises(HorovodInternalError, match=r"'node' \(MASTER_ADDR\) cannot be resolved"):
        meeting.await_name("node", -1)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("r[1,3]n[02-04]", "r1n02"), ("a,b[1-2]", "a")],
)
def test_slurms_first_node(nodes, first):
    assert foreign.first_node(nodes) == first


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
    ],
    ids=["nothing", "one rank", "batch script", "salloc's shell"],
)
def test_a_process_on_its_own_has_no_launch_and_makes_no_file(environment, home, variables):
    environment(variables)
    assert detect() is None
    assert not any(home.iterdir())


def test_the_innermost_launcher_counts(environment):
    environment(SRUN | OPEN_MPI)
    assert foreign.find_place().size == 4
    environment(PLAIN | {"WORLD_SIZE": "8"})
    assert foreign.find_place().size == 8


def test_a_workers_own_variables_are_no_launcher_but_one_that_it_starts_is(environment):
    environment(with_master(rank_variables(["here"] * 2)[1], "127.0.0.1", 4000))
    assert detect() is None
    environment(SRUN | {"SLURM_STEP_NODELIST": "node,other"})
    host, _, port = meeting.endpoints(foreign.find_place())[1].partition(":")
    assert (host, port != "4000") == ("node", True)
    environment({"MASTER_PORT": "4001"})
    assert foreign.find_place().launcher == "RANK and WORLD_SIZE"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (PLAIN | {"RANK": "first"}, "RANK must be a whole number from 0 to 1, but is 'first'"),
        (PLAIN | {"RANK": "2"}, "RANK must be a whole number from 0 to 1"),
        (PLAIN | {"WORLD_SIZE": "0"}, "WORLD_SIZE must be"),
        (PLAIN | {"MASTER_PORT": "99999"}, "MASTER_PORT must be"),
        (PLAIN | {"MASTER_ADDR": ""}, "MASTER_ADDR must be"),
        ({"WORLD_SIZE": "2"}, "RANK must be .* but is not set"),
        (OPEN_MPI, "several hosts, so MASTER_ADDR must name"),
    ],
)
def test_a_bad_variable_is_named(environment, variables, message):
    environment(variables)
    with pytest.raises(ValueError, match=message):
        detect()


def test_absent_ranks_and_wrong_secrets_are_named(environment):
    environment(PLAIN | {"WORLD_SIZE": "3", "MASTER_PORT": str(free_port()), "HOROVOD_START_TIMEOUT": "2"})
    root = detect()
    environment({"RANK": "1", "ROUNDEL_SECRET": "another"})
    stranger = detect()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        joining = pool.submit(stranger.share_address, "")
        with pytest.raises(
            HorovodInternalError, match=r"ranks 1, 2 did not call init\(\) within 2 s.*loopback"
        ):
            root.share_address("address")
        with pytest.raises(HorovodInternalError, match="the same ROUNDEL_SECRET"):
            joining.result()


def test_ranks_that_start_together_agree_on_one_secret(home):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        found = set(pool.map(lambda _: secret.user_secret(), range(16)))
    assert [len(value) for value in found] == [64]
    assert os.listdir(home / ".roundel") == ["secret"]


def test_a_secret_that_others_can_read_is_refused(environment):
    secret.user_secret()
    os.chmod(secret.secret_path(), 0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        secret.user_secret()
    environment({"ROUNDEL_SECRET": "given"})
    assert secret.user_secret() == b"given"
