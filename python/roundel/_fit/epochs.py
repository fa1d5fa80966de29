"""Epochs of any length, cut from an endless series of passes over the rows."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.state import rank, size
from roundel._data.loader import Loader, shuffle_window
from roundel._fit.preprocess import Functions
from roundel._fit.tensors import Description, describe

Batches = Iterator[dict[str, Any]]


class Batch(NamedTuple):
    """One rank's share of a step."""

    data: dict[str, Any]
    rows: int
    weight: float


def weight_of(rows: int, total: int) -> float:
    """Return the weight of a rank's gradients in the mean over ranks, by which every row counts once."""
    return rows * size() / max(total, 1)


class Place(NamedTuple):
    """A place in the series."""

    passes: int = 0  # those finished
    step: int = 0  # in the current pass
    pass_steps: int = 0  # the steps in a pass, without which `step` says nothing
    windows: int = 0  # the sum of the ranks' shuffle windows: with others, a step has other rows
    order: str | None = None  # a hash of which row lies where, if it was taken: the same goes for it


def batches_from(loader: Loader, passes: int, step: int) -> Batches:
    loader.load_state_dict(loader.state_dict() | {"epoch": passes, "step": step})
    return iter(loader)


class _Timer:
    seconds = 0.0

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._began


class Passes:
    """Each pass takes every row once, whether or not an epoch ends in the middle of it.

    The first epoch goes on after its `epoch_step`, if the rows still fall into the same steps. An epoch of
    one pass begins with a pass, unless this `is_restart` of a fit whose epochs did not. Collective.
    """

    def __init__(
        self,
        loader: Loader,
        steps_per_epoch: int | None,
        start: Place,
        epoch_step: int = 0,
        is_restart: bool = False,
        order: str | None = None,
        functions: Functions | None = None,
    ) -> None:
        self.loader = loader
        self.steps = steps_per_epoch or len(loader)
        self.rows_by_step, self._totals, self._windows = self._measure()
        self.rows_taken = 0  # by all ranks
        self.timed = _Timer()  # while batches are made
        self._passes, self._step = start.passes, start.step
        self._order = order
        same_rows = start.windows == self._windows and start.order in (None, order)
        same_steps = same_rows and start.pass_steps == len(loader)
        goes_on = same_steps and (is_restart or steps_per_epoch or start.step == epoch_step)
        self.steps_done = epoch_step if goes_on and epoch_step < self.steps else 0  # of the next epoch
        if start.step and not goes_on:
            self._passes, self._step = start.passes + 1, 0
        self._functions = functions
        self._description: Description | None = None
        self._deliver: Callable[[Batches], Batches] = iter
        self._batches: Batches | None = None

    def __enter__(self) -> "Passes":
        return self

    def __exit__(self, *_: object) -> None:
        self._batches = None  # which ends the threads of `preprocess`

    def deliver_with(self, deliver: Callable[[Batches], Batches]) -> None:
        """Put the batches through `deliver`, which may read ahead."""
        self._deliver, self._batches = deliver, None

    @property
    def position(self) -> int:
        """The steps before the next, over all passes."""
        return self._passes * len(self._totals) + self._step

    def fewest_rows(self) -> tuple[str, list[int]]:
        """Return who takes this process's smallest batches, and their sizes."""
        return f"rank {rank()} of {size()}", self.rows_by_step

    def description(self) -> Description:
        """Return the shapes and dtypes of a batch that has rows. Collective."""
        if not any(known := allgather_object(self._description)):
            rows = self._first_rows()
            known = allgather_object(describe(self.peek(), rows) if rows else None)
        return next(filter(None, known))

    def peek(self) -> dict[str, Any]:
        """Return the first batch of the current pass."""
        self._batches = None
        first = next(batches_from(self.loader, self._passes, 0))
        return first if self._functions is None else next(self._functions.over([first]))

    def stand_in(self) -> dict[str, Any] | None:
        """Return a batch with rows if any rank has a step without. Collective."""
        fewest = allgather_object(min(self.rows_by_step))
        if min(fewest) > 0:
            return None
        giver = fewest.index(max(fewest))
        return broadcast_object(self.peek() if rank() == giver else None, giver)

    def place(self) -> Place:
        return Place(self._passes, self._step, len(self.loader), self._windows, self._order)

    def skip(self, steps: int) -> None:
        self._passes, self._step = divmod(self.position + steps, len(self._totals))

    def rewind(self) -> None:
        """Start the next epoch at the first row."""
        self._step, self._batches = 0, None

    def skip_rest_of_pass(self) -> None:
        """Start the next epoch with a new pass, unless it goes on from a checkpoint within it."""
        if self._step and not self.steps_done:
            self._passes, self._step, self._batches = self._passes + 1, 0, None

    def trial(self) -> "Passes":
        """Return passes over the same rows, for a trial run that leaves these where they are."""
        self._batches = None
        other = copy.copy(self)
        other._step = other.steps_done = 0
        return other

    def epoch(self) -> Iterator[Batch]:
        """Yield each batch of the next epoch."""
        done, self.steps_done = self.steps_done, 0
        for _ in range(done, self.steps):
            batch, rows, total = self._take(), self.rows_by_step[self._step], self._totals[self._step]
            self._step += 1
            if self._step == len(self._totals):
                self._passes, self._step = self._passes + 1, 0
                self._end_pass()
            self.rows_taken += total
            yield Batch(batch, rows, weight_of(rows, total))

    def _measure(self) -> tuple[list[int], list[int], int]:
        """Return each step's rows here and on all ranks, and the `windows` of a place."""
        mine, total = self.loader.rows_by_step()
        return mine.tolist(), total.tolist(), sum(allgather_object(shuffle_window(self.loader)))

    def _first_rows(self) -> int:
        return self.rows_by_step[0]

    def _take(self) -> Any:
        with self.timed:
            if self._batches is None:
                batches, functions = batches_from(self.loader, self._passes, self._step), self._functions
                if functions is not None:
                    batches = functions.over(
                        batches, zip(itertools.repeat(rank()), itertools.count(self.position))
                    )
                can_run_ahead = functions is None or functions.can_run_ahead
                self._batches = self._deliver(batches) if can_run_ahead else self._one_by_one(batches)
            return self._described(next(self._batches), self.rows_by_step[self._step])

    def _end_pass(self) -> None:
        self._batches = None

    def _one_by_one(self, batches: Batches) -> Batches:
        deliver = self._deliver
        return batches if deliver is iter else (next(deliver(iter([batch]))) for batch in batches)

    def _described(self, batch: dict[str, Any], rows: int) -> dict[str, Any]:
        if self._description is None and rows and not (self._functions and self._functions.augments):
            self._description = describe(batch, rows)
        return batch
