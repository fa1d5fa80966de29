"""Reducing a step's gradients: all the dense ones in one call into the core."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel._comm.calls import Call, Kind, run
from roundel._comm.compression import Compressor
from roundel._comm.ops import Average
from roundel._comm.process_sets import refuse
from roundel.keras._backend import bridge
from roundel.keras._bridge import Rows


class Reducer:
    """A gradient that a rank lacks counts as zeros. One that every rank lacks stays None."""

    def __init__(self, call: Call, compression: Compressor, sparse_as_dense: bool) -> None:
        self.call = call  # an allreduce, lacking only its tensors
        self.weight = 1.0  # how many times this rank's gradients count; read when the step runs
        self.failure: BaseException | None = None  # TensorFlow wraps what a graph raises in its own error
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense

    def size(self) -> int:
        """Return the number of ranks that reduce together. A rank outside the process set trains alone."""
        members = self.call.process_set
        size = members.size()
        if size is None:
            refuse(members)
        return size if members.included() else 1

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return the reduced gradients. Collective."""
        if not gradients or self.size() == 1:
            return list(gradients)
        dense: dict[int, Any] = {}
        sparse: dict[int, Rows] = {}
        for i, gradient in enumerate(gradients):
            if gradient is None:
                dense[i] = bridge.zeros(variables[i])
            elif self._sparse_as_dense or (rows := bridge.rows_of(gradient)) is None:
                dense[i] = bridge.dense(gradient)
            else:
                sparse[i] = rows
        parts = [part for rows in sparse.values() for part in rows]
        shapes = [variables[i].shape for i in dense] + [(None, *part.shape[1:]) for part in parts]
        present, is_fixed = [gradients[i] is not None for i in dense], bridge.is_tracing()
        exchange = functools.partial(self._exchange, present, is_fixed)
        results = iter(bridge.exchange(exchange, [*dense.values(), *parts], shapes))

        reduced = list(gradients)
        for i, somewhere in zip(dense, present, strict=True):
            result = next(results)
            reduced[i] = result if somewhere else None
        for i in sparse:
            reduced[i] = bridge.from_rows(Rows(next(results), next(results)), gradients[i])
        return reduced

    def _exchange(self, present: list[bool], is_fixed: bool, arrays: list[Any]) -> list[Any]:
        """Take the dense gradients and then the parts of the sparse ones. Add other ranks' to `present`."""
        try:
            count = len(present)
            dense = self._allreduce(arrays[:count], present, is_fixed) if count else []
            return dense + self._allgather(arrays[count:]) if arrays[count:] else dense
        except BaseException as error:
            self.failure = error
            raise

    def _allreduce(self, arrays: list[Any], present: list[bool], is_fixed: bool) -> list[Any]:
        pairs = [self._compression.compress(array) for array in arrays]
        tensors = [*(tensor for tensor, _ in pairs), bridge.flags(present, arrays[0])]
        *results, counts = run(self.call._replace(tensors=tensors, weight=self.weight)).tensors
        if not all(present):
            somewhere = [here or count > 0 for here, count in zip(present, counts.tolist(), strict=True)]
            if is_fixed and somewhere != present:
                raise ValueError(
                    "another rank has a gradient for a variable that this rank's graph does not use: "
                    "build the same graph on every rank, or compile with run_eagerly=True"
                )
            present[:] = somewhere
        decompress = self._compression.decompress
        return [decompress(result, context) for result, (_, context) in zip(results, pairs, strict=True)]

    def _allgather(self, parts: list[Any]) -> list[Any]:
        factor = self.weight / self.size() if self.call.op == Average else self.weight
        parts[1::2] = [values * np.asarray(factor, values.dtype) for values in parts[1::2]]
        return run(Call(Kind.ALLGATHER, parts, self.call.name, self.call.process_set)).tensors
