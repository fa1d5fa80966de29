"""What a fit computes, and what it hands back."""

import sys

import cloudpickle
import lightning as L
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import roundel
from roundel.torch import Compression
from support.estimators import RATE, assert_same_weights, make_rows
from support.estimators import settings as plain_settings
from support.lit import Line, Steps, as_batch, fit, settings, train_alone

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
pytestmark = pytest.mark.usefixtures("forked")


class Witness(Line):
    def __init__(self, diary):
        super().__init__()
        self.diary = diary

    def training_step(self, batch, batch_idx):
        self.diary.write(batch["y"].tolist())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("count", "batch_size", "num_proc"),
    [(25, 4, 2), (1, 4, 2), (5, 1, 3), pytest.param(9, 4, 1, marks=pytest.mark.exhaustive)],
)
def test_it_equals_one_process_on_the_same_global_batches(diary, count, batch_size, num_proc):
    rows, given = make_rows(count), Witness(diary)
    fitted = fit(rows, given, batch_size=batch_size, num_proc=num_proc, epochs=2)
    # A rank without rows repeats a peer's batch.
    steps = [sorted({y for batch in step for y in batch}) for step in zip(*diary.by_rank(), strict=True)]
    assert sorted(y for step in steps for y in step) == sorted([*rows.y] * 2)
    batches = [as_batch(rows[rows.y.isin(step)]) for step in steps]
    assert_same_weights(fitted.getModel(), train_alone(given, batches, RATE * num_proc))
    assert_same_weights(given, Line())
    assert fitted.getHistory()["train_loss_epoch"] == pytest.approx(fitted.epoch_history[1]["train"]["loss"])
    assert fitted.getOptimizer().param_groups[0]["lr"] == RATE
    assert fitted.getOptimizer().state[fitted.getModel().layer.bias]["momentum_buffer"] != 0


@pytest.mark.parametrize("held_out", [1, 5])
@pytest.mark.oldest
def test_validation_is_exact(held_out):
    rows = make_rows(9).assign(held=lambda rows: rows.id < held_out)
    fitted = fit(rows, validation="held", batch_size=2, epochs=2, trainer_args={"num_sanity_val_steps": 1})
    expected = fitted.getModel().loss(as_batch(rows[rows.held])).item()
    assert fitted.getHistory()["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert fitted.epoch_history[1]["validation"] == {"all_metrics": [{"val_loss": pytest.approx(expected)}]}


def test_batches_keep_their_columns_types_and_transform_gives_forward_what_it_takes(diary):
    class Mixed(Line):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2**4, 1)

        def forward(self, x, ids):
            return self.layer(x) + self.table(ids)

        def training_step(self, batch, batch_idx):
            diary.write({name: [str(each.dtype), list(each.shape)] for name, each in batch.items()})
            return self(batch["x"].float(), batch["id"]).square().mean()

    rows = make_rows(8).assign(flag=True, weight=np.float32(1))
    columns = {"feature_cols": ["x", "id"], "input_shapes": [[-1, 3], [-1]], "label_cols": ["flag"]}
    fitted = fit(rows, Mixed(), **columns, label_shapes=[[-1, 1]], sample_weight_col="weight")
    assert diary.by_rank()[1][0] == {
        "x": ["torch.float64", [4, 3]],
        "id": ["torch.int64", [4]],
        "flag": ["torch.bool", [4, 1]],
        "weight": ["torch.float32", [4]],
    }
    assert fitted.getInputDtypes() == ["float32", "int64"]
    expected = fitted.getModel()(as_batch(rows)["x"].float(), torch.arange(8)).flatten()
    assert fitted.transform(rows.drop(columns="flag"))["flag__output"].tolist() == pytest.approx(
        expected.tolist()
    )


def test_a_transformation_makes_the_batches_and_a_module_needs_no_forward(diary):
    class Headless(L.LightningModule):
        def configure_model(self):
            if not hasattr(self, "layer"):
                self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            diary.write({name: str(each.dtype) for name, each in batch.items()})
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1 / self.trainer.estimated_stepping_batches)

    fitted = fit(
        make_rows(8),
        Headless(),
        input_dtypes=["float32"],
        transformation_fn=lambda row: row | {"big": row["y"] > 0},
        transformation_removed_fields=["y"],
    )
    assert diary.by_rank()[0] == [{"x": "torch.float32", "big": "torch.bool"}]
    assert fitted.getModel().layer.in_features == 3
    assert fitted.getOptimizer().param_groups[0]["params"][0] is next(fitted.getModel().parameters())
    with pytest.raises(NotImplementedError):
        fitted.transform(make_rows(2))


