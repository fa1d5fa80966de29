"""TensorFlow's operations, and their gradients."""

import os
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library
from tensorflow.python.util import traceback_utils

from roundel import _core
from roundel._comm.calls import Call, Kind, Outcome
from roundel._comm.ops import Average, Max, Min, Product, Sum
from roundel._comm.process_sets import ProcessSet
from roundel._graphs import calls
from roundel._graphs.calls import Place

_COLLECTIVE = "RoundelCollective"
_KINDS = ("Allreduce", "Allgather", "Broadcast", "Alltoall", "Reducescatter", "Barrier", "Join")

_execute = traceback_utils.filter_traceback(execute.execute)  # as TensorFlow's own functions fail

_core.register_tensorflow_operations(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
calls.connect()
# AutoGraph would rewrite all of Roundel's Python that a traced function calls, and warn where it cannot.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("roundel"), *autograph.CONVERSION_RULES)


def place(what: Place, set_id: int = 0, name: str | None = None) -> Any:
    """Return an int32 scalar that is read when it runs."""
    if tf.executing_eagerly():
        return execute.execute(
            b"RoundelPlace", 1, [], ("what", int(what), "set_id", set_id), context.context()
        )[0]
    op = op_def_library.apply_op("RoundelPlace", name and _plain(name), what=int(what), set_id=set_id)
    return _shaped(op, [])


def size_of(members: ProcessSet, like: Any) -> Any:
    """Return the number of members, in the dtype of `like`."""
    assert members.process_set_id is not None
    return tf.cast(place(Place.SIZE, members.process_set_id), like.dtype)


def in_order(call: Call, is_weighted: bool = False) -> Outcome:
    """Run the call under its own name, or none. A graph keeps its place among the stateful operations."""
    return _run(call, _KINDS[call.kind], True, is_weighted, by_site=call.kind != Kind.JOIN)


def by_node(call: Call, ignore_name_scope: bool = False) -> Outcome:
    """Run the call as Horovod does: eagerly with no name, in a graph with its node's and no fixed place."""
    if tf.executing_eagerly():
        return in_order(call._replace(name=None))
    name = call.name
    if name is None:
        first = getattr(call.tensors[0], "name", "") if call.tensors else ""
        name = f"Horovod{_KINDS[call.kind]}_{first}"
    name = _plain(name)
    scoped = tf.compat.v1.get_default_graph().unique_name(name, mark_as_used=False)
    return _run(
        call._replace(name=name if ignore_name_scope else scoped), name, False, False, not ignore_name_scope
    )


def reduce_slices(gradients: Sequence[Any], call: Call, gather: Any, is_weighted: bool = False) -> list[Any]:
    """Return every rank's rows of each `IndexedSlices`, unmerged. `gather` is `in_order` or `by_node`."""
    if call.op not in (Average, Sum):
        raise NotImplementedError("IndexedSlices can be reduced only with op=Average or op=Sum")
    values = [each.values for each in gradients]
    if is_weighted:
        weight = tf.bitcast(place(Place.WEIGHT), tf.float32)
        values = [each * tf.cast(weight, each.dtype) for each in values]
    parts = [*values, *(each.indices for each in gradients)]
    gathered = gather(Call(Kind.ALLGATHER, parts, call.name, call.process_set)).tensors
    values, indices = gathered[: len(values)], gathered[len(values) :]
    if call.op == Average:
        values = [
            (tf.truncatediv if each.dtype.is_integer else tf.divide)(each, size_of(call.process_set, each))
            for each in values
        ]
    return list(map(tf.IndexedSlices, values, indices, (each.dense_shape for each in gradients)))


def _plain(name: str) -> str:
    return re.sub(r"^(?=_)", "n", re.sub(r"[^A-Za-z0-9_]", "_", name))


def _shaped(tensor: Any, shape: Any) -> Any:
    tensor.set_shape(shape)
    return tensor


def _run(call: Call, node: str, is_ordered: bool, is_weighted: bool, by_site: bool) -> Outcome:
    """With `by_site`, the names of the calls that lead to its function go before the call's own."""
    tensors = list(map(tf.convert_to_tensor, call.tensors))
    text = calls.text_of(call, is_ordered, is_weighted)
    for each in tensors:
        if each.dtype.name not in _core.DTYPE_NAMES:
            raise ValueError(f"collectives do not support the dtype {each.dtype.name}")
    convert = tf.cast if tf.is_tensor(call.splits) else tf.constant
    splits = [] if call.keeps_shape and tensors else [convert(call.splits, tf.int64)]
    inputs = [*tensors, *splits]
    attrs = "T", [each.dtype for each in tensors], "extras", len(splits), "call", text.encode()
    if tf.executing_eagerly():
        results = _execute(_COLLECTIVE.encode(), len(inputs), inputs, attrs, context.context())
    else:
        op = _add_node(call, node, is_ordered, by_site, tensors=tensors, splits=splits, call=text)
        inputs, results = list(op.inputs), op.outputs
    if execute.must_record_gradient():
        execute.record_gradient(_COLLECTIVE, inputs, attrs, results)
    outputs = results[: len(tensors)]
    if len(outputs) > 1 and not tf.executing_eagerly():
        outputs = _funnel(outputs, node)
    return Outcome(outputs, results[-1] if splits else [])


def _funnel(tensors: list[Any], node: str) -> list[Any]:
    """Each reader of an asynchronous operation becomes a task for the thread pool, so give it only one."""
    passed = tf.identity_n(tensors, f"{node}_results")
    passed[0].op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return list(passed)


def _add_node(call: Call, node: str, is_ordered: bool, by_site: bool, /, **arguments: Any) -> Any:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "a collective cannot run in a function that XLA compiles: give jit_compile=False to "
            "model.compile or tf.function"
        )
    graph = tf.compat.v1.get_default_graph()
    earlier = graph.get_operations() if call.kind == Kind.JOIN else []
    arguments["node"] = graph.unique_name(node, mark_as_used=False) if by_site else ""
    with graph.control_dependencies([op for op in earlier if op._is_stateful]):
        outputs, counts = op_def_library.apply_op(_COLLECTIVE, node, **arguments)
    op = [*outputs, *(_shaped(each, [None]) for each in counts)][0].op
    if not is_ordered and (chain := getattr(graph, "experimental_acd_manager", None)):
        chain.run_independently(op)  # it still runs, used or not
    for output, tensor in zip(outputs, arguments["tensors"], strict=True):
        keeps_shape = call.keeps_shape or not tensor.shape.rank
        output.set_shape(tensor.shape if keeps_shape else [None, *tensor.shape[1:]])
    return op


