"""The bridge to Keras's TensorFlow backend."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel._comm.calls import Call
from roundel._comm.process_sets import ProcessSet
from roundel._graphs.calls import own_errors
from roundel._graphs.tensorflow import in_order, reduce_slices, size_of
from roundel.keras._bridge import Bridge


class TensorFlowBridge(Bridge):
    def run(self, call: Call, is_weighted: bool = False) -> list[Any]:
        with own_errors():
            return in_order(call, is_weighted).tensors

    def settle(self, present: list[bool], counts: Any) -> list[bool]:
        if tf.executing_eagerly():
            return super().settle(present, counts.numpy())
        text = (
            "another rank has a gradient for a variable that this rank's graph does not use: "
            "build the same graph on every rank, or compile with run_eagerly=True"
        )
        tf.debugging.Assert(tf.reduce_all(tf.logical_or(present, counts == 0)), [text])
        return present

    def size_of(self, members: ProcessSet, like: Any) -> Any:
        return size_of(members, like)

    def outside_graph(self) -> contextlib.AbstractContextManager[Any]:
        scope: contextlib.AbstractContextManager[Any] = tf.init_scope()
        return scope

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def reduce_sparse(self, gradients: Sequence[Any], call: Call, is_weighted: bool) -> list[Any]:
        with own_errors():
            return reduce_slices(gradients, call, in_order, is_weighted)

    def dense(self, gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)

    def builds(self) -> tuple[bool, bool, int]:
        return tf.test.is_built_with_cuda(), tf.test.is_built_with_rocm(), 0
