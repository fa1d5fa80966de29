"""What every estimator promises, on every engine."""

import os
import signal

import numpy as np
import pandas as pd
import pytest

import roundel
from support.frameworks import MOMENTUM, RATE, START

SEED = 7
RANKS = 2
SHARED = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "num_proc": RANKS, "random_seed": SEED}


def make_rows(count, held=()):
    x = np.random.default_rng(0).normal(size=(count, 3))
    ids = np.arange(count)
    return pd.DataFrame({"id": ids, "x": x.tolist(), "y": x @ [1, -2, 0.5], "held": np.isin(ids, held)})


def uneven(rows):
    return [rows[:2], rows[2:2], rows[2:]]


def with_ones(rows):
    return np.c_[np.stack(rows["x"]), np.ones(len(rows))]


def train_alone(rows, epochs):
    """Return the weights and each epoch's loss, given the ids in each batch of each epoch."""
    weights, velocity, losses = START.astype(np.float64), 0, []
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(rows["id"])
        losses.append(0)
        for ids in batches:
            x, y = with_ones(rows.loc[ids]), rows.loc[ids, "y"].to_numpy()
            errors = x @ weights - y
            losses[-1] += errors @ errors / len(rows)
            velocity = MOMENTUM * velocity + 2 * x.T @ errors / len(ids)
            weights = weights - RANKS * RATE * velocity
    return weights, losses


def global_batches(frame, epochs):
    def own_batches(shard):
        loader = shard.loader(SHARED["batch_size"], ["id"], shuffle=True, seed=SEED, format="numpy")
        return [[batch["id"].tolist() for batch in loader] for _ in range(epochs)]

    by_rank = roundel.run_on_dataframe(own_batches, frame, num_proc=RANKS, columns=["id", "x", "y"])
    return [
        [np.concatenate(step) for step in zip(*epoch, strict=True)] for epoch in zip(*by_rank, strict=True)
    ]


def test_a_fit_on_uneven_partitions_equals_one_process_and_is_resumed_and_saved(
    framework, engine, tmp_path, capsys
):
    rows = make_rows(23)  # the ranks' last batches differ
    frame = engine.frame(uneven(rows))
    run = SHARED | {"store": tmp_path / "store", "run_id": "run"}
    first = framework.estimator(**run, epochs=2).fit(frame)
    said = capsys.readouterr()
    assert said.out.count("Epoch ") == 2
    assert "rows/s: start-up " in said.out.splitlines()[-1]
    assert "6/6 steps" in said.err
    second = framework.estimator(**run, epochs=1, verbose=0).fit(frame)

    batches = global_batches(frame, 3)
    for fitted, epochs in ((first, slice(0, 2)), (second, slice(2, 3))):
        weights, losses = train_alone(rows, batches[: epochs.stop])
        np.testing.assert_allclose(framework.weights(fitted), weights, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(framework.training_losses(fitted), losses[epochs], rtol=1e-5)

    second.save(tmp_path / "model.zip")
    loaded = type(second).load(tmp_path / "model.zip")
    np.testing.assert_array_equal(framework.weights(loaded), framework.weights(second))
    assert framework.history(loaded) == framework.history(second)
    predicted = engine.collect(loaded.transform(frame)).sort_values("id")
    assert list(predicted.columns) == [*rows.columns, "y__output"]
    np.testing.assert_allclose(predicted["y__output"], with_ones(rows) @ weights, rtol=1e-4, atol=1e-5)


def test_transform_is_told_whether_to_apply_the_transformation(framework, engine, tmp_path):
    def halve(row):
        return {"x": row["x"] / 2, "y": row["y"] / 2}

    rows = make_rows(5)
    frame = engine.frame(uneven(rows))
    fitted = framework.estimator(**SHARED, transformation_fn=halve, verbose=0).fit(frame)
    fitted.save(tmp_path / "model.zip")
    loaded, weights = type(fitted).load(tmp_path / "model.zip"), framework.weights(fitted)

    with pytest.raises(ValueError, match=r"transformation_fn made of \['x'\]"):
        loaded.transform(frame)
    for state, scale in (("raw", 0.5), ("prepared", 1)):
        predicted = engine.collect(loaded.setTransformInput(state).transform(frame)).sort_values("id")
        expected = with_ones(rows) * [scale, scale, scale, 1] @ weights
        np.testing.assert_allclose(predicted["y__output"], expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(np.stack(predicted["x"]), np.stack(rows["x"]))


def test_a_rank_without_training_rows_and_exact_validation(framework, engine, tmp_path):
    rows = make_rows(6, held=[0, 1, 2, 4, 5])
    estimator = framework.estimator(**SHARED, validation="held", val_batch_size=2, epochs=2, verbose=0)
    estimator.save(tmp_path / "estimator.zip")
    fitted = type(estimator).load(tmp_path / "estimator.zip").fit(engine.frame(uneven(rows)))

    weights, losses = train_alone(rows[~rows["held"]], [[[3]], [[3]]])
    np.testing.assert_allclose(framework.weights(fitted), weights, rtol=1e-5)
    np.testing.assert_allclose(framework.training_losses(fitted), losses, rtol=1e-5)
    held = rows[rows["held"]]
    errors = with_ones(held) @ weights - held["y"]
    np.testing.assert_allclose(framework.validation(fitted), [(errors**2).mean(), errors.abs().mean()], 1e-5)

    curves = {line.get_label(): line.get_ydata() for line in fitted.plot_loss().get_lines()}
    assert len(curves) == 2
    np.testing.assert_allclose(curves.pop("train"), losses, rtol=1e-5)
    assert curves.popitem()[1][-1] == framework.validation(fitted)[0]


def test_a_fit_that_loses_a_worker_ends_as_if_it_had_not(framework, engine, tmp_path, capsys):
    frame, fired = engine.frame(uneven(make_rows(39))), tmp_path / "fired"
    seen = []

    def dies_once(row):
        seen.append(row)
        if os.environ["HOROVOD_RANK"] == "0" and len(seen) == 20 + 15 and not fired.exists():
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    calm = framework.estimator(**SHARED, epochs=3, verbose=0).fit(frame)
    recovering = {"max_restarts": 1, "checkpoint_every_n_steps": 2, "transformation_fn": dies_once}
    fitted = framework.estimator(**SHARED, **recovering, store=tmp_path, epochs=3, verbose=0).fit(frame)

    assert fired.exists()
    said = capsys.readouterr().err
    assert "roundel: rank 0 " in said
    assert "Restart 1 of 1, after 1 epoch(s) and 2 step(s)" in said
    np.testing.assert_array_equal(framework.weights(fitted), framework.weights(calm))
    assert framework.history(fitted) == framework.history(calm)


def test_an_exception_in_the_users_code_is_not_retried(framework, engine, tmp_path):
    def fails(row):
        if os.environ["HOROVOD_RANK"] == "1":
            with (tmp_path / "calls").open("a") as calls:
                calls.write("x")
            raise KeyError("no such thing")
        return row

    estimator = framework.estimator(**SHARED, max_restarts=3, transformation_fn=fails, verbose=0)
    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1 .*no such thing"):
        estimator.fit(engine.frame(uneven(make_rows(8))))
    assert (tmp_path / "calls").read_text() == "x"
