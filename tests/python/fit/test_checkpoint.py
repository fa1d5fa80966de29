"""Checkpoints: their format, how they reach the store, and resuming from them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import roundel
from roundel._fit.reports.history import Log
from roundel.spark.common.store import FilesystemStore, LocalStore
from support.estimators import RATE, Witness, assert_same_weights, make_rows, settings

# Linear(3, 1) and SGD with momentum, after two epochs on two ranks with seed 7.
FIXTURE = Path(__file__).parents[2] / "fixtures" / "torch-checkpoint-1.pt"


def load(checkpoint):
    return torch.load(io.BytesIO(checkpoint), weights_only=True)


def position(**fields):
    return {"format": 2, "step": 0} | fields


def position_in(checkpoint):
    record = json.loads(checkpoint["roundel"])
    return {key: record[key] for key in ("format", "step", "seed", "epochs", "passes", "pass_steps")}


def with_a_weight_changed(checkpoint):
    weight = load(checkpoint)["model"]["weight"].numpy().tobytes()
    return checkpoint.replace(weight, weight[::-1])


def saved(contents):
    file = io.BytesIO()
    torch.save(contents, file)
    return file.getvalue()


def place(folder, checkpoint):
    """Make `checkpoint` that of the run "run" in a store at `folder`."""
    path = folder / "runs" / "run" / "checkpoint"
    path.parent.mkdir(parents=True)
    path.write_bytes(checkpoint)
    return path


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    rows, model = make_rows(30), nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=np.float64(RATE))  # as from a grid of rates
    keywords = settings(model, optimizer=optimizer, validation=0.3, random_seed=5, store=LocalStore(tmp_path))
    keywords |= {
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [5], gamma=0.5),
        "lr_scheduler_interval": "step",
        "train_steps_per_epoch": 4,  # a pass has three
        "validation_steps_per_epoch": 1,  # and here two
    }

    unbroken = roundel.TorchEstimator(**keywords, epochs=3).fit(rows)
    first = roundel.TorchEstimator(**keywords).fit(rows)
    resumed = roundel.TorchEstimator(**keywords, epochs=2, run_id=first.getRunId()).fit(rows)

    assert_same_weights(resumed.getModel(), unbroken.getModel(), rtol=0, atol=0)
    assert resumed.getHistory() == [entry | {"epoch": i} for i, entry in enumerate(unbroken.getHistory()[1:])]
    files = {tmp_path / "runs" / fitted.getRunId() / "checkpoint" for fitted in (unbroken, resumed)}
    assert {path for path in tmp_path.rglob("*") if path.is_file() and path.parent.name != "logs"} == files
    assert len(files) == 2
    for file in files:
        checkpoint = load(file.read_bytes())
        assert position_in(checkpoint) == position(seed=5, epochs=3, passes=4, pass_steps=3)
        assert checkpoint["optimizer"]["param_groups"][0]["lr"] == RATE / 2
        model.load_state_dict(checkpoint["model"])
        assert_same_weights(model, resumed.getModel(), rtol=0, atol=0)

    logs = EventAccumulator(str(tmp_path / "runs" / resumed.getRunId() / "logs")).Reload()
    for tag, side in [("train/loss", "train"), ("val/loss", "validation")]:
        expected = [(entry["epoch"], pytest.approx(entry[side]["loss"])) for entry in unbroken.getHistory()]
        assert sorted((event.step, event.value) for event in logs.Scalars(tag)) == expected


def test_the_logs_of_fits_in_one_second_are_read_in_order(tmp_path):
    for epoch in range(10):
        entry = {"epoch": 0, "train": {"loss": 1.0, "all_metrics": []}}
        Log(LocalStore(tmp_path), str(tmp_path), epoch).add(entry)
    assert [each.step for each in EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")] == [
        *range(10)
    ]


@pytest.mark.oldest
def test_a_scheduler_that_counts_its_milestones_resumes(tmp_path, capsys):
    keywords = settings(store=tmp_path, run_id="run", epochs=2, verbose=1)
    optimizer, kinds = keywords["optimizer"], torch.optim.lr_scheduler
    phases = [kinds.LinearLR(optimizer), kinds.MultiStepLR(optimizer, [1], gamma=0.5)]
    estimator = roundel.TorchEstimator(**keywords, lr_scheduler=kinds.SequentialLR(optimizer, phases, [3]))

    estimator.fit(make_rows(8))
    assert "resuming" not in capsys.readouterr().err
    resumed = estimator.fit(make_rows(8))

    assert resumed.getOptimizer().param_groups[0]["lr"] == pytest.approx(RATE / 2)
    assert "resuming from the run's checkpoint, after 2 epoch(s)" in capsys.readouterr().err


def test_a_drawn_seed_keeps_the_validation_rows_apart_on_resuming(tmp_path):
    witness = Witness(tmp_path / "notes")
    for ranks in (1, 2):
        keywords = witness.settings(validation=0.5, store=tmp_path, run_id="run", num_proc=ranks)
        roundel.TorchEstimator(**keywords).fit(make_rows(60))

    trained, validated = witness.ids("train"), witness.ids("validation")
    assert sorted(trained + validated) == sorted([*range(60)] * 2)
    assert not set(trained) & set(validated)


@pytest.mark.parametrize("scheme", ["file", "memory"], ids=["shared", "only the driver sees it"])
def test_finished_epochs_survive_a_failure(tmp_path, scheme):
    steps = []

    def fails_in_the_third_epoch(output, label):
        steps.append(None)
        if len(steps) == 3 and roundel.torch.rank() == 1:
            raise ArithmeticError("on purpose")
        return nn.functional.mse_loss(output, label)

    store = FilesystemStore(f"{scheme}://{tmp_path}")
    keywords = settings(loss=fails_in_the_third_epoch, epochs=5, store=store, run_id="run")
    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1.*ArithmeticError: on purpose"):
        roundel.TorchEstimator(**keywords).fit(make_rows(8))

    (path,) = store.get_checkpoints("run", suffix="")
    assert json.loads(load(store.read(path))["roundel"])["epochs"] == 2


@pytest.mark.parametrize(
    ("spoil", "ranks", "message"),
    [
        (lambda loss: loss * np.nan, 2, "^rank 1 .*the loss is nan at step 1 of epoch 2"),
        (lambda loss: (loss * 0).sqrt(), 1, "^rank 0 .*'weight' is not finite after step 1 of epoch 2"),
    ],
    ids=["loss", "gradient"],
)
def test_what_is_not_finite_never_replaces_a_checkpoint(tmp_path, spoil, ranks, message):
    steps = []

    def loss(output, label):
        steps.append(None)
        sound = nn.functional.mse_loss(output, label)
        return spoil(sound) if len(steps) == 2 and roundel.torch.rank() == ranks - 1 else sound

    keywords = settings(loss=loss, epochs=3, store=tmp_path, run_id="run", num_proc=ranks)
    with pytest.raises(roundel.WorkerError, match=message):
        roundel.TorchEstimator(**keywords).fit(make_rows(4))

    checkpoint = load((tmp_path / "runs" / "run" / "checkpoint").read_bytes())
    assert json.loads(checkpoint["roundel"])["epochs"] == 1
    assert checkpoint["model"]["weight"].isfinite().all()


def test_format_1_is_resumed(tmp_path):
    path, old, rows = place(tmp_path, FIXTURE.read_bytes()), load(FIXTURE.read_bytes()), make_rows(8)
    keywords = settings(store=tmp_path, run_id="run", num_proc=1, batch_size=8)

    fitted = roundel.TorchEstimator(**keywords).fit(rows)

    model, optimizer = keywords["model"], keywords["optimizer"]
    model.load_state_dict(old["model"])
    optimizer.load_state_dict(old["optimizer"])
    x, y = (torch.tensor(rows[name].tolist()) for name in "xy")
    nn.functional.mse_loss(model(x).flatten(), y).backward()
    optimizer.step()
    assert_same_weights(fitted.getModel(), model)
    assert position_in(load(path.read_bytes())) == position(seed=7, epochs=3, passes=3, pass_steps=1)


def test_format_1_says_that_its_split_is_lost_and_forgets_its_best_figure(tmp_path):
    old = load(FIXTURE.read_bytes())
    best = {"figure": "min validation loss", "value": 0.0, "epochs": 1, "model": old["model"]}
    path = place(tmp_path, saved(old | {"best": best}))
    keywords = settings(store=tmp_path, run_id="run", num_proc=1, validation=0.5, keep_best=True)

    with pytest.warns(UserWarning, match="format 1.*the best figure starts afresh"):
        fitted = roundel.TorchEstimator(**keywords).fit(make_rows(40))

    assert load(path.read_bytes())["best"]["value"] == fitted.getHistory()[0]["validation"]["loss"]
    assert not torch.equal(fitted.getModel().weight, old["model"]["weight"])


@pytest.mark.parametrize(
    ("spoil", "changes", "cause"),
    [
        (lambda good: good[:200], {}, "damaged"),
        (with_a_weight_changed, {}, "damaged: the checksum"),
        (lambda good: b"", {}, "damaged"),
        (lambda good: saved(load(good) | {"model": nn.Linear(3, 1)}), {}, "more than tensors"),
        (lambda good: saved({"model": load(good)["model"]}), {}, "not written by Roundel"),
        (lambda good: saved(load(good) | {"roundel": '{"format": 3}'}), {}, "format 3"),
        (bytes, {"model": nn.Linear(3, 2), "loss": lambda *_: 0}, "size mismatch"),
        (bytes, {"optimizer": torch.optim.Adam(nn.Linear(3, 1).parameters())}, "SGD, not Adam"),
    ],
)
def test_a_checkpoint_that_cannot_be_resumed_is_left_alone(tmp_path, spoil, changes, cause):
    checkpoint = spoil(FIXTURE.read_bytes())
    path = place(tmp_path, checkpoint)
    with pytest.raises(ValueError, match=f"(?s)cannot resume from .*runs/run/checkpoint.*{cause}"):
        roundel.TorchEstimator(**settings(store=tmp_path, run_id="run", **changes)).fit(make_rows(8))
    assert path.read_bytes() == checkpoint


def test_a_store_that_cannot_be_written_fails_before_training(tmp_path):
    (tmp_path / "runs").write_text("a file where the folder should be")
    with pytest.raises(OSError, match=f"the store .*{tmp_path}.* failed.*runs"):
        roundel.TorchEstimator(**settings(store=tmp_path)).fit(make_rows(8))
