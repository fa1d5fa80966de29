"""A stand-in for CUDA: CPU tensors that take the GPU path, with Gloo on loopback in NCCL's place.

Its kernels run at once, but it keeps a vector clock for each stream. So it fails a use of a tensor that a
real GPU could run out of order, or on a stream that the allocator has not been told about.
"""

import collections
import contextlib
import dataclasses
import threading

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from roundel.torch._gpu import platform

_NO_KERNEL = {
    *("__get__", "__set__", "__getitem__", "__len__", "__iter__", "as_strided", "data_ptr", "detach", "dim"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg", "numel"),
    *("empty_like", "new_empty", "resolve_conj", "resolve_neg", "size", "split", "unbind", "untyped_storage"),
    *("view", "view_as_real", "requires_grad_", "register_post_accumulate_grad_hook", "__hash__"),
}
_seen_by_host = collections.Counter()
_memories = {}


class Event(collections.Counter):
    def query(self):
        return True


class Stream:
    def __init__(self, device):
        self.device = device
        self.clock = collections.Counter()

    def record_event(self):
        return Event(self.clock)

    def wait_event(self, event):
        self.clock |= event

    def synchronize(self):
        _seen_by_host.update(self.clock - _seen_by_host)

    def use(self, tensor):
        memory = _memory_of(tensor)
        self.clock |= _seen_by_host
        assert self in memory.streams, "the allocator does not know that this stream uses the tensor"
        assert self.clock[memory.user] >= memory.time, "this stream has not waited for the tensor's last user"
        self.clock[self] += 1
        memory.user, memory.time = self, self.clock[self]


@dataclasses.dataclass
class _Memory:
    storage: object  # kept, so that its address is not used again
    device: torch.device
    streams: set
    user: Stream | None = None
    time: int = 0


_DEVICES = [torch.device("cpu", index) for index in range(2)]
_default_streams = {device: Stream(device) for device in _DEVICES}


class _Current(threading.local):
    def __init__(self):
        self.streams = dict(_default_streams)


_current = _Current()


def _memory_of(tensor, device=_DEVICES[0]):
    with torch._C.DisableTorchFunctionSubclass():
        storage = tensor.untyped_storage()
    if storage._cdata not in _memories:
        _memories[storage._cdata] = _Memory(storage, device, {_current.streams[device]})
    return _memories[storage._cdata]


def _launch(tensors):
    """A copy between devices is ordered with the current stream of each, as in torch."""
    tensors = [(tensor, _current.streams[tensor.device]) for tensor in tensors if isinstance(tensor, OnGpu)]
    for step in ("before", "after"):
        for _, stream in tensors:
            for _, other in tensors:
                stream.wait_event(other.record_event())
        for tensor, stream in tensors if step == "before" else ():
            stream.use(tensor)


class OnGpu(torch.Tensor):
    is_cpu = False

    @property
    def device(self):
        return _memory_of(self).device

    def record_stream(self, stream):
        _memory_of(self).streams.add(stream)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, OnGpu)]
        for tensor in made:
            named = [each for each in given if isinstance(each, torch.device)]
            _memory_of(tensor, (named or [each.device for each in given if isinstance(each, OnGpu)])[0])
        if func.__name__ not in _NO_KERNEL:
            _launch(given + made)
        return result


class _Backend:
    """Gloo, with each call counted and treated as a kernel on the current stream."""

    def __init__(self, gloo, calls):
        self._gloo = gloo
        self._calls = calls

    def __getattr__(self, name):
        method = getattr(self._gloo, name)

        def call(*args):
            self._calls[name] += 1
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            assert all(isinstance(each, OnGpu) and each.is_contiguous() for each in tensors)
            assert all(each.dtype in _NCCL_TYPES for each in tensors)
            _launch(tensors)
            return method(*args)

        return call


_NCCL_TYPES = (torch.int8, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)


class StandIn:
    """Takes the place of `platform.Cuda`. Ranks that give one `gpu` share it."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.calls = collections.Counter()
        platform.PLATFORMS["cpu"] = self
        dist.distributed_c10d.has_torch_function = lambda _: False  # a collective is not one kernel

    def put(self, tensor, index=0):
        """Return a copy of the tensor, made by a kernel on the current stream."""
        copy = tensor.clone().as_subclass(OnGpu)
        _memory_of(copy, _DEVICES[index])
        _launch([copy])
        return copy

    def fetch(self, tensor):
        assert isinstance(tensor, OnGpu)
        return tensor.detach().clone().as_subclass(torch.Tensor)

    def new_stream(self, device=_DEVICES[0]):
        return Stream(device)

    def current_stream(self, device):
        return _current.streams[device]

    @contextlib.contextmanager
    def using(self, stream):
        before, _current.streams[stream.device] = _current.streams[stream.device], stream
        try:
            yield
        finally:
            _current.streams[stream.device] = before

    def pinned_like(self, tensor):
        self.calls["pinned"] += 1
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def new_future(self, device):
        return _Future(device)

    def identity(self, device):
        return f"gpu {self._gpu}"

    def connect(self, store, rank, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return _Backend(dist.ProcessGroupGloo(store, rank, size, options), self.calls)


class _Future(torch.futures.Future):
    """A CUDA future orders its readers after the stream on which it was completed."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def set_result(self, result):
        stream = _current.streams[self._device]
        assert stream is not _default_streams[self._device], "that would hold up the program's kernels"
        _launch(tree_leaves(result))
        stream.synchronize()
        for tensor in tree_leaves(result):
            if isinstance(tensor, OnGpu):
                tensor.record_stream(_default_streams[self._device])
        super().set_result(result)


class RealGpu(platform.Cuda):
    """The first GPU, for every rank, with the same count of calls as the stand-in keeps."""

    def __init__(self):
        self.calls = collections.Counter()
        platform.PLATFORMS["cuda"] = self

    def put(self, tensor):
        source = tensor.cuda()
        late = torch.zeros_like(source)
        torch.cuda._sleep(1_000_000)  # a collective that does not wait for this stream reads the zeros
        return late.copy_(source)

    def fetch(self, tensor):
        assert tensor.is_cuda
        return tensor.detach().cpu()

    def new_stream(self, device=0):
        return super().new_stream(device)

    def pinned_like(self, tensor):
        self.calls["pinned"] += 1
        return super().pinned_like(tensor)
