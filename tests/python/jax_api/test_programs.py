"""How the calls of compiled programs pair up and fail, and training with Optax."""

import contextlib
import os
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel.jax as hvd
from support.jax_ranks import in_both, listed, on_ranks, run_ranks

NAMES = pytest.mark.parametrize("name", [None, "x"])


@NAMES
@on_ranks(2)
def test_loops_branches_and_calls_that_look_alike(rank, size, name):
    def mean(x):
        return hvd.allreduce(x, name=name)

    @jax.jit
    def program(x):
        _, scanned = jax.lax.scan(lambda _, i: (None, mean(x * i)), None, jnp.arange(20.0))
        chosen = jax.lax.cond(x >= 0, mean, lambda x: x, 7 * x)
        slow = jnp.linalg.matrix_power(jnp.eye(200), 1 + 40 * rank * (name is None))[
            0, 0
        ]  # in order, the programs may differ
        return (
            scanned,
            chosen,
            mean(x * slow),
            mean(10 * x),
            jax.grad(jax.checkpoint(lambda x: mean(x) ** 2))(x),
        )

    for _ in range(20):
        assert listed(program(2.0 * rank)) == (list(range(20)), 7, 1, 10, 2)
        assert mean(4.0 * rank) == 2


@on_ranks(2)
def test_a_function_that_is_called_twice_needs_order_and_not_a_name(rank, size):
    def program(name):
        inner = jax.jit(lambda x: hvd.allreduce(x, name=name))
        return listed(jax.jit(lambda x: (inner(x), inner(10 * inner(x))))(2.0 * rank))

    assert program(None) == (1, 10)
    with pytest.raises(Exception, match="name=None"):
        program("x")


@NAMES
@on_ranks(2)
def test_a_compiled_call_runs_none_of_roundels_python(rank, size, name):
    step, called = jax.jit(lambda x: hvd.allreduce(x, name=name)), set()
    step(0.0).block_until_ready()
    sys.setprofile(lambda frame, *_: called.add(frame.f_globals["__name__"].partition(".")[0]))
    found = step(float(rank)).block_until_ready()
    sys.setprofile(None)
    assert (found, "roundel" in called) == (0.5, False)


@in_both
@NAMES
@on_ranks(2)
def test_calls_that_disagree_raise_and_the_job_goes_on(rank, size, mode, name):
    step = mode(lambda x: hvd.allreduce(x, name=name))
    with pytest.raises(Exception, match=r"shape"):
        step(jnp.ones(rank + 1)).block_until_ready()
    assert step(jnp.ones(1)).tolist() == [1]


@on_ranks(2)
def test_nothing_overtakes_a_program_that_has_not_run_yet(rank, size):
    @jax.jit
    def step(x):
        slow = jnp.linalg.matrix_power(jnp.eye(400) * x / x, 1 + 255 * rank)[0, 0]
        return hvd.allreduce(x * slow, name="x")

    assert listed((step(1.0), hvd.allreduce(100.0, name="x"))) == (1, 100)
    found = [step(2.0) for _ in range(1 + rank)]
    hvd.join()
    assert listed(found) == [2, 1][: 1 + rank]
    last = [step(3.0) for _ in range(5)][-1]
    if rank == 0:
        assert last == 3
    hvd.shutdown()


@on_ranks(2, env={"ROUNDEL_TIMEOUT": "1.5"})
def test_names_that_differ_are_diagnosed(rank, size):
    with pytest.raises(Exception, match=r"only on \d"):
        jax.jit(lambda x: hvd.allreduce(x, name=f"only on {rank}"))(1.0).block_until_ready()


