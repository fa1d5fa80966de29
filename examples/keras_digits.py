"""Train a Keras model on scikit-learn's digits in two processes. It runs on any KERAS_BACKEND."""

import keras
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import roundel

pixels, digits = load_digits(return_X_y=True)
df = pd.DataFrame({"pixels": list(pixels), "digit": digits}).sample(frac=1, random_state=0)
train, test = df[360:], df[:360]

network = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Rescaling(1 / 16),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model = roundel.KerasEstimator(
    model=network,
    optimizer=keras.optimizers.Adam(0.005),
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
    feature_cols=["pixels"],
    label_cols=["digit"],
    validation=0.1,
    epochs=10,
    callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
    num_proc=2,
).fit(train)

scores = np.stack(model.transform(test)["digit__output"])
print(f"Test accuracy: {(scores.argmax(1) == test.digit).mean():.3f}")
