"""What Roundel needs from a Keras backend."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from roundel._comm.calls import Call
from roundel._comm.process_sets import ProcessSet


class Bridge(abc.ABC):
    @abc.abstractmethod
    def run(self, call: Call, is_weighted: bool = False) -> list[Any]:
        """Return the call's tensors, also from within a compiled step.

        If it `is_weighted`, a graph takes the weight that holds when it runs, and not the call's.
        """

    def settle(self, present: list[bool], counts: Any) -> list[bool]:
        """Return which gradients any rank has, given this rank's, and their `counts` over the ranks."""
        return [here or count > 0 for here, count in zip(present, counts.tolist(), strict=True)]

    def size_of(self, members: ProcessSet, like: Any) -> Any:
        """Return the number of members, to divide `like` by."""
        return float(members.size() or 1)

    def outside_graph(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which variables can be made."""
        return contextlib.nullcontext()

    def zeros(self, variable: Any) -> Any:
        """Return a dense gradient of zeros."""
        return keras.ops.zeros(variable.shape, variable.dtype)

    def flags(self, values: list[bool], beside: Any) -> Any:
        """Return the values as a tensor of float32, where the tensor `beside` is."""
        return keras.ops.convert_to_tensor(values, "float32")

    def is_sparse(self, gradient: Any) -> bool:
        """Return whether it is for `reduce_sparse`. Only TensorFlow's layers make such gradients."""
        return False

    def reduce_sparse(self, gradients: Sequence[Any], call: Call, is_weighted: bool) -> list[Any]:
        raise NotImplementedError

    def dense(self, gradient: Any) -> Any:
        return gradient

    def builds(self) -> tuple[bool, bool, int]:
        """Return whether the backend was built for CUDA and for ROCm, and the version of its NCCL or 0."""
        return False, False, 0
