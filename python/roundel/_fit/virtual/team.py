"""The processes that share a fit's virtual workers. They meet in rounds, and nowhere else."""

import pickle
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from roundel import _core, _pickling
from roundel._comm.session import Shown
from roundel._data.dealing import ranges_of, shares
from roundel._data.holdings import Holdings
from roundel._fit.virtual.division import Holder, Pace, keepers, moves_for
from roundel._job.failure import InputError

T = TypeVar("T")


class Team:
    """A fixed one. Each process has a consecutive range of virtual workers, and that with number 0 leads."""

    workers: range  # this process's
    _keeps_second_copies = False

    def __init__(self, count: int, holdings: Holdings, group: _core.Group | None) -> None:
        self.count, self.holdings = count, holdings
        self.tree = _core.TreeSum()  # what a round's work adds here is summed over all virtual workers
        self.shown = Shown(0, count, 0, 1)
        self.wants_change = False  # the same on every process
        if group is not None:
            self._take_group(group)
            self.shown.local_rank = group.local_rank
            self._divide(Pace(shares(count, group.size)))

    @property
    def leads(self) -> bool:
        return self.workers.start == 0

    @property
    def processes(self) -> int:
        return len(self._pace.counts)

    def round(self, label: Hashable, work: Callable[[], T], is_paced: bool = False) -> list[T]:
        """Return what `work` gives on each process. It is redone if one is lost, so it may change nothing.

        With `is_paced`, its time shows how fast a process is.
        """
        return self._finish(label, *self._work(work, is_paced))

    def led(self, label: str, work: Callable[[], T]) -> T:
        """Return what `work` gives on the leader."""
        return self.round(label, lambda: work() if self.leads else None)[0]  # type: ignore[return-value]

    def pause(self, brief: Callable[[], Any]) -> None:
        """Called where the fit could go on from a checkpoint. `brief` makes what a newcomer would need."""

    def outlast_leader(self) -> bool:
        """Once the fit has ended, return whether it is for this process to give the result."""
        return self.leads

    def _work(self, work: Callable[[], T], is_paced: bool) -> tuple[T, float | None]:
        if self._pace.better is not None:
            self._share_out(self._pace.better)
        self.tree.clear()
        began = time.perf_counter()
        result = work()
        return result, time.perf_counter() - began if is_paced and self.processes < self.count else None

    def _finish(self, label: Hashable, result: T, seconds: float | None, asks: bool = False) -> list[T]:
        notes = self.tree.finish(self._world, _pickling.dumps((label, result, seconds, asks)))
        labels, results, times, wishes = zip(*map(pickle.loads, notes), strict=True)
        if labels.count(label) != len(labels):
            raise InputError(
                f"with virtual_workers every process must take the same course, but they are at {labels}: "
                "does a callback go by the clock, or by its process?"
            )
        if seconds is not None:
            self._pace.note(times)
        self.wants_change |= any(wishes)
        return list(results)

    def _take_group(self, group: _core.Group) -> None:
        self._group, self._world = group, group.world()
        self.shown.local_size = group.local_size

    def _everyones(self, value: T) -> list[T]:
        return list(map(pickle.loads, _core.TreeSum().finish(self._world, _pickling.dumps(value))))

    def _share_out(self, pace: Pace, held: Sequence[Sequence[int]] | None = None) -> None:
        """Move the rows that a new division needs."""
        held = held or self._everyones([*self.holdings.pieces])
        holders = [Holder(host, set(own)) for host, own in zip(self._group.hosts, held, strict=True)]
        kept = keepers(ranges_of(pace.counts), holders, self._keeps_second_copies)
        self.holdings.move(self._world, moves_for(kept, holders))
        self._everyones(None)  # no copy is given up before all the new ones have arrived
        self.holdings.pieces = {worker: self.holdings.pieces[worker] for worker in kept[self._world.index]}
        self._divide(pace)

    def _divide(self, pace: Pace) -> None:
        self._pace, self.workers = pace, ranges_of(pace.counts)[self._world.index]
        self.shown.rank = self.workers.start
