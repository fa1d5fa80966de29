"""What a call returns: torch's `Work`, and its future."""

import datetime
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch.autograd import profiler
from torch.distributed import Work

from roundel._distributed.queue import Queue
from roundel._errors import HorovodInternalError
from roundel.torch._compiling import uncompiled_methods
from roundel.torch._gpu.streams import SideStream

T = TypeVar("T")
Tensors = list[torch.Tensor]
Future = torch.futures.Future[Tensors]

NO_LIMIT = datetime.timedelta(0)

_settling = threading.Lock()


def called_by_backward(depth: int = 1) -> bool:
    """Whether DDP's reducer called the function that is `depth` frames up. It has no Python frame itself."""
    caller = sys._getframe(depth).f_back
    return caller is not None and caller.f_code.co_name == "_engine_run_backward"


def called_by_reducer() -> bool:
    """Like `called_by_backward`, but also on autograd's thread for a GPU, and on a rank that has joined."""
    caller = sys._getframe(1).f_back
    return (
        caller is None
        or caller.f_code.co_name == "_engine_run_backward"
        or caller.f_globals.get("__name__") == "torch.nn.parallel.distributed"
    )


def profiled(name: str, function: Callable[..., T], *args: Any) -> T:
    """Make the call, as an event of torch's profiler if that is running."""
    if not profiler._is_profiler_enabled:
        return function(*args)
    with profiler.record_function(f"roundel:{name}"):
        return function(*args)


@uncompiled_methods
class Outcome(Work):
    """Work that has ended, unless a subclass says otherwise."""

    done = True
    error: BaseException | None = None
    _future: Future | None = None
    _promise: Future | None = None  # what `announce` completes

    def __init__(self, outputs: Tensors) -> None:
        super().__init__()
        self.outputs = outputs

    def wait(self, timeout: datetime.timedelta = NO_LIMIT) -> bool:
        if self.error is not None:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self.done

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def result(self) -> Tensors:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Future:
        with _settling:
            if self._future is not None:
                return self._future
            self._promise = self._new_future()
            # To C++, `set_exception` looks like a result. Only a callback that raises fails a future.
            future: Future = self._promise.then(_unwrap)
            self._future = future
        if self.done:
            self.announce()
        else:
            self._see_it_ends()
        return future

    def announce(self) -> None:
        with _settling:
            promise, self._promise = self._promise, None
        if promise is not None:
            self._keep(promise, self.outputs if self.error is None else self.error)

    def _new_future(self) -> Future:
        return torch.futures.Future()

    def _keep(self, promise: Future, value: Any) -> None:
        promise.set_result(value)

    def _see_it_ends(self) -> None:
        """Nobody may ever call `wait`, since a future can be waited for without it."""


def _unwrap(promise: Future) -> Tensors:
    value = promise.value()
    if isinstance(value, BaseException):
        raise value
    return value


@uncompiled_methods
class Collective(Outcome):
    done = False

    def __init__(self, queue: Queue, action: Callable[[], object], outputs: Tensors) -> None:
        super().__init__(outputs)
        self._queue = queue
        self._action: Callable[[], object] | None = action
        self._inference = torch.is_inference_mode_enabled()

    def execute(self) -> None:
        action, self._action = self._action, None  # which lets go of the inputs
        assert action is not None
        try:
            if self._inference == torch.is_inference_mode_enabled():
                self._perform(action)
            else:
                with torch.inference_mode(self._inference):
                    self._perform(action)
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):  # Ctrl-C is for this thread, whichever job it waits for
                raise

    def wait(self, timeout: datetime.timedelta = NO_LIMIT) -> bool:
        if not timeout:
            self._finish()
        elif not self._queue.watch(self, timeout.total_seconds()):
            raise HorovodInternalError(f"the collective did not end within {timeout.total_seconds():g} s")
        return super().wait()

    def is_completed(self) -> bool:
        if not self.done:
            self._queue.hurry()
        return self.done

    def _perform(self, action: Callable[[], object]) -> None:
        action()

    def _see_it_ends(self) -> None:
        # DDP waits for the future when backward ends, so doing the work just before that holds up nothing.
        if called_by_backward(depth=2):
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._finish)
        else:
            self._queue.hurry()

    def _finish(self) -> None:
        if not self.done:
            profiled("wait", self._queue.finish, self)


def typed(work: Outcome) -> Outcome:
    """Wait, and return work whose future holds a C++ list of tensors, as DDP's built-in FP16 hook demands.

    A future that Python completes later can only hold a Python object.
    """
    native: Any = torch._C
    wrapped: Outcome = native._distributed_c10d._create_work_from_future(native.fork(work.result))
    return wrapped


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
