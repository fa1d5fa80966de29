"""Drawing an exact number of rows by their values, so that neither their order nor their ranks matter.

The k-th copy of a row has the lot hash(row, k), and the lowest lots win. No row moves: the ranks exchange
hashes to number the copies, and add up histograms to find the highest lot that wins.
"""

import errno
import math
import os
import weakref
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from roundel._comm import collectives
from roundel._core import data as core
from roundel._data.contents import Contents
from roundel._data.identity import NUMBER, Copies, hashes, lots_of
from roundel._data.leaves import Leaf
from roundel._data.peers import Peers, Steps
from roundel._data.spill import open_spill_file

Words = npt.NDArray[np.uint64]

_KEPT_BYTES = 40  # For each row, while copies are numbered. Only the 8 of its lot stay after that.
_WORKING_BYTES = 256  # For each row of a run.
_HISTOGRAM_BITS = (11, 11, 11, 11, 10, 10)  # A lot's bits, as the rounds of the search take them.


class _SpilledWords:
    """An array in a spill file. Its rows are read and written by slices."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._row_shape = shape[1:]
        self._row_bytes = 8 * math.prod(self._row_shape)
        self._descriptor, self._name = open_spill_file()
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, rows: slice) -> Words:
        words = np.empty((rows.stop - rows.start, *self._row_shape), np.uint64)
        self._transfer(os.preadv, "read", rows, words)
        return words

    def __setitem__(self, rows: slice, words: Words) -> None:
        self._transfer(os.pwritev, "write", rows, words)

    def _transfer(self, call: Any, verb: str, rows: slice, words: Words) -> None:
        rest, offset = words.reshape(-1).view(np.uint8), rows.start * self._row_bytes
        try:
            while len(rest):
                if (done := call(self._descriptor, [rest], offset)) == 0:
                    raise OSError(errno.EIO, "it has been cut short")
                rest, offset = rest[done:], offset + done
        except OSError as error:
            raise OSError(error.errno, f"cannot {verb} {self._name}: {error.strerror}") from None


def _tally(rows: Copies, parts: int, by: core.By) -> tuple[Copies, list[int], npt.NDArray[np.uint32]]:
    """The distinct rows in parts, the parts' sizes, and each row's place among the distinct ones.

    The number of each of `rows` changes from how many copies it stands for to how many came before it.
    """
    totals, places = np.empty_like(rows), np.empty(len(rows), np.uint32)
    sizes = core.tally(rows, parts, by, totals, places)
    return totals[: sum(sizes)], sizes, places


def _count_earlier(rows: Copies, peers: Peers) -> Steps[None]:
    """Change each row's number from how many copies it stands for to how many came before, on any rank."""
    totals, sizes, places = _tally(rows, peers.size, core.By.LOW)
    if peers.size > 1:
        yield None  # A rank that has failed says so here, rather than leave the others in the exchange.
        owned, sizes = collectives.alltoall(totals.view(np.int64), sizes)
        _tally(owned.view(np.uint64), 1, core.By.LOW)
        numbers = owned[:, NUMBER].copy()
        yield None
        on_lower_ranks, _ = collectives.alltoall(numbers, sizes)
        rows[:, NUMBER] += on_lower_ranks.view(np.uint64).take(places)


