"""The core's collectives in terms of a torch backend's. Every member makes the same calls."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from roundel._comm import ops
from roundel._comm.calls import Call, Kind
from roundel.torch._gpu.arithmetic import HALVES, fold, scale_into
from roundel.torch._gpu.streams import SideStream

Tensors = Sequence[torch.Tensor]

_LACKING = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_WHOLE = (torch.int8, torch.uint8, torch.int32, torch.int64)
_OP_NAMES = {ops.Average: "SUM", ops.Sum: "SUM", ops.Min: "MIN", ops.Max: "MAX", ops.Product: "PRODUCT"}


def can_run(call: Call) -> bool:
    """This reads only what the members have agreed on."""
    if call.kind not in (Kind.ALLREDUCE, Kind.REDUCESCATTER):
        return True
    return call.op != ops.Adasum and not any(
        tensor.dtype in _LACKING
        or (tensor.is_complex() and call.op == ops.Product)
        or (tensor.dtype in _WHOLE and call.op == ops.Average)  # the sum could overflow
        for tensor in call.tensors
    )


class Nccl:
    """Tensors are contiguous and on the side stream's device, and that stream is current.

    On NCCL, `wait` orders that stream after the collective, and does not block the thread.
    """

    def __init__(self, backend: Any, side: SideStream, ranks: list[int], index: int) -> None:
        self.side = side
        self._backend = backend
        self._ranks = ranks
        self._index = index
        self._size = len(ranks)
        self._c10d: Any = torch.distributed

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, splits: list[int]) -> list[torch.Tensor]:
        """Return the results, which for allreduce and broadcast are `outputs`."""
        if call.kind == Kind.ALLREDUCE:
            for dtype in dict.fromkeys(tensor.dtype for tensor in inputs):
                alike = [i for i, tensor in enumerate(inputs) if tensor.dtype == dtype and tensor.numel()]
                self._allreduce(
                    call, [_vector(inputs[i]) for i in alike], [_vector(outputs[i]) for i in alike]
                )
        elif call.kind == Kind.BROADCAST:
            root = self._ranks.index(call.root)
            for tensor, output in zip(inputs, outputs, strict=True):
                if root == self._index and output is not tensor:
                    output.copy_(tensor)
                self._broadcast(output, root)
        elif call.kind == Kind.ALLGATHER:
            size = self._size
            return [self._allgather(each, splits[i * size : (i + 1) * size]) for i, each in enumerate(inputs)]
        elif call.kind == Kind.ALLTOALL:
            sent = call.splits or [len(inputs[0]) // self._size] * self._size
            return [self._alltoall(inputs[0][: sum(sent)], sent, splits)]
        else:
            return [self._reducescatter(call, tensor) for tensor in inputs]
        return list(outputs)

    def close(self, failed: bool) -> None:
        """With a peer gone, kernels may never end, so they are aborted."""
        if failed:
            self._backend.abort()
        else:
            self.side.stream.synchronize()
            self._backend.shutdown()

    def _allreduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        if not inputs:
            return
        # Several tensors travel as one, since a launch costs more than a copy on the device.
        source = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs))
        values = outputs[0] if len(inputs) == 1 else source
        scale_into(values, source, call.prescale * call.weight)
        if _needs_folding(values.dtype, call.op):
            parts = self._padded(values, -(-len(values) // self._size))
            self._gather_equal(parts, self._reduce_parts(call, parts))
            if parts.data_ptr() != values.data_ptr():
                values.copy_(_vector(parts)[: len(values)])
        else:
            options = self._c10d.AllreduceOptions()
            options.reduceOp = self._reduce_op(call.op, values.dtype)
            self._backend.allreduce([_as_numbers(values)], options).wait()
            self._finish(call, values, values)
        if len(inputs) > 1:
            torch._foreach_copy_(list(outputs), list(values.split([len(each) for each in outputs])))

    def _reducescatter(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        rows, extra = divmod(len(tensor), self._size)
        shares = [rows + (index < extra) for index in range(self._size)]
        mine = (shares[self._index], *tensor.shape[1:])
        if not tensor.numel():
            return tensor.new_empty(mine)
        if (factor := call.prescale * call.weight) != 1:
            tensor, unscaled = torch.empty_like(tensor), tensor
            scale_into(tensor, unscaled, factor)
        if extra:  # the backend takes only equal parts
            tensor, uneven = tensor.new_zeros(self._size, shares[0], *tensor.shape[1:]), tensor
            for part, share in zip(tensor, uneven.split(shares), strict=True):
                part[: len(share)] = share
        reduced = self._reduce_parts(call, _vector(tensor).view(self._size, -1))
        return reduced.resize_(mine)  # not a view, which autograd would not let the caller change

    def _reduce_parts(self, call: Call, parts: torch.Tensor) -> torch.Tensor:
        """Return the reduction of every member's row for this one."""
        reduced = parts.new_empty(parts.shape[1])
        if _needs_folding(parts.dtype, call.op):
            ones = [1] * self._size
            self._finish(call, reduced, fold(self._alltoall(parts, ones, ones), call.op))
        else:
            options = self._c10d.ReduceScatterOptions()
            options.reduceOp = self._reduce_op(call.op, parts.dtype)
            self._backend._reduce_scatter_base(_as_numbers(reduced), _as_numbers(parts), options).wait()
            self._finish(call, reduced, reduced)
        return reduced

    def _finish(self, call: Call, out: torch.Tensor, values: torch.Tensor) -> None:
        scale_into(out, values, call.postscale, self._size if call.op == ops.Average else 1)

    def _broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if tensor.numel():
            options = self._c10d.BroadcastOptions()
            options.rootRank = root
            self._backend.broadcast([_as_bytes(tensor)], options).wait()

    def _allgather(self, tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
        gathered = tensor.new_empty(sum(rows), *tensor.shape[1:])
        if min(rows) == max(rows):
            self._gather_equal(gathered, tensor)
            return gathered
        for index, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(rows, initial=0))):
            if index == self._index:
                gathered[start:end] = tensor
            self._broadcast(gathered[start:end], index)
        return gathered

    def _gather_equal(self, gathered: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._backend._allgather_base(_as_bytes(gathered), _as_bytes(tensor)).wait()

    def _alltoall(self, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        output = tensor.new_empty(sum(received), *tensor.shape[1:])
        # A member with no rows still takes part: the first call on a communicator connects all of them.
        if row := math.prod(tensor.shape[1:]) * tensor.itemsize:
            counts = [[row * count for count in side] for side in (received, sent)]
            options = self._c10d.AllToAllOptions()
            self._backend.alltoall_base(_as_bytes(output), _as_bytes(tensor), *counts, options).wait()
        return output

    def _padded(self, values: torch.Tensor, width: int) -> torch.Tensor:
        if missing := width * self._size - len(values):
            values = torch.cat([values, values.new_zeros(missing)])
        return values.view(self._size, width)

    def _reduce_op(self, op: int, dtype: torch.dtype) -> Any:
        if dtype is torch.bool:  # a sum is "any", and a truncated mean is "all"
            op = ops.Max if op in (ops.Sum, ops.Max) else ops.Min
        return getattr(self._c10d.ReduceOp, _OP_NAMES[op])


def _needs_folding(dtype: torch.dtype, op: int) -> bool:
    """NCCL rounds half types at every hop, and its Min and Max drop a NaN.

    So members exchange parts and reduce them themselves, which moves as many bytes as NCCL's ring does.
    """
    return dtype in HALVES or (dtype.is_floating_point and op in (ops.Min, ops.Max))


def _vector(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `view`, this gives a stride of 1 even to a tensor with one element or none."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return _vector(tensor).view(torch.uint8)


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.bool:
        return _as_bytes(tensor)
    return _vector(tensor).view(tensor.dtype.to_real())
