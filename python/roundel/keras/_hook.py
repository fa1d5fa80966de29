"""What makes an optimizer distributed: a hook in place of its `apply`, which every backend reaches.

The optimizer keeps its class, so a model saved with it loads in plain Keras.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from roundel.keras._backend import NAME, bridge
from roundel.keras._reducer import Reducer


class Hook:
    """Reduces the gradients on their way to an optimizer."""

    def __init__(
        self, reducer: Reducer, passes: int = 1, averages_passes: bool = False, scales_local: bool = True
    ) -> None:
        self.reducer = reducer
        self.local_layers: list[Any] = []
        self.local_variables: list[Any] = []
        self.was_reached = False
        self._passes, self._factor = passes, 1
        self._accumulator = _Accumulator(passes, averages_passes) if passes > 1 and NAME != "jax" else None
        if NAME == "jax" and not averages_passes:
            self._factor = passes
        self._scales_local = scales_local
        self._is_applying = False

    def attach(self, optimizer: Any) -> None:
        # Past Keras's tracking, which would take the hook for part of the optimizer's state.
        vars(optimizer).update(
            apply=functools.partial(self._apply, optimizer),
            register_local_var=self.local_variables.append,
            _roundel_hook=self,
        )
        if NAME == "jax":
            self._attach_stateless(optimizer)
        _follow_into_loss_scaling()

    def _attach_stateless(self, optimizer: Any) -> None:
        """A jitted step keeps no variables but the optimizer's, so Keras itself accumulates the passes."""
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if self._passes > 1 and inner.gradient_accumulation_steps != self._passes:
            if inner.built:
                raise ValueError("on JAX, backward_passes_per_step needs an optimizer that is not built yet")
            inner.gradient_accumulation_steps = self._passes
        if inner is not optimizer:  # this one looks for an overflow before anything calls `apply`
            vars(optimizer)["stateless_apply"] = functools.partial(self._apply_stateless, optimizer)

    def _apply_stateless(self, optimizer: Any, state: Any, grads: Sequence[Any], values: Any) -> Any:
        self.was_reached = self._is_applying = True
        try:
            reduced = self._reduce(grads, optimizer._trainable_variables)
            return type(optimizer).stateless_apply(optimizer, state, reduced, values)
        finally:
            self._is_applying = False

    def local_ids(self) -> set[int]:
        """Return `identity` of each variable that differs between ranks."""
        of_layers = [variable for layer in self.local_layers for variable in layer.trainable_weights]
        return set(map(identity, [*self.local_variables, *of_layers]))

    def _apply(self, optimizer: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        plain = functools.partial(type(optimizer).apply, optimizer)
        if self._is_applying or len(grads) == 0 or (trainable_variables is None and not optimizer.built):
            plain(grads, trainable_variables)
            return
        own = optimizer._trainable_variables if trainable_variables is None else trainable_variables
        variables = list(own)
        if len(grads) != len(variables):
            raise ValueError(f"apply got {len(grads)} gradients for {len(variables)} variables")

        def update(gradients: Sequence[Any]) -> None:
            plain(self._reduce(gradients, variables), variables)

        self.was_reached = self._is_applying = True
        try:
            if self._accumulator is None:
                update(grads)
            else:
                self._accumulator.add(optimizer, grads, variables, update)
        finally:
            self._is_applying = False

    def _reduce(self, gradients: Sequence[Any], variables: list[Any]) -> list[Any]:
        if self._factor != 1:
            gradients = [None if each is None else each * self._factor for each in gradients]
        if not (local := self.local_ids()):
            return self.reducer.reduce(gradients, variables)
        shared = [i for i, variable in enumerate(variables) if identity(variable) not in local]
        results = self.reducer.reduce([gradients[i] for i in shared], [variables[i] for i in shared])
        reduced, members = dict(zip(shared, results, strict=True)), self.reducer.call.process_set
        divides = self._scales_local and not self.reducer.is_alone()
        for i, gradient in enumerate(gradients):
            if i not in reduced and gradient is not None:
                reduced[i] = (
                    keras.ops.divide(gradient, bridge.size_of(members, gradient)) if divides else gradient
                )
        return [reduced.get(i) for i in range(len(gradients))]


class _Accumulator:
    """Sums the gradients of several passes on this rank, in variables, since a graph must do it too."""

    def __init__(self, passes: int, averages: bool) -> None:
        self._passes = passes
        self._averages = averages
        self._count: Any = None
        self._sums: dict[int, Any] = {}

    def add(
        self, optimizer: Any, gradients: Sequence[Any], variables: list[Any], update: Callable[[Any], None]
    ) -> None:
        with bridge.outside_graph():
            if not optimizer.built:
                optimizer.build(variables)
            if self._count is None:
                self._count = keras.Variable("zeros", (), "int32", trainable=False, name="passes")
            for gradient, variable in zip(gradients, variables, strict=True):
                if gradient is not None and identity(variable) not in self._sums:
                    total = keras.Variable("zeros", tuple(variable.shape), variable.dtype, trainable=False)
                    self._sums[identity(variable)] = total
        sums = [self._sums.get(identity(variable)) for variable in variables]
        for total, gradient in zip(sums, gradients, strict=True):
            if gradient is not None:
                total.assign_add(bridge.dense(gradient))  # type: ignore[union-attr]
        self._count.assign((self._count + 1) % self._passes)

        def flush() -> None:
            divisor = float(self._passes if self._averages else 1)
            update([None if total is None else total / divisor for total in sums])
            for total in sums:
                if total is not None:
                    total.assign(bridge.zeros(total))

        def wait() -> None:
            optimizer.iterations.assign_add(1)  # as in Horovod, a schedule counts batches

        keras.ops.cond(keras.ops.equal(self._count, 0), flush, wait)


def hook_of(optimizer: Any) -> Hook | None:
    """Return what makes `optimizer` distributed, if anything does."""
    return getattr(optimizer, "_roundel_hook", None)


def identity(variable: Any) -> int:
    """Return the same number for a Keras variable and for the backend's variable in it."""
    is_wrapper = isinstance(variable, keras.Variable) and NAME != "jax"  # there each step makes a new array
    return id(variable._value if is_wrapper else variable)


@functools.cache
def _follow_into_loss_scaling() -> None:
    """`compile` may wrap an optimizer in one that skips it on an overflow, which ranks must decide alike."""
    wrapper = keras.optimizers.LossScaleOptimizer
    plain = wrapper.__init__

    @functools.wraps(plain)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        plain(self, *args, **kwargs)
        if hook := hook_of(self.inner_optimizer):
            hook.attach(self)

    wrapper.__init__ = __init__