@on_ranks(1, env={"JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
def test_a_program_for_several_devices_is_refused(rank, size):
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    spread = jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    with pytest.raises(NotImplementedError, match="one CPU device"):
        jax.jit(lambda x: hvd.allreduce(x, name="x"))(spread)
    with pytest.raises(ValueError, match=r"more than 1 device.*Roundel"):
        jax.jit(hvd.allreduce)(spread)
    assert hvd.allreduce(spread).sharding == spread.sharding


@in_both
@NAMES
def test_a_dead_peer_is_named(mode, name):
    def work(rank, size):
        step = mode(lambda x: hvd.allreduce(x, name=name))
        step(1.0).block_until_ready()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(Exception, match="rank 1 died"):
            step(1.0).block_until_ready()

    assert run_ranks(work, 2, may_die=[1], timeout=30)[0] is None


@in_both
@NAMES
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_others(rank, size, mode, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step = mode(lambda x: hvd.allreduce(x, name=name))
    step(1.0).block_until_ready()
    if rank == 0:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt), contextlib.ExitStack():  # Python raises it at its next call
            step(1.0).block_until_ready()
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 (gave up|has shut down)"):
            hvd.allgather_object(None, name="never made by rank 0")


def train(rank, size, mode):
    rng = np.random.default_rng(rank)
    params = {"w": jnp.array(rng.normal(size=(3, 2))), "b": jnp.array(rng.normal(size=2))}
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1))
    if hvd.is_initialized():
        params, optimizer = hvd.broadcast(params, 0), hvd.DistributedOptimizer(optimizer)
    state = optimizer.init(params)

    @mode
    def step(params, state, x):
        gradients = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["w"] + p["b"]) - x[:, :2]) ** 2))(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    for x in np.random.default_rng(9).normal(size=(8, 6, 3)):
        params, state = step(params, state, x[rank::size])
    return np.append(params["w"], params["b"])


@in_both
def test_a_program_with_optax_equals_one_process(mode):
    (alone,), found = run_ranks(train, 1, mode, init=False), run_ranks(train, 3, mode)
    assert found[0].tobytes() == found[1].tobytes() == found[2].tobytes()
    np.testing.assert_allclose(found[0], alone, atol=1e-5)


@in_both
@on_ranks(3, env={"HOROVOD_DYNAMIC_PROCESS_SETS": "1"})
def test_the_optimizers_arguments(rank, size, mode):
    def update(inner=None, gradient=rank + 1.0, extra=None, **options):
        optimizer = hvd.DistributedOptimizer(inner or optax.sgd(1.0), **options)
        return -mode(lambda g: optimizer.update(g, optimizer.init(g), g, **extra or {})[0])(
            jnp.array(gradient)
        )

    assert (update(), update(op=hvd.Sum, name=None)) == (2, 6)
    assert update(gradient=1 + 2**-12, compression=hvd.Compression.fp16) == 1
    assert update(process_set=hvd.add_process_set([0, 2]), op=hvd.Sum) == [4, 2, 4][rank]
    assert update(optax.polyak_sgd(), extra={"value": float(rank)}) == 1 / 2**2 * 2
    for refused in ({"op": hvd.Max}, {"compression": "fp16"}):
        with pytest.raises(ValueError, match=next(iter(refused))):
            update(**refused)
    with pytest.raises(ValueError, match="Optax transformation"):
        update("sgd")
    with pytest.raises(ValueError, match="line search"):
        update(extra={"value_fn": abs})


@on_ranks(2)
def test_a_broadcasts_gradient_leaves_every_rank_the_same_order_of_named_calls(rank, size):
    def loss(x):
        return ((hvd.allreduce(x, hvd.Sum, name="sum") + hvd.broadcast(x, 1, name="second")) * x).sum()

    # The ranks' losses add up to (a + b) ** 2 + b * (a + b), where a is 1 and b is 2.
    for count in (5, 1000):
        gradient = jax.jit(jax.grad(loss), donate_argnums=0)(jnp.full(count, rank + 1.0))
        assert gradient.tolist() == [[8, 11][rank]] * count


@on_ranks(2)
def test_jit_may_be_turned_off_after_a_jitted_call(rank, size):
    summed = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))
    assert summed(1.0) == 2
    with jax.disable_jit():
        assert summed(2.0) == 4
