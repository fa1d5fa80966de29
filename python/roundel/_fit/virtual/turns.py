"""The steps of a fit with virtual workers. A framework's loop gets a `Turn` in place of each batch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from roundel._comm.process_sets import Refusal, natives, publish
from roundel._core import data as core
from roundel._data.holdings import LOADER_LIMIT
from roundel._data.loader import Loader, rows_of_ranks
from roundel._data.shard import Shard
from roundel._fit import generators
from roundel._fit.epochs import Batch, Batches, Passes, batches_from
from roundel._fit.virtual.team import Team
from roundel._job.failure import InputError

T = TypeVar("T")

_REFUSAL: Any = Refusal(
    InputError,
    "with virtual_workers a step cannot call a collective, since a process takes its turns one by one",
)


class Turn:
    """One step of all the virtual workers."""

    def __init__(self, turns: "Turns", passes: int, step: int) -> None:
        self.turns, self._passes, self.step = turns, passes, step
        self.tree = turns.team.tree

    def run(self, work: Callable[[int, Batch], T], seed: Callable[[int], object]) -> list[T]:
        """Return what `work` makes of each virtual worker's batch, in their order. Collective.

        Those without rows are left out. `seed` sets the framework's own generators.
        """
        turns, team = self.turns, self.turns.team
        position = self._passes * len(turns.rows_by_step) + self.step
        stream = core.derive_seed(turns.seed(self.step if turns.side else position), turns.side)

        def reseed(worker: int) -> None:
            generators.seed(value := core.derive_seed(stream, worker) >> 1)
            seed(value)

        def own() -> list[T]:
            results, world = [], natives[0]
            natives[0] = _REFUSAL
            try:
                for worker in team.workers:
                    reseed(worker)
                    team.shown.rank = worker
                    publish()
                    if (batch := turns.batch_of(self._passes, self.step, worker)).rows:
                        results.append(work(worker, batch))
            finally:
                natives[0], team.shown.rank = world, team.workers.start
                publish()
            return results

        label = ("validation" if turns.side else "training", self.step + 1)
        by_process = team.round(label, own, is_paced=not turns.side)
        reseed(team.count)  # what is drawn between steps, every process draws
        return list(itertools.chain.from_iterable(by_process))

    def __getitem__(self, _: object) -> NoReturn:
        raise InputError(
            "with virtual_workers only the step itself gets a batch, since each process has its own"
        )


class Turns(Passes):
    """As passes of a job of one rank that has all the rows. `seed` gives that of a place in them."""

    def __init__(
        self,
        team: Team,
        side: int,
        seed: Callable[[int], int],
        make_loader: Callable[[Shard], Loader],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.team, self.side, self.seed, self._make_loader = team, side, seed, make_loader
        self._loaders: dict[int, tuple[Loader, list[int]]] = {}
        self._expected: tuple[object, ...] = ()  # what `_batches` gives next
        super().__init__(self._held()[0][0], *args, **kwargs)

    def batch_of(self, passes: int, step: int, worker: int) -> Batch:
        workers = self.team.workers
        with self.timed:
            if self._batches is None or self._expected != (workers, passes, step, worker):
                self._batches = None  # which ends its threads
                self._batches = self._one_by_one(self._stream(passes, step))
            data, rows = next(self._batches), self._loaders[worker][1][step]
            is_last = worker == workers[-1]
            self._expected = (workers, passes, step + is_last, workers[0] if is_last else worker + 1)
        return Batch(self._described(data, rows), rows, 1.0)

    def fewest_rows(self) -> tuple[str, list[int]]:
        last = self.team.count - 1
        return f"virtual worker {last} of {last + 1}", rows_of_ranks(self.loader, [last]).tolist()

    def _measure(self) -> tuple[list[int], list[int], int]:
        totals = self.loader.rows_by_step()[1].tolist()
        return totals, totals, LOADER_LIMIT

    def _first_rows(self) -> int:
        return self._held()[0][1][0]

    def _take(self) -> Any:
        return Turn(self, self._passes, self._step)

    def _end_pass(self) -> None:
        """Its last batches are still to be taken."""

    def _held(self) -> list[tuple[Loader, list[int]]]:
        """Return the loader of each of this process's virtual workers, and its rows in each step."""
        workers = self.team.workers
        self._loaders = {worker: each for worker, each in self._loaders.items() if worker in workers}
        for worker in (worker for worker in workers if worker not in self._loaders):
            loader = self._make_loader(self.team.holdings.shard(worker, self.side))
            self._loaders[worker] = loader, rows_of_ranks(loader, [worker]).tolist()
        self.loader = self._loaders[workers[0]][0]
        return [self._loaders[worker] for worker in workers]

    def _stream(self, passes: int, step: int) -> Batches:
        """Each step's batches follow one another, so that one set of threads can run ahead of them all."""
        workers, steps = self.team.workers, len(self.rows_by_step)
        iterators = [batches_from(loader, passes, step) for loader, _ in self._held()]
        batches = (next(each) for _ in range(step, steps) for each in iterators)
        places: Iterator[tuple[int, int]] = (
            (worker, number) for number in itertools.count(passes * steps + step) for worker in workers
        )
        return batches if self._functions is None else self._functions.over(batches, places)
