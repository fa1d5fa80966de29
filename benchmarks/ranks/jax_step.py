"""An allreduce and a training step with Optax under `jit`: the floor, Roundel, or JAX's own collectives."""

import functools
import os
import zlib
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

import roundel.jax as hvd
from ranks import keras_models
from ranks.job import TimedJob
from ranks.libraries import Group

OPTIMIZERS = {"taxi": optax.adam(1e-5), "mnist": optax.sgd(1e-4, momentum=0.5)}
jax.config.update("jax_cpu_enable_async_dispatch", "INLINE" not in os.environ)


class Job(TimedJob):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._states: dict[str, Any] = {}

    def prepare(self, task: str | int, work: str) -> None:
        """`task` is a model's name, or a number of allreduces."""
        step, state, batch = (
            self._training(task, work) if isinstance(task, str) else self._reducing(task, work)
        )
        if work == "peer":
            mesh, same, own = self.group.context, PartitionSpec(), PartitionSpec("ranks")
            step = jax.shard_map(step, mesh=mesh, in_specs=(same, own), out_specs=same, check_vma=False)
            state, batch = (
                jax.make_array_from_process_local_data(
                    NamedSharding(mesh, spec), jax.tree.map(np.array, tree)
                )
                for spec, tree in ((same, state), (own, batch))
            )
        else:
            state, batch = jax.device_put((state, batch))
        self._states[work], jitted = state, jax.jit(step, donate_argnums=0 if isinstance(task, str) else ())

        def take() -> None:
            self._states[work] = state = jitted(self._states[work], batch)
            state[0][0].block_until_ready()

        self.works[work] = take
        take()

    def digest(self, work: str) -> int:
        return zlib.crc32(np.array(self._states[work][0][0].addressable_data(0)).tobytes())

    def _reducing(self, count: int, work: str) -> tuple[Any, Any, Any]:
        reduce = {
            "floor": jax.lax.optimization_barrier,  # the identity, as an operation
            "Roundel": functools.partial(hvd.allreduce, op=hvd.Sum, name="x"),
            "peer": functools.partial(jax.lax.psum, axis_name="ranks"),
        }[work]

        def chain(_: Any, x: Any) -> Any:
            for _ in range(count):
                x = reduce(x)
            return [[x]]

        x = np.full(1024, self.group.rank, np.float32)
        return chain, [[0 * x]], x

    def _training(self, name: str, work: str) -> tuple[Any, Any, Any]:
        model, optimizer = keras_models.seeded(name), OPTIMIZERS[name]
        if work == "Roundel":
            optimizer = hvd.DistributedOptimizer(optimizer)

        def loss_of(params: Any, others: Any, x: Any, y: Any) -> tuple[Any, Any]:
            outputs, others = model.stateless_call(params, others, x, training=True)
            return model.loss(y, outputs), others

        def step(state: Any, batch: Any) -> Any:
            params, others, moments = state
            gradients, others = jax.grad(loss_of, has_aux=True)(params, others, *batch)
            if work == "peer":
                flat, unravel = ravel_pytree(gradients)  # one call is many times quicker than one for each
                gradients = unravel(jax.lax.pmean(flat, "ranks"))
            updates, moments = optimizer.update(gradients, moments, params)
            return optax.apply_updates(params, updates), others, moments

        params, others = (
            [v.value for v in each] for each in (model.trainable_variables, model.non_trainable_variables)
        )
        batch = keras_models.make_rows(name, keras_models.BATCH, self.group.rank)
        return step, (params, others, optimizer.init(params)), batch
