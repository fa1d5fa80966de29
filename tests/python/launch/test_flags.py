"""Horovod's flags, its config file, and host lists."""

import shlex
import socket

import pytest

from roundel._cli import settings
from roundel._cli.flags import make_parser
from roundel._cli.main import horovodrun
from roundel._engines.local.hosts import Host, place_ranks
from roundel._job.environment import rank_variables


def variables(line):
    found = settings.variables(make_parser("horovodrun").parse_args([*shlex.split(line), "-np", "1", "true"]))
    return " ".join(f"{name.removeprefix('HOROVOD_')}={value}" for name, value in sorted(found.items()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ""),
        ("--gloo-timeout-seconds 2.5", "GLOO_TIMEOUT_SECONDS=2.5 ROUNDEL_TIMEOUT=2.5"),
        ("--gloo --tcp --mpi-args='-x A' --binding-args=b --disable-cache", ""),
        ("--mpi --mpi-threads-disable", "MPI_THREADS_DISABLE=1"),
        ("--jsrun --no-mpi-threads-disable", "MPI_THREADS_DISABLE=0"),
        ("--fusion-threshold-mb 2", "FUSION_THRESHOLD=2097152"),
        ("--cycle-time-ms 0.5 --cache-capacity 0", "CACHE_CAPACITY=0 CYCLE_TIME=0.5"),
        ("--autotune --autotune-log-file a.csv", "AUTOTUNE=1 AUTOTUNE_LOG=a.csv"),
        ("--autotune-warmup-samples 1", "AUTOTUNE_WARMUP_SAMPLES=1"),
        ("--autotune-steps-per-sample 2", "AUTOTUNE_STEPS_PER_SAMPLE=2"),
        ("--autotune-bayes-opt-max-samples 3", "AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3"),
        ("--autotune-gaussian-process-noise 0.2", "AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.2"),
        ("--hierarchical-allreduce --no-torus-allreduce", "HIERARCHICAL_ALLREDUCE=1 TORUS_ALLREDUCE=0"),
        ("--no-hierarchical-allgather", "HIERARCHICAL_ALLGATHER=0"),
        ("--num-nccl-streams 2 --thread-affinity 0,1", "NUM_NCCL_STREAMS=2 THREAD_AFFINITY=0,1"),
        ("--timeline-filename t.json --timeline-mark-cycles", "TIMELINE=t.json TIMELINE_MARK_CYCLES=1"),
        ("--no-stall-check", "STALL_CHECK_DISABLE=1"),
        ("--stall-check", "STALL_CHECK_DISABLE=0"),
        ("--stall-check-warning-time-seconds 5", "STALL_CHECK_TIME_SECONDS=5"),
        ("--stall-check-shutdown-time-seconds 90", "STALL_SHUTDOWN_TIME_SECONDS=90"),
        ("--log-level debug --log-without-timestamp", "LOG_HIDE_TIME=1 LOG_LEVEL=DEBUG"),
        ("--log-with-timestamp", "LOG_HIDE_TIME=0"),
    ],
)
def test_flags_set_their_variables(line, expected):
    assert variables(line) == expected


def test_flags_beat_the_config_file(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "controller: gloo\n"
        "params: {fusion_threshold_mb: 1, hierarchical_allreduce: true}\n"
        "autotune:\n"
        "timeline: {filename: t.json}\n"
        "stall_check: {enabled: false}\n"
        "logging: {level: INFO}\n"
    )
    assert variables(f"--config-file {tmp_path}/config.yaml --log-level ERROR") == (
        "FUSION_THRESHOLD=1048576 HIERARCHICAL_ALLREDUCE=1 LOG_LEVEL=ERROR "
        "STALL_CHECK_DISABLE=1 TIMELINE=t.json"
    )


def refusal(capsys, line):
    with pytest.raises(SystemExit) as raised:
        horovodrun(shlex.split(line))
    assert raised.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeline: {filenam: x}", "no setting timeline.filenam"),
        ("params: {cycle_time_ms: soon}", "params.cycle_time_ms: 'soon' is not a number"),
        ("autotune: {enabled: 2}", "not true or false"),
        ("logging: INFO", "logging must be a section"),
        ("- a", "must hold sections"),
        ("a: [", "cannot read the config file"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, capsys, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in refusal(capsys, f"-np 1 --config-file {tmp_path}/config.yaml true")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("true", "-np, the number of ranks, is required"),
        ("-np 2", "no command"),
        ("-np 0 true", "-np/--num-proc"),
        ("-np 1 --colour true", "--colour"),
        ("-np 1 --log-level LOUD true", "'LOUD' is not one of"),
        ("-np 1 --cycle-time-ms -1 true", "--cycle-time-ms"),
        ("-np 1 --gloo --mpi true", "--mpi: not allowed with argument --gloo"),
        (
            "-np 1 --stall-check-warning-time-seconds 9 --stall-check-shutdown-time-seconds 3 true",
            "(3) must be",
        ),
        ("-np 3 -H localhost:2 true", "3 processes were asked for, but the hosts have only 2 slots"),
        ("-np 1 -H localhost:two true", "'localhost:two' is not a host"),
        ("-np 1 -H localhost:0 true", "'localhost:0' is not a host"),
        ("-np 1 --hosts=-v:1 true", "'-v:1' is not a host"),
        ("-np 1 -H localhost:1 --hostfile h true", "not allowed with argument -H"),
        ("-np 1 -hostfile /no/such/file true", "cannot read the host file '/no/such/file'"),
        ("-np 1 -i /no/such/key true", "'/no/such/key' does not exist"),
    ],
)
def test_a_bad_flag_is_named(capsys, line, message):
    assert message in refusal(capsys, line)


@pytest.mark.parametrize(
    "flag",
    [
        "--max-np 4",
        "--max-num-proc 4",
        "--slots-per-host 2",
        "--reset-limit 3",
        "--blacklist-cooldown-range 1 9",
        "--elastic-timeout 60",
    ],
)
def test_elastic_flags_need_an_elastic_job(capsys, flag):
    assert "need --min-np or --host-discovery-script" in refusal(capsys, f"-np 2 {flag} true")


def test_hosts_are_filled_in_order(tmp_path):
    expected = [Host("a", range(2)), Host("me@b.example", range(2, 3)), Host("fd00::1", range(3, 4))]
    assert place_ranks(4, "a:2, me@b.example,[fd00::1]:4,unused:8") == expected
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# hosts\r\na\r\n\r\na slots=1 max_slots=4 # again\nme@b.example:1\n[fd00::1]\tslots = 4"
    )
    assert place_ranks(4, hostfile=tmp_path / "hosts") == expected
    (tmp_path / "hosts").write_text("a slots=1\nb cores=2\n")
    with pytest.raises(ValueError, match="line 2: 'b cores=2'"):
        place_ranks(1, hostfile=tmp_path / "hosts")


def test_a_name_that_resolves_to_this_machine_needs_no_ssh(monkeypatch):
    def lookup(name, port):
        if name == "alias":
            raise socket.gaierror(socket.EAI_NONAME, "only ssh knows it")
        return [(socket.AF_INET, 0, 0, "", ("127.0.0.1" if name == "here.example" else "127.0.0.2", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    names = ["here.example", "there.example", "alias", "other@here.example"]
    assert [Host(name, range(1)).is_this_machine for name in names] == [True, False, False, False]


def test_cross_ranks_count_the_hosts_that_have_that_local_rank():
    names = ["HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE"]
    places = ["".join(rank[name] for name in names) for rank in rank_variables(["a", "b", "b", "c", "c"])]
    assert places == ["0103", "0213", "1202", "0223", "1212"]
