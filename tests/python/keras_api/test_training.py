"""`roundel.keras` in plain `model.fit` scripts and custom loops, on two ranks."""

import inspect
import sys

import cloudpickle
import numpy as np
import pytest

import roundel
import roundel.keras as hvd
from support.keras_models import RATE, TwoLayers, dense, features, flat, keras, make_rows, rate_of, sgd
from support.keras_workers import BACKEND

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def on_ranks(fn, *args):
    def run():
        hvd.init()
        return fn(hvd.rank(), *args)

    return roundel.run(run, num_proc=2)


def array(tensor):
    return keras.ops.convert_to_numpy(tensor)


def embedding_model(seed):
    word, x = keras.Input((), dtype="int32"), keras.Input((3,))
    embedded = keras.layers.Embedding(6, 2, keras.initializers.RandomNormal(seed=seed))(word)
    return keras.Model([word, x], dense(1, seed)(keras.layers.Concatenate()([embedded, x])))


def fit(model, rows, batch_size, **options):
    x, y = [rows["id"].to_numpy("int32") % 6, features(rows)], rows[["y"]].to_numpy("float32")
    return model.fit(x, y, batch_size, verbose=0, shuffle=False, **options).history


@pytest.mark.oldest
def test_a_plain_fit_equals_one_process_and_goes_on_from_a_saved_model(tmp_path):
    rows, path = make_rows(16), tmp_path / "model.keras"

    def script(rank):
        import horovod.tensorflow.keras as hvd

        model = embedding_model(seed=rank)  # whose gradients are sparse on TensorFlow
        model.compile(hvd.DistributedOptimizer(sgd(), gradient_predivide_factor=2.0), "mse", metrics=["mae"])
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
        history = fit(model, rows[rank::2], 4, epochs=2, callbacks=callbacks)
        if rank == 0:
            model.save(path)
            model = hvd.load_model(path)
        else:
            model = embedding_model(seed=5)
            model.compile(hvd.DistributedOptimizer(sgd(1.0)), "mse", metrics=["mae"])
        fit(model, rows[rank::2], 4, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        return flat(model.get_weights()), history

    (first, history), (second, same) = on_ranks(script)
    np.testing.assert_array_equal(first, second)
    assert history == same
    alone = embedding_model(seed=0)
    alone.compile(sgd(), "mse", metrics=["mae"])
    expected = fit(alone, rows, 8, epochs=3)
    np.testing.assert_allclose(first, flat(alone.get_weights()), rtol=1e-5, atol=1e-6)
    for name in ("loss", "mae"):
        np.testing.assert_allclose(history[name], expected[name][:2], rtol=1e-5)
    assert int(array(keras.saving.load_model(path).optimizer.iterations)) == 4  # in plain Keras


def apply(optimizer, gradients_by_step, variables=None):
    """Return the variables after plain SGD steps at rate 1, from zeros."""
    variables = variables or [keras.Variable(np.zeros(2, "float32")) for _ in gradients_by_step[0]]
    for gradients in gradients_by_step:
        grads = [None if g is None else keras.ops.full((2,), float(g)) for g in gradients]
        if BACKEND == "jax" and hasattr(optimizer, "inner_optimizer"):  # Keras has no other way there
            optimizer.built or optimizer.build(variables)
            state, values = ([each.value for each in group] for group in (optimizer.variables, variables))
            values, state = optimizer.stateless_apply(state, grads, values)
            list(map(keras.Variable.assign, [*variables, *optimizer.variables], [*values, *state]))
        else:
            optimizer.apply(grads, variables)
    return [-float(array(variable)[0]) for variable in variables]


def test_the_optimizers_arguments():
    def script(rank):
        def wrapped(**options):
            return hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **options)

        g = rank + 1
        assert apply(wrapped(), [[g]]) == [1.5]
        assert apply(wrapped(op=hvd.Sum, name="summed", groups=2), [[g]]) == [3]
        assert apply(wrapped(compression=hvd.Compression.fp16), [[1 + 2**-12]]) == [1]
        assert apply(wrapped(compression=hvd.Compression.bf16), [[1 + 2**-9]]) == [1]
        assert apply(wrapped(backward_passes_per_step=2), [[g], [2 * g], [100]]) == [4.5]
        averaged = wrapped(backward_passes_per_step=2, average_aggregated_gradients=True)
        assert apply(averaged, [[g]] * 4) == [3]
        assert int(array(averaged.iterations)) == (2 if BACKEND == "jax" else 4)

        # User case 22. Weight decay shows that a variable without any gradient is left alone.
        ones = [keras.Variable(np.ones(2, "float32")) for _ in range(3)]
        decaying = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.5))
        assert apply(decaying, [[4, None, None] if rank else [None, 8, None]], ones) == [1.5, 3.5, -1]

        for scales, own in ((True, g / 2), (False, g)):
            pair = [keras.Variable(np.zeros(2, "float32")) for _ in range(2)]
            optimizer = wrapped(scale_local_gradients=scales)
            optimizer.register_local_var(pair[1])
            assert apply(optimizer, [[g, g]], pair) == [1.5, own]

        # An overflow on one rank skips the update on both, also where compile added the loss scaling.
        for scaled in (
            keras.optimizers.LossScaleOptimizer(wrapped(op=hvd.Sum), initial_scale=4.0),
            hvd.DistributedOptimizer(
                keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=4.0), op=hvd.Sum
            ),
        ):
            assert apply(scaled, [[np.inf if rank else 1], [g]]) == [1.5]

        with pytest.raises(hvd.HorovodInternalError, match="shape"):
            wrapped().apply([keras.ops.ones(g)], [keras.Variable(np.zeros(g, "float32"))])

    on_ranks(script)


