"""Horovod's elastic scenarios, under the launcher. Hosts A and B are two names of this machine."""

import json
import shlex

import pytest

import roundel
from support import elastic_program, forked_workers
from support.launching import free_port, roundel_run
from support.sshd import running_sshd

A, B, BY_SSH = "localhost", "127.0.0.1", "127.0.0.2"
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def launch(tmp_path):
    def run(*flags, listed=f"{A}:2\n{B}:2", **program):
        (tmp_path / "hosts").write_text(program.get("hosts", [listed])[0])
        where = (
            []
            if "-H" in flags
            else ["--host-discovery-script", f"cat {shlex.quote(str(tmp_path / 'hosts'))}"]
        )
        command = forked_workers.python(), "-P", elastic_program.__file__, tmp_path, json.dumps(program)
        done = roundel_run(*where, *flags, *command)
        lines = (line.partition("<stdout>:")[2] for line in done.stdout.splitlines())
        return done, sorted(map(json.loads, lines), key=lambda result: result["rank"])

    return run


def moving(other, slots):
    return {
        "hosts": [f"{A}:{slots}", f"{A}:{slots}\n\n{other}\n{other}", other],
        "sizes": [slots, 2 * slots, slots],
    }


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=exhaustive)])
def test_hosts_come_and_go_over_ssh(launch, slots, tmp_path_factory, monkeypatch):
    with running_sshd(tmp_path_factory.mktemp("sshd"), BY_SSH, free_port(BY_SSH)) as sshd:
        monkeypatch.setenv("PATH", sshd.path)
        done, results = launch(
            "-np", slots, "--slots", slots, "--reset-limit", 2, *sshd.flags, **moving(BY_SSH, slots)
        )
    assert done.returncode == 0, done.stderr
    assert [each["started"] for each in results] == [[BY_SSH, slots + rank] for rank in range(slots)]
    assert (results[0]["sizes"], results[0]["entries"]) == ([slots, 2 * slots, slots], 3)
    assert results[0]["resets"] == [2 * slots, slots]


@exhaustive
def test_a_change_past_the_reset_limit_fails_the_job(launch):
    done, _ = launch("-np", 1, "--slots", 1, "--reset-limit", 1, **moving(B, 1))
    assert done.returncode == 1
    assert "reset limit of 1" in done.stderr


@pytest.mark.parametrize(
    ("how", "flags"),
    [
        ("kill", ["-H", f"{A}:2,{B}:2"]),
        *(
            pytest.param(*each, marks=exhaustive)
            for each in [("raise", []), ("kill", []), ("raise", ["-H", f"{A}:2,{B}:2"])]
        ),
    ],
)
def test_the_failure_of_rank_0_bans_its_host(launch, how, flags):
    done, results = launch("-np", 4, "--min-np", 2, *flags, fail=[[], [0], []], how=how)
    assert done.returncode == 0, done.stderr
    assert [each["started"] for each in results] == [[B, 2], [B, 3]]
    assert (results[0]["sizes"], results[0]["entries"]) == ([4, 2, 2], 2)


@exhaustive
@pytest.mark.parametrize(("least", "failing"), [(2, [0, 1, 2, 3]), (2, [0, 2]), (4, [3])])
def test_too_many_failures_fail_the_job(launch, least, failing):
    done, _ = launch("-np", 4, "--min-np", least, "--elastic-timeout", 10, fail=[[], failing, []])
    assert done.returncode == 1
    assert "the first to fail was " in done.stderr.splitlines()[-1]


@exhaustive
def test_a_host_comes_back_after_its_cooldown(launch):
    flags = "-np", 4, "--min-np", 2, "--blacklist-cooldown-range", 1, 2
    done, results = launch(*flags, fail=[[], [3], []], sizes=[4, 2, 4])
    assert done.returncode == 0, done.stderr
    assert [each["sizes"] for each in results] == [[4, 2, 4]] * 4


@exhaustive
def test_the_end_of_a_worker_that_is_no_longer_listed_does_not_count(launch):
    flags = "-np", 2, "--min-np", 1, "--slots", 1
    done, results = launch(*flags, hosts=[f"{A}\n{B}", A, A], fail=[[], [1], []], how="kill")
    assert (done.returncode, results[0]["sizes"]) == (0, [2, 1, 1]), done.stderr
    for last in (A, ""):
        done, results = launch(*flags, listed=f"{A}\n{B}", last=last)
        assert (done.returncode, len(results)) == (0, 2), done.stderr


@exhaustive
def test_a_newcomer_joins_a_group_that_is_too_small_for_a_process_set(launch):
    hosts, sizes = [f"{A}:3", f"{A}:1", f"{A}:2"], [3, 1, 2]
    done, results = launch("-np", 3, "--min-np", 1, hosts=hosts, sizes=sizes, sets=[[0, 2]])
    assert (done.returncode, results[0]["sizes"]) == (0, sizes), done.stderr


def test_run_returns_the_results_of_the_last_group(tmp_path, monkeypatch):
    forked_workers.use(monkeypatch)
    program = {"folder": str(tmp_path), "fail": [[], [0], []]}
    results = roundel.run(elastic_program.train, (), program, 2, min_num_proc=1, hosts=f"{A},{B}")
    assert [(each["started"], each["sizes"]) for each in results] == [([B, 1], [2, 1, 1])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_num_proc": 1, "hosts": "localhost:2"}, "needs two hosts"),
        ({"min_num_proc": 2}, "must be from the least, 2"),
        ({"host_discovery_script": "echo no >&2; exit 3"}, "exited with status 3: no"),
        ({"host_discovery_script": "echo a"}, "gives 'a' no slots"),
        ({"host_discovery_script": "echo -oProxyCommand=x:1"}, "is not a host"),
        ({"host_discovery_script": "true", "cooldown_range": (0, 5)}, "cooldown range"),
        ({"max_num_proc": 2}, "need min_num_proc or a script"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        roundel.run(print, **options)
