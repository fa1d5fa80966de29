"""Keras on JAX, whose steps are functions from the variables' values to their next values."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from jax._src import xla_bridge

from roundel._frameworks.keras.backends.base import Backend, Step
from roundel._graphs.jax import check_width
from roundel._job.failure import InputError


class Jax(Backend):
    _threads: str | None = None  # that XLA was told, if it was started here

    def gpus(self) -> int:
        return 0  # a jitted step reaches the core only on the CPU

    @contextlib.contextmanager
    def on(self, gpu: int | None) -> Iterator[None]:
        self._start(0)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield

    @contextlib.contextmanager
    def threads(self, count: int) -> Iterator[None]:
        self._start(count)
        if count and self._threads != str(count):
            raise InputError(
                f"virtual_workers needs JAX with {count} thread(s), but this worker has started it already "
                "with others: use fresh workers"
            )
        yield

    def _start(self, count: int) -> None:
        """XLA sizes its pool of threads once, by this variable."""
        if not xla_bridge.backends_are_initialized():
            os.environ.update({"NPROC": str(count)} if count else {})
            self._threads = os.environ.get("NPROC")
            jax.local_devices(backend="cpu")

    def tensors(self, data: Any) -> Any:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, _narrowed(data))

    def steps(self, model: Any, outputs: int) -> tuple[Step, Step]:
        train = self.compiled(model, functools.partial(self.train_step, model), outputs)
        return train, self.compiled(model, functools.partial(_test_step, model), outputs)

    def compiled(self, model: Any, function: Callable[[Any], Any], outputs: int) -> Callable[[Any], Any]:
        variables: list[Any] = []

        def stateless(values: list[Any], data: Any, _: object) -> tuple[Any, list[Any]]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                result = function(data)
            return result, list(map(scope.get_current_value, variables))

        compiles = model.jit_compile and not model.run_eagerly
        jitted = jax.jit(stateless, donate_argnums=0, static_argnums=2) if compiles else stateless

        def step(data: Any) -> Any:
            data = _narrowed(data)
            if not variables:
                if outputs:  # Keras makes the metrics' variables, which a jitted step cannot
                    model._symbolic_build(data_batch=data)
                groups = _state_of(model)
                variables.extend({id(each): each for group in groups for each in group}.values())
            flags = tuple(each.trainable for each in variables)  # a callback may have frozen a layer
            result, values = jitted([each.value for each in variables], data, flags)
            for variable, value in zip(variables, values, strict=True):
                variable._value = value
            jax.block_until_ready(values[0])  # so that a failure is this step's, and the weight may change
            return result

        return step

    def train_step(self, model: Any, data: Any) -> Any:
        optimizer = model.optimizer
        widened = functools.partial(_update, optimizer, optimizer.stateless_apply, model.trainable_variables)
        plain, vars(optimizer)["stateless_apply"] = vars(optimizer).get("stateless_apply"), widened
        try:
            return _stateful(model.train_step, _state_of(model), data)
        finally:
            del vars(optimizer)["stateless_apply"]
            vars(optimizer).update({"stateless_apply": plain} if plain else {})

    def apply(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
        groups = variables, optimizer.variables
        weights, state = ([each.value for each in group] for group in groups)
        weights, state = _update(optimizer, optimizer.stateless_apply, variables, state, gradients, weights)
        kept = [new if each.trainable else each.value for each, new in zip(variables, weights, strict=True)]
        _assign(groups, (kept, state))


def _update(optimizer: Any, apply: Any, variables: list[Any], state: Any, grads: Any, values: Any) -> Any:
    """Keras insists on all the variables that the optimizer was built with, even those frozen since."""
    given = dict(zip(map(id, variables), zip(grads, values, strict=True), strict=True))
    known = optimizer._trainable_variables
    if not given.keys() <= set(map(id, known)):
        raise InputError("a weight has become trainable that the optimizer was not built with")
    pairs = [given.get(id(each)) or (jax.numpy.zeros_like(each.value), each.value) for each in known]
    updated, state = apply(state, *map(list, zip(*pairs, strict=True)))
    by_id = dict(zip(map(id, known), updated, strict=True))
    return [by_id[id(each)] for each in variables], state


def _state_of(model: Any) -> tuple[list[Any], ...]:
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )


def _test_step(model: Any, data: Any) -> Any:
    trainable, others, _, metrics = _state_of(model)
    return _stateful(model.test_step, (trainable, others, metrics), data)


def _stateful(step: Callable[[Any, Any], Any], groups: Sequence[list[Any]], data: Any) -> Any:
    logs, values = step(tuple([each.value for each in group] for group in groups), data)
    _assign(groups, values)
    return jax.tree.map(lambda each: each.value if isinstance(each, keras.Variable) else each, logs)


def _assign(groups: Sequence[list[Any]], values: Sequence[list[Any]]) -> None:
    for group, its_values in zip(groups, values, strict=True):
        for variable, value in zip(group, its_values, strict=True):
            variable.assign(value)


def _narrowed(data: Any) -> Any:
    try:
        jax.tree.map(check_width, data)
    except ValueError as error:
        raise InputError(f"in a batch, {error}") from None
    return data
