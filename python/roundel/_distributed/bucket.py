"""The sum of one of DDP's CPU buckets within a host, with as little Python as will do."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from roundel import _core
from roundel._comm.calls import Call, Kind
from roundel._comm.ops import Sum
from roundel._distributed.queue import Queue
from roundel._distributed.work import Outcome, Tensors, profiled
from roundel.torch._adapter import ADAPTER
from roundel.torch._compiling import uncompiled

# Within a host, overlap only takes cores from backward. So the background steps in late, and only to serve
# a program whose backward waits for a peer.
_GRACE_SECONDS = 0.05
_DTYPES = (torch.float32, torch.bfloat16, torch.float64)

_C: Any = torch._C
_ENGINE: Any = torch.autograd.Variable._execution_engine


def is_bucket(tensors: Tensors, opts: Any) -> bool:
    tensor = tensors[0]
    plain = tensor.is_cpu and not tensor.is_sparse and tensor.stride() == (1,) and tensor.dtype in _DTYPES
    return plain and len(tensors) == 1 and opts.reduceOp == ReduceOp.SUM


class Bucket:
    done = False
    _error: Exception | None = None

    def __init__(self, queue: Queue, native: _core.ProcessSet, tensors: Tensors) -> None:
        self._queue = queue
        self._native = native
        self._tensors = tensors
        self._future = _C.Future([])

    def start(self) -> Outcome:
        """Return a C++ work object, which DDP handles without calling back into Python."""
        self._queue.add(self, _GRACE_SECONDS)
        _ENGINE.queue_callback(self._finish)
        work: Outcome = _C._distributed_c10d._create_work_from_future(self._future)
        return work

    def execute(self) -> None:
        (tensor,) = self._tensors
        try:
            if not self._native.allreduce(tensor, tensor, None, Sum, 1.0, 1.0):  # such as a subclass
                vector = ADAPTER.describe(tensor)
                self._native.run(Call(Kind.ALLREDUCE), [vector], [vector], None)
        except Exception as error:
            self._error = error

    def announce(self) -> None:
        self._future.set_result(self._tensors)

    @uncompiled
    def _finish(self) -> None:
        """Runs when backward ends. The future cannot carry an error to C++, so this raises it."""
        profiled("wait", self._queue.finish, self)
        if self._error is not None:
            raise self._error
