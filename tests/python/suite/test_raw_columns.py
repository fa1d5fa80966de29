"""Raw columns reach every estimator alike, on every engine."""

import numpy as np
import pandas as pd
import pytest

import roundel
from support.engines import Connect
from support.frameworks import MOMENTUM, RATE, START


def make_rows(count, seed):
    x = np.random.default_rng(seed).normal(5, [1, 100, 0.01], size=(count, 3))
    return pd.DataFrame({"id": np.arange(count), "x": x.tolist(), "y": x[:, 0] - 5, "held": False})


def test_steps_functions_a_second_frame_and_evaluate_equal_arithmetic(framework, engine):
    rows, held, seen = make_rows(9, 0), make_rows(5, 1), []
    ending = {"epochs": 50, "on_epoch_end": lambda entry: seen.append(entry["epoch"]) or entry["epoch"] == 1}
    if isinstance(engine, Connect):  # whose workers cannot reach the driver
        with pytest.raises(ValueError, match="on_epoch_end runs on the driver"):
            framework.estimator(feature_cols=["x"], label_cols=["y"], **ending).fit(engine.frame([rows]))
        ending, seen = {"epochs": 2}, [0, 1]
    fitted = framework.estimator(
        feature_cols=["x"],
        label_cols=["y"],
        preprocess=[roundel.Standardize("x"), lambda batch: {"x": batch["x"] / 2}],
        augment=lambda batch, rng: batch | {"y": batch["y"] + 1},
        postprocess=lambda output: {"twice": output * 2, "is_high": output > 1},
        validation=engine.frame([held[:1], held[1:]]),
        learning_rate=2 * RATE,
        **ending,
        num_proc=2,
        verbose=0,
    ).fit(engine.frame([rows[:2], rows[2:]]))

    def prepared(some):
        x = np.stack(rows["x"])
        return np.c_[(np.stack(some["x"]) - x.mean(0)) / x.std(0) / 2, np.ones(len(some))]

    weights, velocity = START.astype(float), 0
    for _ in seen:
        errors = prepared(rows) @ weights - (rows["y"] + 1)
        velocity = MOMENTUM * velocity + 2 * prepared(rows).T @ errors / len(rows)
        weights = weights - 2 * 2 * RATE * velocity
    errors = prepared(held) @ weights - held["y"]
    expected = pytest.approx([np.mean(errors**2), np.mean(abs(errors))], rel=1e-4)
    assert seen == [0, 1]
    np.testing.assert_allclose(framework.weights(fitted), weights, atol=1e-5)
    assert list(framework.validation(fitted)) == expected
    figures = fitted.evaluate(frame := engine.frame([held[:3], held[3:]]), num_proc=2)
    assert [figures[name] for name in framework.FIGURES] == expected
    predicted = engine.collect(fitted.transform(frame)).sort_values("id")
    np.testing.assert_allclose(predicted["twice"], 2 * prepared(held) @ weights, atol=1e-4)
    assert predicted["is_high"].tolist() == (prepared(held) @ weights > 1).tolist()
