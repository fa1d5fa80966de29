"""The parameters that change the training loop."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import roundel
import roundel.torch
from roundel.spark.common.store import LocalStore
from support.estimators import MOMENTUM, RATE, Witness, assert_same_weights, make_rows, settings


def loss_on(model, rows):
    x, y = (torch.tensor(rows[name].tolist()) for name in "xy")
    return nn.functional.mse_loss(model(x).flatten(), y)


def test_passes_run_on_across_epochs_and_each_is_exact(tmp_path):
    rows, witness = make_rows(30).assign(held_out=[False] * 21 + [True] * 9), Witness(tmp_path)
    steps = {"train_steps_per_epoch": 2, "validation_steps_per_epoch": 1, "val_batch_size": 2}

    roundel.TorchEstimator(**witness.settings(epochs=3, validation="held_out", **steps)).fit(rows)

    batches = witness.global_batches()
    first, second = ([i for ids in one_pass for i in ids] for one_pass in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second
    assert witness.ids("validation") == list(range(21, 30))


@pytest.mark.parametrize("custom", [False, True], ids=["built in", "train_minibatch_fn"])
def test_accumulation_over_uneven_ranks_applies_the_remainder(custom):
    def minibatch(model, optimizer, transform_outputs, loss_fn, inputs, labels, weights, passes, index):
        """As Horovod's programs write it: an update waits for the next batch, or for the end of the epoch."""
        assert len(inputs[0]) == 1
        if index % passes == 0:
            if index > 0:
                optimizer.step()
            optimizer.zero_grad()
        outputs, labels = transform_outputs(model(*inputs), labels)
        loss = loss_fn(outputs, labels, weights) / passes
        loss.backward()
        return outputs, loss

    # Five steps of one row on each rank, and rank 1 has none left for the last.
    rows = make_rows(9)
    keywords = settings(batch_size=1, backward_passes_per_step=2, epochs=2, shuffle=False, scale_lr=False)
    keywords |= {"train_minibatch_fn": minibatch if custom else None, "metrics": [[lambda _, y: y.mean()]]}
    parts = roundel.run_on_dataframe(
        lambda shard: [batch["id"].tolist() for batch in shard.loader(1, ["id"], format="numpy")],
        rows,
        num_proc=2,
    )

    fitted = roundel.TorchEstimator(**keywords).fit(rows)

    model, optimizer = keywords["model"], keywords["optimizer"]
    batches = [rows.loc[first + second] for first, second in zip(*parts, strict=True)]
    for entry in fitted.getHistory():
        loss_sum = 0
        for update in (batches[:2], batches[2:4], batches[4:]):
            optimizer.zero_grad()
            for batch in update:
                (loss := loss_on(model, batch) / 2).backward()
                loss_sum += 2 * loss.item() * len(batch)
            optimizer.step()
        assert entry["train"]["loss"] == pytest.approx(loss_sum / 9, rel=1e-5)
        assert entry["train"]["all_metrics"] == [{"group_0_y": pytest.approx(rows["y"].mean(), rel=1e-5)}]
    assert_same_weights(fitted.getModel(), model)


def test_a_row_transform_a_constructed_loss_and_compression(tmp_path):
    def decode(row):
        return {"x": np.frombuffer(row["x"], np.float64), "y": float(row["y"])}

    def make_loss(model, **others):
        assert others["label_columns"] == ["y"]
        return lambda output, label: nn.functional.mse_loss(output, label) + model.weight.square().sum()

    class Noted(roundel.torch.Compression.fp16):
        @staticmethod
        def compress(tensor):
            (tmp_path / "compressed").touch()
            return roundel.torch.Compression.fp16.compress(tensor)

    rows = make_rows(7)
    encoded = pd.DataFrame({"x": [np.array(x).tobytes() for x in rows["x"]], "y": rows["y"].map(repr)})
    keywords = settings(loss=None, loss_constructors=[make_loss], transformation_fn=decode, scale_lr=False)

    fitted = roundel.TorchEstimator(**keywords, gradient_compression=Noted).fit(encoded)

    model = keywords["model"]
    (loss_on(model, rows) + model.weight.square().sum()).backward()
    keywords["optimizer"].step()
    assert_same_weights(fitted.getModel(), model, atol=2e-4, rtol=0)
    assert (tmp_path / "compressed").exists()
    assert fitted.setTransformInput("prepared").transform(rows)["y__output"].dtype == np.float64


