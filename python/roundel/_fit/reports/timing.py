"""Where the time of a fit went."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from roundel import _core

START_UP, HAND_OFF, LOADING, COMPUTE = "start-up", "hand-off", "loading", "compute"
WAITING, CHECKPOINTS, LOST = "waiting for peers", "checkpoints", "interrupted attempts"

Times = Mapping[str, float]


class Stopwatch:
    """Sums a rank's seconds by what they were spent on. Those of an inner span are not the outer one's."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Within training, the time in collectives counts as waiting. Before it, that is part of the job."""
        began, counted = time.perf_counter(), sum(self.seconds.values())
        uncounted_waits = self._uncounted_waits()
        yield
        if name in (COMPUTE, CHECKPOINTS):
            self.seconds[WAITING] += self._uncounted_waits() - uncounted_waits
        inner = sum(self.seconds.values()) - counted
        self.seconds[name] += max(time.perf_counter() - began - inner, 0)

    def _uncounted_waits(self) -> float:
        return _core.seconds_in_calls() - self.seconds[WAITING]


def describe(
    by_rank: Sequence[Times],
    rows: int,
    total: float,
    lost: float,
    before_workers: str,
    processes: Sequence[int],
) -> str:
    """Return the closing line. What neither the ranks nor `lost` account for goes to `before_workers`."""
    names = (START_UP, HAND_OFF, LOADING, COMPUTE, WAITING, CHECKPOINTS)
    means = {name: sum(times.get(name, 0.0) for times in by_rank) / len(by_rank) for name in names}
    means[before_workers] += max(total - lost - sum(means.values()), 0)
    training = sum(means[name] for name in (LOADING, COMPUTE, WAITING, CHECKPOINTS))
    if lost:
        means[LOST] = lost
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in means.items())
    workers = f" on {', then '.join(map(str, processes))} worker(s)" if processes else ""
    return f"Fitted in {total:.1f} s{workers}, training at {rows / training:,.0f} rows/s: {parts}"
