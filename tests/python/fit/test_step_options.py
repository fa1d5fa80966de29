"""Precision, clipping, rates, losses for classes, and what the driver does before and during a fit."""

import copy
import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import roundel
import roundel.torch
from support import forked_workers
from support.estimators import assert_same_weights, make_rows, settings
from support.plain_loop import RATE, in_order, train_plainly

ROWS = make_rows(16)
X, Y = torch.tensor(ROWS["x"].tolist()), torch.tensor(ROWS["y"].tolist())


def network(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


def fit(net, rows=ROWS, **changes):
    return roundel.TorchEstimator(**in_order(net, feature_cols=["x"], **changes)).fit(rows)


def error(net, ids):
    return nn.functional.mse_loss(net(X[ids])[:, 0], Y[ids])


@pytest.mark.parametrize("are_functions", [True, False])
def test_clipping_a_warm_up_and_a_new_rate_equal_a_plain_loop(are_functions):
    def schedule(optimizer):
        return lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)

    net = network()
    given = {"optimizer": lambda net: torch.optim.SGD(net.parameters(), lr=9), "lr_scheduler": schedule}
    if not are_functions:
        given = {"optimizer": (made := given["optimizer"](net)), "lr_scheduler": schedule(made)}
    options = {"backend": "aot_eager"} if are_functions else False
    fitted = fit(
        net, **given, lr_scheduler_interval="step", learning_rate=0.3, clip_grad_norm=0.2, compile=options
    )
    scheduler = schedule(optimizer := torch.optim.SGD(net.parameters(), lr=0.3))

    def update(loss):
        loss.backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 0.2) > 0.2
        optimizer.step()
        scheduler.step()

    train_plainly(net, 16, functools.partial(error, net), update=update)
    assert_same_weights(fitted.getModel(), net)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_and_a_loss_scale_that_the_ranks_share(precision, tmp_path):
    def loss(output, label):
        assert output.dtype == dtype
        return nn.functional.mse_loss(output.flatten(), label.flatten())

    net, dtype = network(), {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    rows = ROWS.assign(y=np.where(ROWS.index == 0, 60, ROWS["y"] / 10))  # only rank 0 overflows
    options = {"loss": loss, "precision": precision, "clip_grad_norm": 1, "store": tmp_path, "run_id": "run"}
    fitted = [fit(net, rows, **options, epochs=epochs) for epochs in (1, 5)][-1]
    optimizer = torch.optim.SGD(net.parameters(), lr=RATE)
    scaler, y = torch.amp.GradScaler("cpu", enabled=precision == "fp16"), torch.tensor(rows["y"]).float()

    def update(halves):
        for half in halves:
            scaler.scale(half).backward()
        for weight in net.parameters():
            weight.grad /= 2
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()

    halves = torch.autocast("cpu", dtype)(
        lambda ids: [loss(net(X[own]), y[own]) for own in (ids[:4], ids[4:])]
    )
    train_plainly(net, 16, halves, epochs=6, update=update)
    assert precision == "bf16" or scaler.get_scale() < 2**16
    assert_same_weights(fitted.getModel(), net, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2])),
        functools.partial(nn.functional.cross_entropy, ignore_index=0),
    ],
)
@pytest.mark.parametrize("estimator", ["TorchEstimator", "LightningEstimator"])
def test_a_mean_over_weighted_or_ignored_classes_is_over_the_global_batch(loss, estimator, monkeypatch):
    class TwoHeads(nn.Sequential):
        def forward(self, x):
            return super().forward(x).split(3, 1)

    def total(ids):
        classes, number = net(X[ids])
        return (loss(classes, y[ids]) + nn.functional.mse_loss(number[:, 0], Y[ids])) / 2

    forked_workers.use(monkeypatch, forked_workers.LIGHTNING)
    net, y = TwoHeads(*network(4)), torch.tensor([0, 0, 0, 0, 1, 2, 0, 1, 1, 1, 2, 1, 0, 2, 2, 2])
    given = in_order(net, feature_cols=["x"], label_cols=["kind", "y"], loss=[loss, nn.functional.mse_loss])
    fitted = getattr(roundel, estimator)(**given).fit(rows := ROWS.assign(kind=y.double()))
    train_plainly(net, 16, total)
    assert_same_weights(fitted.getModel(), net)
    assert fitted.setBatchSize(3).evaluate(rows, 2)["loss"] == pytest.approx(
        total(range(16)).item(), rel=1e-5
    )


def test_cross_entropy_still_takes_chances_and_names_a_fraction():
    net, chances = network(2), torch.eye(2)[torch.arange(16) % 2]
    fitted = fit(net, ROWS.assign(y=chances.int().tolist()), loss=nn.CrossEntropyLoss())
    train_plainly(net, 16, lambda ids: nn.functional.cross_entropy(net(X[ids]), chances[ids]))
    assert_same_weights(fitted.getModel(), net)
    with pytest.raises(roundel.WorkerError, match=r"the label 'y' has the value 0\.5"):
        fit(net, ROWS.assign(y=0.5), loss=nn.CrossEntropyLoss())


