"""Data loaders that take the same steps on every rank, however many rows each has."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from roundel._comm import state
from roundel._comm.objects import allgather_object, allgather_plain, broadcast_object
from roundel._fit.epochs import weight_of
from roundel._frameworks.lightning.batch_rows import Counter

_ENDED = -1

Rows = list[int]  # of one batch, on each rank


class Share(NamedTuple):
    """A rank's part in one step."""

    rows: int = 1  # 0 for a stand-in
    weight: float = 1.0  # of its gradients in the average over ranks


def share_in(batches: Sequence[Rows]) -> Share:
    """Return this rank's part in a step that takes all these batches."""
    if not batches:
        return Share()
    rank = state.rank()
    # If only one rank has rows, all get that same batch, and any weights are right for it.
    deciding = [rows for rows in batches if max(rows) < sum(rows)] or batches
    own, total = sum(rows[rank] for rows in deciding), sum(map(sum, deciding))
    return Share(sum(rows[rank] for rows in batches), weight_of(own, total))


class Feed:
    """A rank without rows for a step gets a peer's batch as a stand-in, which must count for nothing.

    Skipping the step instead would skip whatever collectives the user's hooks make.
    """

    def __init__(self, loader: Any, on_fetch: Callable[["Feed"], None]) -> None:
        self._loader = loader
        self._counter = Counter(loader)
        self._on_fetch = on_fetch
        lengths = allgather_object(_length(loader))
        self._length = None if None in lengths else max(length or 0 for length in lengths)
        self._rows: collections.deque[Rows] = collections.deque()  # Lightning may fetch a batch ahead
        self._has_ended = False

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a rank's data loader has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if not self._has_ended:  # one that is cycled starts again while its last batch still waits
            self._rows.clear()
        self._has_ended = False
        return self._even_out(iter(self._counter))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property
    def worker_init_fn(self) -> Any:
        return self._loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:  # Lightning seeds a DataLoader's workers through it
        self._loader.worker_init_fn = function

    def take_rows(self) -> list[Rows]:
        """Return those of the oldest batch not yet asked about, if there is one."""
        return [self._rows.popleft()] if self._rows else []

    def _even_out(self, batches: Iterator[tuple[Any, int]]) -> Iterator[Any]:
        while True:
            batch, rows = next(batches, (None, _ENDED))
            everyone = allgather_plain(int(rows), "lightning.rows")
            if max(everyone) == _ENDED:
                self._has_ended = True
                return
            if min(everyone) <= 0:
                stand_in = broadcast_object(batch, everyone.index(max(everyone)), "lightning.stand_in")
                batch = batch if rows > 0 else stand_in
            self._rows.append([max(count, 0) for count in everyone])
            self._on_fetch(self)
            yield batch


class _ResumableFeed(Feed):
    """Lightning looks for these methods on the class."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


def feed_from(loader: Any, on_fetch: Callable[[Feed], None]) -> Feed:
    """Wrap anything that can be iterated over. Collective."""
    if isinstance(loader, Feed):
        loader = loader._loader
    return (_ResumableFeed if hasattr(loader, "load_state_dict") else Feed)(loader, on_fetch)


@contextlib.contextmanager
def unpadded(loader: Any) -> Iterator[None]:
    """Keep a `DistributedSampler` from repeating rows to even out the ranks, which a feed does not need."""
    holders = (loader, getattr(loader, "batch_sampler", None))
    with contextlib.ExitStack() as stack:
        for sampler in (getattr(holder, "sampler", None) for holder in holders):
            is_stock = type(sampler).__module__.startswith(("torch.", "lightning"))
            if isinstance(sampler, DistributedSampler) and is_stock and not sampler.drop_last:
                stack.callback(setattr, sampler, "total_size", sampler.total_size)
                stack.callback(setattr, sampler, "num_samples", sampler.num_samples)
                sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
                sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        yield


def _length(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
