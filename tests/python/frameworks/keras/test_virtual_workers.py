"""Keras's callbacks and layers under `virtual_workers`."""

import signal

import pandas as pd
import pytest

from support import noisy
from support.keras_models import keras

pytestmark = pytest.mark.exhaustive


def test_a_new_leader_goes_on_with_the_log_and_the_best_checkpoint(tmp_path):
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "worst{epoch}.weights.h5",
            "loss",
            mode="max",
            save_best_only=True,
            save_weights_only=True,
        ),
        keras.callbacks.ReduceLROnPlateau(),
    ]
    strike = noisy.Strike(tmp_path, {0: (30, signal.SIGKILL)})
    fitted = noisy.keras_estimator(num_proc=(1, 2), augment=strike, callbacks=callbacks).fit(
        noisy.make_rows()
    )
    losses = fitted.getHistory()["loss"]
    assert losses[0] > max(losses[1:])
    assert [path.name for path in tmp_path.glob("worst*")] == ["worst1.weights.h5"]
    assert pd.read_csv(tmp_path / "log.csv")["loss"].tolist() == pytest.approx(losses)


def test_a_layer_that_changes_its_weights_is_refused_unless_keras_drops_the_change():
    model = keras.Sequential([keras.Input((3,)), keras.layers.SpectralNormalization(keras.layers.Dense(1))])

    def fit(count):
        return noisy.keras_estimator(model=model, num_proc=count).fit(noisy.make_rows())

    if keras.backend.backend() == "jax":
        assert noisy.bits(fit(2)) == noisy.bits(fit(1))
        return
    with pytest.raises(ValueError, match=r"a step cannot change a weight, as it does .*kernel"):
        fit(1)
