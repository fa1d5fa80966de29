"""What a process set keeps for GPU tensors: its streams, and its NCCL communicator."""

import threading
from typing import Any

import torch

from roundel import _core
from roundel._comm import session, tags
from roundel._comm.process_sets import natives
from roundel.torch._gpu.nccl import Nccl
from roundel.torch._gpu.streams import SideStream

_lock = threading.RLock()
_channels: dict[_core.ProcessSet, "Channel"] = {}


class Channel:
    def __init__(self, native: _core.ProcessSet) -> None:
        self._native = native
        self._sides: dict[torch.device, SideStream] = {}
        self._decided = False
        self._store: Any = None  # the backend holds only its C++ half
        self._nccl: Nccl | None = None

    def side(self, device: torch.device) -> SideStream:
        with _lock:
            if device not in self._sides:
                self._sides[device] = SideStream(device)
            return self._sides[device]

    def nccl(self, side: SideStream) -> Nccl | None:
        """Return None if the members cannot use NCCL. All of them call this at once, from an offload."""
        if not self._decided:
            self._decided = True
            if self._have_own_gpus(side.platform.identity(side.device)):
                from roundel.torch._gpu.rendezvous import CoreStore  # not every torch has torch.distributed

                native = self._native
                self._store = CoreStore(native)
                backend = side.platform.connect(self._store, native.index, len(native.ranks))
                self._nccl = Nccl(backend, side, native.ranks, native.index)
        return self._nccl

    def close(self, failed: bool) -> None:
        if self._nccl is not None:
            self._nccl.close(failed)
        self._nccl = self._store = None

    def _have_own_gpus(self, identity: str | None) -> bool:
        """NCCL refuses two ranks on one GPU."""
        native = self._native
        first, *others = native.ranks
        if native.index != 0:
            native.send(first, tags.NCCL_IDENTITY, (identity or "").encode())
            return bool(native.receive(first, tags.NCCL_IDENTITY).wait()[1][0])
        found = [
            identity or "",
            *(bytes(native.receive(rank, tags.NCCL_IDENTITY).wait()[1]).decode() for rank in others),
        ]
        verdict = all(found) and len(set(found)) == len(found)
        for rank in others:
            native.send(rank, tags.NCCL_IDENTITY, bytes([verdict]))
        return verdict


def channel_of(native: _core.ProcessSet) -> Channel:
    with _lock:
        if native not in _channels:
            _channels[native] = Channel(native)
            if native in natives.values():  # else it is a process group's, which closes it
                group = session.current().group
                session.current().cleanups.append(lambda: close_channel(native, group.failure() is not None))
        return _channels[native]


def close_channel(native: _core.ProcessSet, failed: bool) -> None:
    with _lock:
        channel = _channels.pop(native, None)
    if channel is not None:
        channel.close(failed)
