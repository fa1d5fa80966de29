"""Collectives on whatever Keras can make a tensor of, and on variables."""

import gc
import math
from collections.abc import Iterable
from typing import Any

import keras

from roundel._comm.calls import Call, Kind
from roundel._comm.collectives import broadcast_call, reducescatter_call
from roundel._comm.compression import Compression, Compressor, compressed
from roundel._comm.objects import allgather_object
from roundel._comm.ops import Average, Sum, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel.keras._backend import bridge

_VALUES_AT_ONCE = 1 << 24  # a broadcast holds a second copy of what it sends


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = Compression.none,
) -> Any:
    """Return the ranks' average as a tensor; their sum if `average` is False; or else what `op` gives."""
    if average is not None:
        if op is not None:
            raise ValueError("give either op or average, not both")
        op = Average if average else Sum
    scales = prescale_factor, postscale_factor
    op = choose_op(op, None, global_process_set)
    return _apply(Call(Kind.ALLREDUCE, [value], name, global_process_set, False, op, *scales), compression)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the ranks' values, joined along the first dimension in rank order. Only it may differ."""
    return _apply(Call(Kind.ALLGATHER, [value], name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value as a tensor."""
    return _apply(broadcast_call([value], root_rank, name, global_process_set, in_place=False))


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduce the ranks' values, and return this rank's part of the first dimension."""
    return _apply(reducescatter_call([value], name, op, global_process_set, 1.0, 1.0))


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Give the variables the root's values. They are matched by position."""
    variables = list(variables)

    def deliver(group: list[Any]) -> None:
        tensors = [keras.ops.stop_gradient(keras.ops.convert_to_tensor(variable)) for variable in group]
        received = bridge.run(
            broadcast_call(tensors, root_rank, "keras.variables", process_set, in_place=False)
        )
        for variable, value in zip(group, received, strict=True):
            variable.assign(value)

    first = values = 0
    for end, variable in enumerate(variables, 1):
        values += math.prod(variable.shape)
        if values >= _VALUES_AT_ONCE or end == len(variables):
            deliver(variables[first:end])
            first, values = end, 0


def broadcast_global_variables(root_rank: int) -> None:
    """Give every built model in this process, and its optimizer, the root's values.

    Keras 3 has no global collection of variables, so models are matched by their names.
    """
    gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), keras.Model) and each.built]
    models = sorted(found, key=lambda model: str(model.name))
    everywhere = allgather_object([model.name for model in models], "keras.models")
    if any(names != everywhere[0] or len(set(names)) < len(names) for names in everywhere):
        raise ValueError(
            f"the ranks' models cannot be matched by name: they are {everywhere}; "
            "use broadcast_variables(model.variables, root_rank) or BroadcastGlobalVariablesCallback"
        )
    broadcast_variables([variable for model in models for variable in state_of(model)], root_rank)


def state_of(model: Any) -> list[Any]:
    """Return a built model's weights and its optimizer's variables, which are made now if need be."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return list(model.weights)
    if not optimizer.built:  # it is on a rank that has loaded a saved model, so it must be on all
        optimizer.build(model.trainable_variables)
    return [*model.weights, *optimizer.variables]


def _apply(call: Call, compression: Compressor = Compression.none) -> Any:
    tensor = bridge.dense(keras.ops.convert_to_tensor(call.tensors[0]))
    return compressed(call._replace(tensors=[tensor]), compression, bridge.run)[0]