def test_accumulation_and_local_layers_in_a_compiled_step_and_a_late_built_model():
    rows = make_rows(16)

    def script(rank):
        own, broadcast = rows[rank::2], hvd.callbacks.BroadcastGlobalVariablesCallback
        accumulating = embedding_model(seed=0)
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
        accumulating.compile(hvd.DistributedOptimizer(sgd(), **options), "mse")
        fit(accumulating, own, 2)

        model = TwoLayers()
        model.compile(hvd.PartialDistributedOptimizer(sgd(), local_layers=model.last), "mse")
        model.fit(features(own), own["y"].to_numpy(), 4, verbose=0, callbacks=[broadcast(1)])
        return [flat(each.get_weights()) for each in (accumulating, model.hidden, model.last)]

    first, second = on_ranks(script)
    alone = embedding_model(seed=0)
    alone.compile(sgd(), "mse")
    fit(alone, rows, 8)
    np.testing.assert_allclose(first[0], flat(alone.get_weights()), rtol=1e-5, atol=1e-6)
    assert list(map(np.array_equal, first, second)) == [True, True, False]


def test_collectives_and_broadcasts():
    def script(rank):
        assert (hvd.size(), hvd.local_rank(), hvd.gloo_built(), hvd.mpi_built()) == (2, rank, True, False)
        has_cuda = BACKEND == "torch" and sys.modules["torch"].backends.cuda.is_built()
        assert (hvd.cuda_built(), hvd.rocm_built(), bool(hvd.nccl_built())) == (has_cuda, False, has_cuda)
        assert keras.ops.is_tensor(mean := hvd.allreduce(float(rank)))
        assert array(mean).shape == ()
        assert array(mean) == 0.5
        assert array(hvd.allreduce([rank, 1], "sums", False)).tolist() == [1, 2]
        assert array(hvd.allreduce(np.float32([rank]), op=hvd.Max, postscale_factor=3.0)) == [3]
        assert array(hvd.allreduce(keras.ops.full((1,), rank, "bfloat16"))).astype(float) == [0.5]
        assert array(hvd.allgather([rank] * (rank + 1))).tolist() == [0, 1, 1]
        assert list(range(hvd.broadcast(rank + 1, 1))) == [0, 1]
        assert array(hvd.reducescatter([2.0 * rank, 4.0 * rank])) == [1 + rank]
        if BACKEND == "tensorflow":
            import tensorflow as tf

            assert tf.function(hvd.allgather)(tf.constant([rank])).numpy().tolist() == [0, 1]
            with pytest.raises(ValueError, match="jit_compile=False"):
                tf.function(hvd.allreduce, jit_compile=True)(tf.constant(1.0))

        model = keras.Sequential([keras.Input((3,)), dense(2, rank), keras.layers.BatchNormalization()])
        model.compile(sgd(1.0 + rank), "mse")
        hvd.broadcast_global_variables(1)
        return flat(model.get_weights()), rate_of(model)

    first, second = on_ranks(script)
    np.testing.assert_array_equal(first[0], second[0])
    assert first[1] == second[1] == 2


