"""What a run_id resumes, what it refuses, and what a failing store says."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import roundel
from roundel.spark.common.store import FilesystemStore
from support import forked_workers, keras_workers
from support.estimators import Witness, make_rows, settings
from support.frameworks import FRAMEWORKS, MOMENTUM, RATE, START

ROWS = make_rows(12)


@pytest.fixture(params=FRAMEWORKS)
def framework(request, monkeypatch, quick_workers):
    if request.param == "keras":
        keras_workers.use(monkeypatch)
    else:
        forked_workers.use(monkeypatch, forked_workers.LIGHTNING)
    return FRAMEWORKS[request.param]()


def whole_batches(tmp_path, **changes):
    """Settings in which an epoch is one step on all the rows, on any number of workers."""
    own = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 16, "scale_lr": False, "num_proc": 1}
    return own | {"store": tmp_path / "store", "run_id": "run", "verbose": 0} | changes


def descend(rows, steps, weights=START):
    """Return the weights after that many steps of a new optimizer, and the loss before each."""
    x, y = np.c_[np.stack(rows["x"]), np.ones(len(rows))], rows["y"].to_numpy()
    velocity, losses = 0, []
    for _ in range(steps):
        errors = x @ weights - y
        losses.append(np.mean(errors**2))
        velocity = MOMENTUM * velocity + 2 * x.T @ errors / len(rows)
        weights = weights - RATE * velocity
    return weights, losses


def failing_after(rows):
    """Return a transformation_fn that fails once it has passed that many rows."""
    seen = []

    def count(row):
        seen.append(None)
        if len(seen) > rows:
            raise ArithmeticError("on purpose")
        return row

    return count


def test_an_interrupted_fit_ends_at_its_total_and_a_finished_one_goes_on(framework, tmp_path):
    with pytest.raises(roundel.WorkerError, match="on purpose"):
        failing = whole_batches(tmp_path, epochs=5, transformation_fn=failing_after(2 * len(ROWS) + 6))
        framework.estimator(**failing).fit(ROWS)
    with pytest.raises(ValueError, match=r"run_id 'run'.*interrupted after 2 epoch.*epochs=1"):
        framework.estimator(**whole_batches(tmp_path, epochs=1)).fit(ROWS)

    ended = framework.estimator(**whole_batches(tmp_path, epochs=4, num_proc=2)).fit(ROWS[::-1])
    further = framework.estimator(**whole_batches(tmp_path, epochs=1)).fit(ROWS)

    for fitted, epochs in ((ended, slice(0, 4)), (further, slice(4, 5))):
        weights, losses = descend(ROWS, epochs.stop)
        np.testing.assert_allclose(framework.weights(fitted), weights, rtol=1e-5)
        np.testing.assert_allclose(framework.training_losses(fitted), losses[epochs], rtol=1e-5)


def test_other_rows_are_refused_unless_a_new_run_starts_from_the_weights(framework, tmp_path):
    others = ROWS.assign(y=-ROWS["y"])
    framework.estimator(**whole_batches(tmp_path, epochs=2)).fit(ROWS)
    before = {path: path.read_bytes() for path in tmp_path.rglob("checkpoint*") if path.is_file()}
    with pytest.raises(ValueError, match=r"run_id 'run'.*rows.*warm_start=True"):
        framework.estimator(**whole_batches(tmp_path)).fit(others)
    assert before and all(path.read_bytes() == contents for path, contents in before.items())

    warm = framework.estimator(**whole_batches(tmp_path, epochs=2, warm_start=True)).fit(others)

    weights, losses = descend(others, 2, descend(ROWS, 2)[0])
    np.testing.assert_allclose(framework.weights(warm), weights, rtol=1e-5)
    np.testing.assert_allclose(framework.training_losses(warm), losses, rtol=1e-5)


def test_only_the_same_fit_is_resumed(tmp_path):
    def estimator(width=3, lr=RATE, gamma=0.5, kind=torch.optim.SGD, **changes):
        model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
        optimizer = kind(model.parameters(), lr=lr)
        scheduler = gamma and torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        own = {"optimizer": optimizer, "lr_scheduler": scheduler, "validation": 0.25, "random_seed": 1}
        return roundel.TorchEstimator(**settings(model, **whole_batches(tmp_path, **own | changes)))

    rows = ROWS.assign(z=ROWS["y"], held=ROWS["id"] < 3)
    estimator().fit(rows)
    refusals = {
        "batch_size was 16, and is now 8": (estimator(batch_size=8), rows),
        "validation was 0.25, and is now 0.5": (estimator(validation=0.5), rows),
        "validation was 0.25, and is now 'held'": (estimator(validation="held"), rows),
        "random_seed .* was 1, and is now 2": (estimator(random_seed=2), rows),
        "label_cols was": (estimator(label_cols=["z"]), rows),
        "sample_weight_col was None": (estimator(sample_weight_col="id"), rows),
        "rows.* was 12, and is now 11": (estimator(), rows[1:]),
        "rows.*hash": (estimator(), rows.assign(y=rows["y"][::-1].to_numpy())),
        "weights": (estimator(width=4), rows),
        f"optimizer.*lr.* was {RATE}, and is now 0.5": (estimator(lr=0.5), rows),
        "optimizer.*Adam": (estimator(kind=torch.optim.Adam), rows),
        "scheduler.*gamma.* was 0.5, and is now 0.9": (estimator(gamma=0.9), rows),
        "lr_scheduler_interval was 'epoch'": (estimator(lr_scheduler_interval="step"), rows),
        "initial_lr": (estimator(gamma=None), rows),
    }
    for difference, (other, its_rows) in refusals.items():
        with pytest.raises(ValueError, match=f"cannot resume run_id 'run'.*{difference}"):
            other.fit(its_rows)

    same = estimator(loss=nn.functional.l1_loss, epochs=2, num_proc=2, random_seed=None)
    same.fit(rows.drop(columns="z").sample(frac=1, random_state=0))
    checkpoint = torch.load(tmp_path / "store/runs/run/checkpoint", weights_only=True)
    assert json.loads(checkpoint["roundel"])["epochs"] == 3


@pytest.mark.parametrize("then", ["the same", "another"])
def test_an_interrupted_warm_start_is_resumed_only_by_the_same_fit(tmp_path, then):
    framework, others = FRAMEWORKS["torch"](), ROWS.assign(y=-ROWS["y"])
    framework.estimator(**whole_batches(tmp_path)).fit(ROWS)
    warm = framework.estimator(**whole_batches(tmp_path, epochs=3, warm_start=True))
    with pytest.raises(roundel.WorkerError, match="on purpose"):
        dataclasses.replace(warm, transformation_fn=failing_after(len(ROWS) + 6)).fit(others)

    start = descend(ROWS, 1)[0]
    if then == "the same":
        fitted, (right, _) = warm.fit(others), descend(others, 3, start)
    else:
        fitted, (right, _) = (
            warm.fit(pa.Table.from_pandas(ROWS).to_reader()),
            descend(ROWS, 3, descend(others, 1, start)[0]),
        )
    np.testing.assert_allclose(framework.weights(fitted), right, rtol=1e-5)


def test_a_schedule_that_is_an_object_is_compared_too(tmp_path):
    class Decay:
        def __init__(self, gamma):
            self._gamma = gamma

        def __call__(self, epoch):
            return self._gamma**epoch

    def fit(gamma):
        optimizer = torch.optim.SGD((model := nn.Linear(3, 1)).parameters(), lr=RATE)
        own = {
            "optimizer": optimizer,
            "lr_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, Decay(gamma)),
        }
        return roundel.TorchEstimator(**settings(model, **whole_batches(tmp_path, **own))).fit(ROWS)

    fit(0.5)
    assert fit(0.5).getOptimizer().param_groups[0]["lr"] == RATE / 4
    with pytest.raises(ValueError, match=r"gamma.* was 0.5, and is now 0.9"):
        fit(0.9)


def test_a_layer_goes_on_with_its_numbers_and_its_loose_tensors(tmp_path):
    class Counting(nn.Linear):
        steps, rows = 0, 0

        def forward(self, x):
            self.steps, self.rows = self.steps + 1, self.rows + torch.tensor(len(x))
            return super().forward(x)

    for _ in range(3):
        fitted = roundel.TorchEstimator(**settings(Counting(3, 1), **whole_batches(tmp_path))).fit(ROWS)
    assert (fitted.getModel().steps, fitted.getModel().rows) == (3, 36)


def test_a_warm_start_needs_a_run():
    with pytest.raises(ValueError, match="warm_start needs the store and the run_id"):
        roundel.TorchEstimator(**settings(warm_start=True)).fit(ROWS)


def test_an_epoch_that_was_cut_short_starts_afresh_on_rows_in_another_order(tmp_path):
    rows, run = make_rows(32), {"store": tmp_path, "run_id": "run", "checkpoint_every_n_steps": 2}
    before, after = Witness(tmp_path / "before"), Witness(tmp_path / "after")
    with pytest.raises(roundel.WorkerError, match="on purpose"):
        roundel.TorchEstimator(**before.settings(transformation_fn=failing_after(14), **run)).fit(rows)
    assert (tmp_path / "runs/run/checkpoint").exists()

    roundel.TorchEstimator(**after.settings(**run)).fit(rows[::-1])

    assert after.ids("train") == list(range(32))


@pytest.mark.parametrize(
    ("scheme", "error"), [("file", roundel.WorkerError), ("memory", OSError)], ids=["rank 0", "the driver"]
)
def test_a_store_that_fails_is_named_with_the_last_good_epoch(tmp_path, scheme, error):
    class Filling(FilesystemStore):
        room = 2

        def _write(self, path, data):
            if path.endswith("checkpoint"):
                self.room -= 1
                if self.room < 0:
                    raise RuntimeError("the quota is used up")
            super()._write(path, data)

    store = Filling(f"{scheme}://{tmp_path}")
    with pytest.raises(error, match=f"Filling.*{tmp_path}.*last good checkpoint is that of epoch 2.*quota"):
        roundel.TorchEstimator(**settings(store=store, run_id="run", epochs=4)).fit(ROWS)
