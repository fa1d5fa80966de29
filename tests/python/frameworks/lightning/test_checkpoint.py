"""Checkpoints, resuming, the best epoch and logs."""

import json
import shutil
import sys
from pathlib import Path

import cloudpickle
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from roundel import WorkerError
from roundel.spark.common.store import LocalStore
from support.estimators import RATE, assert_same_weights, make_rows
from support.lit import Line, fit

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
pytestmark = pytest.mark.usefixtures("forked")

FIXTURE = Path(__file__).parents[3] / "fixtures" / "lightning-checkpoint-1.ckpt"


@pytest.fixture
def run(tmp_path):
    return {"store": tmp_path, "run_id": "run"}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "runs" / "run").mkdir(parents=True)
    return tmp_path / "runs" / "run" / "checkpoint.ckpt"


class Restless(Line):
    """It has every kind of state that a resumed fit needs."""

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.2, self.training))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=RATE)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


@pytest.mark.parametrize("more", [{}, {"trainer_args": {"max_steps": 99}, "train_steps_per_epoch": 2}])
def test_three_fits_under_one_run_id_equal_an_unbroken_one(run, file, more):
    rows, common = make_rows(30), {"validation": 0.2, **more}
    unbroken = fit(rows, Restless(), epochs=3, random_seed=5, **common)
    for seed in (5, 5, None):
        resumed = fit(rows, Restless(), random_seed=seed, **run, **common)
        assert [entry["epoch"] for entry in resumed.epoch_history] == [0]
    assert_same_weights(resumed.getModel(), unbroken.getModel(), rtol=0, atol=0)
    assert resumed.getOptimizer().param_groups[0]["lr"] == RATE / 4
    assert LocalStore(run["store"]).get_checkpoints("run") == [str(file)]
    assert_same_weights(Restless.load_from_checkpoint(file, weights_only=True), unbroken.getModel())


@pytest.mark.oldest
def test_format_1_still_resumes(run, file):
    """The fixture is one epoch of `fit(make_rows(8), random_seed=1)`."""
    shutil.copy(FIXTURE, file)
    resumed = fit(make_rows(8), **run)
    assert_same_weights(resumed.getModel(), fit(make_rows(8), random_seed=1, epochs=2).getModel())
    assert json.loads(torch.load(file)["roundel"])["epochs"] == 2


@pytest.mark.oldest
def test_the_result_has_the_weights_that_were_averaged_at_the_end(run, file):
    class Noting(L.Callback):
        def on_fit_end(self, trainer, module):
            torch.save(module.state_dict(), file.with_name(f"ended{trainer.global_rank}"))

    averaging = StochasticWeightAveraging(RATE, swa_epoch_start=1, annealing_epochs=1)
    fitted = fit(make_rows(16), epochs=4, callbacks=[averaging, Noting()], **run)

    ended = torch.load(file.with_name("ended0"))
    torch.testing.assert_close(fitted.getModel().state_dict(), ended, rtol=0, atol=0)
    assert not torch.equal(torch.load(file)["state_dict"]["layer.weight"], ended["layer.weight"])


class Wider(Line):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)


def newer(path):
    saved = torch.load(path)
    torch.save(saved | {"roundel": json.dumps(json.loads(saved["roundel"]) | {"format": 3})}, path)


@pytest.mark.parametrize(
    ("spoil", "model", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), Line, "damaged"),
        (newer, Line, "format 3"),
        (
            lambda path: shutil.copy(FIXTURE.with_name("torch-checkpoint-1.pt"), path),
            Line,
            "LightningEstimator",
        ),
        (lambda path: None, Wider, "size mismatch"),
        (lambda path: None, Restless, r"optimizers are \['SGD'\], not \['Adam'\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(run, file, spoil, model, cause):
    shutil.copy(FIXTURE, file)
    spoil(file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match=f"(?s)cannot resume.*{cause}"):
        fit(make_rows(8), model(), **run)
    assert file.read_bytes() == before


class Scripted(Line):
    """Its constructor needs an argument that no checkpoint has."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores
        self.register_buffer("epoch", torch.tensor(-1))

    def training_step(self, batch, batch_idx):
        self.epoch.fill_(self.current_epoch)
        self.log("score", self.scores[self.current_epoch], on_step=False, on_epoch=True)
        return self.loss(batch)


@pytest.mark.parametrize("shared", [True, False])
def test_the_result_is_the_best_epoch_of_all_the_runs_fits(run, file, tmp_path, shared):
    class Unreachable(LocalStore):
        def exists(self, path):
            return shared and super().exists(path)

    def best_after(epochs):
        saver = ModelCheckpoint(tmp_path / "elsewhere", "{epoch}", monitor="score")
        model, store = Scripted([3.0, 1.0, 2.0, 1.5, 0.5]), Unreachable(tmp_path)
        return fit(
            make_rows(8), model, epochs=epochs, callbacks=[saver], **run | {"store": store}
        ).model.epoch

    assert best_after(3) == 1
    assert [path.name for path in (file.parent / "checkpoints").iterdir()] == ["epoch=1.ckpt"]
    assert torch.load(file)["state_dict"]["epoch"] == 2
    assert not (tmp_path / "elsewhere").exists()
    if shared:
        assert [best_after(1), best_after(1)] == [1, 4]


@pytest.mark.oldest
def test_logs_reach_the_run(run, file, tmp_path):
    fit(make_rows(20), validation=0.2, epochs=2, log_every_n_steps=1, **run)
    logs = EventAccumulator(str(file.parent / "logs")).Reload()
    assert [len(logs.Scalars(name)) for name in ("train_loss_step", "val_loss")] == [4, 2]
    fit(
        make_rows(20),
        validation=0.2,
        logger=CSVLogger(tmp_path / "elsewhere", "mine"),
        profiler="simple",
        **run,
    )
    assert "train_loss_epoch" in (file.parent / "logs" / "mine" / "version_2" / "metrics.csv").read_text()
    assert not (tmp_path / "elsewhere").exists()


def test_the_state_of_callbacks_resumes_whatever_it_holds(run, file, diary):
    class Counting(L.Callback):
        count = 0

        def on_train_epoch_end(self, trainer, module):
            self.count += 1
            diary.write(self.count)

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    class Odd(L.Callback):
        def state_dict(self):
            return {"path": Path("odd")}

        def load_state_dict(self, state):
            diary.write(state["path"].name)

    for _ in range(2):
        fit(make_rows(8), callbacks=[Counting(), Odd()], logger=False, **run)
    assert diary.by_rank() == [[1, "odd", 2]] * 2
    assert torch.load(file, weights_only=True)


@pytest.mark.parametrize(("wary", "step"), [(True, 1), (False, 2)])
def test_weights_that_are_not_finite_never_replace_a_checkpoint(run, file, wary, step):
    class Spoiling(Line):
        def __init__(self):
            super().__init__()
            self.spare = nn.Parameter(torch.zeros(1))

        def on_train_batch_end(self, *_):
            self.spare.data.fill_(torch.inf if self.current_epoch else 0)

    with pytest.raises(WorkerError, match=f"'spare' is not finite after step {step} of epoch 2"):
        fit(make_rows(16), Spoiling(), epochs=2, terminate_on_nan=wary, **run)
    assert torch.load(file)["state_dict"]["spare"] == 0
