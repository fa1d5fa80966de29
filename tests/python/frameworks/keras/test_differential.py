"""Each case is trained by an estimator, and by `model.fit` on the same global batches."""

import functools

import numpy as np
import pandas as pd
import pytest

import roundel
from roundel._frameworks.keras import saving
from support import keras_workers, same_batches
from support.keras_cases import CASES, FOR_ONE_WORKER, NOT_RESUMED, built, compiled, make, mlp, trained
from support.keras_models import TwoLayers, flat, keras, settings, weights_of
from support.many_fits import fit_all
from support.same_batches import HELD, ROWS, arrays

EPOCHS = 4
CLOSE = {"rtol": 2e-4, "atol": 2e-5}
FOR_WORKERS = {1: list(CASES), 2: [name for name in CASES if name not in FOR_ONE_WORKER]}
RESUMED = [name for name in FOR_WORKERS[2] if name not in NOT_RESUMED]
# TensorFlow and JAX take a second to trace each model.
SLOW = [pytest.mark.exhaustive] if keras_workers.BACKEND != "torch" else []


class Batches(keras.utils.PyDataset):
    def __init__(self, frames):
        super().__init__()
        self.frames = frames

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        x, y = arrays(self.frames[index])
        return x, y[:, None]


@functools.cache
def by_keras(name, workers):
    model, callbacks = make(name)
    model.train_function = None  # TensorFlow cannot trace one again for batches of another kind
    data = {"x": Batches(same_batches.batches(workers)), "validation_data": Batches([HELD])}
    return model, model.fit(**data, epochs=EPOCHS, callbacks=callbacks, shuffle=False, verbose=0).history


def estimator(name, workers, **changes):
    model, callbacks = make(name)
    return roundel.KerasEstimator(
        model=model, callbacks=callbacks, **same_batches.settings(workers) | changes
    )


def assert_same(fitted, theirs):
    ours, x = fitted.getModel(), arrays(ROWS)[0]
    assert type(ours) is type(theirs)
    np.testing.assert_allclose(flat(ours.get_weights()), flat(theirs.get_weights()), **CLOSE)
    assert [each.trainable for each in ours.weights] == [each.trainable for each in theirs.weights]
    of_optimizers = ([keras.ops.convert_to_numpy(v) for v in m.optimizer.variables] for m in (ours, theirs))
    np.testing.assert_allclose(*map(flat, of_optimizers), **CLOSE)
    np.testing.assert_allclose(fitted.transform(ROWS)["y__output"], theirs.predict_on_batch(x)[:, 0], **CLOSE)


@pytest.fixture(scope="module")
def fits():
    @functools.cache
    def on(workers):
        return fit_all({name: estimator(name, workers, epochs=EPOCHS) for name in FOR_WORKERS[workers]}, ROWS)

    return on


@pytest.fixture(scope="module")
def resumed_fits(tmp_path_factory):
    @functools.cache
    def second():
        run = {"store": tmp_path_factory.mktemp("store"), "epochs": EPOCHS // 2}
        for _ in range(2):
            fitted = fit_all({x: estimator(x, 2, run_id=str(i), **run) for i, x in enumerate(RESUMED)}, ROWS)
        return fitted

    return second


@pytest.mark.parametrize(
    ("name", "workers"),
    [pytest.param(name, n, marks=SLOW) for n, names in FOR_WORKERS.items() for name in names],
)
def test_a_fit_equals_keras_own(fits, tmp_path, name, workers):
    fitted, (theirs, history) = fits(workers)[name].result(), by_keras(name, workers)

    assert fitted.getHistory() == {key: pytest.approx(each, rel=2e-4) for key, each in history.items()}
    if workers == 1:
        fitted.save(tmp_path / "model.zip")
        fitted = roundel.KerasModel.load(tmp_path / "model.zip")
    assert_same(fitted, theirs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_fit_equals_keras_own(resumed_fits, name):
    assert_same(resumed_fits()[name].result(), by_keras(name, 2)[0])


def test_what_a_constructor_draws_travels_even_if_a_copy_draws_the_same():
    class Tossing(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.coin = np.random.randint(2)

        def call(self, x):
            return x * self.coin

    model = built(Tossing())
    copies = [saving.thaw(saving.freeze({"model": model}))["model"] for _ in range(20)]
    assert [each.coin for each in copies] == [model.coin] * 20


def with_a_replaced_call():
    model = mlp()
    model.layers[0].call = lambda x: keras.ops.matmul(x, model.layers[0].kernel)
    return model


def with_another_kind_of_layer():
    model = TwoLayers()
    model.hidden = keras.layers.EinsumDense("ab,bc->ac", 4, bias_axes="c")
    return built(model)


def thawed_after_training():
    model = mlp()
    model.layers[0].trainable = False
    trained(compiled(model)).layers[0].trainable = True
    return model


@pytest.mark.parametrize(
    ("message", "model"),
    [
        ("has a replaced call", with_a_replaced_call),
        ("cannot be rebuilt.*einsum_dense", with_another_kind_of_layer),
        ("optimizer has state .* none for the weight", thawed_after_training),
    ],
)
def test_what_cannot_be_the_same_is_refused_by_name(message, model):
    given = model()
    with pytest.raises(ValueError, match=message):
        roundel.KerasEstimator(**settings(given, optimizer=None if given.compiled else "sgd")).fit(ROWS)


def test_inputs_are_matched_by_name_and_crossed_outputs_are_refused():
    price, cost, other = (keras.Input((1,), name=name) for name in ("price", "cost", "other"))
    margin = keras.layers.Dense(1, kernel_initializer="ones", name="margin")(price - 2 * cost + 0 * other)
    total = keras.layers.Add(name="total")([price, cost])
    df = pd.DataFrame(
        {"cost": [1.0, 2.0], "price": [5.0, 9.0], "tax": 3.0, "margin": [3.0, 5.0], "total": 0.0}
    )
    given = settings(keras.Model([price, cost, other], [margin, total]), optimizer=keras.optimizers.SGD(0.0))
    given["feature_cols"] = ["tax", "cost", "price"]

    fitted = roundel.KerasEstimator(**given | {"label_cols": ["margin", "total"], "loss": ["mse"] * 2}).fit(
        df
    )

    assert fitted.getHistory()["margin_loss"] == [0]
    assert fitted.setFeatureColumns(["cost", "tax", "price"]).transform(df)["margin__output"].tolist() == [
        3,
        5,
    ]
    with pytest.raises(ValueError, match=r"label_cols.*outputs are \['margin', 'total'\]"):
        roundel.KerasEstimator(**given | {"label_cols": ["total", "margin"]}).fit(df)


@pytest.mark.parametrize("own_seed", [None, 5])
def test_each_rank_draws_its_own_dropout_mask_from_the_seed(own_seed):
    def fit():
        last = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5, seed=own_seed), last])
        return weights_of(roundel.KerasEstimator(**settings(model)).fit(ones))

    ones = pd.DataFrame({"x": [[1.0] * 64] * 2, "y": 1.0})
    weights = fit()

    assert set(np.rint(2 * weights / weights.max())) == {0, 1, 2}  # how many ranks kept each input
    assert weights.tolist() == fit().tolist()
