"""Fits that lose workers, and what a later fit may not change."""

import os
import signal
import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from torch import nn

import roundel
from support.estimators import Witness, assert_same_weights, make_rows, settings
from support.watching import wait_until


def dying(folder, *plan):
    """Return a loss that kills a rank at its nth call in the kth attempt, for each (rank, n) in `plan`."""
    calls = []

    def loss(output, label):
        calls.append(len(list(folder.glob("died*"))))
        attempt = calls[0]  # later, a peer may have died in this same one
        if plan[attempt : attempt + 1] == ((int(os.environ["HOROVOD_RANK"]), len(calls)),):
            (folder / f"died{attempt}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.mse_loss(output, label)

    return loss


def restless(**changes):
    """Settings with every kind of state that a restart needs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    own = {"optimizer": optimizer, "lr_scheduler": scheduler, "lr_scheduler_interval": "step"}
    own |= {
        "backward_passes_per_step": 2,
        "validation": 0.1,
        "keep_best": True,
        "epochs": 2,
        "random_seed": 3,
    }
    return settings(model, **own | changes)


def test_two_losses_without_a_store_on_a_stream_change_nothing(tmp_path, capsys):
    rows = pa.Table.from_pandas(make_rows(61))  # seven training steps and one of validation
    calm = roundel.TorchEstimator(**restless()).fit(rows)
    recovering = restless(loss=dying(tmp_path, (1, 6), (0, 7)), max_restarts=2, checkpoint_every_n_steps=3)

    fitted = roundel.TorchEstimator(**recovering).fit(rows.to_reader())

    first, second = (line for line in capsys.readouterr().err.splitlines() if "Restart" in line)
    assert first.startswith("roundel: rank 1 ")
    assert first.endswith("Restart 1 of 2, after 0 epoch(s) and 4 step(s)")
    assert second.startswith("roundel: rank 0 ")
    assert_same_weights(fitted.getModel(), calm.getModel(), rtol=0, atol=0)
    assert fitted.getHistory() == calm.getHistory()


@pytest.mark.exhaustive
def test_past_max_restarts_the_loss_is_raised_and_a_new_fit_finishes_the_epoch(tmp_path):
    rows, run = make_rows(61), {"store": tmp_path, "run_id": "run", "checkpoint_every_n_steps": 2}
    losing = restless(loss=dying(tmp_path, (0, 3), (1, 3)), max_restarts=1, **run)
    (tmp_path / "runs" / "run").mkdir(parents=True)
    for left in (".partial-of-a-killed-writer", ".fitting-of-a-killed-driver"):
        (tmp_path / "runs" / "run" / left).touch()
    with pytest.raises(roundel.WorkerError, match=r"^rank 1 "):
        roundel.TorchEstimator(**losing).fit(rows)
    assert not list(tmp_path.rglob(".*"))

    resumed, calm = (roundel.TorchEstimator(**restless(**more)).fit(rows) for more in (run, {}))

    assert_same_weights(resumed.getModel(), calm.getModel(), rtol=0, atol=0)
    assert resumed.getHistory() == calm.getHistory()


@pytest.mark.parametrize(("limit", "goes_on"), [("20kB", True), ("40kB", False)])
def test_spilled_rows_resume_within_an_epoch_only_in_the_same_order(tmp_path, monkeypatch, limit, goes_on):
    rows, calls = make_rows(4000), []

    def fails_in_the_third_step(output, label):
        calls.append(None)
        assert len(calls) < 3, "planned"
        return nn.functional.mse_loss(output, label)

    run = {"store": tmp_path, "run_id": "run", "checkpoint_every_n_steps": 2, "batch_size": 500}
    before, after = Witness(tmp_path / "before"), Witness(tmp_path / "after")
    monkeypatch.setenv("ROUNDEL_MEMORY_LIMIT", "20kB")
    with pytest.raises(roundel.WorkerError, match="planned"):
        roundel.TorchEstimator(**before.settings(loss=fails_in_the_third_step, **run)).fit(rows)
    monkeypatch.setenv("ROUNDEL_MEMORY_LIMIT", limit)
    roundel.TorchEstimator(**after.settings(**run)).fit(rows)

    epoch = before.global_batches() * goes_on + after.global_batches()
    assert sorted(i for ids in epoch for i in ids) == list(range(4000))


def test_a_scratch_folder_goes_with_a_killed_process():
    program = """
import os, signal
from roundel._fit.scratch import scratch_folder
with scratch_folder() as folder:
    open(f"{folder}/log", "w").close()
    print(folder, flush=True)
    os.killpg(0, signal.SIGKILL)
"""
    killed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, start_new_session=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    wait_until(lambda: not os.path.exists(killed.stdout.strip()), timeout=20)
