"""Elastic fits on local processes."""

import functools
import os
import signal

import pytest

import roundel
from roundel._data.holdings import Holdings
from roundel._job import elastic_job
from support import noisy

ROWS = noisy.make_rows()
KILL, STOP, TERM = signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM


@functools.cache
def expected():
    return noisy.bits(noisy.torch_estimator(num_proc=1).fit(ROWS))


@pytest.mark.parametrize(
    ("num_proc", "plan", "said"),
    [
        pytest.param(
            (3, 3), {0: (7, TERM), 1: (7, TERM)}, "worker 1 has left", id="two leave, below the least"
        ),
        pytest.param(
            (1, 3), {0: (7, KILL), 1: (7, KILL)}, "worker 0 died", id="both copies of some rows are lost"
        ),
        pytest.param(
            (1, 2), {0: (30, STOP)}, "worker 0 is frozen", id="frozen", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_survivors_keep_their_processes_and_end_with_the_same_bits(
    num_proc, plan, said, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "3" if "frozen" in said else "60")
    strike, epochs = noisy.Strike(tmp_path, plan), []
    fitted = noisy.torch_estimator(num_proc=num_proc, augment=strike, on_epoch_end=epochs.append).fit(ROWS)
    assert noisy.bits(fitted) == expected()
    assert epochs == fitted.getHistory()
    assert len(strike.ran()) == len(set(strike.ran()))
    errors = capsys.readouterr().err
    assert said in errors
    assert "Restart" not in errors


def test_below_the_least_it_waits_and_then_raises_with_its_checkpoint_intact(tmp_path, monkeypatch):
    def no_more(task, placement, **parts):
        return start(task, placement, **parts) if parts else 1 / 0

    start = roundel._engines.local.crew.TaskCrew
    monkeypatch.setattr("roundel._engines.local.crew.TaskCrew", no_more)
    monkeypatch.setattr("roundel._engines.local.crew.settings.start_timeout", lambda default=1.0: default)
    run = {"store": tmp_path, "run_id": "run"}
    with pytest.raises(TimeoutError, match=r"needs 2 worker\(s\), and has 1 after 1 s.*worker 1, which died"):
        noisy.torch_estimator(num_proc=(2, 2), augment=noisy.Strike(tmp_path, {1: (30, KILL)}), **run).fit(
            ROWS
        )
    assert noisy.bits(noisy.torch_estimator(num_proc=1, **run).fit(ROWS)) == expected()


@pytest.mark.exhaustive
def test_newcomers_that_die_as_they_join_do_not_prolong_the_wait(monkeypatch):
    def serve(ticket, fn, *shard):
        if not shard:
            Holdings.move = lambda *_: os.kill(os.getpid(), KILL)
        elastic_job.serve(ticket, fn, *shard)

    def strike(batch):
        return os.kill(os.getpid(), KILL) if os.environ["RANK"] == "1" else batch

    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "8")
    monkeypatch.setattr(elastic_job, "serve", serve)
    with pytest.raises(TimeoutError, match=r"needs 2 worker\(s\), and has 1 after 8 s"):
        noisy.torch_estimator(num_proc=(2, 2), augment=strike).fit(ROWS)


def test_an_exception_ends_it_and_so_does_a_row_that_kills_every_worker():
    def fails(batch):
        assert os.environ["RANK"] == "0", "no such thing"
        return batch

    with pytest.raises(roundel.WorkerError, match=r"^rank 1 failed: AssertionError: no such thing"):
        noisy.torch_estimator(num_proc=(1, 2), augment=fails).fit(ROWS)
    with pytest.raises(roundel.WorkerError, match="every worker that had the job's state is gone"):
        noisy.torch_estimator(num_proc=(1, 2), augment=lambda _: os.kill(os.getpid(), KILL)).fit(ROWS)
