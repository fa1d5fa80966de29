"""Things that train in plain Keras. Each case makes a compiled model, and the callbacks of its fit."""

import functools
import sys
import types

import cloudpickle
import numpy as np

from support.keras_models import TwoLayers, keras

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as the classes of a main program go

layers, optimizers, callbacks, ops = keras.layers, keras.optimizers, keras.callbacks, keras.ops

CASES = {}
FOR_ONE_WORKER = set()  # they draw numbers, or take statistics of a batch, which differ by worker
NOT_RESUMED = set()  # they act on the last epoch that a fit is given
_SOME_ROWS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def add(name, make, one_worker=False, resumes=True):
    CASES[name] = make
    FOR_ONE_WORKER.update([name] if one_worker else [])
    NOT_RESUMED.update([] if resumes else [name])


def case(make=None, **options):
    if make is None:
        return functools.partial(case, **options)
    return add(make.__name__.replace("_", " "), make, **options)


def make(name):
    keras.utils.set_random_seed(0)
    made = CASES[name]()
    model, given = made if isinstance(made, tuple) else (made, [])
    return (model if model.compiled else compiled(model)), given


def compiled(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or optimizers.SGD(0.05, momentum=0.5), loss, **{"jit_compile": False} | options)
    return model


def mlp(*middle):
    return keras.Sequential([keras.Input((3,)), layers.Dense(4, activation="tanh"), *middle, layers.Dense(1)])


def built(model):
    model(_SOME_ROWS)
    return model


def trained(model):
    model.fit(_SOME_ROWS, _SOME_ROWS.sum(1), epochs=2, shuffle=False, verbose=0)
    return model


# Optimizers

for _name in (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("Ftrl", "Lamb", "Lion", "Nadam", "RMSprop"),
):
    add(_name, lambda name=_name: compiled(mlp(), getattr(optimizers, name)(0.01)))
for _name, _options in {
    "clipnorm": {"clipnorm": 0.1},
    "global_clipnorm": {"global_clipnorm": 0.1},
    "weight_decay": {"weight_decay": 0.5},
    "accumulation": {"gradient_accumulation_steps": 2},
    "use_ema": {"use_ema": True, "ema_momentum": 0.5},
}.items():
    add(_name, lambda options=_options: compiled(mlp(), optimizers.SGD(0.1, **options)))
add("a schedule", lambda: compiled(mlp(), optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 10))))
add("loss scaling", lambda: compiled(mlp(), optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 8.0, 2)))
add("an optimizer with a past", lambda: trained(compiled(mlp(), optimizers.Adam(0.05))))


@case
def frozen_after_training():
    model = trained(compiled(mlp(), optimizers.Adam(0.05)))
    model.layers[0].trainable = False
    return compiled(model, model.optimizer)


@case
def excluded_from_weight_decay():
    model, optimizer = mlp(), optimizers.AdamW(0.05, weight_decay=1.0)
    optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
    return compiled(model, optimizer)


# Layers


def _sequence(*middle):
    return mlp(layers.Reshape((2, 2)), *middle, layers.Flatten())


def _adapted(model):
    for layer in model.layers:
        layer.enable_lora(1)
        layer.lora_kernel_b.assign(ops.ones(layer.lora_kernel_b.shape) / 4)
    return model


add("LSTM", lambda: _sequence(layers.LSTM(2)))
add("Conv1D", lambda: _sequence(layers.Conv1D(2, 2), layers.LayerNormalization(epsilon=0.5)))
add("BatchNormalization", lambda: mlp(layers.BatchNormalization()), one_worker=True)
add("a frozen batch norm", lambda: mlp(layers.BatchNormalization(trainable=False)))
add("Dropout", lambda: mlp(layers.Dropout(0.3, seed=1)), one_worker=True)
add("SpectralNormalization", lambda: mlp(layers.SpectralNormalization(layers.Dense(4))))
add("Lambda", lambda: mlp(layers.Lambda(lambda x: ops.sin(x), output_shape=(4,))))
add("constraints", lambda: mlp(layers.Dense(4, kernel_constraint="non_neg", kernel_regularizer="l1")))
add("LoRA", lambda: _adapted(mlp()))
add("LoRA in a subclass", lambda: _adapted(built(TwoLayers())))