class Lottery:
    """The lots of one rank's rows, in their order."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._rows = contents.counts[contents.peers.rank]
        # Rows are taken in runs, and their hashes are exchanged in as many rounds, to each of which every
        # run gives a part. With runs that grow as the root of the rows, there are far fewer parts than rows.
        most = max(contents.counts)
        root = math.isqrt(most) + 1
        self._run_rows = min(max(contents.limit // 4 // _WORKING_BYTES, 16 * root), 64 * root)
        self._rounds = -(-most // self._run_rows)
        # A split needs as much memory again as the shard has.
        self._fits = 4 * _KEPT_BYTES * self._rows <= contents.limit - 2 * contents.reservoir.resident
        self._lots = self._words_by_row()
        self._highest = np.uint64(0)

    def _words_by_row(self, *shape: int) -> Words | _SpilledWords:
        shape = (self._rows, *shape)
        return np.empty(shape, np.uint64) if self._fits else _SpilledWords(shape)

    def _runs(self, start: int, stop: int) -> Iterator[slice]:
        return (slice(*ends) for ends in pairwise([*range(start, stop, self._run_rows), stop]))

    def draw(self, leaves: list[Leaf], seed: int, winners: int) -> Steps[None]:
        yield from self.deal_lots(leaves, seed)
        yield from self._find_highest(winners)

    def draw_groups(self, leaves: list[Leaf], seed: int, winners: int) -> Steps[None]:
        """Rows that are equal in `leaves` share a lot, so only about so many can win."""
        runs = self._runs(0, self._rows)
        for (rows, _), run in zip(hashes(self._contents, leaves, self._run_rows), runs, strict=True):
            self._lots[run] = lots_of(rows, seed)
        yield from self._find_highest(winners)

    def winners(self, start: int, stop: int) -> npt.NDArray[np.bool_]:
        """Which of these rows, counted on this rank, have been drawn."""
        return np.concatenate([self._lots[run] <= self._highest for run in self._runs(start, stop)])

    def lots(self, start: int, stop: int) -> Words:
        return self._lots[start:stop]

    def runs(self) -> Iterator[Words]:
        """All the lots, a bounded number at a time."""
        return (self._lots[run] for run in self._runs(0, self._rows))

    def deal_lots(self, leaves: list[Leaf], seed: int) -> Steps[None]:
        # Each run's distinct rows; and for each row, its place among those and its copy's number in the run.
        distinct, marks = self._words_by_row(3), self._words_by_row()
        runs = list(self._runs(0, self._rows))
        bounds = np.empty((len(runs), self._rounds + 1), np.int64)
        for index, (rows, _) in enumerate(hashes(self._contents, leaves, self._run_rows)):
            totals, sizes, places = _tally(rows, self._rounds, core.By.HIGH)
            bounds[index] = np.cumsum([runs[index].start, *sizes])
            distinct[bounds[index, 0] : bounds[index, -1]] = totals
            marks[runs[index]] = np.column_stack([places, rows[:, NUMBER].astype(np.uint32)]).view("u8")[:, 0]

        for round in range(self._rounds):
            parts = [slice(start, stop) for start, stop in bounds[:, round : round + 2].tolist()]
            rows = np.concatenate([np.empty((0, 3), np.uint64), *(distinct[part] for part in parts)])
            yield from _count_earlier(rows, self._contents.peers)
            for part in parts:
                distinct[part], rows = rows[: part.stop - part.start], rows[part.stop - part.start :]

        for run, (start, stop) in zip(runs, bounds[:, [0, -1]].tolist(), strict=True):
            places, numbers = marks[run].view(np.uint32).reshape(-1, 2).T
            copies = distinct[start:stop].take(places, axis=0)
            copies[:, NUMBER] += numbers
            self._lots[run] = lots_of(copies, seed)

    def _find_highest(self, winners: int) -> Steps[None]:
        """Narrow down the range that the last winner's lot lies in, until no other lot above it does."""
        lowest, shift, wanted = 0, 64, winners
        for bits in _HISTOGRAM_BITS:
            shift -= bits
            counts = np.zeros(1 << bits, np.int64)
            for lots in self.runs():
                bins = (lots - np.uint64(lowest)) >> np.uint64(shift)  # Lower lots wrap around.
                counts += np.bincount(bins[bins < len(counts)].view(np.int64), minlength=len(counts))
            if self._contents.peers.size > 1:
                yield None
                counts = collectives.allreduce(counts, op=collectives.Sum)
            last = int(np.searchsorted(counts.cumsum(), winners))
            lowest += last << shift
            winners -= int(counts[:last].sum())
            if winners == counts[last]:
                break
        else:  # One group straddles the count, and goes where that is nearer, unless a side would be empty.
            below, group = wanted - winners, int(counts[last])
            lowest -= bool(below) and (2 * winners < group or below + group == sum(self._contents.counts))
        self._highest = np.uint64(lowest + (1 << shift) - 1)
