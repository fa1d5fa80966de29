"""What is particular to Keras in a fit. tests/python/suite has what all estimators share."""

import json
import os
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import roundel
import roundel.keras as hvd
from roundel import KerasEstimator, KerasModel
from support.keras_models import (
    RATE,
    TwoLayers,
    dense,
    features,
    flat,
    keras,
    line,
    make_rows,
    rate_of,
    settings,
    sgd,
    weights_of,
)
from support.keras_workers import BACKEND, OTHER

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SHIFT = 0.25


class ScaledError(keras.losses.Loss):
    """It has a setting, but no get_config."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def call(self, y_true, y_pred):
        return self.factor * keras.ops.mean(keras.ops.square(y_true - y_pred), axis=-1)


def two_towers():
    x, word = keras.Input((3,), name="x"), keras.Input((), dtype="int64", name="word")
    embedded = keras.layers.Embedding(5, 2, keras.initializers.RandomNormal(seed=1))(word)
    shifted = keras.layers.Lambda(lambda t: keras.ops.tanh(t) + SHIFT)(x)  # which needs its globals
    hidden = dense(4, kernel_regularizer="l2")(keras.layers.Concatenate()([shifted, embedded]))
    return keras.Model([x, word], [dense(1, name="amount")(hidden), dense(2, name="kind")(hidden)])


@pytest.mark.oldest
def test_several_inputs_and_outputs_with_weights_equal_keras_alone(tmp_path):
    rows = (
        make_rows(16).eval("word = id % 5").eval("kind = id % 2").eval("w = 1 + id / 8").eval("held = id > 8")
    )
    train, held = rows[~rows["held"]], rows[rows["held"]]

    def compiled(rate):
        optimizer = sgd(keras.optimizers.schedules.ExponentialDecay(rate, 1, 0.5), weight_decay=0.1)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return {
            "optimizer": optimizer,
            "loss": [ScaledError(3.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True)],
            "loss_weights": [0.5, 2.0],
            "metrics": [[keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score()], ["accuracy"]],
        }

    def data(part):
        x = [features(part), part["word"].to_numpy()]
        y = [part[["y"]].to_numpy("float32"), part["kind"].to_numpy("float32")]
        return x, y, [part["w"].to_numpy("float32")] * 2

    model = two_towers()
    before = flat(model.get_weights())
    columns = {"feature_cols": ["x", "word"], "label_cols": ["y", "kind"], "sample_weight_col": "w"}
    sizes = {"batch_size": 5, "val_batch_size": 3, "epochs": 3}  # one step an epoch, of 5 rows and of 4
    estimator = KerasEstimator(**settings(model, **compiled(RATE), **columns, **sizes, validation="held"))
    estimator.save(tmp_path / "estimator.zip")
    fitted = KerasEstimator.load(tmp_path / "estimator.zip").fit(rows)
    assert not model.compiled
    np.testing.assert_array_equal(flat(model.get_weights()), before)

    model.compile(**compiled(2 * RATE))
    x, y, w = data(train)
    history = model.fit(x, y, 16, 3, 0, sample_weight=w, validation_data=data(held)).history
    np.testing.assert_allclose(weights_of(fitted), flat(model.get_weights()), rtol=1e-4, atol=1e-6)
    assert fitted.getHistory().keys() == history.keys()
    for name, values in history.items():
        np.testing.assert_allclose(fitted.getHistory()[name], values, rtol=1e-3, err_msg=name)
    assert rate_of(fitted.getModel()) == pytest.approx(RATE / 8)

    predicted = fitted.transform(rows.drop(columns=["y", "kind"]))
    amounts, kinds = model.predict_on_batch(data(rows)[0])
    np.testing.assert_allclose(predicted["y__output"], amounts[:, 0], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(np.stack(predicted["kind__output"]), kinds, rtol=1e-3, atol=1e-5)
    assert fitted.getInputDtypes() == ["float32", "int64"]
    assert len(fitted.transform(rows[:0])) == 0


def test_a_subclassed_model_is_fitted_saved_loaded_and_applied(tmp_path):
    """User case 16. Nothing says what shape the input has, and the model has no weights yet."""
    rows, model = make_rows(21), TwoLayers(width=5)
    given = settings(model, custom_objects={"TwoLayers": TwoLayers}, optimizer="adam", epochs=2)
    fitted = KerasEstimator(**given).fit(rows)
    assert not model.built
    assert tuple(fitted.getModel().hidden.kernel.shape) == (3, 5)
    assert fitted.getInputShapes() == [[-1, 3]]
    assert fitted.getRunId().startswith("keras_")
    fitted.save(tmp_path / "model.zip")
    loaded = KerasModel.load(tmp_path / "model.zip")
    expected = fitted.getModel().predict_on_batch(features(rows))[:, 0]
    np.testing.assert_allclose(loaded.transform(rows)["y__output"], expected, rtol=1e-6)

    # The result is compiled, so it is all that the next fit needs. A layer frozen by hand stays so.
    again = loaded.getModel()
    assert int(again.optimizer.iterations.numpy()) == 6
    again.hidden.trainable = False
    tuned = KerasEstimator(**settings(again, optimizer=None, loss=None)).fit(rows).getModel()
    np.testing.assert_array_equal(flat(tuned.hidden.get_weights()), flat(again.hidden.get_weights()))
    assert not np.array_equal(flat(tuned.last.get_weights()), flat(again.last.get_weights()))


def test_text_vectorization_on_a_string_column(tmp_path):
    """User case 16. Keras has no string tensors on torch and JAX."""
    rows = pd.DataFrame(
        {"text": ["good fine", "bad", "très good", "awful bad", ""] * 4, "y": [1, 0, 1, 0, 0] * 4}
    )
    if BACKEND != "tensorflow":
        with pytest.raises(
            ValueError, match="'text' is a string, which Keras models take only on the tensorflow"
        ):
            KerasEstimator(**settings(TwoLayers(), feature_cols=["text"], input_dtypes=["string"])).fit(rows)
        return
    words = keras.layers.TextVectorization(output_mode="multi_hot")
    words.adapt(rows["text"].tolist())
    inputs, rows["noise"] = [keras.Input((1,)), keras.Input((), dtype="string")], 0.01
    joined = keras.layers.Concatenate()([inputs[0], words(inputs[1])])
    model = keras.Model(inputs, dense(1, activation="sigmoid")(joined))
    given = settings(
        model, feature_cols=["noise", "text"], loss="binary_crossentropy", optimizer=sgd(1.0), epochs=8
    )
    KerasEstimator(**given).fit(rows).save(tmp_path / "model.zip")
    loaded = KerasModel.load(tmp_path / "model.zip")
    assert loaded.setBatchSize(7).transform(rows)["y__output"].round().tolist() == rows["y"].tolist()
    for use in (loaded.transform, KerasEstimator(**given).fit):
        with pytest.raises(ValueError, match="the model takes strings from column 'text'"):
            use(rows.assign(text=1.0))
    with pytest.raises(ValueError, match=r"'text' .*null"):
        loaded.transform(rows.assign(text=[None, *rows["text"][1:]]))


class Note(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.logs = []

    def on_epoch_end(self, epoch, logs=None):
        self.logs.append(logs)

    def on_train_end(self, logs=None):
        seen = [
            self.logs,
            flat(self.model.get_weights()).tolist(),
            os.environ["COLOUR"],
            OTHER in sys.modules,
        ]
        (self.folder / f"rank{hvd.rank()}").write_text(json.dumps(seen))


def test_all_ranks_judge_by_one_global_metric_and_stop_together(tmp_path):
    """User case 18: as the bias climbs, the validation loss rises on one rank and falls on the other."""
    rows = pd.DataFrame({"x": [[0.0] * 3] * 4, "y": [10.0, -1.0, 10.0, 3.0], "held": [False, True] * 2})
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        Note(tmp_path),
    ]
    given = {"validation": "held", "epochs": 20, "callbacks": callbacks, "backend_env": {"COLOUR": "a b;$c"}}
    fitted = KerasEstimator(**settings(**given)).fit(rows)

    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in range(2))
    assert first == second
    assert first[2:] == ["a b;$c", False]
    history = fitted.getHistory()
    assert history["val_loss"][0] == pytest.approx((1.8**2 + 2.2**2) / 2)
    assert history["learning_rate"] == pytest.approx([2 * RATE, 2 * RATE, RATE])
    assert weights_of(fitted)[-1] == pytest.approx(0.8)  # the first epoch's
    assert rate_of(fitted.getModel()) == pytest.approx(RATE / 4)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert callbacks[-1].logs == []


class OwnStep(keras.Model):
    """It keeps its figures in no metric."""

    def train_step(self, *given):
        taken, label = super().train_step(*given), keras.ops.mean(given[-1][1])
        if len(given) == 2:  # JAX's step takes the state, and returns it
            return {"loss": taken[0]["loss"], "label": label}, taken[1]
        return {"loss": self.metrics[0].result(), "label": label}


def test_dicts_an_own_step_and_a_stop_that_one_rank_asks_for():
    inputs = {"x": keras.Input((3,), name="x"), "id": keras.Input((1,), name="id")}
    model = OwnStep(inputs, dense(1)(keras.layers.Concatenate()([inputs["x"], inputs["id"] * 0.0])))

    def stop(batch, logs):
        model.stop_training = hvd.rank() == 1 and int(model.optimizer.iterations.numpy()) == 4

    rows, stopper = make_rows(21), keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    given = {"feature_cols": ["x", "id"], "epochs": 5, "gradient_compression": hvd.Compression.fp16}
    fitted = KerasEstimator(**settings(model, callbacks=[stopper], **given)).fit(rows)
    assert int(fitted.getModel().optimizer.iterations.numpy()) == 4
    assert len(fitted.getHistory()["loss"]) == 2
    assert fitted.getHistory()["label"][0] == pytest.approx(rows["y"].mean(), rel=1e-5)


def test_horovods_callbacks_and_those_that_write_files(tmp_path):
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(123.0, warmup_epochs=2),  # fit gives it the scaled rate
        keras.callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras"),
        *([keras.callbacks.TensorBoard(write_graph=False)] if BACKEND == "tensorflow" else []),
    ]
    run = {"store": tmp_path / "store", "run_id": "run"}
    fitted = KerasEstimator(**settings(callbacks=callbacks, epochs=2, **run)).fit(make_rows(16))
    assert fitted.getHistory()["lr"] == pytest.approx([1.5 * RATE, 2 * RATE])
    plain = keras.saving.load_model(tmp_path / "epoch2.keras")
    np.testing.assert_array_equal(flat(plain.get_weights()), weights_of(fitted))
    assert len(list(tmp_path.glob("store/runs/run/logs/train/events.*"))) == (BACKEND == "tensorflow")


def test_a_model_that_came_from_no_fit_predicts():
    rows, model = make_rows(3), line()
    predicted = KerasModel(model=model, feature_columns=["x"], label_columns=["z"]).transform(rows)
    np.testing.assert_allclose(predicted["z__output"], model.predict_on_batch(features(rows))[:, 0], 1e-6)


@pytest.mark.exhaustive
def test_mixed_precision_and_a_drawn_seed():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        fitted = KerasEstimator(**settings(TwoLayers(), epochs=12, random_seed=None)).fit(make_rows(24))
    finally:
        keras.config.set_dtype_policy("float32")
    model, losses = fitted.getModel(), fitted.getHistory()["loss"]
    assert model.hidden.compute_dtype == "float16"
    assert float(model.optimizer.dynamic_scale.numpy()) < 2**15  # the first steps overflowed
    assert losses[-1] < losses[0] / 2
    assert rate_of(model) == pytest.approx(RATE)


@pytest.mark.exhaustive
def test_a_worker_that_has_the_other_backend_is_refused(monkeypatch):
    choice = roundel._frameworks.keras.backend_choice.Choice
    monkeypatch.setattr(
        choice, "here", lambda env: choice(OTHER, "float32", 1e-7, "channels_last", "float32")
    )
    with pytest.raises(roundel.WorkerError, match=f"already imported Keras with the {BACKEND} backend"):
        KerasEstimator(**settings()).fit(make_rows(8))


@pytest.mark.exhaustive
def test_fresh_workers_take_the_drivers_backend_before_the_users_code_imports_keras(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("KERAS_BACKEND", OTHER)

    def check(row):
        assert keras.backend.backend() == BACKEND
        return row

    assert (
        len(KerasEstimator(**settings(transformation_fn=check)).fit(make_rows(8)).getHistory()["loss"]) == 1
    )


def test_a_scheduler_sets_the_users_rate_which_is_then_multiplied():
    rows, scheduler = make_rows(8), keras.callbacks.LearningRateScheduler(lambda epoch: RATE / 4)
    fitted = KerasEstimator(**settings(callbacks=[scheduler])).fit(rows)
    (alone := line()).compile(sgd(RATE / 2), "mse")
    alone.fit(features(rows), rows["y"].to_numpy(), batch_size=8, verbose=0)
    np.testing.assert_allclose(weights_of(fitted), flat(alone.get_weights()), rtol=1e-5)
    assert rate_of(fitted.getModel()) == pytest.approx(RATE / 4)


def test_a_metric_of_ones_own_is_summed_only_if_it_is_a_sum():
    class Total(keras.metrics.Metric):
        def __init__(self, name="own", **options):
            super().__init__(name=name, **options)
            self.value = self.add_variable((), "zeros", name="value")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign_add(keras.ops.sum(y_true))

        def result(self):
            return self.value

    class Largest(Total):
        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_true)))

    rows = make_rows(9).assign(y=2.0)
    assert KerasEstimator(**settings(metrics=[Total()])).fit(rows).getHistory()["own"] == [18]
    with pytest.raises(ValueError, match="'value' of the metric 'own' is not a sum"):
        KerasEstimator(**settings(metrics=[Largest()])).fit(rows)
