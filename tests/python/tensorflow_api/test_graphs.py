"""How the ranks' operations pair up, and how a graph fails."""

import os
import signal
import sys
import threading
import time

import pytest

import roundel.keras
import roundel.tensorflow as hvd
from support.tf_ranks import graph, in_both, on_ranks, run_ranks, same, tf


@on_ranks(2)
def test_eager_calls_pair_by_order_and_a_graphs_by_name(rank, size):
    same(hvd.allreduce(float(rank), name=f"only on {rank}"), 0.5)

    def in_own_order():
        names = sorted(["one", "ten"], reverse=bool(rank))
        return {name: hvd.allreduce(1.0 if name == "one" else 10.0, name=name) for name in names}

    assert graph(in_own_order)() == {"one": 1, "ten": 10}

    def by_input():
        values = [tf.identity(1.0, "one"), tf.identity(10.0, "ten")]
        return sum(hvd.allreduce(each) * each for each in values[:: 1 - 2 * rank])

    same(graph(by_input)(), 101)

    def scoped():
        with tf.name_scope(f"rank{rank}"):
            return hvd.allreduce(float(rank), name="x", ignore_name_scope=True)

    same(graph(scoped)(), 0.5)


@on_ranks(2)
def test_an_unused_collective_runs_and_none_needs_python(rank, size):
    def step(x):
        found = hvd.allreduce(x, name="sometimes used")
        return found if rank else x

    compiled, x = graph(step).get_concrete_function(tf.TensorSpec([])), tf.constant(float(rank))
    called = set()
    threading.setprofile(
        record := lambda frame, *_: called.add(frame.f_globals["__name__"].partition(".")[0])
    )
    sys.setprofile(record)
    found = compiled(x)
    sys.setprofile(None)
    same(found, 0.5 * rank)
    assert "roundel" not in called
    assert not [op.type for op in compiled.graph.get_operations() if "PyFunc" in op.type]


@on_ranks(1)
def test_autograph_leaves_roundel_alone(rank, size):
    os.environ["AUTOGRAPH_STRICT_CONVERSION"] = "1"  # or it only warns
    same(tf.function(hvd.allreduce, autograph=True)(tf.ones(1)), [1])


@on_ranks(2)
def test_loops_branches_and_a_function_that_is_called_twice(rank, size):
    mean = graph(hvd.allreduce)

    @graph
    def program(x):
        def body(i, total):
            return i + 1, total + i * hvd.allreduce(x * i) + tf.cond(
                i > 27, lambda: hvd.allreduce(i), lambda: 0.0
            )

        _, total = tf.while_loop(lambda i, _: i < 30, body, (0.0, 0.0))
        return total, mean(x), mean(10 * x), mean(100 * x)

    for _ in range(20):
        assert list(program(tf.constant(2.0 * rank))) == [sum(i * i for i in range(30)) + 57, 1, 10, 100]


