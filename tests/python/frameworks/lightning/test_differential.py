"""Each case is trained by an estimator, and by Lightning's own Trainer on the same global batches."""

import functools
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader

import roundel
from support import forked_workers, same_batches
from support.lightning_cases import CASES, FOR_ONE_WORKER, NOT_RESUMED, Net, make
from support.many_fits import fit_all
from support.same_batches import HELD, ROWS, SEED, arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EPOCHS = 4
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
FOR_WORKERS = {1: list(CASES), 2: [name for name in CASES if name not in FOR_ONE_WORKER]}


@pytest.fixture(autouse=True, scope="module")
def quick_workers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        forked_workers.use(patch, forked_workers.LIGHTNING)
        patch.chdir(tmp_path_factory.mktemp("logs"))
        yield


def loader(frames):
    pairs = (map(torch.tensor, arrays(rows)) for rows in frames)
    batches = [dict(zip("xy", pair, strict=True)) for pair in pairs]
    return DataLoader(batches, batch_size=None, generator=torch.Generator())  # or it draws from the model's


@functools.cache
def by_lightning(name, workers):
    """Return the module after training, and what it logged last."""
    module, arguments = make(name)
    batches = same_batches.batches(workers)
    kinds = [type(each).__name__ for each in arguments.get("callbacks", ())]
    defaults = {
        "max_epochs": EPOCHS,
        "accelerator": "cpu",
        "logger": False,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": "ModelCheckpoint" in kinds,
        "enable_progress_bar": "TQDMProgressBar" in kinds,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(**defaults | arguments)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(SEED)
    trainer.fit(module, loader(batches), loader([HELD]))
    if isinstance(chooser := trainer.checkpoint_callback, ModelCheckpoint) and chooser.monitor:
        module.load_state_dict(torch.load(chooser.best_model_path)["state_dict"])
    return module.eval(), {key: float(value) for key, value in trainer.logged_metrics.items()}


def estimator(name, workers, **changes):
    module, arguments = make(name)
    own = {"model": module, "trainer_args": {"logger": False} | arguments, "input_shapes": [[-1, 3]]}
    return roundel.LightningEstimator(**same_batches.settings(workers) | own | changes)


def assert_same(fitted, name, workers):
    ours, (theirs, logged) = fitted.getModel(), by_lightning(name, workers)
    assert type(ours) is type(theirs)
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), **CLOSE)
    assert [w.requires_grad for w in ours.parameters()] == [w.requires_grad for w in theirs.parameters()]
    right = theirs(torch.tensor(arrays(ROWS)[0])).flatten()
    assert_close(torch.tensor(fitted.transform(ROWS)["y__output"]).float(), right, **CLOSE)
    if name != "ThroughputMonitor":  # it logs times
        assert {key: fitted.getHistory()[key] for key in logged} == pytest.approx(logged, rel=1e-4)


@pytest.fixture(scope="module")
def fits():
    @functools.cache
    def on(workers):
        return fit_all({name: estimator(name, workers, epochs=EPOCHS) for name in FOR_WORKERS[workers]}, ROWS)

    return on


@pytest.fixture(scope="module")
def resumed_fits(tmp_path_factory):
    names = [name for name in FOR_WORKERS[2] if name not in NOT_RESUMED]
    run = {"store": tmp_path_factory.mktemp("store"), "epochs": EPOCHS // 2}
    for _ in range(2):
        fitted = fit_all(
            {name: estimator(name, 2, run_id=str(i), **run) for i, name in enumerate(names)}, ROWS
        )
    return fitted


@pytest.mark.parametrize(
    ("name", "workers"), [(name, n) for n, names in FOR_WORKERS.items() for name in names]
)
def test_a_fit_equals_lightnings_own(fits, name, workers):
    assert_same(fits(workers)[name].result(), name, workers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in FOR_WORKERS[2] if name not in NOT_RESUMED])
def test_a_resumed_fit_equals_lightnings_own(resumed_fits, name):
    assert_same(resumed_fits[name].result(), name, 2)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("BatchSizeFinder.*batch_size", {"callbacks": [BatchSizeFinder()]}),
        ("barebones", {"trainer_args": {"barebones": True}}),
        ("'net' has max_norm", {"model": Net(torch.nn.Embedding(3, 1, max_norm=1))}),
    ],
)
def test_what_cannot_be_the_same_is_refused_by_name(message, changes):
    with pytest.raises(ValueError, match=message):
        estimator("Adam", 2, **changes).fit(ROWS)