@pytest.mark.parametrize(
    ("make", "interval"),
    [
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=8), "step"),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0), "epoch"),
    ],
    ids=["each step", "on a plateau"],
)
def test_a_scheduler_sets_rates_that_are_then_scaled(tmp_path, capfd, make, interval):
    rows, witness = make_rows(16), Witness(tmp_path)
    keywords = witness.settings(epochs=4, lr_scheduler_interval=interval)

    fitted = roundel.TorchEstimator(**keywords, lr_scheduler=make(keywords["optimizer"])).fit(rows)

    alone = copy.deepcopy(witness.model)
    optimizer = torch.optim.SGD(alone.parameters(), lr=RATE, momentum=MOMENTUM)
    scheduler, (group,) = make(optimizer), optimizer.param_groups
    for step, ids in enumerate(witness.global_batches()):
        optimizer.zero_grad()
        loss_on(alone.layers, rows.loc[ids]).backward()
        group["lr"] *= 2
        optimizer.step()
        group["lr"] /= 2
        if interval == "step":
            scheduler.step()
        elif step % 2:
            scheduler.step(fitted.getHistory()[step // 2]["train"]["loss"])
    assert_same_weights(fitted.getModel(), alone)
    assert fitted.getOptimizer().param_groups[0]["lr"] == group["lr"] < RATE / 2
    assert capfd.readouterr().err == ""


def test_all_ranks_stop_on_one_global_figure_and_keep_the_best_epoch(tmp_path):
    # Rank 0's figure only rises and rank 1's only falls. Their mean is 5, 4, 4.5, and then 4.25.
    figures, epochs = [[0, 1, 3, 4], [10, 7, 6, 4.5]], []

    def figure(output, label):
        return figures[roundel.torch.rank()][len(epochs)]

    def note(model, entry):
        epochs.append(entry["epoch"])
        torch.save(model.state_dict(), tmp_path / f"{roundel.torch.rank()}-{len(epochs)}")

    keywords = settings(metrics=[[figure]], monitor="group_0_y", early_stopping_patience=1, keep_best=True)
    keywords |= {"epochs": 9, "validation": 0.5, "callbacks": [note], "store": tmp_path, "run_id": "run"}

    fitted = roundel.TorchEstimator(**keywords).fit(make_rows(8))

    assert [entry["validation"]["all_metrics"][0]["group_0_y"] for entry in fitted.getHistory()] == [
        5,
        4,
        4.5,
    ]
    best = torch.load(tmp_path / "1-2")
    torch.testing.assert_close(fitted.getModel().state_dict(), best, rtol=0, atol=0)
    checkpoint = torch.load(tmp_path / "runs" / "run" / "checkpoint", weights_only=True)
    torch.testing.assert_close(checkpoint["model"], torch.load(tmp_path / "1-3"), rtol=0, atol=0)
    assert json.loads(checkpoint["roundel"])["epochs"] == 3

    epochs += [0, 1, 2]
    resumed = roundel.TorchEstimator(**keywords).fit(make_rows(8))

    assert len(resumed.getHistory()) == 1
    torch.testing.assert_close(resumed.getModel().state_dict(), best, rtol=0, atol=0)


def test_fit_on_parquet(tmp_path):
    rows, store, witness = make_rows(9), LocalStore(tmp_path), Witness(tmp_path / "notes")
    estimator = roundel.TorchEstimator(**witness.settings(store=store, validation="any"))
    for part, path in [(rows[:6], store.get_train_data_path()), (rows[6:], store.get_val_data_path())]:
        with pytest.raises(ValueError, match=f"no Parquet files at {path}"):
            estimator.fit_on_parquet()
        store.write_text(f"{path}/_SUCCESS", "")
        part.to_parquet(f"{store.get_localized_path(path)}/rows.parquet")

    fitted = estimator.fit_on_parquet({"epochs": 2})

    witness.assert_equals_one_process(fitted, rows[:6], RATE * 2)
    assert witness.ids("validation") == [6, 6, 7, 7, 8, 8]
    assert estimator.getEpochs() == 1

    # Nothing is remembered of the files that were there before, nor of the columns that were chosen.
    rows, witness = make_rows(21), Witness(tmp_path / "later notes")
    others = rows.assign(y=0.0, z=rows["y"])
    others.to_parquet(f"{store.get_localized_path(store.get_train_data_path())}/rows.parquet")
    fitted = roundel.TorchEstimator(**witness.settings(store=store, label_cols=["z"])).fit_on_parquet()
    witness.assert_equals_one_process(fitted, rows, RATE * 2)
