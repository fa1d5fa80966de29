"""The process group: torch's method names and argument forms.

Each has a core group of its own, so it needs nothing from the default group, which may be Gloo's or NCCL's.
"""

# torch's stubs spell these signatures differently from one version to the next.
# mypy: disable-error-code="override,assignment"

import datetime
import itertools
import math
import multiprocessing.util
import sys
import warnings
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup, ReduceOp, Store

from roundel._distributed import gaps, letters
from roundel._distributed.bucket import Bucket, is_bucket
from roundel._distributed.gaps import NAME
from roundel._distributed.operations import Action, Operations, settle
from roundel._distributed.queue import GRACE_SECONDS, Queue
from roundel._distributed.rendezvous import form_group
from roundel._distributed.work import (
    Collective,
    GpuCollective,
    Outcome,
    Tensors,
    called_by_backward,
    called_by_reducer,
    profiled,
    typed,
)
from roundel.torch._compiling import uncompiled_methods
from roundel.torch._gpu.channel import channel_of, close_channel
from roundel.torch._gpu.streams import device_of

# While this holds, a compiled graph may wait for an eager collective by its tensor, but not for ours.
_waits_by_tensor = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input


class _Descriptions(ProcessGroup):
    """What torch would look up on a C++ backend, which a group written in Python does not have."""

    supports_coalescing = supports_splitting = supports_shrinking = supports_time_estimate = False
    _name = _description = ""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # Older torch does not route these to the four above.
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        warnings.warn("a Roundel process group keeps the timeout that it was made with", stacklevel=2)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in gaps.device_types()]


