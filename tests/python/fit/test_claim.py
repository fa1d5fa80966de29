"""One fit at a time under a run_id."""

import concurrent.futures
import signal
import subprocess
import sys
import threading

import pytest

import roundel
from roundel._fit.stores.run_folder import CheckpointFile
from support.estimators import make_rows, settings
from support.watching import wait_until

HOLDER = """
import sys
from roundel._fit.stores.run_folder import CheckpointFile
file = CheckpointFile.of(sys.argv[1], "run")
with file.claimed():
    print(flush=True)
    input()
    file.write(b"late", None)
"""


def hidden_files(folder):
    return sorted(path.name for path in folder.rglob(".*"))


def test_a_second_fit_is_refused_while_the_first_runs(tmp_path):
    def waits(model, entry):
        (tmp_path / "training").touch()
        wait_until(lambda: (tmp_path / "go").exists(), timeout=120)

    run = {"store": tmp_path / "store", "run_id": "run", "num_proc": 1}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(roundel.TorchEstimator(**settings(**run, callbacks=[waits])).fit, make_rows(8))
        try:
            wait_until(lambda: first.done() or (tmp_path / "training").exists(), timeout=120)
            with pytest.raises(
                ValueError, match=r"another fit is running under run_id 'run', in process \d+"
            ):
                roundel.TorchEstimator(**settings(**run)).fit(make_rows(8))
        finally:
            (tmp_path / "go").touch()
        assert len(first.result().getHistory()) == 1
    assert hidden_files(tmp_path) == []


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_of_fits_that_start_together_exactly_one_runs(tmp_path, scheme):
    count, refused = 4, []
    together = threading.Barrier(count)

    def fit():
        file = CheckpointFile.of(f"{scheme}://{tmp_path}", "run")
        together.wait()
        try:
            with file.claimed():
                wait_until(lambda: len(refused) == count - 1, timeout=60)
        except ValueError as error:
            refused.append(error)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        for future in [pool.submit(fit) for _ in range(count)]:
            future.result()
    assert len(refused) == count - 1


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_silent_fit_loses_its_claim_and_cannot_write(tmp_path, monkeypatch, fate):
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "1")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "\n"
            holder.send_signal(fate)
            with (file := CheckpointFile.of(tmp_path, "run")).claimed():
                file.write(b"new", None)
                holder.send_signal(signal.SIGCONT)
                _, said = holder.communicate("\n")
                assert file.read() == b"new"
        finally:
            holder.kill()
    assert ("another fit took it over" in said) == (fate == signal.SIGSTOP)
    assert hidden_files(tmp_path) == []
