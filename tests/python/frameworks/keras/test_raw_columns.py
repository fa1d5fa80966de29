"""Keywords, fitted steps and ragged lists in a Keras model."""

import numpy as np
import pandas as pd
import pytest

import roundel
from support.keras_models import keras

ROWS = pd.DataFrame({"seen": [["a"], ["b", "a"], ["c", "a", "b"], ["a"]], "y": [0.0, 1, 2, 3]})
CODES, LENGTHS = np.array([[1, 0, 0], [2, 1, 0], [3, 1, 2], [1, 0, 0]]), np.array([1, 2, 3, 1])


def undeclared():
    layers = keras.layers
    return keras.Sequential(
        [layers.Embedding(4, 2, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )


def with_lengths():
    items, lengths = keras.Input((None,), dtype="int64", name="items"), keras.Input((), name="items_lengths")
    total = keras.ops.sum(keras.ops.cast(items, "float32"), 1) / lengths
    return keras.Model([lengths, items], keras.layers.Dense(1)(total[:, None]))


@pytest.mark.parametrize(("build", "inputs"), [(undeclared, CODES), (with_lengths, [LENGTHS, CODES])])
def test_ragged_lists_of_text(build, inputs):
    fitted = roundel.KerasEstimator(
        model=build,
        optimizer=lambda model: keras.optimizers.SGD(),
        loss="mse",
        feature_cols={"items": "seen"},
        label_cols=["y"],
        preprocess=roundel.Vocabulary("seen", size=4),
        batch_size=1,
        num_proc=2,
        verbose=0,
    ).fit(ROWS)
    expected = fitted.getModel().predict_on_batch(inputs)[:, 0]
    np.testing.assert_allclose(fitted.transform(ROWS)["y__output"], expected, atol=1e-6)
    assert fitted.evaluate(ROWS, num_proc=1)["loss"] == pytest.approx(
        np.mean((expected - ROWS["y"]) ** 2), rel=1e-5
    )
