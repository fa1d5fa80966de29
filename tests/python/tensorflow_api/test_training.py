"""The distributed tape and optimizer, and elastic training."""

import os
import signal
import sys

import cloudpickle
import horovod.tensorflow as hvd
import numpy as np
import pytest

import roundel
from support import keras_workers
from support.tf_ranks import graph, in_both, on_ranks, run_ranks, same, tf

keras = tf.keras
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train(rank, size, mode):
    """As a program for Horovod would, on this rank's part of each of four batches."""
    keras.utils.set_random_seed(rank)
    layers = [keras.layers.Embedding(10, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
    model, optimizer = (
        keras.Sequential([keras.Input((2,), dtype="int32"), *layers]),
        keras.optimizers.Adam(0.1),
    )

    @mode
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        if hvd.is_initialized():
            tape = hvd.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    for i, x in enumerate(np.random.default_rng(0).integers(0, 10, (4, 6, 2), np.int32)):
        if i == 0 and hvd.is_initialized():
            hvd.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)
        step(x[rank::size], np.float32(x[rank::size, :1]))
    return np.concatenate([each.ravel() for each in model.get_weights()])


@in_both
def test_a_program_with_a_tape_equals_one_process(mode):
    (alone,), found = run_ranks(train, 1, mode, init=False), run_ranks(train, 3, mode)
    assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()
    np.testing.assert_allclose(found[0], alone, atol=1e-5)


def recorded(loss, persistent=False):
    with tf.GradientTape(persistent) as tape:
        value = loss()
    return tape, value


@in_both
@on_ranks(2)
def test_the_tapes_arguments(rank, size, mode):
    w = tf.Variable([1.0, 1.0])

    def gradient(slope=rank + 1.0, **options):
        @mode
        def step():
            tape, loss = recorded(
                lambda: slope * tf.gather(w, [rank]) if options.get("sparse_as_dense") else slope * w
            )
            return hvd.DistributedGradientTape(tape, **options).gradient(loss, [w], None, True)

        (found,) = step()
        assert isinstance(found, tf.Tensor)
        return found.numpy().tolist()

    assert gradient() == gradient(gradient_predivide_factor=4.0) == gradient(groups=[[w]]) == [1.5, 1.5]
    assert gradient(op=hvd.Sum, groups=2) == [3, 3]
    assert gradient(1 + 2**-12, compression=hvd.Compression.fp16) == [1, 1]
    assert gradient(sparse_as_dense=True) == [0.5, 1]
    with pytest.warns(DeprecationWarning, match="num_groups"):
        assert gradient(num_groups=1) == [1.5, 1.5]
    for refused in (
        {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
        {"groups": 0},
        {"compression": "fp16"},
    ):
        with pytest.raises(ValueError, match=[*refused][-1]):
            gradient(**refused)


@in_both
@on_ranks(2)
def test_it_acts_as_a_tape(rank, size, mode):
    w, unused, table, on_one, rows_on_one, mixed = (tf.Variable([1.0, 1.0]) for _ in range(6))

    def loss():
        own = tf.gather(rows_on_one, 0) + tf.gather(mixed, 0) if rank else on_one[0] + mixed[1]
        return (rank + 1) * w + tf.gather(table, rank) + own

    @mode
    def step():
        plain, value = recorded(loss, persistent=True)
        tape = hvd.DistributedGradientTape(plain)
        assert (type(tape).__name__, isinstance(tape, tf.GradientTape)) == ("GradientTape", True)
        return (
            tape.gradient(value, w, tf.constant([2.0, 4.0])),
            tape.gradient(value, {"a": (unused, table), "b": [on_one, rows_on_one, mixed]}),
            tape.gradient(value, unused, unconnected_gradients="zero"),
        )

    weighted, nested, zeros = step()
    same(weighted, [3, 6])
    same(zeros, [0, 0])
    assert nested["a"][0] is None
    assert [isinstance(each, tf.IndexedSlices) for each in (nested["a"][1], *nested["b"])] == [1, 0, 1, 0]
    for found, expected in zip((nested["a"][1], *nested["b"]), ([1, 1], [1, 0], [1, 0], [1, 1]), strict=True):
        same(found, expected)

    @mode
    def twice():
        plain, value = recorded(lambda: 2 * w)
        tape = hvd.DistributedGradientTape(plain)
        return tape.gradient(value, w), tape.gradient(value, w)

    with pytest.raises(RuntimeError, match="non-persistent"):
        twice()


@on_ranks(2)
def test_one_rank_may_trace_again_but_not_with_other_gradients(rank, size):
    first, second = tf.Variable(1.0), tf.Variable(1.0)

    @graph
    def step(x):
        tape, loss = recorded(lambda: tf.reduce_sum(x) * (second if x.shape[0] == 3 else first))
        return hvd.DistributedGradientTape(tape).gradient(loss, [first, second])[x.shape[0] == 3]

    same(step(tf.ones(1)), 1)
    same(step(tf.ones(1 + rank)), 1.5)
    with pytest.raises(tf.errors.FailedPreconditionError, match="shape"):
        step(tf.ones(1 + 2 * rank))

    def of_look_alikes():
        tape, loss = recorded(lambda: 4 * others[rank])
        return hvd.DistributedGradientTape(tape).gradient(loss, others)

    others = [tf.Variable(1.0), tf.Variable(1.0)]
    assert graph(of_look_alikes)() == [2, 2]


@in_both
@on_ranks(2)
def test_local_sources(rank, size, mode):
    shared, own = (keras.layers.Dense(1, use_bias=False) for _ in range(2))
    for layer in (shared, own):
        layer.build((1, 1))
    sources, x = [own.kernel, shared.kernel], tf.constant([[rank + 1.0]])

    def gradients(wrap):
        @mode
        def step():
            plain, loss = recorded(lambda: shared(x) + own(x), persistent=True)
            tape = wrap(plain)
            (local,), (reduced,) = tape.get_local_and_global_gradients(loss, sources)
            assert (local[0], reduced[0]) == (own.kernel, shared.kernel)
            return *tape.gradient(loss, sources), local[1], reduced[1]

        return [each.numpy().item() for each in step()]

    def registered(plain):
        tape = hvd.DistributedGradientTape(plain, scale_local_gradients=False)
        tape.register_local_source(own.kernel.value)
        return tape

    assert gradients(registered) == [rank + 1, 1.5] * 2
    for layers in (own, [own]):
        found = gradients(
            lambda plain, layers=layers: hvd.PartialDistributedGradientTape(plain, local_layers=layers)
        )
        assert found == [(rank + 1) / 2, 1.5] * 2
    with pytest.raises(ValueError, match="local_layers"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=[own.kernel])


@in_both
@on_ranks(1, 3, env={"HOROVOD_DYNAMIC_PROCESS_SETS": "1"})
def test_a_rank_alone_or_outside_the_set_keeps_its_gradients(rank, size, mode):
    members, w = hvd.add_process_set([0, 2]) if size > 1 else hvd.global_process_set, tf.Variable(1.0)

    @mode
    def step():
        tape, loss = recorded(lambda: (rank + 1) * w)
        return hvd.DistributedGradientTape(tape, op=hvd.Sum, process_set=members).gradient(loss, w)

    same(step(), 4 if size > 1 and rank != 1 else rank + 1)


@in_both
@on_ranks(2)
def test_the_optimizer_keeps_its_state_and_honours_op(rank, size, mode):
    w, plain = keras.Variable(0.0), keras.optimizers.SGD(1.0, momentum=0.5)
    plain.apply([tf.constant(2.0)], [w])
    optimizer = hvd.DistributedOptimizer(plain, None, True, op=hvd.Sum, groups=1, backward_passes_per_step=2)
    step = mode(lambda: optimizer.apply_gradients([(tf.constant(rank + 1.0), w)]))
    for expected in (-2, -2 - 1 - 6):
        step()
        same(w, expected)
    with pytest.raises(ValueError, match="op must be"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Adasum)


@in_both
@on_ranks(2)
def test_a_tape_and_the_optimizer_each_reduce(rank, size, mode):
    w, optimizer = keras.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

    @mode
    def step():
        tape, loss = recorded(lambda: w * (rank + 1))
        optimizer.apply(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [w]), [w])

    step()
    same(w, -6)


@in_both
def test_a_graph_outlives_an_elastic_reset(mode, monkeypatch):
    def work():
        import horovod.tensorflow as hvd

        hvd.init()
        w, x, model = (
            tf.Variable(float(hvd.rank())),
            tf.ones([1]),
            keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        )
        state = hvd.elastic.TensorFlowState([w], seen=[])
        of_keras = hvd.elastic.TensorFlowKerasState(model, keras.optimizers.SGD(), batch=3)

        @mode
        def step():
            w.assign_add(1.0)  # before the failure, so it must be taken back
            tape, loss = recorded(lambda: w * hvd.reducescatter(hvd.allgather(w * x), op=hvd.Sum))
            gradient = hvd.DistributedGradientTape(tape).gradient(loss, w)
            return hvd.size_op(), hvd.rank_op(), hvd.allreduce(1, op=hvd.Sum), gradient / w

        @hvd.elastic.run
        def steps(state):
            while len(state.seen) < 4:
                if (len(state.seen), os.environ["HOROVOD_RANK"]) == (2, "0"):
                    os.kill(os.getpid(), signal.SIGKILL)
                state.seen.append([each.numpy().item() for each in step()])
                state.commit()

        steps(state)
        return state.seen, w.numpy(), of_keras.batch

    keras_workers.use(monkeypatch)
    found = roundel.run(work, num_proc=2, min_num_proc=1, hosts="localhost,127.0.0.1")
    assert found == [([[2, 1, 2, 4]] * 2 + [[1, 0, 1, 2]] * 2, 4, 3)]


def test_a_step_that_was_traced_alone_reduces_once_the_job_has_grown(monkeypatch, tmp_path):
    def work():
        import horovod.tensorflow as hvd

        hvd.init()
        shared, local = variables = [keras.Variable(0.0), keras.Variable(0.0)]
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        optimizer.register_local_var(local)
        optimizer.build(variables)
        step = graph(lambda: optimizer.apply([tf.ones([]), tf.ones([])], variables))

        @hvd.elastic.run
        def steps(state):
            while hvd.size() == 1:
                step()
                (tmp_path / "next").write_text("localhost:2")
                (tmp_path / "next").replace(hosts)
                state.commit()
            shared.assign(0), local.assign(0)
            step()

        steps(hvd.elastic.TensorFlowState())
        return shared.numpy(), local.numpy()

    (hosts := tmp_path / "hosts").write_text("localhost:1")
    keras_workers.use(monkeypatch)
    found = roundel.run(work, num_proc=1, max_num_proc=2, host_discovery_script=f"cat {hosts}")
    assert found == [(-2, -0.5)] * 2
