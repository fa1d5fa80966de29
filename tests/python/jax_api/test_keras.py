"""What `KerasEstimator` does on JAX that Keras's own `fit` there does not."""

import numpy as np
import pytest

from roundel import KerasEstimator, WorkerError
from support import keras_workers
from support.keras_models import TwoLayers, flat, keras, make_rows, settings


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    keras_workers.use(monkeypatch)


@pytest.mark.parametrize("virtual_workers", [None, 2])
def test_a_layer_that_a_callback_freezes_stays_as_it_is(virtual_workers):
    class Freezing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.hidden.trainable = False
            logs |= {
                name: float(flat(getattr(self.model, name).get_weights()).sum())
                for name in ("hidden", "last")
            }

    given = {"optimizer": keras.optimizers.AdamW(0.1, 0.5), "callbacks": [Freezing()], "epochs": 2}
    fitted = KerasEstimator(**settings(TwoLayers(), virtual_workers=virtual_workers, **given)).fit(
        make_rows(16)
    )
    assert [len(set(fitted.getHistory()[name])) for name in ("hidden", "last")] == [1, 2]


def test_an_integer_that_jax_would_cut_short_is_refused():
    model = keras.Sequential([keras.Input((1,), dtype="int64"), keras.layers.Dense(1)])
    with pytest.raises((ValueError, WorkerError), match="JAX_ENABLE_X64"):
        KerasEstimator(**settings(model, feature_cols=["id"])).fit(make_rows(4).assign(id=np.int64(2**40)))
