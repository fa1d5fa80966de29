"""The collectives of `roundel.jax`, and their gradients, eagerly and under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel.jax as hvd
from support.jax_ranks import in_both, listed, on_ranks


@in_both
@pytest.mark.parametrize("name", [None, "x"])
@on_ranks(3)
def test_collectives_take_pytrees(rank, size, mode, name):
    def run(collective, tree, *arguments, **options):
        return listed(mode(lambda tree: collective(tree, *arguments, name=name, **options))(tree))

    tree = {"a": jnp.array([rank, 3.0]), "b": (jnp.int32(3 * rank), None)}
    assert run(hvd.allreduce, tree) == {"a": [1, 3], "b": (3, None)}
    assert run(hvd.allreduce, tree, hvd.Max) == run(hvd.broadcast, tree, 2) == {"a": [2, 3], "b": (6, None)}
    assert run(hvd.allreduce, 1.0, hvd.Sum, prescale_factor=2.0, postscale_factor=5.0) == 30
    assert run(hvd.allreduce, 1 + 2**-9, compression=hvd.Compression.bf16) == 1
    assert run(hvd.allreduce, {}) == {}
    assert run(hvd.allgather, [tree["a"], jnp.array([[rank]])]) == [[0, 3, 1, 3, 2, 3], [[0], [1], [2]]]
    assert run(hvd.reducescatter, rank * jnp.arange(4.0)) == [[0, 1], [2], [3]][rank]
    x = jnp.arange(3) + 10 * rank
    assert run(hvd.alltoall, (x, -x)) == ([rank, 10 + rank, 20 + rank], [-rank, -10 - rank, -20 - rank])


@in_both
@on_ranks(2)
def test_each_dtype_is_kept(rank, size, mode):
    key = mode(lambda key: hvd.broadcast(key, 1))(jax.random.key(rank))
    assert jax.random.normal(key) == jax.random.normal(jax.random.key(1))
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        mode(lambda: hvd.broadcast(np.array([2**40]), 0))()
    jax.config.update("jax_enable_x64", True)
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    names += " float16 bfloat16 float32 float64 complex64 complex128"
    arrays = [jnp.array([rank], name) for name in names.split()]
    for found, sent in zip(mode(hvd.allgather)(arrays), arrays, strict=True):
        assert (found.dtype, found.tolist()) == (sent.dtype, [0, 1])
    for found, sent in zip(mode(lambda x: hvd.allreduce(x, hvd.Sum))(arrays[1:]), arrays[1:], strict=True):
        assert (found.dtype, found.tolist()) == (sent.dtype, [1])
    with pytest.raises(ValueError, match="float8"):
        mode(hvd.allgather)(jnp.zeros(1, jnp.float8_e5m2))


@on_ranks(2)
def test_rows_may_differ_only_outside_jit(rank, size):
    rows = jnp.full(rank + 1, rank)
    assert hvd.allgather(rows).tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="as many rows"):
        jax.grad(lambda x: hvd.allgather(x).sum())(1.0 * rows)
    with pytest.raises(Exception, match=r"as many rows .* outside jit"):
        jax.jit(lambda x: hvd.allgather(x, name="rows"))(rows).block_until_ready()


@in_both
@on_ranks(3, env={"HOROVOD_DYNAMIC_PROCESS_SETS": "1"})
def test_a_process_set(rank, size, mode):
    pair = hvd.add_process_set([0, 2])
    step = mode(lambda x: (hvd.allgather(x, process_set=pair), hvd.broadcast(x, 2, process_set=pair)))
    if rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            step(jnp.ones(1))
    else:
        assert listed(step(jnp.array([rank]))) == ([0, 2], [2])
    hvd.barrier()


PLAIN = {  # from all ranks' inputs to all their results
    "allreduce": (hvd.allreduce, lambda x: jnp.stack([x.mean(0)] * 2)),
    "scaled": (
        lambda x, name: hvd.allreduce(x, hvd.Sum, name=name, prescale_factor=3.0),
        lambda x: jnp.stack([3 * x.sum(0)] * 2),
    ),
    "allgather": (hvd.allgather, lambda x: jnp.stack([x.ravel()] * 2)),
    "broadcast": (lambda x, name: hvd.broadcast(x, 1, name=name), lambda x: jnp.stack([x[1]] * 2)),
    "reducescatter": (hvd.reducescatter, lambda x: x.mean(0).reshape(2, 2)),
    "alltoall": (hvd.alltoall, lambda x: x.reshape(2, 2, 2).swapaxes(0, 1).reshape(2, 4)),
}


@in_both
@pytest.mark.parametrize("name", [None, "x"])
@on_ranks(2)
def test_gradients_are_those_of_the_sum_of_all_losses(rank, size, mode, name):
    inputs = jnp.arange(1.0, 9.0).reshape(2, 4)

    def loss(y, rank):
        return (rank + 1) * jnp.sum(jnp.sin(y) * jnp.arange(len(y)))

    for kind, (collective, plain) in PLAIN.items():
        found = mode(jax.grad(lambda x, f=collective: loss(f(x, name=name), rank)))(inputs[rank])
        expected = jax.grad(lambda x, f=plain: sum(map(loss, f(x), range(2))))(inputs)
        np.testing.assert_allclose(found, expected[rank], 1e-5, 1e-5, err_msg=kind)
    uneven = mode(jax.grad(lambda x: loss(hvd.reducescatter(x, hvd.Sum, name=name), rank)))(jnp.zeros(5))
    assert uneven.tolist() == [0, 1, 2, 0, 2]
    assert mode(jax.grad(lambda x: hvd.allreduce((x, 1), name=name)[0]))(1.0) == 1
    with pytest.raises(NotImplementedError, match="gradient"):
        mode(jax.grad(lambda x: hvd.allreduce(x, hvd.Max, name=name)))(1.0)
