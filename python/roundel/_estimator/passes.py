"""Epochs of any length, cut from an endless series of passes over the rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from roundel._data.loader import Loader


class Place(NamedTuple):
    """A place in the series."""

    passes: int = 0  # those finished
    step: int = 0  # in the current pass
    pass_steps: int = 0  # the steps in a pass, without which `step` says nothing


class Passes:
    """Each pass takes every row once, whether or not an epoch ends in the middle of it."""

    def __init__(self, loader: Loader, steps_per_epoch: int | None, start: Place) -> None:
        self.loader = loader
        self.steps = steps_per_epoch or len(loader)
        mine, total = loader.rows_by_step()
        self.rows_by_step: list[int] = mine.tolist()
        self._shares: list[float] = (mine / total).tolist()
        self._passes, self._step = start.passes, start.step
        if start.step and (steps_per_epoch is None or start.pass_steps != len(loader)):
            self._passes, self._step = start.passes + 1, 0
        self._batches = self._open(self._step)

    def _open(self, step: int) -> Iterator[dict[str, Any]]:
        self.loader.load_state_dict(self.loader.state_dict() | {"epoch": self._passes, "step": step})
        return iter(self.loader)

    def peek(self) -> dict[str, Any]:
        """Return the first batch of the current pass."""
        return next(self._open(0))

    def place(self) -> Place:
        return Place(self._passes, self._step, len(self.loader))

    def epoch(self) -> Iterator[tuple[dict[str, Any], int, float]]:
        """Yield each batch of the next epoch, with its rows and their share of all ranks' in that step."""
        for _ in range(self.steps):
            step, batch = self._step, next(self._batches)
            self._step += 1
            if self._step == len(self._shares):
                self._passes, self._step = self._passes + 1, 0
                self._batches = self._open(0)
            yield batch, self.rows_by_step[step], self._shares[step]
