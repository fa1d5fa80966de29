"""Which process works for which virtual workers, and which has their rows. All compute the same answers."""

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

from roundel._data.holdings import Move

_GAIN = 1.1  # that a new division must promise
_FEWEST_STEPS = 10
_SHORTEST, _LONGEST = 0.25, 30.0  # the seconds over which speeds are measured


class Holder(NamedTuple):
    host: int
    held: Collection[int]  # the virtual workers whose rows it has


def keepers(ranges: Sequence[range], holders: Sequence[Holder], twice: bool) -> list[set[int]]:
    """Return whose rows each rank is to have. A second copy lies on another host, if there is one."""
    kept = [set(own) for own in ranges]
    working = [rank for rank, own in enumerate(ranges) if own]
    for rank in working if twice and len(working) > 1 else ():
        for worker in ranges[rank]:
            ranked = (
                (
                    holders[other].host == holders[rank].host,
                    worker not in holders[other].held,
                    other < rank,
                    other,
                )
                for other in working
                if other != rank
            )
            kept[min(ranked)[-1]].add(worker)
    return kept


def moves_for(kept: Sequence[set[int]], holders: Sequence[Holder]) -> list[Move]:
    """A copy comes from the same host if it can."""

    def source(worker: int, target: int) -> int:
        having = (rank for rank, holder in enumerate(holders) if worker in holder.held)
        return min(having, key=lambda rank: holders[rank].host != holders[target].host)

    return [
        Move(worker, source(worker, rank), rank)
        for rank, own in enumerate(kept)
        for worker in sorted(own.difference(holders[rank].held))
    ]


def fastest_counts(costs: Sequence[float], workers: int) -> list[int]:
    """Return how many each rank takes, given its seconds for one. Each keeps at least one."""
    counts, queue = [1] * len(costs), [(2 * cost, rank) for rank, cost in enumerate(costs)]
    heapq.heapify(queue)
    for _ in range(workers - len(costs)):
        _, rank = heapq.heappop(queue)
        counts[rank] += 1
        heapq.heappush(queue, ((counts[rank] + 1) * costs[rank], rank))
    return counts


class Pace:
    """Finds a better division, once two spans of time in a row have shown that there is one."""

    def __init__(self, counts: Sequence[int], span: float = _SHORTEST) -> None:
        self.better: Pace | None = None
        self.counts, self._span = list(counts), span
        self._steps: list[Sequence[float]] = []
        self._seconds, self._was_uneven = 0.0, False

    def note(self, seconds: Sequence[float]) -> None:
        """Take each rank's time for one step."""
        self._steps.append(seconds)
        self._seconds += max(seconds)
        if self._seconds < self._span or len(self._steps) < _FEWEST_STEPS:
            return
        medians = [sorted(own)[len(own) // 2] for own in zip(*self._steps, strict=True)]
        costs = [median / count for median, count in zip(medians, self.counts, strict=True)]
        counts = fastest_counts(costs, sum(self.counts))
        is_uneven = max(medians) > _GAIN * max(map(float.__mul__, costs, map(float, counts)))
        if is_uneven and self._was_uneven:  # moving rows takes time, so each move makes the next wait longer
            self.better = Pace(counts, min(2 * self._span, _LONGEST))
        self._steps, self._seconds, self._was_uneven = [], 0.0, is_uneven