def test_warm_up_then_a_schedule_with_momentum_correction():
    def script(rank):
        class Noting(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                rates.append(rate_of(self.model))

        rates = []
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        )
        model.compile(hvd.DistributedOptimizer(sgd()), lambda _, output: -output)  # the gradient is always -1
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2),
            hvd.callbacks.LearningRateScheduleCallback(0.8, 0.5, start_epoch=2, end_epoch=4),
            hvd.callbacks.LearningRateScheduleCallback(0.8, lambda epoch: 1 / epoch, 4, staircase=False),
            Noting(),
        ]
        history = model.fit(np.ones((2, 1)), np.ones((2, 1)), 1, 5, 0, callbacks).history
        return rates, history["lr"], flat(model.get_weights())[0]

    rates, logged, weight = on_ranks(script)[0]
    assert rates == pytest.approx([0.5, 0.6, 0.7, 0.8, 0.8, 0.8, 0.4, 0.4, 0.2, 0.8 / 4.5])
    assert logged == pytest.approx(rates[1::2])
    assert weight == pytest.approx(sum(rate * (2 - 0.5**step) for step, rate in enumerate(rates)), rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.newest  # Keras 3.8 cannot compile a step with this torch, even alone
def test_jit_compile_and_a_process_set():
    rows = make_rows(8)

    def script():
        hvd.init(process_sets=[only_first := hvd.ProcessSet([0])])
        rank = hvd.rank()
        alone = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), process_set=only_first)
        assert apply(alone, [[rank + 1]]) == [rank + 1]
        if BACKEND == "torch":
            import torch

            torch.compile = lambda step, plain=torch.compile: plain(
                step, backend="eager"
            )  # needs no compiler
        model = keras.Sequential([keras.Input((3,)), dense(1, rank)])
        model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=True)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        model.fit(features(rows[rank::2]), rows["y"][rank::2].to_numpy(), 2, verbose=0, callbacks=callbacks)
        return flat(model.get_weights())

    np.testing.assert_array_equal(*roundel.run(script, num_proc=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": hvd.Adasum}, "op must be Average or Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2.0}, "needs op=Average"),
        ({"gradient_predivide_factor": 0}, "must be a positive number"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step must be"),
        ({"groups": -1}, "groups must be"),
        ({"compression": "fp16"}, "compression must be"),
        ({"process_set": [0]}, "process_set must be"),
        ({"optimizer": "sgd"}, "optimizer must be an instance"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(**{"optimizer": sgd(RATE)} | options)


def test_each_of_horovods_paths_has_its_own_order_of_arguments():
    import horovod.keras
    import horovod.tensorflow.keras as with_tensorflow
    from horovod.tensorflow.keras.callbacks import BestModelCheckpoint

    def names(function):
        return list(inspect.signature(function).parameters)

    assert horovod.keras is hvd
    assert names(hvd.DistributedOptimizer)[7:10] == ["op", "num_groups", "groups"]
    assert names(with_tensorflow.DistributedOptimizer)[7:9] == ["op", "backward_passes_per_step"]
    assert set(names(with_tensorflow.DistributedOptimizer)) == set(names(hvd.DistributedOptimizer))
    assert with_tensorflow.callbacks.BestModelCheckpoint is BestModelCheckpoint
    assert BestModelCheckpoint("loss", 0, True).save_weights_only
    assert hvd.callbacks.BestModelCheckpoint("loss", 0, "max", 7).save_freq == 7
    with pytest.raises(ValueError, match="DistributedOptimizer already"):
        hvd.DistributedOptimizer(with_tensorflow.DistributedOptimizer(sgd()))
    assert with_tensorflow.elastic.KerasState is hvd.elastic.KerasState
