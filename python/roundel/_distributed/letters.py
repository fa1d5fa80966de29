"""Sending and receiving. A message waits in the receiver's memory, so a send never waits for its program."""

import datetime
import threading
import time
import weakref

import torch

from roundel import _core
from roundel._comm import tags
from roundel._distributed.operations import flat, settle, write_back
from roundel._distributed.work import NO_LIMIT, Outcome, profiled
from roundel._errors import HorovodInternalError
from roundel.torch._adapter import ADAPTER
from roundel.torch._compiling import uncompiled_methods

_collectors: weakref.WeakKeyDictionary[threading.Thread, _core.ProcessSet] = weakref.WeakKeyDictionary()


def send(native: _core.ProcessSet, tensor: torch.Tensor, rank: int, tag: int) -> Outcome:
    values = flat(tensor).cpu()  # a name keeps it alive, which its description does not
    native.send(rank, tag, ADAPTER.describe(values))
    return Outcome([tensor])


@uncompiled_methods
class Receive(Outcome):
    done = False

    def __init__(
        self, native: _core.ProcessSet, tensor: torch.Tensor, rank: int | None, tag: int, timeout: float
    ) -> None:
        super().__init__([tensor])
        settle(tensor)
        self._native = native
        self._receipt = native.receive(rank, tag)
        self._source = -1
        self._timeout = timeout
        self._lock = threading.Lock()
        self._inference = torch.is_inference_mode_enabled()
        # Kernels that were launched before the receive may still use the tensor.
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def wait(self, timeout: datetime.timedelta = NO_LIMIT) -> bool:
        profiled("wait", self._collect, timeout.total_seconds() or self._timeout)
        return super().wait()

    def is_completed(self) -> bool:
        if self._receipt.ready():
            self._collect(self._timeout)
        return self.done

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    def _see_it_ends(self) -> None:
        def collect() -> None:
            _core.mark_background_thread()
            self._collect(self._timeout)

        thread = threading.Thread(target=collect, name="roundel-receive", daemon=True)
        thread.start()
        _collectors[thread] = self._native

    def _collect(self, timeout: float) -> None:
        if not self._lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise HorovodInternalError(f"timed out after {timeout:g} s waiting for a message")
        try:
            if not self.done:
                self._source, data = self._receipt.wait(timeout)
                self._unpack(data)
        except BaseException as error:
            self.error = error
        finally:
            self.done = True
            self._lock.release()
        self.announce()

    def _unpack(self, data: memoryview) -> None:
        """As on Gloo, a message may be shorter than the tensor."""
        (tensor,) = self.outputs
        if data.nbytes > tensor.nbytes or data.nbytes % tensor.itemsize:
            raise HorovodInternalError(
                f"rank {self._source} sent {data.nbytes} bytes, which do not fit a tensor of "
                f"{tensor.numel()} {tensor.dtype} elements"
            )
        if not data.nbytes:
            return
        with torch.inference_mode(self._inference):
            if self._stream is not None:
                self._stream.synchronize()
            values = flat(tensor)
            values[: data.nbytes // tensor.itemsize] = torch.frombuffer(data, dtype=values.dtype)
            write_back(tensor, values)
            if self._stream is not None:
                torch.cuda.current_stream(tensor.device).synchronize()


def join_collectors(native: _core.ProcessSet) -> None:
    """Call this once the group has ended. A thread that left the core as Python exits would abort it."""
    for reference in _collectors.keyrefs():
        if (
            (thread := reference())
            and _collectors[thread] is native
            and thread is not threading.current_thread()
        ):
            thread.join()


def monitored_barrier(native: _core.ProcessSet, timeout: float, name_all: bool) -> None:
    """A barrier in which rank 0 says who is missing."""
    if native.index != 0:
        native.send(0, tags.ROLL_CALL, b"")
        native.receive(0, tags.ROLL_CALL).wait(2 * timeout)  # so that rank 0, which knows more, raises first
        return
    deadline = time.monotonic() + timeout
    missing = []
    for rank in native.ranks[1:]:
        try:
            native.receive(rank, tags.ROLL_CALL).wait(max(deadline - time.monotonic(), 0))
        except HorovodInternalError as error:
            if error.rank is not None:
                raise
            missing.append(rank)
            if not name_all:
                break
    if missing:
        raise HorovodInternalError(
            f"ranks {missing} did not reach the barrier within {timeout:g} s", missing[0]
        )
    for rank in native.ranks[1:]:
        native.send(rank, tags.ROLL_CALL, b"")
