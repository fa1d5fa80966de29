"""Resuming, restarting, and the stored formats."""

import io
import json
import os
import pickletools
import signal
import sys
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import roundel
import roundel.keras as hvd
from roundel import KerasEstimator, KerasModel
from support.keras_models import (
    RATE,
    dense,
    features,
    flat,
    keras,
    line,
    make_rows,
    rate_of,
    settings,
    weights_of,
)

cloudpickle.register_pickle_by_value(sys.modules[__name__])

FIXTURES = Path(__file__).parents[3] / "fixtures"


def noisy():
    hidden = [dense(6), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((3,)), *hidden, keras.layers.GaussianNoise(0.1), dense(1, seed=1)])


class Counter(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1

    def on_epoch_end(self, epoch, logs=None):
        logs |= {"batches": self.batches, "number": epoch}


def stateful(**changes):
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=1e9, mode="min"),
        Counter(),
    ]
    own = {"optimizer": keras.optimizers.Adam(RATE), "metrics": ["mae"], "validation": 0.2}
    return settings(noisy(), callbacks=callbacks, **own | changes)


@pytest.mark.oldest
def test_resumed_and_restarted_fits_equal_an_undisturbed_one_bit_for_bit(tmp_path):
    """User case 17, and trap T14: with dropout, batch norm, Adam, and callbacks that have state."""
    rows, fired = make_rows(40), tmp_path / "fired"
    calm = KerasEstimator(**stateful(epochs=3)).fit(rows)
    assert rate_of(calm.getModel()) == pytest.approx(RATE * 0.9**3 * 0.1)

    def dies_once(row, seen=[]):  # noqa: B006
        seen.append(row)
        if hvd.rank() == 1 and len(seen) == 10 and not fired.exists():
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    recovering = {"max_restarts": 1, "checkpoint_every_n_steps": 2, "transformation_fn": dies_once}
    run = {"store": tmp_path, "run_id": "run"}
    fits = [KerasEstimator(**stateful(**run, **more)).fit(rows) for more in ({}, recovering, {})]
    assert fired.exists()
    np.testing.assert_array_equal(weights_of(fits[-1]), weights_of(calm))
    for name, values in calm.getHistory().items():
        assert [value for fit in fits for value in fit.getHistory()[name]] == values, name
    assert calm.getHistory()["number"] == [0, 1, 2]


def test_checkpoint_callback_chooses_the_result_also_across_fits(tmp_path):
    def fit(epochs):
        best = hvd.callbacks.BestModelCheckpoint(monitor="loss", mode="max")  # so the first epoch is best
        given = settings(checkpoint_callback=best, store=tmp_path, run_id="run", epochs=epochs)
        return KerasEstimator(**given).fit(make_rows(8))

    first, later = fit(1), fit(2)
    np.testing.assert_array_equal(weights_of(later), weights_of(first))
    losses = first.getHistory()["loss"] + later.getHistory()["loss"]
    assert losses == sorted(set(losses), reverse=True)


def test_a_loss_that_is_not_finite_names_its_rank_and_step_and_leaves_the_checkpoint(tmp_path):
    checkpoint = place_fixture(tmp_path)
    rows = make_rows(16)
    rows.loc[13, "y"] = 1e30
    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1 .*the loss is inf at step 2 of epoch 1"):
        KerasEstimator(**settings(store=tmp_path, run_id="run", shuffle=False)).fit(rows)
    assert checkpoint.read_bytes() == (FIXTURES / "keras-checkpoint-1.zip").read_bytes()


def test_gradients_that_spoil_every_rank_at_the_last_step_are_blamed_on_their_own():
    rows = make_rows(8)
    rows.loc[7, "y"] = 1e38
    with pytest.raises(
        roundel.WorkerError, match=r"(?s)^rank 1 .*the loss is (inf|nan) at step 1 of epoch 1"
    ):
        KerasEstimator(**settings(shuffle=False)).fit(rows)


def test_a_resumed_normalization_computes_with_the_checkpoints_statistics(tmp_path):
    rows = make_rows(8)
    for scale in (1, 100):
        normalization = keras.layers.Normalization()
        normalization.adapt(features(rows) * scale)
        model = keras.Sequential([keras.Input((3,)), normalization, dense(1)])
        fitted = KerasEstimator(**settings(model, store=tmp_path, run_id="run")).fit(rows)
    normalized = keras.ops.convert_to_numpy(fitted.getModel().layers[0](features(rows)))
    np.testing.assert_allclose(normalized.std(0), 1, rtol=1e-3)