@uncompiled_methods
class RoundelProcessGroup(_Descriptions):
    """A method takes lists and an options object from torch, or from a program the shorter forms."""

    def __init__(self, store: Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(store, rank, size)
        gaps.fill()
        self._timeout = timeout.total_seconds()
        self._group = form_group(store, rank, size, self._timeout)
        self._native = self._group.world()
        self._operations = Operations(self._native)
        self._queue = Queue()
        self._one_host = not any(self._group.hosts)
        self._coalesced: list[Outcome] | None = None
        # Peers must see an orderly end, and a process that multiprocessing forked runs no atexit handlers.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, *, op: Any = None) -> Outcome:
        if self._one_host and called_by_backward() and is_bucket(tensors, opts):
            return profiled("all_reduce", Bucket(self._queue, self._native, tensors).start)
        tensors = _listed(tensors)
        action = self._operations.allreduce(tensors[:1], op := _op(opts, op))
        if len(tensors) > 1:
            action = gaps.for_several(action, tensors, gaps.fold_of(op))
        work = self._start("all_reduce", action, opts, tensors)
        return typed(work) if tensors[0].dtype is torch.float16 and called_by_reducer() else work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Outcome:
        return self._start("all_reduce", self._operations.allreduce(tensors, _op(opts)), opts, tensors)

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Outcome:
        (tensor,) = _listed(tensors)
        return self._start(
            "reduce", self._operations.reduce(tensor, _root(opts, root), _op(opts, op)), opts, [tensor]
        )

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, *, root: int = 0) -> Outcome:
        tensors = _listed(tensors)
        action = self._operations.broadcast(tensors[:1], _root(opts, root))
        if len(tensors) > 1:
            action = gaps.for_several(action, tensors, lambda each: each[getattr(opts, "rootTensor", 0)])
        return self._start("broadcast", action, opts, tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Outcome:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._start(
            "all_gather", self._operations.allgather(outputs, inputs), opts, _flattened(outputs), inputs
        )

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Outcome:
        action = self._operations.allgather(list(zip(*outputs, strict=True)), inputs)  # they come by rank
        return self._start("all_gather", action, opts, _flattened(outputs), inputs)

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Outcome:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Outcome:
        return self._start("all_gather", self._operations.allgather(outputs, inputs), opts, outputs, inputs)

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Outcome:
        (tensor,), outputs = _listed(inputs), _flattened(outputs)
        return self._start(
            "gather", self._operations.gather(outputs, tensor, _root(opts, root)), opts, outputs, [tensor]
        )

    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Outcome:
        return self._start(
            "gather", self._operations.gather(output, tensor, _root(opts, 0)), opts, [output], [tensor]
        )

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Outcome:
        (output,), inputs = _listed(outputs), _flattened(inputs)
        return self._start(
            "scatter", self._operations.scatter(output, inputs, _root(opts, root)), opts, [output], inputs
        )

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Outcome:
        if isinstance(outputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        action = self._operations.reducescatter(outputs, inputs, _op(opts, op))
        return self._start("reduce_scatter", action, opts, outputs, _flattened(inputs))

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Outcome:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Outcome:
        return self._start(
            "reduce_scatter",
            self._operations.reducescatter(outputs, inputs, _op(opts)),
            opts,
            outputs,
            inputs,
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Outcome:
        return self._start("all_to_all", self._operations.alltoall(outputs, inputs), opts, outputs, inputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Outcome:
        action = self._operations.alltoall_rows(output, input, output_split_sizes, input_split_sizes)
        return self._start("all_to_all", action, opts, [output], [input])

    # The names that other versions of torch use.
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, timeout: Any = None) -> Outcome:
        return self._start("barrier", self._operations.barrier(), opts, [])

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        letters.monitored_barrier(
            self._native, timeout.total_seconds() if timeout else self._timeout, wait_all_ranks
        )

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Outcome:
        (tensor,) = tensors
        return profiled("send", letters.send, self._native, tensor, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Outcome:
        (tensor,) = tensors
        return self._noted(
            profiled("recv", letters.Receive, self._native, tensor, srcRank, tag, self._timeout)
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Outcome:
        return self.recv(tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Outcome:
        works, self._coalesced = self._coalesced or [], None
        outputs = [output for work in works for output in work.outputs]
        return self._start("coalesced", lambda: [work.wait() for work in works], None, outputs)

    def shutdown(self) -> None:
        """Finish what was started, as programs need not wait for every collective, and leave."""
        try:
            self._queue.drain()
            close_channel(self._native, failed=self._group.failure() is not None)
        finally:
            self.abort()

    def abort(self) -> None:
        self._at_exit.cancel()
        self._group.shutdown()
        self._queue.close()
        letters.join_collectors(self._native)
        close_channel(self._native, failed=True)

    def _exit(self) -> None:
        failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self.abort() if failed else self.shutdown()

    def _start(
        self, name: str, action: Action, opts: Any, outputs: Tensors, inputs: Tensors | tuple[()] = ()
    ) -> Outcome:
        blocking = not getattr(opts, "asyncOp", True) or _waits_by_tensor()
        tensors, on_cpu = [*outputs, *inputs], True
        for tensor in tensors:
            if type(tensor) is not torch.Tensor:
                settle(tensor)
            on_cpu &= tensor.is_cpu
        if on_cpu:
            work, delay = Collective(self._queue, action, outputs), GRACE_SECONDS
        else:  # the GPU would stand idle during a delay
            side = channel_of(self._native).side(device_of(tensors))
            work, delay = GpuCollective(self._queue, action, outputs, side, side.admit(tensors)), 0
        if blocking:
            self._queue.add(work, math.inf)
            profiled(name, self._queue.finish, work)
            work.wait()
        else:
            profiled(name, self._queue.add, work, delay)
        return self._noted(work)

    def _noted(self, work: Outcome) -> Outcome:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _listed(tensors: torch.Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _flattened(lists: list[Tensors] | Tensors) -> Tensors:
    return list(itertools.chain.from_iterable(map(_listed, lists)))


def _op(opts: Any, op: Any = None) -> Any:
    if op is not None:
        return op
    if opts is None or isinstance(opts, int):
        return ReduceOp.SUM
    return getattr(opts, "reduceOp", opts)


def _root(opts: Any, root: int) -> int:
    found: int = root if opts is None else getattr(opts, "rootRank", opts)
    return found
