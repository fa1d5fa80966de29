"""Train on scikit-learn's digits in two processes, with a TensorFlow loop of your own."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn.datasets import load_digits

import roundel
import roundel.tensorflow as hvd


def make_model() -> keras.Model:
    hidden = [keras.layers.Dense(64), hvd.SyncBatchNormalization(momentum=0.8), keras.layers.ReLU()]
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])


def train(shard: roundel.Shard) -> list[np.ndarray]:
    model, optimizer = make_model(), keras.optimizers.Adam(0.005)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables(model.variables, root_rank=0)

    @tf.function(reduce_retracing=True)
    def step(pixels: tf.Tensor, digits: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(digits, model(pixels, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)

    loader = shard.loader(32, format="tensorflow")
    for _ in range(10):
        for batch in loader:
            step(batch["pixels"], batch["digit"])
    return model.get_weights()


pixels, digits = load_digits(return_X_y=True)
df = pd.DataFrame({"pixels": list(np.float32(pixels / 16)), "digit": digits}).sample(frac=1, random_state=0)
model, test = make_model(), df[:360]
model.set_weights(roundel.run_on_dataframe(train, df[360:], num_proc=2)[0])
scores = model.predict(np.stack(test.pixels), verbose=0)
print(f"Test accuracy: {(scores.argmax(1) == test.digit).mean():.3f}")