@on_ranks(2)
def test_nested_functions_that_run_in_another_order_on_each_rank(rank, size):
    def half(own_rank, reduce):
        zero = tf.Variable(0.0)  # with which TensorFlow no longer keeps the calls in order

        @graph
        def late(x):
            work = tf.ones((200, 200)) + x
            for _ in range(30 * (rank == own_rank)):
                work = tf.tanh(work @ work)
            return reduce(tf.identity(x * tf.sign(work[0, 0]) + zero, "x"))

        return late

    for reduce in (hvd.allreduce, roundel.keras.allreduce):
        first, second = half(0, reduce), half(1, reduce)
        assert list(graph(lambda x, f=first, g=second: (f(x), g(100 * x)))(tf.ones([]))) == [1, 100]

    mean, x = graph(hvd.allreduce), tf.ones(2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = graph(lambda x: mean(x[0]) + 100 * mean(x[1]))(x)
    same(tape.gradient(loss, x), [1, 100])

    with pytest.raises(tf.errors.InvalidArgumentError, match='several collectives with the name "x"'):
        graph(lambda: [hvd.allreduce(each, name="x", ignore_name_scope=True) for each in (1.0, 2.0)])()


@on_ranks(2, env={"ROUNDEL_TIMEOUT": "1.5"})
def test_names_that_differ_are_diagnosed(rank, size):
    def scoped():
        with tf.name_scope(f"rank{rank}"):
            return hvd.allreduce(1.0, name="x")

    with pytest.raises((tf.errors.FailedPreconditionError, tf.errors.UnknownError), match=r"rank\d/x"):
        graph(scoped)()


@in_both
@on_ranks(2)
def test_errors_have_tensorflows_codes_and_the_job_goes_on(rank, size, mode):
    x = tf.ones(2)
    for words, call in {
        "shape": lambda: hvd.allreduce(tf.ones(rank + 1)),
        "float64": lambda: hvd.allgather(tf.ones(1, ["float32", "float64"][rank]), name="x"),
        "root": lambda: hvd.broadcast(x, rank),
    }.items():
        with pytest.raises(tf.errors.FailedPreconditionError, match=words):
            mode(call)()
    for words, call in {
        "root": lambda: hvd.broadcast(x, 2),
        "splits": lambda: hvd.alltoall(x, [1]),
        "split": lambda: hvd.alltoall(x, tf.constant([2, 1])),
    }.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            mode(call)()
    with pytest.raises(ValueError, match="not registered"):
        mode(lambda: hvd.allreduce(x, process_set=hvd.ProcessSet([0])))()
    same(mode(hvd.allreduce)(x), [1, 1])


@on_ranks(2)
def test_a_name_that_is_in_flight_is_refused(rank, size):
    step = graph(lambda: hvd.allreduce(float(rank), name="x")).get_concrete_function()
    if rank == 0:
        first = threading.Thread(target=step)
        first.start()
        time.sleep(0.5)
        with pytest.raises(tf.errors.InvalidArgumentError, match='"x"'):
            step()
    hvd.allgather_object(None, name="refused")
    assert first.join() is None if rank == 0 else step() == 0.5


@in_both
@on_ranks(1, init=False)
def test_calls_before_init(rank, size, mode):
    with pytest.raises(ValueError, match="init"):
        mode(hvd.allreduce)(tf.ones(1))
    for call in (lambda: hvd.allgather(tf.ones(1)), lambda: hvd.broadcast(1, 0), hvd.rank_op):
        with pytest.raises(tf.errors.FailedPreconditionError, match="init"):
            mode(call)()


@on_ranks(2)
def test_xla_is_refused_and_clustering_leaves_the_collectives_out(rank, size):
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(hvd.allreduce, jit_compile=True)(tf.ones(1))
    tf.config.optimizer.set_jit("autoclustering")
    double = tf.function(lambda x: 2 * x, jit_compile=True)
    same(graph(lambda x: tf.exp(0 * x) + hvd.allreduce(double(x)))(tf.constant(float(rank))), 2)


@in_both
def test_a_dead_peer_is_named(mode):
    def work(rank, size):
        step = mode(hvd.allreduce)
        step(tf.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tf.errors.UnknownError) as caught:
            step(tf.ones(1))
        return caught.value.message

    assert "rank 1 died" in run_ranks(work, 2, may_die=[1], timeout=30)[0]


@in_both
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_others(rank, size, mode):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step = mode(hvd.allreduce)
    step(tf.ones(1))
    if rank == 0:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            step(tf.ones(1))
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 gave up .* interrupted"):
            hvd.allgather_object(None, name="never made by rank 0")


@on_ranks(2)
def test_a_handler_that_does_not_raise_lets_the_step_finish(rank, size):
    step, pressed = graph(hvd.allreduce), []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step(tf.ones(1))
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    time.sleep(1.0 * rank)
    same(step(tf.ones(1)), [1])
    assert pressed == [True]