@case
def Normalization():
    layer = layers.Normalization()
    layer.adapt(_SOME_ROWS)
    return keras.Sequential([keras.Input((3,)), layer, layers.Dense(1)])


@case
def a_shared_layer():
    x, shared = keras.Input((3,)), layers.Dense(3)
    return keras.Model(x, layers.Dense(1)(shared(shared(x)) + x))


@case
def changed_weights():
    model = mlp()
    model.weights[0].regularizer = keras.regularizers.L2(0.5)
    model.weights[2].constraint = keras.constraints.MaxNorm(0.5)
    model.weights[1].trainable = False
    model.layers[1].kernel_regularizer = keras.regularizers.L1(9.0)  # too late to have any effect
    return model


# Subclasses


class Projecting(TwoLayers):
    """Its constructor draws numbers."""

    def __init__(self, **options):
        super().__init__(**options)
        self.fixed = np.random.default_rng(np.random.randint(99)).normal(size=(3, 3)).astype(np.float32)
        self.shift = keras.random.normal((3,), seed=np.random.randint(99))
        self.steps = [ops.sin]
        self._gain = 1.0

    def call(self, x):
        for step in self.steps:
            x = step(x)
        output = super().call(ops.matmul(x, self.fixed) + self.shift) * self._gain
        self.add_loss(ops.sum(ops.square(self.last.kernel)) / 10)
        return output


@case
def a_subclass_that_was_changed():
    model = built(Projecting())
    model._gain, model.hidden.activation = 2.0, keras.activations.relu
    model.steps.append(lambda x: x * 2)
    return compiled(model, optimizers.SGD(0.002))


class Penalized(TwoLayers):
    def compile(self, optimizer, strength):
        super().compile(optimizer, "mse", jit_compile=False)
        self.strength, self.tracker = strength, keras.metrics.Mean(name="size")

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        self.tracker.update_state(ops.abs(y_pred))
        return super().compute_loss(x, y, y_pred) + self.strength * ops.mean(ops.abs(y_pred))


add("a subclass whose config lacks its size", lambda: built(TwoLayers(width=2)))


@case
def its_own_compile():
    model = Penalized()
    model.compile(optimizers.Adam(0.05), 0.5)
    return built(model)


@case
def a_step_on_the_instance():
    model = mlp()
    model.train_step = types.MethodType(
        lambda self, *given: type(self).train_step(self, *given[:-1], (given[-1][0], -given[-1][1])), model
    )
    return model


# Losses and metrics

add("a loss of the user's", lambda: compiled(mlp(), loss=lambda y, p: ops.abs(ops.reshape(y, (-1, 1)) - p)))
add("metrics", lambda: compiled(mlp(), metrics=["mae", keras.metrics.R2Score()], weighted_metrics=["mse"]))
add("run_eagerly", lambda: compiled(mlp(), loss="huber", run_eagerly=True))


# Callbacks


class Growing(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.count = 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += 1
        self.model.weights[-1].assign_add([self.count / 100])


class Freezing(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.layers[0].trainable = False


_STOPPING = {"min_delta": 10, "patience": 2, "restore_best_weights": True}
add("EarlyStopping", lambda: (mlp(), [callbacks.EarlyStopping(**_STOPPING)]))
add("ReduceLROnPlateau", lambda: (mlp(), [callbacks.ReduceLROnPlateau(min_delta=10, patience=1)]))
add(
    "LearningRateScheduler",
    lambda: (mlp(), [callbacks.LearningRateScheduler(lambda i, rate: rate / (1 + i))]),
)
add("a callback of the user's", lambda: (mlp(), [Growing()]))
add("a callback that freezes", lambda: (compiled(mlp(), run_eagerly=True), [Freezing()]))
add(
    "SwapEMAWeights",
    lambda: (CASES["use_ema"](), [callbacks.SwapEMAWeights(swap_on_epoch=True)]),
    resumes=False,
)


if keras.backend.backend() == "jax":  # there Keras's own fit refuses them, so jax_api/test_keras.py has them
    del CASES["frozen after training"], CASES["a callback that freezes"]
