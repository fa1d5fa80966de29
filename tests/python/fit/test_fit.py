"""Fits on local processes."""

import copy
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

import roundel
from support.estimators import RATE, Witness, assert_same_weights, make_rows, settings


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_weights_equal_one_process_and_validation_is_exact(tmp_path, ranks):
    rows = make_rows(28).assign(held_out=[False] * 23 + [True] * 5)
    # The metric is 0, 0, 0, 0 and 10 on the validation rows, so padding or dropping one changes its mean.
    rows.loc[23:, "y"] = [0.0, 0.0, 0.0, 0.0, 10.0]
    table = pa.Table.from_pandas(rows)
    skewed = pa.concat_tables([table.slice(0, 25), table.slice(0, 0), table.slice(25)])
    witness = Witness(tmp_path)
    untouched = copy.deepcopy(witness.model)
    keywords = witness.settings(
        num_proc=ranks, epochs=2, validation="held_out", val_batch_size=2, metrics=[[lambda _, y: y.mean()]]
    )

    fitted = roundel.TorchEstimator(**keywords).fit(skewed)

    witness.assert_equals_one_process(fitted, rows[:23], RATE * ranks)
    assert witness.ids("validation") == sorted([*range(23, 28)] * 2)
    batches = witness.global_batches()
    assert batches[: len(batches) // 2] != batches[len(batches) // 2 :], "each epoch has its own order"
    held_out = fitted.transform(rows[23:])
    assert [entry["epoch"] for entry in fitted.getHistory()] == [0, 1]
    assert fitted.getHistory()[-1]["validation"] == {
        "loss": pytest.approx(((held_out["y__output"] - held_out["y"]) ** 2).mean()),
        "all_metrics": [{"group_0_y": 2.0}],
    }
    assert not fitted.getModel().training
    assert fitted.getOptimizer().param_groups[0]["lr"] == RATE
    assert fitted.getOptimizer().param_groups[0]["params"][0] is next(fitted.getModel().parameters())
    assert_same_weights(witness.model, untouched, rtol=0, atol=0)
    assert witness.model.training
    assert not keywords["optimizer"].state


def test_a_rank_without_rows_takes_part_with_no_weight(tmp_path, capfd):
    rows = make_rows(2).assign(held_out=[0, 1])
    witness = Witness(tmp_path)
    keywords = witness.settings(validation="held_out", epochs=2, scale_lr=False, verbose=1)

    fitted = roundel.TorchEstimator(**keywords).fit(rows)

    witness.assert_equals_one_process(fitted, rows[:1], RATE)
    (error,) = (fitted.transform(rows[1:2])["y__output"] - rows["y"][1:2]) ** 2
    assert fitted.getHistory()[-1]["validation"]["loss"] == pytest.approx(error, rel=1e-5)
    lines, bar = capfd.readouterr()
    assert re.findall(r"Epoch (\d)/2: train loss \S+; validation loss \S+\n", lines) == ["1", "2"]
    assert re.search(r"Epoch 2/2: 100%.*2/2.*loss", bar)


def test_one_chunk_is_split_by_rows_and_can_keep_its_order(tmp_path, capfd):
    rows, witness = make_rows(25), Witness(tmp_path)

    fitted = roundel.TorchEstimator(**witness.settings(shuffle=False, epochs=2)).fit(rows)

    witness.assert_equals_one_process(fitted, rows, RATE * 2)
    batches = witness.global_batches()
    assert batches[:4] == batches[4:]
    assert batches[0][:4] == [0, 1, 2, 3]
    assert "validation" not in fitted.getHistory()[0]
    assert capfd.readouterr() == ("", "")


def test_several_features_and_labels_with_weights():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(4, 3)
            self.count, self.grid = nn.Linear(3, 1), nn.Linear(3, 4)

        def forward(self, key, x):
            hidden = self.embedding(key - 2**40) + x.flatten(1)
            return self.count(hidden), self.grid(hidden).view(-1, 2, 2)

    rows = make_rows(9)
    rows = rows.assign(
        key=2**40 + rows["id"] % 4,  # float32 would make all of these equal
        count=rows["id"].astype("int16"),
        grid=[[i, 0.0, 1.0, -i] for i in range(9)],
        weight=rows["id"] / 4,
    )
    model = TwoHeads()

    def penalized(output, label, reduction):
        """Refers to the model, as losses with a penalty on the weights do."""
        return nn.functional.mse_loss(output, label, reduction=reduction) + model.count.weight.square().sum()

    def make_optimizer():
        groups = [{"params": model.count.parameters(), "lr": 0.01}, {"params": model.grid.parameters()}]
        return torch.optim.Adam(groups, lr=0.1)  # the embedding is left out

    fitted = roundel.TorchEstimator(
        model=model,
        optimizer=make_optimizer(),
        loss=[penalized, nn.functional.l1_loss],
        loss_weights=[0.25, 2],
        sample_weight_col="weight",
        feature_cols=["key", "x"],
        input_shapes=[[-1], [-1, 3, 1]],
        input_dtypes=[torch.int64, np.float32],
        label_cols=["count", "grid"],
        label_shapes=[[-1, 1], [-1, 2, 2]],
        num_proc=2,
        epochs=3,
        scale_lr=False,
        verbose=0,
    ).fit(rows)

    key, x, count, grid, weight = (
        torch.tensor(rows[name].tolist()) for name in ("key", "x", "count", "grid", "weight")
    )
    optimizer = make_optimizer()
    for _ in range(3):  # each epoch is one step
        optimizer.zero_grad()
        counts, grids = model(key, x)
        first = penalized(counts.flatten(), count.float(), "none")
        second = (grids.flatten(1) - grid).abs().mean(1)
        ((0.25 * first + 2 * second) * weight).mean().backward()
        optimizer.step()
    assert_same_weights(fitted.getModel(), model)
    counts, grids = (output.detach().flatten(1).numpy() for output in model(key, x))
    predicted = fitted.transform(rows[["key", "x"]])
    np.testing.assert_allclose(predicted["count__output"], counts[:, 0], atol=1e-5)
    np.testing.assert_allclose(np.stack(predicted["grid__output"]), grids, atol=1e-5)


@pytest.mark.oldest
def test_categories_keep_the_codes_that_they_had_in_training():
    rows = pd.DataFrame({"x": pd.Categorical(["a", "b", "c"] * 4), "y": [1.0, 2.0, 3.0] * 4})
    keywords = settings(nn.Embedding(3, 1), input_shapes=[[-1]], input_dtypes=["int64"], validation=0.25)

    fitted = roundel.TorchEstimator(**keywords).fit(rows)

    predicted = fitted.transform(pd.DataFrame({"x": pd.Categorical(["c", "b"])}))["y__output"]
    assert predicted.tolist() == fitted.getModel().weight[[2, 1], 0].tolist()
    with pytest.raises(ValueError, match="'x' has the category 'd'"):
        fitted.transform(pd.DataFrame({"x": pd.Categorical(["d"])}))
    assert fitted.transform(pd.DataFrame({"x": ["c", "b"]}))["y__output"].tolist() == predicted.tolist()


def test_a_fit_on_csv_knows_its_columns_from_all_the_files(tmp_path):
    (tmp_path / "1.csv").write_text("x,y\n1,0\n2,1\n")
    (tmp_path / "2.csv").write_text("x,y\n3,0.5\n4,1.5\n")

    fitted = roundel.TorchEstimator(**settings(nn.Linear(1, 1), input_shapes=[[-1, 1]])).fit(tmp_path)

    assert fitted.transform(pd.DataFrame({"x": [3]}))["y__output"].dtype == np.float64
    predicted = fitted.transform(pd.DataFrame({"x": pd.Categorical([3])}))["y__output"]
    assert predicted.tolist() == pytest.approx([fitted.getModel()(torch.tensor([3.0])).item()])


def test_buffers_agree_before_validation():
    rows = make_rows(26).assign(held_out=[False] * 18 + [True] * 8)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=0.9), nn.Linear(4, 1))

    # Nine rows a rank in batches of four would end with a batch of one, if two were not held back for it.
    fitted = roundel.TorchEstimator(**settings(model, validation="held_out")).fit(rows)

    held_out = fitted.transform(rows[18:])
    expected = ((held_out["y__output"] - held_out["y"]) ** 2).mean()
    assert fitted.getHistory()[0]["validation"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert fitted.getModel()[1].num_batches_tracked == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["torchscript", "optimizer of a twin"])
def test_the_optimizer_trains_the_copy_of_the_model(kind):
    rows, model = make_rows(8), nn.Linear(3, 1)
    if kind == "torchscript":
        keywords = settings(torch.jit.script(copy.deepcopy(model)), num_proc=1, batch_size=8)
    else:
        keywords = settings(nn.Linear(3, 1), num_proc=1, batch_size=8) | {"model": model}
    torch.optim.lr_scheduler.StepLR(keywords["optimizer"], 1)  # it patches the optimizer's step

    fitted = roundel.TorchEstimator(**keywords).fit(rows)

    x, y = (torch.tensor(rows[name].tolist()) for name in "xy")
    nn.functional.mse_loss(model(x).flatten(), y).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    assert_same_weights(fitted.getModel(), model)
    np.testing.assert_allclose(fitted.transform(rows)["y__output"], model(x).detach().flatten(), atol=1e-5)
