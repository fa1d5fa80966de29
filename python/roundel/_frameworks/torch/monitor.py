"""Following one figure of the history, to stop early and to keep the best epoch."""

import dataclasses
import math
from typing import Any

from roundel._fit.reports.history import scalars_of
from roundel._job.failure import InputError


@dataclasses.dataclass
class Monitor:
    """Every rank sees the same figures, bit for bit, so all decide alike."""

    name: str
    side: str  # "validation" if there is any, else "train"
    mode: str
    patience: int | None
    min_delta: float
    keep_best: bool
    best: dict[str, Any] | None = None  # as the checkpoint has it

    @property
    def _figure(self) -> str:
        return f"{self.mode} {self.side} {self.name}"

    def resume(self, best: dict[str, Any] | None) -> None:
        """Go on from a checkpoint's best epoch, if that was judged in the same way."""
        usable = best and best["figure"] == self._figure and ("model" in best) == self.keep_best
        self.best = best if usable else None

    def value(self, summary: dict[str, Any]) -> float:
        figures = scalars_of(summary[self.side])
        if self.name not in figures:  # how many values a torchmetrics object has shows only now
            raise InputError(f"monitor must be one of {list(figures)}, not {self.name!r}")
        return figures[self.name]

    def improves(self, summary: dict[str, Any], epochs: int) -> bool:
        """Take the summary of the run's epoch number `epochs`, from 1. Return whether it is now the best."""
        if self.patience is None and not self.keep_best:
            return False
        value, sign = self.value(summary), 1 if self.mode == "max" else -1
        best = self.best
        if best is None or math.isnan(best["value"]) or sign * (value - best["value"]) > self.min_delta:
            self.best = {"figure": self._figure, "value": value, "epochs": epochs}
        return self.best is not best

    def stops(self, epochs: int) -> bool:
        return (
            self.patience is not None
            and self.best is not None
            and epochs - self.best["epochs"] >= self.patience
        )