@pytest.mark.oldest
def test_lightning_1_hooks_run_in_their_order(diary):
    class Old(Steps, pl.LightningModule):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "rows": len(batch["y"])}

        def training_step_end(self, output):
            return output | {"ended": True}

        def training_epoch_end(self, outputs):
            diary.write([[each["rows"], each["ended"], each["loss"].requires_grad] for each in outputs])

        def validation_step(self, batch, batch_idx):
            return {"y": batch["y"]} if self.current_epoch else None

        def validation_epoch_end(self, outputs):
            diary.write(f"{len(outputs)} outputs")
            self.log("mean", torch.cat([each["y"] for each in outputs]).mean() if outputs else float("inf"))

        def on_validation_epoch_end(self):
            diary.write("module")

    class Noting(pl.Callback):
        pass

    names = [
        "on_init_start",
        "on_init_end",
        "on_epoch_start",
        "on_batch_start",
        "on_batch_end",
        "on_epoch_end",
    ]
    for name in [*names, "on_train_epoch_end"]:
        setattr(Noting, name, lambda self, *_, name=name: diary.write(name))

    rows = make_rows(11).assign(held=lambda rows: rows.id < 3)
    fitted = fit(rows, Old(), callbacks=[Noting()], validation="held", epochs=2)

    def epoch(outputs):
        training = ["on_epoch_start", "on_batch_start", "on_batch_end"]
        validation = ["on_epoch_start", f"{outputs} outputs", "module", "on_epoch_end"]
        return [*training, *validation, [[4, True, False]], "on_train_epoch_end", "on_epoch_end"]

    assert diary.by_rank() == [["on_init_start", "on_init_end", *epoch(0), *epoch(1)]] * 2
    assert fitted.epoch_history[0]["validation"]["all_metrics"] == [{"mean": float("inf")}]
    assert fitted.getHistory()["mean"] == pytest.approx(rows.y[:3].mean())
    assert callable(fitted.getModel().validation_epoch_end)


class Named(nn.Module):
    """Its arguments are in another order than the columns."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    def forward(self, id, x):
        return self.layer(x[:, 0]) + 0 * id[:, None]


@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_plain_module_gets_its_inputs_alike_in_fit_and_transform(by_keyword):
    rows = make_rows(12).assign(held=lambda rows: rows.id < 5)
    model = Named() if by_keyword else None
    columns = {"feature_cols": ["x", "id"], "input_shapes": [[-1, 1, 3], [-1]]} if by_keyword else {}
    given = plain_settings(model, validation="held", metrics=[[nn.functional.l1_loss]], **columns)
    if by_keyword:
        given |= {"loss": None, "loss_constructors": [lambda model: nn.MSELoss()]}
    fitted = roundel.LightningEstimator(**given).fit(rows)

    assert type(fitted.getModel()) is type(given["model"])
    errors = (fitted.transform(rows)["y__output"] - rows.y)[rows.held]
    assert fitted.getHistory()["val_loss"] == pytest.approx((errors**2).mean(), rel=1e-5)
    assert fitted.getHistory()["val_group_0_y"] == pytest.approx(errors.abs().mean(), rel=1e-5)
    alone = train_alone(Line(), [as_batch(rows[~rows.held])], 2 * RATE)
    assert_same_weights(getattr(fitted.getModel(), "layer", fitted.getModel()), alone.layer)


def test_compression_and_scale_lr_are_honoured():
    class Dropping(Compression.none):
        @staticmethod
        def decompress(tensor, context):
            return tensor.sign()

    fitted = fit(make_rows(8), gradient_compression=Dropping, scale_lr=False)
    moved = (fitted.getModel().layer.weight - Line().layer.weight).abs()
    assert moved.flatten().tolist() == pytest.approx([RATE] * 3, rel=1e-4)


def test_buffers_agree_before_validation(diary):
    class Normed(Line):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.BatchNorm1d(3), self.layer)

        def on_validation_start(self):
            diary.write(self.layer[0].running_mean.tolist())

    fitted = fit(make_rows(20), Normed().eval(), validation=0.2)
    assert diary.by_rank() == [[fitted.getModel().layer[0].running_mean.tolist()]] * 2
    assert fitted.getModel().layer[0].num_batches_tracked == 2
    with pytest.raises(ValueError, match=r"batch norm layer 'layer\.0' needs 2"):
        fit(make_rows(3), Normed())


def test_the_driver_shows_each_epoch_and_max_epochs_overrides(capsys):
    fitted = fit(make_rows(20), validation=0.2, verbose=1, epochs=7, trainer_args={"max_epochs": 2})
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Epoch")]
    assert len(lines) == len(fitted.epoch_history) == 2
    assert lines[1].startswith("Epoch 2/2: train loss") and "validation val_loss" in lines[1]


def test_a_subclass_predicts_row_by_row():
    class Doubling(roundel.LightningModel):
        def get_prediction_fn(self):
            usual = super().get_prediction_fn()
            return lambda model, row: torch.cat([2 * usual(model, row), torch.tensor(row.x[:1])])

    rows, line = make_rows(3), Line()
    model = Doubling(model=line, feature_columns=["x"], input_shapes=[[-1, 3]], label_columns=["y"])
    x = as_batch(rows)["x"].float()
    expected = torch.stack([2 * line(x), x[:, 0]], 1).detach()
    np.testing.assert_allclose(np.stack(model.transform(rows)["y__output"]), expected, rtol=1e-5)


@pytest.mark.oldest
def test_an_estimator_and_its_model_save_and_load(tmp_path):
    rows, stopper = make_rows(8), L.pytorch.callbacks.EarlyStopping("train_loss_epoch")
    roundel.LightningEstimator(**settings(callbacks=[stopper])).save(tmp_path / "estimator")
    fitted = roundel.LightningEstimator.load(tmp_path / "estimator").fit(rows)
    fitted.save(tmp_path / "model")
    loaded = roundel.LightningModel.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.transform(rows), fitted.transform(rows))
    assert (loaded.getHistory(), loaded.getEpochHistory()) == (fitted.history, fitted.epoch_history)
    with pytest.raises(ValueError, match="holds a LightningModel, not a TorchModel"):
        roundel.TorchModel.load(tmp_path / "model")
