"""The taxi and mnist models in Keras, on any backend."""

from typing import Any

import keras
import numpy as np
from keras import layers

BATCH = 64
ROW_SHAPES = {"taxi": (21,), "mnist": (28, 28, 1)}


def taxi() -> Any:
    hidden = [
        [layers.Dense(width, activation="relu"), layers.BatchNormalization()] for width in (256, 128, 64, 16)
    ]
    model = keras.Sequential([keras.Input(ROW_SHAPES["taxi"]), *keras.tree.flatten(hidden), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.MeanSquaredError())
    return model


def mnist() -> Any:
    first = [layers.Conv2D(10, 5), layers.MaxPooling2D(), layers.ReLU()]
    second = [layers.Conv2D(20, 5), layers.SpatialDropout2D(0.5), layers.MaxPooling2D(), layers.ReLU()]
    head = [layers.Flatten(), layers.Dense(50, activation="relu"), layers.Dropout(0.5), layers.Dense(10)]
    model = keras.Sequential([keras.Input(ROW_SHAPES["mnist"]), *first, *second, *head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.5), loss)
    return model


def seeded(name: str) -> Any:
    keras.utils.set_random_seed(0)
    return {"taxi": taxi, "mnist": mnist}[name]()


def make_rows(name: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    return random.random((count, *ROW_SHAPES[name]), np.float32), random.integers(
        10, size=count, dtype=np.int32
    )
