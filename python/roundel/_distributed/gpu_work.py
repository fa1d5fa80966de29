"""A collective on GPU tensors. As on NCCL, waiting for it orders the current stream and not the thread."""

import datetime
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from roundel._distributed.queue import Queue
from roundel._distributed.work import NO_LIMIT, Collective, Future, Tensors
from roundel.torch._compiling import uncompiled_methods
from roundel.torch._gpu.streams import SideStream


@uncompiled_methods
class GpuCollective(Collective):
    """NCCL needs one order of launches across communicators, so each follows the last one of any group."""

    _last: ClassVar[Callable[[], "GpuCollective | None"]] = lambda: None

    def __init__(
        self, queue: Queue, action: Callable[[], object], outputs: Tensors, side: SideStream, ready: Any
    ) -> None:
        super().__init__(queue, action, outputs)
        self._side = side
        self._event = ready  # and later, the event that follows the collective
        self._previous, GpuCollective._last = GpuCollective._last, weakref.ref(self)

    def wait(self, timeout: datetime.timedelta = NO_LIMIT) -> bool:
        super().wait(timeout)
        self._side.release(self.outputs, self._event)
        return True

    def is_completed(self) -> bool:
        return super().is_completed() and (self.error is not None or bool(self._event.query()))

    def _perform(self, action: Callable[[], object]) -> None:
        if previous := self._previous():
            previous._queue.watch(previous, None)
        with self._side.after(self._event):
            action()
            self._event = self._side.stream.record_event()

    def _new_future(self) -> Future:
        return self._side.platform.new_future(self._side.device)

    def _keep(self, promise: Future, value: Any) -> None:
        """The future's readers will wait for the stream that is current now."""
        with self._side.after(self._event):
            promise.set_result(value)

    def _see_it_ends(self) -> None:
        """It was started at once."""
