"""A stream for one process set's collectives, and its order with the program's streams."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from roundel import _core
from roundel.torch._gpu.platform import PLATFORMS


class DeviceError(ValueError, RuntimeError):
    """A bad argument, for which Horovod's programs expect a RuntimeError."""


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return the GPU that all of a collective's tensors are on."""
    places = {(tensor.device, tensor.is_cpu) for tensor in tensors}
    (device, _), *others = places
    if others or device.type not in PLATFORMS:
        found = " and ".join(sorted(str(device) for device, _ in places))
        raise DeviceError(f"a collective takes tensors on the CPU or on one CUDA device, not on {found}")
    return device


def mark_if_native_thread() -> None:
    """Autograd's and NCCL's own threads call on behalf of the program's, and must not hide its deadlocks."""
    if isinstance(threading.current_thread(), threading._DummyThread):
        _core.mark_helper_thread()


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.platform = PLATFORMS[device.type]
        self.stream = self.platform.new_stream(device)

    def admit(self, tensors: Iterable[torch.Tensor]) -> Any:
        """Take tensors from the current stream. Return the event after which they hold their values."""
        mark_if_native_thread()
        _share(tensors, self.stream)
        return self.platform.current_stream(self.device).record_event()

    @contextlib.contextmanager
    def after(self, event: Any) -> Iterator[None]:
        """Launch the block's kernels on this stream, to run after the event."""
        with self.platform.using(self.stream), torch.autocast(self.device.type, enabled=False):
            self.stream.wait_event(event)
            yield

    def release(self, tensors: Iterable[torch.Tensor], event: Any) -> None:
        """Give tensors to the current stream, which waits for the event. The thread does not."""
        stream = self.platform.current_stream(self.device)
        stream.wait_event(event)
        _share(tensors, stream)


def _share(tensors: Iterable[torch.Tensor], stream: Any) -> None:
    """Unless it is told, the allocator reuses a freed tensor once its own stream has done with it."""
    for tensor in tensors:
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            part.record_stream(stream)