@tf.RegisterGradient(_COLLECTIVE)  # type: ignore[untyped-decorator]
def _gradient(op: Any, *incoming: Any) -> list[Any]:
    """They are Horovod's, as `roundel.torch` has them. Every rank sends one for each tensor of floats."""
    text = op.get_attr("call")
    call, inputs = calls.call_in(text.decode()), list(op.inputs)[: len(op.inputs) - op.get_attr("extras")]
    call = call._replace(name=None if tf.executing_eagerly() else f"{call.name or op.name}_gradient")
    wanted = [i for i, each in enumerate(inputs) if each.dtype.is_floating or each.dtype.is_complex]
    grads = [tf.zeros_like(op.outputs[i]) if incoming[i] is None else incoming[i] for i in wanted]
    found: list[Any] = []
    if wanted:
        found = _GRADIENTS[call.kind](call, [inputs[i] for i in wanted], grads, op.outputs[-1], wanted)
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(op.inputs))]


def _collect(like: Call, kind: int, tensors: Sequence[Any], **fields: Any) -> list[Any]:
    return by_node(Call(kind, tensors, like.name, like.process_set, **fields)).tensors


def _allreduce(call: Call, inputs: list[Any], grads: list[Any], *_: Any) -> list[Any]:
    if call.op not in (Min, Max, Product):
        return by_node(call._replace(tensors=grads)).tensors
    totals = _collect(call, Kind.ALLREDUCE, grads, postscale=call.prescale * call.postscale)
    values = [each * call.prescale for each in inputs]
    return list(map(tf.multiply, totals, (_products if call.op == Product else _extremes)(call, values)))


def _extremes(call: Call, values: list[Any]) -> list[Any]:
    """Ranks that tie share the gradient equally."""
    best = _collect(call, Kind.ALLREDUCE, values, op=call.op)
    wins = [tf.cast(mine == winner, mine.dtype) for mine, winner in zip(values, best, strict=True)]
    return list(map(tf.divide, wins, _collect(call, Kind.ALLREDUCE, wins)))


def _products(call: Call, values: list[Any]) -> list[Any]:
    """Return the product of the other ranks' values, found without dividing by zero."""
    zeros = [tf.cast(each == 0, each.dtype) for each in values]
    nonzero = list(map(tf.add, values, zeros))
    products, counts = (
        _collect(call, Kind.ALLREDUCE, nonzero, op=Product),
        _collect(call, Kind.ALLREDUCE, zeros),
    )
    return [
        tf.math.conj(product / own * tf.cast(count == zero, own.dtype))
        for product, own, count, zero in zip(products, nonzero, counts, zeros, strict=True)
    ]


def _allgather(call: Call, inputs: list[Any], grads: list[Any], counts: Any, wanted: list[int]) -> list[Any]:
    set_id = call.process_set.process_set_id or 0
    table, index = tf.reshape(counts, [-1, place(Place.SIZE, set_id)]), place(Place.INDEX, set_id)
    starts, ends = tf.cumsum(table, 1, exclusive=True)[:, index], tf.cumsum(table, 1)[:, index]
    means = _collect(call, Kind.ALLREDUCE, grads, op=Average)
    return [mean[starts[i] : ends[i]] for i, mean in zip(wanted, means, strict=True)]


def _broadcast(call: Call, inputs: list[Any], grads: list[Any], *_: Any) -> list[Any]:
    is_root = place(Place.RANK) == call.root
    means = _collect(call, Kind.ALLREDUCE, grads, op=Average)
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def _alltoall(call: Call, inputs: list[Any], grads: list[Any], counts: Any, _: Any) -> list[Any]:
    (returned,) = _collect(call, Kind.ALLTOALL, grads, splits=counts)
    return [tf.concat([returned, tf.zeros_like(inputs[0][tf.shape(returned)[0] :])], 0)]  # rows not sent


def _reducescatter(call: Call, inputs: list[Any], grads: list[Any], *_: Any) -> list[Any]:
    gathered = [each * (call.prescale * call.postscale) for each in _collect(call, Kind.ALLGATHER, grads)]
    return [each * size_of(call.process_set, each) if call.op == Sum else each for each in gathered]


_GRADIENTS: dict[int, Any] = {
    Kind.ALLREDUCE: _allreduce,
    Kind.ALLGATHER: _allgather,
    Kind.BROADCAST: _broadcast,
    Kind.ALLTOALL: _alltoall,
    Kind.REDUCESCATTER: _reducescatter,
}
