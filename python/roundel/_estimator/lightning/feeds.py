"""Data loaders that take the same steps on every rank, however many rows each has."""

import collections
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from roundel._runtime import collectives
from roundel._runtime.objects import allgather_object, broadcast_object

_ENDED = -1


class Share(NamedTuple):
    """A rank's part in one step."""

    rows: int = 1  # 0 for a stand-in
    weight: float = 1.0  # of its gradients in the average over ranks


class Feed:
    """A rank without rows for a step gets a peer's batch as a stand-in, which must count for nothing.

    Skipping the step instead would skip whatever collectives the user's hooks make.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        lengths = allgather_object(_length(loader))
        self._length = None if None in lengths else max(length or 0 for length in lengths)
        self._shares: collections.deque[Share] = collections.deque()  # Lightning may fetch a batch ahead

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a rank's data loader has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._shares.clear()
        return self._even_out(iter(self._loader))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property
    def worker_init_fn(self) -> Any:
        return self._loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:  # Lightning seeds a DataLoader's workers through it
        self._loader.worker_init_fn = function

    def take_share(self) -> Share:
        """Return the share that belongs to the oldest batch not yet asked about."""
        return self._shares.popleft() if self._shares else Share()

    def _even_out(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            try:
                batch = next(batches)
                rows = found if (found := _rows_in(batch)) is not None else 1
            except StopIteration:
                batch, rows, batches = None, _ENDED, iter(())
            everyone = collectives.allgather(np.array([rows]), name="lightning.rows").tolist()
            if max(everyone) == _ENDED:
                return
            if min(everyone) <= 0:
                stand_in = broadcast_object(batch, everyone.index(max(everyone)), "lightning.stand_in")
                batch, rows = (batch, rows) if rows > 0 else (stand_in, 0)
            total = sum(max(count, 0) for count in everyone)
            self._shares.append(Share(rows, rows * len(everyone) / max(total, 1)))
            yield batch


class _ResumableFeed(Feed):
    """Lightning looks for these methods on the class."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


def feed_from(loader: Any) -> Feed:
    """Wrap anything that can be iterated over. Collective."""
    if isinstance(loader, Feed):
        return loader
    return _ResumableFeed(loader) if hasattr(loader, "load_state_dict") else Feed(loader)


def _length(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _rows_in(batch: Any) -> int | None:
    """The length of its first array, which is how Lightning sizes a batch for logging."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(batch, Mapping | list | tuple):
        sizes = map(_rows_in, batch.values() if isinstance(batch, Mapping) else batch)
        return next((size for size in sizes if size is not None), None)
    return None
