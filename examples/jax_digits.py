"""Train on scikit-learn's digits in two processes, with JAX and Optax."""

from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from sklearn.datasets import load_digits

import roundel
import roundel.jax as hvd


def scores_of(params: dict[str, Any], pixels: Any) -> jax.Array:
    return jax.nn.relu(pixels @ params["hidden"]) @ params["last"]


def loss_of(params: dict[str, Any], batch: dict[str, Any]) -> jax.Array:
    scores = scores_of(params, batch["pixels"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["digit"]).mean()


def train(shard: roundel.Shard) -> dict[str, Any]:
    random = np.random.default_rng()
    params = {"hidden": random.normal(0, 0.1, (64, 64)), "last": random.normal(0, 0.1, (64, 10))}
    params, optimizer = hvd.broadcast(params, root_rank=0), hvd.DistributedOptimizer(optax.adam(0.005))

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss_of)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state, loader = optimizer.init(params), shard.loader(32, format="jax")
    for _ in range(15):
        for batch in loader:
            params, state = step(params, state, batch)
    return jax.device_get(params)


pixels, digits = load_digits(return_X_y=True)
df = pd.DataFrame({"pixels": list(pixels / 16), "digit": digits}).sample(frac=1, random_state=0)
trained, test = roundel.run_on_dataframe(train, df[360:], num_proc=2)[0], df[:360]
guesses = np.argmax(scores_of(trained, np.stack(test.pixels)), 1)
print(f"Test accuracy: {np.mean(np.array(guesses) == test.digit):.3f}")
