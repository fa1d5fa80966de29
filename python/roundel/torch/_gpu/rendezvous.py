"""A `torch.distributed` store that runs over the core, and so opens no socket of its own.

There is no server. `set` writes to every member, and each reads its own copy, so a look-up costs no traffic,
and NCCL's monitor, which makes one every second, goes on working when another rank has left.
"""

import datetime
import threading
import time

from torch._C._distributed_c10d import Store

from roundel import _core
from roundel._comm import tags
from roundel._errors import HorovodInternalError
from roundel.torch._gpu.streams import mark_if_native_thread


class CoreStore(Store):
    """Every member of the set makes one, once. A key has one writer, which is all that backends need."""

    def __init__(self, native: _core.ProcessSet) -> None:
        super().__init__()
        self._native = native
        self._values: dict[str, bytes] = {}
        self._reading = threading.Lock()
        self._receipt: _core.Receipt | None = None

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value = value.encode() if isinstance(value, str) else value
        for index, rank in enumerate(self._native.ranks):
            if index != self._native.index:
                try:
                    self._native.send(rank, tags.STORE_ENTRY, key.encode() + b"\0" + value)
                except HorovodInternalError as error:
                    if error.rank is None:  # else that rank is gone, which only matters to those who wait
                        raise

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        seconds = (timeout or self.timeout).total_seconds()  # type: ignore[attr-defined]
        deadline = time.monotonic() + seconds
        with self._reading:
            while missing := [key for key in keys if key not in self._values]:
                try:
                    self._read(max(deadline - time.monotonic(), 0))
                except HorovodInternalError as error:
                    raise HorovodInternalError(
                        f"the key {missing[0]!r} was not set: {error}", error.rank
                    ) from None

    def check(self, keys: list[str]) -> bool:
        mark_if_native_thread()
        if self._reading.acquire(blocking=False):  # else that thread is taking in whatever comes
            try:
                while self._next().ready():
                    self._read(0)
            finally:
                self._reading.release()
        return all(key in self._values for key in keys)

    def add(self, key: str, value: int) -> int:
        raise NotImplementedError(f"Roundel's store has no counters, but {key!r} was used as one")

    def deleteKey(self, key: str) -> bool:
        """Forget this member's copy. The methods with such names are those that torch calls from C++."""
        return self._values.pop(key, None) is not None

    def getNumKeys(self) -> int:
        return len(self._values)

    def clone(self) -> Store:
        return self

    def _next(self) -> _core.Receipt:
        self._receipt = self._receipt or self._native.receive(None, tags.STORE_ENTRY)
        return self._receipt

    def _read(self, timeout: float) -> None:
        receipt, self._receipt = self._next(), None
        key, _, value = bytes(receipt.wait(timeout)[1]).partition(b"\0")
        self._values[key.decode()] = value