def test_an_exception_in_on_epoch_end_passes_through_and_true_finishes_the_run(tmp_path):
    def prune(entry):
        raise pruned

    pruned, given = KeyError("pruned"), settings(store=tmp_path, run_id="run", epochs=9)
    with pytest.raises(KeyError) as raised:
        roundel.TorchEstimator(**given, on_epoch_end=prune).fit(ROWS)
    assert raised.value is pruned
    stopped = roundel.TorchEstimator(**given, on_epoch_end=lambda entry: entry["epoch"] == 2).fit(ROWS)
    assert len(stopped.getHistory()) == 3
    assert len(roundel.TorchEstimator(**given | {"epochs": 1}).fit(ROWS).getHistory()) == 1


class Custom(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, 1), nn.BatchNorm1d(1)

    def forward(self, x):
        return self.norm(self.layer(x))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (Custom(4), r"mat1 and mat2 shapes cannot be multiplied \(4x3 and 4x1\)"),
        (network(2), "size of tensor"),
    ],
)
def test_a_wrong_size_is_refused_before_any_worker_starts(net, message, monkeypatch):
    monkeypatch.setattr("roundel._fit.estimator.run_job", None)
    before, state = copy.deepcopy(net), torch.get_rng_state()
    with pytest.raises(ValueError, match=f"the model cannot take a batch.*{message}"):
        fit(net)
    assert_same_weights(net, before)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model": network, "optimizer": torch.optim.SGD(network().parameters())},
            "so optimizer must be a function",
        ),
        ({"model": lambda: 3}, "must return a torch.nn.Module"),
        ({"optimizer": lambda net: None}, "optimizer must be an instance"),
        ({"precision": "fp8"}, "precision must be 'bf16' or 'fp16'"),
        ({"clip_grad_norm": 0}, "clip_grad_norm must be a positive number"),
        ({"metrics": {"loss": min}}, "cannot have the name 'loss'"),
        ({"loss": "model", "sample_weight_col": "id"}, "no sample_weight_col"),
        ({"precision": "bf16", "train_minibatch_fn": min}, "would have no effect"),
        (
            {"learning_rate": 1, "lr_scheduler": lambda own: lr_scheduler.OneCycleLR(own, 0.1, 9)},
            "the scheduler sets its own rates",
        ),
    ],
)
def test_bad_parameters_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        roundel.TorchEstimator(**in_order(network(), feature_cols=["x"], num_proc=1) | changes).fit(ROWS)


def test_large_weights_travel_whole_and_may_be_saved_without_their_optimizer(tmp_path):
    net = nn.Sequential(nn.Linear(3, 1200), nn.Linear(1200, 1200), nn.Linear(1200, 1))
    fitted = fit(net, optimizer=torch.optim.Adam(net.parameters(), lr=0), epochs=1)
    assert_same_weights(fitted.getModel(), net, atol=0, rtol=0)
    fitted.save(tmp_path / "whole")
    fitted.save(tmp_path / "small", include_optimizer=False)
    assert (tmp_path / "whole").stat().st_size > 2.9 * (tmp_path / "small").stat().st_size
    loaded = roundel.TorchModel.load(tmp_path / "small")
    assert loaded.getOptimizer() is None
    pd.testing.assert_frame_equal(loaded.transform(ROWS), fitted.transform(ROWS))


@pytest.mark.spark
def test_a_stage_and_a_plain_model_open_each_others_files(spark, tmp_path):
    from roundel.spark.torch import TorchModel

    net = network()
    TorchModel(model=net, feature_columns=["x"], label_columns=["y"]).save(str(tmp_path / "stage [1]"))
    roundel.TorchModel.load(tmp_path / "stage [1]").save(tmp_path / "plain.zip")
    stage = TorchModel.load(str(tmp_path / "plain.zip"))
    assert isinstance(stage, TorchModel)
    assert_same_weights(stage.getModel(), net)


MASKS = {}


class Caching(nn.Linear):
    def forward(self, x):
        return super().forward(x @ MASKS.setdefault(x.shape[1], torch.ones(3, 3).tril()))


def test_the_trial_leaves_nothing_behind_on_the_driver(monkeypatch):
    monkeypatch.setattr("roundel._fit.estimator.run_job", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(Caching(3, 1))
    assert MASKS == {}


def test_all_ranks_start_from_rank_0s_weights_however_theirs_differ():
    def build():
        net = nn.Linear(3, 1)
        net.weight.data = torch.tensor([[1.0, 2, 3]]).roll(roundel.torch.rank())
        return net

    net = nn.Linear(3, 1)
    fitted = fit(build, learning_rate=0, epochs=1)
    net.load_state_dict(fitted.getModel().state_dict())
    assert fitted.getHistory()[0]["train"]["loss"] == pytest.approx(error(net, range(16)).item())
