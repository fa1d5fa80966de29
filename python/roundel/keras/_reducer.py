"""Reducing a step's gradients: all the dense ones in one call into the core."""

from collections.abc import Sequence
from typing import Any

from roundel import _core
from roundel._comm import member
from roundel._comm.calls import Call
from roundel._comm.compression import Compressor
from roundel._comm.process_sets import refuse
from roundel.keras._backend import bridge


class Reducer:
    """A gradient that a rank lacks counts as zeros. One that every rank lacks stays None."""

    def __init__(self, call: Call, compression: Compressor, sparse_as_dense: bool) -> None:
        self.call = call  # an allreduce, lacking only its tensors
        self._is_weighted = False
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense

    def weigh(self, weight: float) -> None:
        """Have this rank's gradients count so many times from the next step on, in a graph too."""
        self.call, self._is_weighted = self.call._replace(weight=weight), True
        _core.set_graph_weight(weight)

    def size(self) -> int:
        """Return the number of ranks that reduce together. A rank outside the process set trains alone."""
        members = self.call.process_set
        size = members.size()
        if size is None:
            refuse(members)
        return size if members.included() else 1

    def is_alone(self) -> bool:
        """In an elastic job a graph may outlive that, so there only a rank outside the set is."""
        return self.size() == 1 and (member.current() is None or not self.call.process_set.included())

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return the reduced gradients. Collective."""
        if not gradients or self.is_alone():
            return list(gradients)
        dense: dict[int, Any] = {}
        sparse: dict[int, Any] = {}
        for i, gradient in enumerate(gradients):
            if gradient is None:
                dense[i] = bridge.zeros(variables[i])
            elif self._sparse_as_dense or not bridge.is_sparse(gradient):
                dense[i] = bridge.dense(gradient)
            else:
                sparse[i] = gradient
        reduced: dict[int, Any] = {}
        if dense:
            present = [gradients[i] is not None for i in dense]
            reduced |= zip(dense, self._allreduce([*dense.values()], present), strict=True)
        if sparse:
            gathered = bridge.reduce_sparse([*sparse.values()], self.call, self._is_weighted)
            reduced |= zip(sparse, gathered, strict=True)
        return [reduced[i] for i in range(len(gradients))]

    def _allreduce(self, dense: list[Any], present: list[bool]) -> list[Any]:
        pairs = [self._compression.compress(each) for each in dense]
        tensors = [*(tensor for tensor, _ in pairs), bridge.flags(present, dense[0])]
        *results, counts = bridge.run(self.call._replace(tensors=tensors), self._is_weighted)
        present = present if all(present) else bridge.settle(present, counts)
        return [
            self._compression.decompress(result, context) if somewhere else None
            for result, (_, context), somewhere in zip(results, pairs, present, strict=True)
        ]
