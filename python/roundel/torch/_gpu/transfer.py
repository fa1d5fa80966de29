"""One collective on GPU tensors, from the caller's stream to the stream that waits for it."""

from typing import Any

import torch

from roundel import _core
from roundel._comm.calls import Adapter, Call, Transfer
from roundel.torch._gpu.channel import channel_of
from roundel.torch._gpu.nccl import Nccl, can_run
from roundel.torch._gpu.streams import SideStream, device_of

Tensors = list[torch.Tensor]


class GpuTransfer(Transfer):
    def __init__(self, adapter: Adapter, call: Call, native: _core.ProcessSet) -> None:
        self._adapter = adapter
        self._call = call
        self._channel = channel_of(native)
        self._side = self._channel.side(device_of(call.tensors))
        # As on the CPU, autograd does not see the collective write.
        self._sources: Tensors = [adapter.plain(tensor).data for tensor in call.tensors]
        self._targets: Tensors = []
        if call.keeps_shape:
            self._targets = self._sources if call.in_place else list(map(adapter.empty_like, self._sources))
        self._ready = self._side.admit([*self._sources, *self._targets])
        self._inference = torch.is_inference_mode_enabled() or (
            call.in_place and any(tensor.is_inference() for tensor in self._sources)
        )
        self._staged: Tensors | None = None
        self._done: Any = None
        # The core gets no address until it is one in host memory.
        self.inputs = [(0, *adapter.describe(source)[1:]) for source in self._sources]
        self.outputs = []

    @property
    def offload(self) -> Any:  # type: ignore[override]
        return self._offload

    def results(self, blocks: list[tuple[memoryview, int]]) -> Tensors:
        with torch.inference_mode(self._inference):
            if self._staged is not None:
                self._upload(self._staged, blocks)
            self._side.release(self._targets, self._done)
            if not self._call.in_place:
                return self._targets
            for tensor, target in zip(self._call.tensors, self._targets, strict=True):
                if target.data_ptr() != tensor.data_ptr():
                    self._adapter.assign(tensor, target)
        return list(self._call.tensors)

    def _offload(self, all_present: bool, splits: list[int]) -> tuple[list[Any], list[Any]] | None:
        """This may run on any thread. A joined member can take part only through the core."""
        with torch.inference_mode(self._inference), self._side.after(self._ready):
            nccl = self._channel.nccl(self._side) if all_present and can_run(self._call) else None
            if nccl is None:
                described = [self._adapter.describe(copy) for copy in self._download()]
                return described, described if self._call.keeps_shape else []
            if nccl.side is self._side:
                self._targets = nccl.run(self._call, self._sources, self._targets, splits)
            else:
                self._run_elsewhere(nccl, splits)
            self._done = self._side.stream.record_event()
        return None

    def _run_elsewhere(self, nccl: Nccl, splits: list[int]) -> None:
        """A communicator serves one GPU of each rank. Only this rank knows that it is now using another."""
        other: SideStream = nccl.side
        # Both streams are current, each on its device, and torch orders a copy between devices with both.
        with other.after(self._ready):
            moved = [source.to(other.device, copy=True) for source in self._sources]
            found = nccl.run(self._call, moved, moved, splits)
            if not self._call.keeps_shape:
                self._targets = [self._new_like(i, each.shape) for i, each in enumerate(found)]
            for target, each in zip(self._targets, found, strict=True):
                target.copy_(each)
        self._side.stream.wait_event(other.stream.record_event())

    def _download(self) -> Tensors:
        self._staged = [self._side.platform.pinned_like(source) for source in self._sources]
        for copy, source in zip(self._staged, self._sources, strict=True):
            copy.copy_(source, non_blocking=True)
        self._side.stream.synchronize()
        return self._staged

    def _upload(self, staged: Tensors, blocks: list[tuple[memoryview, int]]) -> None:
        """torch keeps pinned memory until a copy from it has run, and reads any other before it returns."""
        with self._side.after(self._ready):
            if not self._call.keeps_shape:
                staged = [
                    self._adapter.from_bytes(data, like, (rows, *like.shape[1:]))
                    for like, (data, rows) in zip(staged, blocks, strict=True)
                ]
                self._targets = [self._new_like(i, block.shape) for i, block in enumerate(staged)]
            for target, values in zip(self._targets, staged, strict=True):
                target.copy_(values, non_blocking=self._call.keeps_shape)
            self._done = self._side.stream.record_event()

    def _new_like(self, position: int, shape: torch.Size) -> torch.Tensor:
        return self._sources[position].new_empty(shape)