def place_fixture(store, change=lambda contents: contents):
    path = store / "runs" / "run" / "checkpoint"
    path.parent.mkdir(parents=True)
    path.write_bytes(change((FIXTURES / "keras-checkpoint-1.zip").read_bytes()))
    return path


def with_format(name, version):
    def change(contents):
        with zipfile.ZipFile(io.BytesIO(contents)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
            for each in old.namelist():
                data = old.read(each)
                new.writestr(
                    each, json.dumps(json.loads(data) | {"format": version}) if each == name else data
                )
        return file.getvalue()

    return change


def flip_a_weight(contents):
    at = contents.index(b"\x93NUMPY") + 130
    return contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :]


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        (lambda contents: contents[:-40], dict, "it is damaged"),
        (lambda contents: b"", dict, "it is damaged"),
        (flip_a_weight, dict, "it is damaged"),
        (lambda _: (FIXTURES / "torch-checkpoint-1.pt").read_bytes(), dict, "not written by Roundel's Keras"),
        (with_format("roundel.json", 99), dict, "it has format 99"),
        (bytes, lambda: {"optimizer": "adam"}, "its optimizer is SGD, not Adam"),
        (bytes, lambda: {"optimizer": "sgd"}, "its optimizer has 4 variables, not 2"),
        (bytes, lambda: {"model": noisy()}, "its model has 2 variables, not 8"),
        (
            bytes,
            lambda: {"model": keras.Sequential([keras.Input((3,)), dense(2)])},
            r"has shape \[3, 1\] for",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left(tmp_path, change, given, message):
    checkpoint = place_fixture(tmp_path, change)
    before = checkpoint.read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume from .*{message}"):
        KerasEstimator(**settings(store=tmp_path, run_id="run", **given())).fit(make_rows(8))
    assert checkpoint.read_bytes() == before


@pytest.mark.oldest
def test_the_stored_formats_of_version_1_still_load(tmp_path):
    """The fixtures come from one epoch of `settings()` on `make_rows(8)`, with Keras 3.8 on torch."""
    rows, alone = make_rows(8), line()
    model = KerasModel.load(FIXTURES / "keras-model-1.zip")
    estimator = KerasEstimator.load(FIXTURES / "keras-estimator-1.zip")
    alone.set_weights(estimator.getModel().get_weights())
    alone.compile(keras.optimizers.SGD(2 * RATE, momentum=0.5), "mse")

    alone.train_on_batch(features(rows), rows[["y"]].to_numpy("float32"))
    np.testing.assert_allclose(weights_of(model), flat(alone.get_weights()), rtol=1e-5)
    expected = alone.predict_on_batch(features(rows))[:, 0]
    np.testing.assert_allclose(model.transform(rows)["y__output"], expected, rtol=1e-5)

    place_fixture(tmp_path)
    resumed = estimator.setStore(tmp_path).setRunId("run").fit(rows)
    alone.train_on_batch(features(rows), rows[["y"]].to_numpy("float32"))
    np.testing.assert_allclose(weights_of(resumed), flat(alone.get_weights()), rtol=1e-5)


def test_a_saved_estimator_holds_a_plain_keras_file_and_nothing_private(tmp_path):
    own = {"gradient_compression": hvd.Compression.fp16, "loss": keras.losses.Huber(), "metrics": ["mae"]}
    estimator = KerasEstimator(**settings(checkpoint_callback=hvd.callbacks.BestModelCheckpoint(), **own))
    estimator.save(tmp_path / "saved.zip")
    with zipfile.ZipFile(tmp_path / "saved.zip") as archive:
        plain = keras.saving.load_model(archive.extract("model.keras", tmp_path))
        code = io.BytesIO(archive.read("code.pkl"))
    np.testing.assert_array_equal(flat(plain.get_weights()), weights_of(estimator))
    texts = [text for _ in range(2) for _, text, _ in pickletools.genops(code) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("roundel")] == ["roundel.keras.callbacks"]
    assert not [text for text in texts if text.startswith("keras.src.backend")]
    assert KerasEstimator.load(tmp_path / "saved.zip").getGradientCompression() is hvd.Compression.fp16
