"""Gradients through the collectives: by a tape, by a tape around a graph, and by `tf.gradients`."""

import numpy as np
import pytest

import roundel.tensorflow as hvd
from support.tf_ranks import graph, in_both, on_ranks, same, tf


def by_tape(loss, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(x)
    return tape.gradient(value, x)


def by_tape_in_a_graph(loss, x):
    return graph(lambda x: by_tape(loss, x))(x)


def by_tape_around_a_graph(loss, x):
    return by_tape(graph(loss), x)


def by_gradients(loss, x):
    return graph(lambda x: tf.gradients(loss(x), x)[0])(x)


@pytest.mark.parametrize("derive", [by_tape, by_tape_in_a_graph, by_tape_around_a_graph, by_gradients])
@on_ranks(2)
def test_the_gradients_are_horovods(rank, size, derive):
    def check(collective, values, expected):
        """The incoming gradient is 1, 2, 3... on rank 0, and three times that on rank 1."""

        def loss(x):
            y = collective(x)
            return tf.reduce_sum(y * tf.cumsum(tf.ones_like(y))) * (1 + 2 * rank)

        same(derive(loss, tf.constant(values, tf.float32)), expected)

    check(hvd.allreduce, [5, 6], [2, 4])
    check(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0, postscale_factor=3.0), [5], [24])
    check(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), [5], [2])
    check(lambda x: hvd.allreduce(x, op=hvd.Max), [rank, 7], [4 * rank, 4])
    check(lambda x: hvd.allreduce(x, op=hvd.Min), [rank], [4 - 4 * rank])
    check(lambda x: hvd.allreduce(x, op=hvd.Product), [2 + rank, 5 * rank], [[12, 40], [8, 0]][rank])
    check(hvd.allgather, [0] * (rank + 1), [[2], [4, 6]][rank])
    check(lambda x: hvd.broadcast(x, 1), [5, 6], [2 * rank, 4 * rank])
    check(hvd.alltoall, [5, 6], [[1, 3], [2, 6]][rank])
    check(lambda x: hvd.alltoall(x, [0, 2])[0], [5, 6, 7], [[3, 6, 0], [9, 12, 0]][rank])
    check(hvd.reducescatter, [5, 6, 7], [1, 2, 3])
    check(lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2.0), [5, 6, 7], [4, 8, 12])
    check(lambda x: hvd.grouped_allreduce([tf.constant(1), x, 10 * x, x])[2], [5], [20])
    check(
        lambda x: hvd.grouped_allgather([tf.constant([1]), x[:0], x])[2],
        [0] * (rank + 1),
        [[2], [4, 6]][rank],
    )
    check(lambda x: sum(hvd.grouped_reducescatter([x, 2 * x])), [5, 6], [3, 9])


@in_both
@on_ranks(2)
def test_an_overwriting_broadcast_has_no_gradient(rank, size, mode):
    variable = tf.Variable(1.0)
    assert mode(lambda: by_tape(lambda v: hvd.broadcast_([v], 0)[0], variable))() is None


@in_both
@on_ranks(3)
def test_batch_norm_equals_one_process_with_all_the_rows(rank, size, mode):
    """One rank has no rows, and the mean is so large that a mean of squares would leave no variance."""
    rng = np.random.default_rng(0)
    x, weights = (tf.constant(rng.normal(mean, 1, (7, 2, 3)), tf.float32) for mean in (3000, 0))
    mine = [slice(0, 5), slice(5, 5), slice(5, 7)][rank]

    def step(layer, rows):
        with tf.GradientTape() as tape:
            tape.watch(own := x[rows])
            loss = tf.reduce_sum((y := layer(own, training=True)) * weights[rows])
        return y, tape.gradient(loss, own)

    synced, plain = (
        hvd.SyncBatchNormalization(momentum=0.5),
        tf.keras.layers.BatchNormalization(dtype="float64"),
    )
    synced.build(x.shape)
    found = mode(lambda: step(synced, mine))()
    x, weights = tf.cast(x, tf.float64), tf.cast(weights, tf.float64)
    for each, expected in zip(found, step(plain, slice(None)), strict=True):
        np.testing.assert_allclose(each, expected[mine], atol=3e-3)
    np.testing.assert_allclose(synced.moving_variance, 0.5 + 0.5 * np.var(x, (0, 1)), rtol=1e-3)
    np.testing.assert_allclose(synced.moving_mean, 0.5 * np.mean(x, (0, 1)), rtol=1e-5)
    if rank == 0:  # alone, since it has the moments by now
        same(
            mode(lambda: synced(tf.zeros([1, 1, 3])))()[0, 0],
            -synced.moving_mean / (synced.moving_variance + 1e-3) ** 0.5,
        )


@on_ranks(2)
def test_batch_norm_is_a_keras_layer(rank, size, tmp_path):
    for fused in (True, None):
        with pytest.raises(ValueError, match="fused"):
            hvd.SyncBatchNormalization(fused=fused)
    layer = hvd.SyncBatchNormalization(momentum=0.0)
    assert layer.name == "sync_batch_normalization"
    assert isinstance(layer, tf.keras.layers.BatchNormalization)
    model = tf.keras.Sequential([tf.keras.Input((1,)), layer, hvd.SyncBatchNormalization()])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD()), "mse")
    model.fit(np.full((2, 1), 4.0 * rank), np.zeros((2, 1)), verbose=0)
    model.save(path := tmp_path / f"{rank}.keras")
    loaded = tf.keras.models.load_model(path).layers[0]
    assert (type(loaded), loaded.moving_mean.numpy(), loaded.moving_variance.numpy()) == (type(layer), 2, 4)
