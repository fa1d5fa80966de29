"""The files of format 2 open. Each fixture is of one epoch of its `estimator`, from before it was trained."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import roundel
from support import forked_workers, keras_workers

FIXTURES = Path(__file__).parents[2] / "fixtures"
ROWS = pd.DataFrame({"x": [[1.0, 0.0], [0.0, 1.0]], "y": [0.0, 0.0]})
SHARED = {"feature_cols": ["x"], "label_cols": ["y"], "num_proc": 1, "random_seed": 1, "verbose": 0}

pytestmark = pytest.mark.parametrize("kind", ["Torch", "Lightning", "Keras"])


def estimator(kind, **changes):
    """Its weights are 1 and 2, and each epoch takes a quarter off them."""
    if kind == "Keras":
        from support.keras_models import keras

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.float32([[1], [2]])])
        model.weights[0].constraint = keras.constraints.NonNeg()  # which Keras's own file loses
        own = {"optimizer": keras.optimizers.SGD(0.25), "loss": "mse"}
    else:
        model = nn.Linear(2, 1, bias=False)
        model.weight.data = torch.tensor([[1.0, 2.0]])
        nn.utils.parametrize.register_parametrization(model, "weight", nn.Identity())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        own = {"optimizer": optimizer, "loss": nn.MSELoss(), "input_shapes": [[-1, 2]]}
    return getattr(roundel, f"{kind}Estimator")(model=model, **own | SHARED | changes)


def weights_of(fitted):
    return fitted.transform(ROWS)["y__output"].tolist()


@pytest.fixture(autouse=True)
def workers(kind, monkeypatch):
    if kind == "Keras":
        keras_workers.use(monkeypatch)
    else:
        forked_workers.use(monkeypatch, forked_workers.LIGHTNING)


def test_a_model(kind):
    fitted = getattr(roundel, f"{kind}Model").load(FIXTURES / f"{kind.lower()}-model-2.zip")
    assert weights_of(fitted) == [0.75, 1.5]


def test_an_estimator(kind):
    loaded = getattr(roundel, f"{kind}Estimator").load(FIXTURES / f"{kind.lower()}-estimator-2.zip")
    assert weights_of(loaded.fit(ROWS)) == [0.75, 1.5]


def test_a_checkpoint(kind, tmp_path):
    (fixture,) = FIXTURES.glob(f"{kind.lower()}-checkpoint-2.*")
    (run := tmp_path / "runs" / "run").mkdir(parents=True)
    shutil.copy(fixture, run / ("checkpoint.ckpt" if kind == "Lightning" else "checkpoint"))
    assert weights_of(estimator(kind, store=tmp_path, run_id="run").fit(ROWS)) == [0.75**2, 2 * 0.75**2]
