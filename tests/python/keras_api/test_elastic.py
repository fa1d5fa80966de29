"""Horovod's elastic API for Keras."""

import os
import signal

import numpy as np

import roundel
from support import keras_workers


def train(is_elastic):
    import horovod.keras as hvd
    import keras

    class Failing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if (state.epoch, batch, os.environ["HOROVOD_RANK"]) == (1, 2, "0") and is_elastic:
                os.kill(os.getpid(), signal.SIGKILL)

    hvd.init()
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    optimizer = keras.optimizers.Adam(0.1)
    model.compile(hvd.DistributedOptimizer(optimizer) if is_elastic else optimizer, "mse")
    state, x = hvd.elastic.KerasState(model, batch=0, epoch=0), np.arange(8.0)[:, None]
    kinds = (
        hvd.elastic.UpdateBatchStateCallback,
        hvd.elastic.UpdateEpochStateCallback,
        hvd.elastic.CommitStateCallback,
    )

    @hvd.elastic.run
    def fit(state):
        callbacks = [Failing(), *(kind(state) for kind in kinds)] if is_elastic else []
        model.fit(x, -x, 2, 3, 0, callbacks, shuffle=False, initial_epoch=state.epoch)

    fit(state)
    return model.get_weights(), int(optimizer.iterations), state.epoch


def test_a_fit_goes_on_at_the_very_batch_at_which_a_worker_died(monkeypatch):
    keras_workers.use(monkeypatch)
    ((weights, steps, epoch),) = roundel.run(
        train, [True], None, 2, min_num_proc=1, hosts="localhost,127.0.0.1"
    )
    ((expected, _, _),) = roundel.run(train, [False])
    assert (steps, epoch) == (12, 3)
    for found, plain in zip(weights, expected, strict=True):
        np.testing.assert_allclose(found, plain, rtol=1e-5)
